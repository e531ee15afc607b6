# SPDX-License-Identifier: GPL-2.0
"""Debian's arm64 cloud kernel: a system that cross-builds for it, and a VM that runs it."""

import functools
import subprocess
from pathlib import Path

from . import root, system
from .archive import Suite
from .cache import PROJECT, cached, key, say
from .machine import Link, Machine, Options

GUEST_PACKAGES = ["base-files", "bash", "busybox-static", "coreutils", "dash", "iproute2", "kmod"]
GUEST_PACKAGES += ["ibverbs-providers", "ibverbs-utils", "liblzma5", "mount", "rdmacm-utils"]
CROSS_PACKAGES = "libc6-dev-arm64-cross libibverbs1:arm64 libstd-rust-dev:arm64"


def release() -> str:
    return system.stock().release.replace("amd64", "arm64")


@functools.cache
def cross_system() -> system.System:
    """The stock system with the arm64 headers, which bring the cross compiler. Work on a copy."""

    def make(directory: Path) -> None:
        say("Installing the arm64 headers and cross compiler")
        cross = system.stock().copy_to(directory)
        cross.run("dpkg --add-architecture arm64")
        cross.apt("update", network=True)
        packages = f"linux-headers-{release()}:arm64 {CROSS_PACKAGES}"
        cross.apt(f"install {packages} {cross.kernel.source}", network=True)

    name = f"cross-{key(system.stock().path.name, release(), CROSS_PACKAGES)}"
    cross = system.System(cached(name, make))
    cross.keep_metadata()
    return cross


@functools.cache
def _guest_root() -> Path:
    """Only unpacked, since the host cannot run the packages' scripts."""
    packages = [*GUEST_PACKAGES, f"linux-binary-{release()}", f"linux-modules-{release()}"]

    def make(directory: Path) -> None:
        root.bootstrap(packages, directory, "--variant=extract", "--architectures=arm64")
        for name in ("mnt", "src/scripts", "src/build"):
            (directory / name).mkdir()
        depmod = root.enter(["depmod", "-b", root.inner(directory), release()])
        subprocess.run(depmod, check=True)

    return cached(f"arm64-root-{key(*packages)}", make)


@functools.cache
def _qemu() -> Path:
    def unpack(directory: Path) -> None:
        Suite(f"{root.SUITE}-backports").unpack(["qemu-system-arm"], directory)

    directory = cached(f"qemu-arm-{root.path().name}", unpack)
    return root.inner(directory) / "usr/bin/qemu-system-aarch64"


class Arm64Machine(Machine):
    """The first VM of a link. `build` has its bin/, module-arm64/ and provider-stable/."""

    def __init__(self, link: Link, build: Path) -> None:
        self._build = build
        super().__init__(link, 1, Options())

    def _serve_root(self) -> list[str]:
        top = Path("/tmp/guest")
        binds = {top / "src/scripts": PROJECT / "scripts", top / "src/build": self._build}
        return self._serve("root", {top: _guest_root(), **binds}, "--readonly", "--cache=always")

    def _platform(self, arguments: str) -> list[str]:
        image = root.inner(_guest_root()) / f"usr/lib/modules/{release()}/vmlinuz"
        # MSI-X needs the ITS of a GICv3.
        board = ["-machine", "virt,gic-version=3", "-cpu", "neoverse-n1", "-accel", "tcg"]
        arguments += " console=ttyAMA0 lab_kernel=arm64 lab_modules=/usr/lib/modules"
        return [str(_qemu()), *board, "-kernel", str(image), "-append", arguments]
