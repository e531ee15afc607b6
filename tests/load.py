# SPDX-License-Identifier: GPL-2.0
"""Checked traffic that goes on while a test breaks things."""

import contextlib
import re
import signal
from collections.abc import Iterator

from lab.agent import Job
from lab.consumers import NVME_DISK, wait_until
from lab.guest import Guest

CONTROLLER = "/sys/class/nvme/nvme0"


def await_progress(job: Job, dots: int = 1) -> None:
    """`ledger` and `churn` print dots."""
    job.expect(rf"\A\.{{{len(job.output) + dots}}}")


def await_controller(host: Guest, state: str) -> None:
    wait_until(host, f"[ $(<{CONTROLLER}/state) = {state} ]")


@contextlib.contextmanager
def link_down(vm: Guest) -> Iterator[None]:
    vm.model("link down")
    yield
    vm.model("link up")


def export_disk(target: Guest) -> None:
    """As the manual does it, but on the wildcard address, whose listener outlives a device.

    The disk stays: lockdep can object when nvmet withdraws a port.
    """
    target.run(
        """set -e
        modprobe brd rd_nr=1 rd_size=65536 && modprobe nvmet-rdma && cd /sys/kernel/config/nvmet
        [ ! -d ports/1 ] || exit 0
        mkdir subsystems/demo subsystems/demo/namespaces/1 ports/1
        echo 1 >subsystems/demo/attr_allow_any_host
        echo /dev/ram0 >subsystems/demo/namespaces/1/device_path
        echo 1 >subsystems/demo/namespaces/1/enable
        cd ports/1
        echo rdma >addr_trtype; echo ipv4 >addr_adrfam; echo 0.0.0.0 >addr_traddr
        echo 4420 >addr_trsvcid
        ln -s ../../subsystems/demo subsystems/"""
    )


class Ledger:
    """NVMe I/O from `host` to the disk of `target`, which remembers what was acknowledged."""

    def __init__(self, host: Guest, target: Guest) -> None:
        self.host, self.target, self.counts = host, target, ""
        host.run("modprobe nvme-rdma")

    def connect(self) -> None:
        options = "nqn=demo,nr_io_queues=1,queue_size=16,reconnect_delay=1,keep_alive_tmo=15"
        self.host.run(
            f"echo transport=rdma,traddr={self.target.address},{options} >/dev/nvme-fabrics && "
            f"until [ -b {NVME_DISK} ]; do sleep 0.1; done"
        )

    def has_controller(self) -> bool:
        return self.host.run(f"[ ! -e {CONTROLLER} ] || echo yes") != ""

    def start(self) -> None:
        self.job = self.host.start(f"exec ledger {NVME_DISK} {self.host.machine.number}")
        await_progress(self.job)

    def finish(self) -> None:
        """Waits for the I/O to fail."""
        (self.counts,) = re.fullmatch(r"\.+((?: \d+){5})", self.job.wait()).groups()

    def stop(self) -> None:
        assert self.job.status is None, "I/O has failed"
        self.job.kill(signal.SIGTERM)
        self.finish()

    def verify(self) -> None:
        self.host.run(f"ledger {NVME_DISK} {self.host.machine.number} {self.counts}")

    def disconnect(self) -> None:
        self.host.run(f"echo 1 >{CONTROLLER}/delete_controller")
