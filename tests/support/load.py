# SPDX-License-Identifier: GPL-2.0
"""Verified I/O that runs while a test injects faults."""

import contextlib
import re
import signal
from collections.abc import Iterator

from lab.agent import TIMEOUT, Job
from lab.cache import Failure
from lab.consumers import wait_until
from lab.guest import Guest

CONTROLLER = "/sys/class/nvme/nvme0"


def await_progress(job: Job, dots: int = 1, timeout: float = TIMEOUT) -> None:
    """Waits for more of the dots that `ledger` and `churn` print as they work."""
    job.expect(rf"\A\.{{{len(job.output) + dots}}}", timeout)


def goes_on(job: Job, timeout: float = TIMEOUT) -> bool:
    """Whether a job makes progress, rather than ends. One that does neither fails the test."""
    try:
        await_progress(job, 3, timeout)
    except Failure:
        if job.status is None:
            raise
    return job.status is None


def await_io(host: Guest, disk: str, requests: int = 256) -> None:
    """Waits until a disk has completed so many more reads and writes."""
    stat = f"read -ra stat </sys/block/{disk.removeprefix('/dev/')}/stat"
    host.run(
        f"{stat} && goal=$((stat[0] + stat[4] + {requests})) && "
        f"until {stat} && ((stat[0] + stat[4] > goal)); do sleep 0.1; done"
    )


def await_controller(host: Guest, state: str) -> None:
    wait_until(host, f"[ $(<{CONTROLLER}/state) = {state} ]")


@contextlib.contextmanager
def link_down(vm: Guest) -> Iterator[None]:
    vm.model("link down")
    yield
    vm.model("link up")


def subsystem(number: int) -> str:
    return f"demo{number or ''}"


def export_disk(target: Guest, count: int = 1) -> None:
    """Exports a RAM disk as docs/consumers.md does, but to any host: `Ledger` gives no name.

    `count` subsystems share the disk. The export is never removed, because lockdep can report a
    lock order of nvmet's when a port is removed.
    """
    target.run(
        f"""set -e
        modprobe brd rd_nr=1 rd_size=65536 && modprobe nvmet-rdma && cd /sys/kernel/config/nvmet
        [ ! -d ports/1 ] || exit 0
        mkdir ports/1 && cd ports/1
        echo rdma >addr_trtype; echo ipv4 >addr_adrfam; echo 0.0.0.0 >addr_traddr
        echo 4420 >addr_trsvcid
        for name in {" ".join(map(subsystem, range(count)))}; do
            each=../../subsystems/$name
            mkdir $each $each/namespaces/1
            echo 1 >$each/attr_allow_any_host
            echo /dev/ram0 >$each/namespaces/1/device_path
            echo 1 >$each/namespaces/1/enable
            ln -s $each subsystems/
        done"""
    )


class Writes:
    """Verified I/O to one part of a disk or file. It records each write that completed."""

    def __init__(self, host: Guest, disk: str, part: int = 0) -> None:
        self.host, self.disk, self.counts = host, disk, ""
        self.command = f"ledger {disk} {part}"

    def start(self) -> None:
        self.job = self.host.start(f"exec {self.command}")
        await_progress(self.job)

    def finish(self) -> None:
        """Waits for the I/O to fail."""
        (self.counts,) = re.fullmatch(r"\.+((?: \d+){5})", self.job.wait()).groups()

    def stop(self) -> None:
        assert self.job.status is None, "I/O has failed"
        self.job.kill(signal.SIGTERM)
        self.finish()

    def verify(self, disk: str | None = None) -> None:
        """`disk` is the disk's new name, if it has one."""
        self.host.run(f"{self.command.replace(self.disk, disk or self.disk)} {self.counts}")

    def stop_and_verify(self) -> None:
        self.stop()
        self.verify()


class Ledger(Writes):
    """NVMe I/O from `host` to the disk of `target`.

    `number` is that of the subsystem, and of the controller that the host makes for it.
    """

    def __init__(self, host: Guest, target: Guest, number: int = 0) -> None:
        super().__init__(host, f"/dev/nvme{number}n1", host.machine.number + number)
        self.target, self.number = target, number
        self.controller = f"/sys/class/nvme/nvme{number}"
        # ib_core removes its newest client first, and a host whose target has gone waits for its
        # I/O. Modules stay loaded in a shared VM, so every test must load the target's first.
        modules = "nvmet-rdma nvme-rdma" if host is target else "nvme-rdma"
        host.run(f"[ -d /sys/module/nvme_rdma ] || modprobe -a {modules}")

    def start_connecting(self) -> Job:
        options = "nr_io_queues=1,queue_size=16,reconnect_delay=1,keep_alive_tmo=15"
        address = f"transport=rdma,traddr={self.target.address},nqn={subsystem(self.number)}"
        return self.host.start(
            f"echo {address},{options} >/dev/nvme-fabrics && "
            f"until [ -b {self.disk} ]; do sleep 0.1; done"
        )

    def connect(self) -> None:
        self.start_connecting().wait()

    def has_controller(self) -> bool:
        return self.host.run(f"[ ! -e {self.controller} ] || echo yes") != ""

    def disconnect(self) -> None:
        self.host.run(f"echo 1 >{self.controller}/delete_controller")
