# SPDX-License-Identifier: GPL-2.0
"""Packages that are unpacked beside the root rather than installed in it."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from . import root
from .cache import Command, cached, locked, step


def _apt(state: Path, program: str) -> list[str]:
    """An apt command line that knows only one suite, and keeps its lists in `state`."""
    options = {
        "Dir::Etc::SourceList": f"{root.inner(state)}/sources.list",
        "Dir::Etc::SourceParts": "/nonexistent",
        "Dir::State::Lists": f"{root.inner(state)}/lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": "/tmp",
        "APT::Sandbox::User": "root",
        "APT::Update::Error-Mode": "any",
        "Acquire::Languages": "none",
        **root.host_apt_policy(),
    }
    return [program, *(f"-o{name}={value}" for name, value in options.items())]


def numbers(version: str) -> list[int]:
    """A key that sorts versions and series, so that 7.10 comes after 7.9."""
    return [*map(int, re.findall(r"\d+", version))]


class Suite:
    """A fresh package index of one Debian suite."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.state = cached(f"apt-{name}", lambda state: (state / "lists").mkdir())
        with locked(self.state.name):
            (self.state / "sources.list").write_text(f"deb {root.mirror()} {name} main\n")
            step(f"Reading the index of {name}", self._run("apt-get", "update"))

    def _run(self, program: str, *arguments: str, cwd: Path = Path("/")) -> Command:
        command = [*_apt(self.state, program), *arguments]
        return root.enter(command, cwd=cwd, network=True)

    def names(self, prefix: str) -> list[str]:
        """The packages whose names begin with `prefix`."""
        listing = subprocess.check_output(self._run("apt-cache", "pkgnames", prefix), text=True)
        return sorted(listing.split())

    def versions(self, package: str) -> list[str]:
        """The versions of `package` in the suite, newest first."""
        table = subprocess.check_output(self._run("apt-cache", "madison", package), text=True)
        found = [row.split("|")[1].strip() for row in table.splitlines()]
        return sorted(found, key=numbers, reverse=True)

    def dependencies(self, package: str) -> list[str]:
        """The packages on which `package` depends directly."""
        listing = subprocess.check_output(self._run("apt-cache", "depends", package), text=True)
        return re.findall(r"Depends: (\S+)", listing)

    def unpack(self, packages: Iterable[str], directory: Path) -> None:
        """Unpacks the files of `packages` (NAME or NAME=VERSION) into a cache directory."""
        inside = root.inner(directory)
        names = list(packages)
        step(f"Fetching {' '.join(names)}", self._run("apt-get", "download", *names, cwd=inside))
        for deb in directory.glob("*.deb"):
            subprocess.run(root.enter(["dpkg-deb", "-x", deb.name, "."], cwd=inside), check=True)
            deb.unlink()
