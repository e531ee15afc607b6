# SPDX-License-Identifier: GPL-2.0
"""Debian's stock cloud kernel of each series, and a sanitizer build of the default series."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import root
from .archive import Suite, numbers
from .cache import CACHE, PROJECT, Command, Failure, cached, is_cached, key, locked, say, step

FLAVOUR = "cloud-amd64"
JOBS = f"-j{len(os.sched_getaffinity(0))}"
METADATA_SCRIPTS = [PROJECT / "scripts/rebuild-metadata", PROJECT / "scripts/metadata.mk"]
TESTED = PROJECT / "config/tested-series"
VARIABLE = "MANA_RDMA_SERIES"
PARTS = ("base", "binary-unsigned", "modules", "headers")
"""A stock kernel is its source, and the package linux-PART-RELEASE for each of these."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    label: str
    """Tells what is built for this kernel from what is built for others, in build/."""
    release: str
    image: Path
    modules: Path
    """The directory that a guest sees as /lib/modules."""
    source: Path
    build: Path
    """The KDIR for external modules."""
    make_flags: tuple[str, ...] = ()


def checked(text: str, origin: str) -> str:
    """`text`, which must name a series or one point release. `origin` is where it was written."""
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", text):
        raise Failure(f"{origin}: {text!r} is not a Linux series, which is two numbers as in 7.3")
    return text


def _source_package(series: str) -> str:
    return f"linux-source-{'.'.join(series.split('.')[:2])}"


def tested() -> list[str]:
    """The series of config/tested-series, oldest first."""
    try:
        lines = TESTED.read_text(errors="replace").splitlines()
    except OSError as error:
        raise Failure(f"cannot read the list of tested series: {error}") from error
    words = filter(None, (line.partition("#")[0].strip() for line in lines))
    if found := {checked(word, str(TESTED)) for word in words}:
        return sorted(found, key=numbers)
    raise Failure(f"{TESTED} lists no series: add one, such as 7.3")


@functools.cache
def backports() -> Suite:
    return Suite(f"{root.SUITE}-backports")


def releases(suite: Suite, series: str, *parts: str) -> Iterator[tuple[str, str]]:
    """The version and release of each kernel that has its source and linux-PART-RELEASE.

    The newest comes first. `series` may also be one point release.
    """
    for version in suite.versions(_source_package(series)):
        upstream = version.split("-")[0]
        if not f"{upstream}.".startswith(f"{series}."):
            continue
        for name in suite.names(f"linux-headers-{upstream}+"):
            release = name.removeprefix("linux-headers-")
            if release.endswith(f"-{FLAVOUR}") and all(
                version in suite.versions(f"linux-{part}-{release}") for part in parts
            ):
                yield version, release


def offered(suite: Suite) -> list[str]:
    """The series of which `suite` has a complete kernel, oldest first."""
    names = (name.removeprefix("linux-source-") for name in suite.names("linux-source-"))
    return sorted((name for name in names if any(releases(suite, name, *PARTS))), key=numbers)


def newest(suite: Suite, series: str, *parts: str) -> tuple[str, str]:
    """The first of `releases`."""
    for found in releases(suite, series, *parts):
        return found
    others = " or ".join(other for other in offered(suite) if other != series)
    cure = f"choose {others}" if others else "set DEBIAN_MIRROR to a mirror that has one"
    raise Failure(f"{suite.name} has no complete Linux {series}: {cure}")


@functools.cache
def is_available(series: str) -> bool:
    """Whether the cache or the archive has a stock kernel of `series`."""
    return is_cached(f"linux-{series}") or any(releases(backports(), series, *PARTS))


def _ask_archive(wanted: list[str]) -> str:
    if not (choices := offered(backports())):
        raise Failure(
            f"{backports().name} has no complete Linux kernel: "
            "set DEBIAN_MIRROR to a mirror that has one"
        )
    return ([choice for choice in choices if choice in wanted] or choices)[-1]


@functools.cache
def default_series() -> str:
    """The newest tested series that the archive has, or else the newest that it has.

    Reading the archive's index is slow, so an answer stands for as long as its kernel is cached.
    """
    wanted = tested()
    if is_cached(f"linux-{wanted[-1]}"):
        return wanted[-1]
    answer = CACHE / f"series-{key(*wanted)}"
    with locked(answer.name):
        if not (answer.exists() and is_cached(f"linux-{answer.read_text()}")):
            answer.write_text(_ask_archive(wanted))
        choice = answer.read_text()
    if choice not in wanted:
        say(f"The archive has no tested Linux ({', '.join(wanted)}): trying {choice}, its newest")
    return choice


def series() -> str:
    """The series of the stock kernel: that of MANA_RDMA_SERIES, or else the default."""
    return _chosen(None)


def _chosen(series: str | None) -> str:
    if series is not None:
        return checked(series, "series")
    value = os.environ.get(VARIABLE, "").strip()
    return checked(value, VARIABLE) if value else default_series()


