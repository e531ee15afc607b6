# SPDX-License-Identifier: GPL-2.0
"""The ways to remove the RDMA device and to add it again."""

import contextlib
from collections.abc import Iterator

from lab.guest import Guest
from support.state import objects, restore_addresses, shell, until
from support.workloads import DEVICES, bind


def suspend(vm: Guest) -> Iterator[None]:
    vm.model("service suspend")
    until(lambda: vm.model("objects")["rdma_total"] == 0, seconds=90)
    yield
    vm.model("service resume")


def forget(vm: Guest) -> Iterator[None]:
    """A suspend during which the device writes no more CQEs, and refuses SET_QP_STATE."""
    vm.model("stall")
    vm.model("fault SET_QP_STATE 1+ refuse")
    with WAYS["suspend"](vm):
        vm.model("fault clear")
        vm.model("resume")
        yield


def reset(vm: Guest) -> Iterator[None]:
    """Shortens the timeout: a command in flight holds mana.ko's channel for it, by default 30 s."""
    vm.model("timeout 2000")
    vm.model("service reset")
    until(lambda: not objects(vm)["adapter"], seconds=90)
    yield


def unbind(vm: Guest) -> Iterator[None]:
    bind(shell(vm), DEVICES["rdma"], "unbind")
    yield
    bind(shell(vm), DEVICES["rdma"])


def remove(vm: Guest) -> Iterator[None]:
    shell(vm).write("/sys/class/net/eth0/device/remove", 1)
    yield
    shell(vm).write("/sys/bus/pci/rescan", 1)
    restore_addresses(vm)


def rmmod(vm: Guest) -> Iterator[None]:
    vm.run("rmmod mana_rdma")
    yield
    vm.run("insmod /run/modules/mana_rdma.ko")


# Each context manager removes the device on entry, and lets it come back on exit.
WAYS = {
    way.__name__: contextlib.contextmanager(way)
    for way in (suspend, forget, reset, unbind, remove, rmmod)
}
