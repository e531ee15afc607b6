# SPDX-License-Identifier: GPL-2.0
"""Guests that run systemd and udev, keep their files on a disk, and can reboot."""

import functools
import shutil
import subprocess
import time
from pathlib import Path

from . import kernels, products, root
from .cache import Command, Failure, cached, step
from .guest import BOOT_SECONDS, Guest
from .machine import RUN, Link, Machine, Options
from .system import SHUTDOWN_SECONDS

DISKS = ("root", "nvme", "scsi", "rnbd")
"""A guest sees each as /dev/disk/by-id/virtio-NAME. The first holds its files."""
ROOT_DISK = "/mnt/mnt"
"""Where a guest has the first disk's own file system. NFS cannot export the overlay on it."""

KERNEL_ARGUMENTS = (
    "lab_systemd=yes",
    "systemd.wants=agent.service",
    "systemd.show_status=0",
    "net.ifnames=0",
    "mitigations=off",
)

# The kernel's headers lack its ASN.1 compiler.
ASN1 = """
gcc -I "$1/include" -o /tmp/asn1 "$1/scripts/asn1_compiler.c"
for grammar in */*.asn1; do /tmp/asn1 "$grammar" "$grammar.c" "$grammar.h"; done
"""


@functools.cache
def modules() -> Path:
    """A stock guest's /lib/modules, with SMB Direct. The debug kernel cannot run systemd."""
    kernel = kernels.stock()
    usual = products.guest_modules(kernel) / kernel.release

    def make(directory: Path) -> None:
        tree = directory / "lib/modules" / kernel.release
        (tree / "updates").mkdir(parents=True)
        for name in ("kernel", "modules.builtin", "modules.builtin.modinfo", "modules.order"):
            (tree / name).symlink_to(usual / name)
        (tree / "updates/consumers").symlink_to(usual / "updates")
        smb = root.inner(shutil.copytree(kernel.source / "fs/smb", tree / "updates/smb"))
        source = root.inner(kernel.source)
        step("Building SMB Direct", root.enter(["sh", "-ec", ASN1, "sh", source], cwd=smb))
        options = ["CONFIG_CIFS_SMB_DIRECT", "CONFIG_SMB_SERVER_SMBDIRECT"]
        settings = ["CONFIG_SMBDIRECT=m", *(f"{option}=y" for option in options)]
        # The sources include headers from ../../nls.
        flags = " ".join(
            [f"KCFLAGS=-g0 -I{source}/fs/smb/client", *(f"-D{option}" for option in options)]
        )
        step("Building SMB Direct", products.kbuild(kernel, smb, smb, *settings, flags))
        depmod: Command = ["depmod", "-b", root.inner(directory), kernel.release]
        step("Listing the modules", root.enter(depmod), quiet=True)

    return root.inner(cached(f"smb-{usual.parents[2].name}", make)) / "lib/modules"


class HostMachine(Machine):
    def __init__(self, link: Link, number: int) -> None:
        products.driver(kernels.stock())
        # One CPU boots much sooner than two on a busy host.
        super().__init__(link, number, Options(cpus=1, kernel_arguments=KERNEL_ARGUMENTS))

    def _platform(self, arguments: str) -> list[str]:
        # The kernel takes the last of each argument.
        return super()._platform(f"{arguments} lab_modules={modules()}")

    def _start_qemu(self, arguments: str, devices: list[str], terminal: bool) -> None:
        for name in DISKS:
            image = f"{self.name}.{name}.disk"
            mkfs = ["mkfs.ext4", "-q", str(RUN / image), "256M"]
            command = root.enter(mkfs, binds={RUN: self.link.directory})
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            devices += ["-drive", f"if=none,id={name},format=raw,cache=unsafe,file={RUN / image}"]
            devices += ["-device", f"virtio-blk-pci,drive={name},serial={name}"]
        super()._start_qemu(arguments, [*devices, "-action", "reboot=reset"], terminal)


class Host(Guest):
    def await_boot(self) -> None:
        """Waits until users could log in, and udev has named the RDMA device.

        `systemctl is-system-running --wait` would also wait for the mount of a disk that is away.
        """
        self.start("systemctl start multi-user.target").wait(BOOT_SECONDS)
        self.device = self.run("udevadm settle && cd /sys/class/infiniband && ls -d roce*").strip()

    def shut_down(self) -> None:
        """Returns once the VM has begun to boot again. Commands then wait for it."""

        def restarts() -> int:
            return self.machine.console.read_bytes().count(b"reboot: Restarting system")

        before, deadline = restarts(), time.monotonic() + SHUTDOWN_SECONDS
        self.start("systemctl reboot")
        while restarts() == before:
            if time.monotonic() > deadline:
                raise Failure(f"{self.name} did not shut down\n{self.machine.last_words()}")
            time.sleep(0.1)
        self.machine.agent.jobs.clear()
