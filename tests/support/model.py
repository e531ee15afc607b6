# SPDX-License-Identifier: GPL-2.0
"""Control commands of the device model that several tests use. docs/model.md lists them all."""

import contextlib
import struct
from collections.abc import Iterator

from lab.guest import Guest
from support.hardware import Event

# These set the time that mana.ko waits for a firmware reply. A new probe restores the default.
SHORT_TIMEOUT, DEFAULT_TIMEOUT = "timeout 20", "timeout 30000"


def event(eq: int, kind: Event, queue: int) -> str:
    """The command that writes an event for a CQ or QP to an EQ."""
    return f"event {eq} {kind} {struct.pack('<I', queue).hex()}"


def eq_of(vm: Guest, cq: int) -> int:
    (eq,) = (each["eq"] for each in vm.model("cqs")["cqs"] if each["id"] == cq)
    return eq


def overrun(vm: Guest, cq: int) -> None:
    """Overwrites an unread CQE. A running guest could poll the CQEs as fast as they come."""
    (entries,) = (each["entries"] for each in vm.model("cqs")["cqs"] if each["id"] == cq)
    with vm.machine.paused():
        vm.model(f"cqe {cq} 0 rq 00 {entries + 1}")


def gsi_qps(vm: Guest) -> list[dict]:
    return [qp for qp in vm.model("qps")["qps"] if qp["type"] == "GSI"]


def has_working_gsi_qp(vm: Guest) -> bool:
    """Whether a GSI QP is ready to send, and has receives posted."""
    return any(qp["state"] == "RTS" and qp["rq_tail"] for qp in gsi_qps(vm))


@contextlib.contextmanager
def tolerated(vm: Guest) -> Iterator[list[str]]:
    """Protocol violations inside the block do not fail the test. The list has them afterwards."""
    known, found = len(vm.model("violations")["tolerated"]), []
    vm.model("tolerate on")
    yield found
    vm.model("tolerate off")
    found += vm.model("violations")["tolerated"][known:]
