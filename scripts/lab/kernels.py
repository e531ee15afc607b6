# SPDX-License-Identifier: GPL-2.0
"""The two kernels: Debian's stock cloud kernel, and a sanitizer build of the same source."""

import dataclasses
import functools
import os
import shutil
import subprocess
from pathlib import Path

from . import root
from .archive import Suite
from .cache import PROJECT, Command, Failure, cached, key, step

SERIES = "7.3"
FLAVOUR = "cloud-amd64"
JOBS = f"-j{len(os.sched_getaffinity(0))}"
METADATA_SCRIPTS = [PROJECT / "scripts/rebuild-metadata", PROJECT / "scripts/metadata.mk"]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    release: str
    image: Path
    modules: Path
    """The directory that a guest sees as /lib/modules."""
    build: Path
    """The KDIR for external modules."""
    make_flags: tuple[str, ...]


def newest(backports: Suite, *parts: str) -> tuple[str, str]:
    """The version and release of the newest kernel that has its source and linux-PART-RELEASE."""
    for version in backports.versions(f"linux-source-{SERIES}"):
        release = f"{version.split('-')[0]}+deb13-{FLAVOUR}"
        if all(version in backports.versions(f"linux-{part}-{release}") for part in parts):
            return version, release
    raise Failure(
        f"{backports.name} has no complete Linux {SERIES}: "
        "set SERIES in scripts/lab/kernels.py to a series that it has"
    )


def _fetch(directory: Path) -> None:
    backports = Suite(f"{root.SUITE}-backports")
    parts = ("base", "binary-unsigned", "modules", "headers")
    version, release = newest(backports, *parts)
    names = [*(f"linux-{part}-{release}" for part in parts), f"linux-source-{SERIES}"]
    backports.unpack((f"{name}={version}" for name in names), directory)
    archive = directory / f"usr/src/linux-source-{SERIES}.tar.xz"
    step(
        "Unpacking the kernel source",
        root.enter(["tar", "-xf", archive.name, "--no-same-owner"], cwd=root.inner(archive.parent)),
    )
    archive.unlink()
    subprocess.run(root.enter(["depmod", "-b", root.inner(directory / "usr"), release]), check=True)
    (directory / "release").write_text(release)


@functools.cache
def _packages() -> Path:
    return cached(f"linux-{SERIES}", _fetch)


def source() -> Path:
    return _packages() / f"usr/src/linux-source-{SERIES}"


def _make(build: Path, *arguments: str) -> Command:
    make: Command = ["make", "-C", root.inner(source()), f"O={root.inner(build)}", JOBS]
    return root.enter([*make, *arguments])


@functools.cache
def stock() -> Kernel:
    """Debian's binaries and headers. The Rust metadata is rebuilt as on a user's machine."""
    packages = _packages()
    release = (packages / "release").read_text()

    def prepare(tree: Path) -> None:
        # The headers have relative links into linux-kbuild, so both must be under one /usr.
        unpacked, headers = tree / "packages", f"usr/src/linux-headers-{release}"
        shutil.copytree(packages / headers, unpacked / headers, symlinks=True)
        kbuild = f"linux-kbuild-{release.removesuffix(f'-{FLAVOUR}')}"
        Suite(f"{root.SUITE}-backports").unpack([kbuild], unpacked)
        (tree / "source").symlink_to(root.inner(source()))
        command: Command = ["scripts/rebuild-metadata", root.inner(unpacked / headers)]
        step(
            "Rebuilding the stock kernel's Rust metadata", root.enter([*command, root.inner(tree)])
        )
        shutil.rmtree(unpacked)

    tree = cached(f"kdir-{release}-{key(*map(Path.read_text, METADATA_SCRIPTS))}", prepare)
    image = packages / f"usr/lib/modules/{release}/vmlinuz.unsigned"
    return Kernel("stock", release, image, packages / "usr/lib/modules", tree / "build", ())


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

    point_release = (_packages() / "release").read_text().split("+")[0]
    build = cached(f"debug-{point_release}", compile_kernel, update=key(*sorted(wanted)))
    release = (build / "include/config/kernel.release").read_text().strip()
    image = build / "arch/x86/boot/bzImage"
    return Kernel("debug", release, image, build / "installed/lib/modules", build, flags)


def named(name: str) -> Kernel:
    return {"stock": stock, "debug": debug}[name]()