def _fetch(suite: Suite, series: str, version: str, release: str, directory: Path) -> None:
    """Unpacks a kernel's packages and its source into a cache directory."""
    names = [*(f"linux-{part}-{release}" for part in PARTS), _source_package(series)]
    suite.unpack((f"{name}={version}" for name in names), directory)
    archive = directory / f"usr/src/{_source_package(series)}.tar.xz"
    step(
        f"Unpacking the source of Linux {release}",
        root.enter(["tar", "-xf", archive.name, "--no-same-owner"], cwd=root.inner(archive.parent)),
    )
    archive.unlink()
    subprocess.run(root.enter(["depmod", "-b", root.inner(directory / "usr"), release]), check=True)
    (directory / "release").write_text(release)


@functools.cache
def _packages(series: str) -> Path:
    def make(directory: Path) -> None:
        _fetch(backports(), series, *newest(backports(), series, *PARTS), directory)

    if not is_cached(f"linux-{series}"):
        # A series that the archive lacks leaves no directory behind.
        newest(backports(), series, *PARTS)
    return cached(f"linux-{series}", make)


def source(series: str | None = None) -> Path:
    series = _chosen(series)
    return _packages(series) / "usr/src" / _source_package(series)


def _make(build: Path, *arguments: str) -> Command:
    tree = root.inner(source(default_series()))
    return root.enter(["make", "-C", tree, f"O={root.inner(build)}", JOBS, *arguments])


def stock(series: str | None = None) -> Kernel:
    """Debian's binaries and headers. The Rust metadata is rebuilt as on a user's machine."""
    return _stock(_chosen(series))


@functools.cache
def _stock(series: str) -> Kernel:
    packages = _packages(series)
    release = (packages / "release").read_text()

    def prepare(tree: Path) -> None:
        # The headers have relative links into linux-kbuild, so both must be under one /usr.
        unpacked, headers = tree / "packages", f"usr/src/linux-headers-{release}"
        shutil.copytree(packages / headers, unpacked / headers, symlinks=True)
        backports().unpack([f"linux-kbuild-{release.removesuffix(f'-{FLAVOUR}')}"], unpacked)
        (tree / "source").symlink_to(root.inner(source(series)))
        command: Command = ["scripts/rebuild-metadata", root.inner(unpacked / headers)]
        step(
            f"Rebuilding the Rust metadata of Linux {release}",
            root.enter([*command, root.inner(tree)]),
        )
        shutil.rmtree(unpacked)

    tree = cached(f"kdir-{release}-{key(*map(Path.read_text, METADATA_SCRIPTS))}", prepare)
    modules = packages / "usr/lib/modules"
    image = modules / release / "vmlinuz.unsigned"
    label = f"stock-{series}"
    return Kernel("stock", label, release, image, modules, source(series), tree / "build")


def _settings(config: Path) -> set[str]:
    return {line for line in config.read_text().splitlines() if line.startswith("CONFIG_")}


@functools.cache
def debug() -> Kernel:
    """KASAN, lockdep, kmemleak, kCFI and KUnit. KASAN with Rust needs clang."""
    fragment = PROJECT / "config/debug-kernel.config"
    wanted = _settings(fragment)
    flags = ("LLVM=1",)

    def compile_kernel(build: Path) -> None:
        step("Configuring the debug kernel", _make(build, *flags, "tinyconfig"))
        with (build / ".config").open("a") as config:
            config.write(fragment.read_text())
        step("Configuring the debug kernel", _make(build, *flags, "olddefconfig"))
        got = _settings(build / ".config")
        dropped = {line for line in wanted - got if not line.endswith("=n")}
        dropped |= {line for line in wanted if line.endswith("=n") and f"{line[:-1]}y" in got}
        if dropped:
            raise Failure(f"Kconfig dropped {' '.join(sorted(dropped))}: mend {fragment}")
        step(
            "Building the debug kernel (most of an hour on two cores)",
            _make(build, *flags, "bzImage", "modules"),
        )
        install = f"INSTALL_MOD_PATH={root.inner(build)}/installed"
        step(
            "Installing the debug kernel's modules",
            _make(build, *flags, install, "modules_install"),
        )

    series = default_series()
    point_release = (_packages(series) / "release").read_text().split("+")[0]
    build = cached(f"debug-{point_release}", compile_kernel, update=key(*sorted(wanted)))
    release = (build / "include/config/kernel.release").read_text().strip()
    image = build / "arch/x86/boot/bzImage"
    modules = build / "installed/lib/modules"
    return Kernel("debug", "debug", release, image, modules, source(series), build, flags)


def named(name: str, series: str | None = None) -> Kernel:
    """`series` chooses among the stock kernels only."""
    return debug() if name == "debug" else {"stock": stock}[name](series)
