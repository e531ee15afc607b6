# SPDX-License-Identifier: GPL-2.0
"""Reads the state of a shared VM, and changes it for the length of a test."""

import contextlib
import time
from collections.abc import Callable, Iterator

from lab.guest import Guest
from support.hardware import Feature
from support.uverbs import Process


def until(condition: Callable[[], object], seconds: float = 30) -> None:
    """Polls `condition`, for a change that the kernel makes asynchronously."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.05)


_shells: dict[Guest, Process] = {}


def shell(vm: Guest) -> Process:
    """One process that reads and writes the VM's files. Starting a program can take a second."""
    if vm not in _shells or _shells[vm].job.status is not None:
        _shells[vm] = Process(vm)
    return _shells[vm]


def objects(vm: Guest) -> dict[str, int]:
    return vm.model("objects")["rdma"]


def commands(vm: Guest) -> list[str]:
    """The names of the firmware commands since the trace was last read."""
    return [entry["name"] for entry in vm.model("trace")["trace"]]


def model_qp(vm: Guest, number: int) -> dict:
    (qp,) = (qp for qp in vm.model("qps")["qps"] if qp["qpn"] == number)
    return qp


def driver_counter(vm: Guest, name: str, device: str = "mana_0") -> int:
    directory = f"/sys/class/infiniband/{device}/hw_counters"
    # ib_core caches the counters for 10 ms.
    time.sleep(0.02)
    return int(shell(vm).read(f"{directory}/{name}"))


def pinned_pages(vm: Guest) -> int:
    shell(vm).write("/proc/sys/vm/stat_refresh", 1)
    counts = dict(line.split() for line in shell(vm).read("/proc/vmstat").splitlines())
    return int(counts["nr_foll_pin_acquired"]) - int(counts["nr_foll_pin_released"])


class KernelLog:
    """What the kernel has logged since this was made."""

    def __init__(self, vm: Guest) -> None:
        self.vm, self.mark = vm, f"log from {time.monotonic_ns()}"
        shell(vm).write("/dev/kmsg", f"<7>{self.mark}\n")

    def read(self) -> str:
        _, mark, news = self.vm.run("dmesg --notime").partition(self.mark)
        assert mark, "the kernel's log has overflowed"
        return news


@contextlib.contextmanager
def opened(vm: Guest, device: str = "mana_0") -> Iterator[Process]:
    """A process with the device open. Closing it must leave nothing behind in the model."""
    before = vm.model("objects")
    process = Process(vm).open(device)
    yield process
    process.close()
    assert vm.model("objects") == before


def await_gids(vm: Guest) -> None:
    vm.gid_index()
    vm.gid_index(ipv6=True)


@contextlib.contextmanager
def ethernet_down(vm: Guest) -> Iterator[None]:
    """Takes eth0 down. A raw packet QP can use a port only while the port's netdev is down."""
    shell(vm).call("link", up=0)
    yield
    shell(vm).call("link", up=1)


@contextlib.contextmanager
def settings(vm: Guest, **values: int) -> Iterator[None]:
    defaults = vm.model("settings")
    for name, value in values.items():
        vm.model(f"set {name} {value}")
    yield
    for name in values:
        vm.model(f"set {name} {int(defaults[name])}")


def reload_driver(vm: Guest) -> None:
    vm.run("use-driver rust")
    await_gids(vm)


@contextlib.contextmanager
def firmware_without(vm: Guest, *bits: Feature) -> Iterator[None]:
    features = vm.model("settings")["features"] & ~sum(1 << bit for bit in bits)
    with settings(vm, features=features):
        reload_driver(vm)
        yield
    reload_driver(vm)


def restore_addresses(vm: Guest) -> None:
    """Makes eth0 what scripts/guest/init made it."""
    shell(vm).write("/proc/sys/net/ipv6/conf/eth0/accept_dad", 0)
    shell(vm).write("/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down", 1)
    shell(vm).call("link", up=1, host=vm.machine.number)


def is_resetting(vm: Guest) -> bool:
    """Whether the driver has halted the PCI function, or mana.ko has torn it down."""
    return not all(vm.model("function").values())


def await_reset(vm: Guest) -> None:
    """Waits for the end of a reset that is under way."""

    def has_ended() -> bool:
        return vm.run("dmesg | grep 'MANA reset cycle' | tail -n 1").endswith("completed\n")

    until(lambda: not is_resetting(vm) and has_ended(), seconds=120)


def reprobe(vm: Guest) -> None:
    """Unbinds mana.ko from the PCI function and binds it again. Firmware drops all objects."""
    if is_resetting(vm):
        # mana.ko does not exclude an unbind from its reset.
        await_reset(vm)
    identity = shell(vm).read("/sys/class/net/eth0/device/uevent")
    function = identity.partition("PCI_SLOT_NAME=")[2].split()[0]
    shell(vm).call("link", up=0)
    for verb in ("unbind", "bind"):
        shell(vm).write(f"/sys/bus/pci/drivers/mana/{verb}", function)
    vm.model("fault clear")
    restore_addresses(vm)
    await_gids(vm)
