# SPDX-License-Identifier: GPL-2.0
"""Looking at a shared VM, and changing it for the length of a test."""

import contextlib
import time
from collections.abc import Callable, Iterator

from lab.guest import Guest
from uverbs import Process


def until(condition: Callable[[], object], seconds: float = 30) -> None:
    """Waits for what the kernel does from a work queue."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.05)


def objects(vm: Guest) -> dict[str, int]:
    return vm.model("objects")["rdma"]


def commands(vm: Guest) -> list[str]:
    """The names of the firmware commands since the last look at the trace."""
    return [entry["name"] for entry in vm.model("trace")["trace"]]


def model_qp(vm: Guest, number: int) -> dict:
    (qp,) = (qp for qp in vm.model("qps")["qps"] if qp["qpn"] == number)
    return qp


def pinned_pages(vm: Guest) -> int:
    acquired, released = vm.run(
        "echo >/proc/sys/vm/stat_refresh; "
        'while read -r name count; do [[ $name != nr_foll_pin_* ]] || echo "$count"; '
        "done </proc/vmstat"
    ).split()
    return int(acquired) - int(released)


class KernelLog:
    """What the kernel has logged since this was made."""

    def __init__(self, vm: Guest) -> None:
        self.vm, self.mark = vm, f"log from {time.monotonic_ns()}"
        vm.run(f"echo '<7>{self.mark}' >/dev/kmsg")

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
    """A program can have a port only while its link is down."""
    vm.run("ip link set eth0 down")
    yield
    vm.run("ip link set eth0 up")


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
def firmware_without(vm: Guest, *bits: int) -> Iterator[None]:
    features = vm.model("settings")["features"] & ~sum(1 << bit for bit in bits)
    with settings(vm, features=features):
        reload_driver(vm)
        yield
    reload_driver(vm)


def restore_addresses(vm: Guest) -> None:
    """Makes eth0 what scripts/guest/init made it."""
    vm.run(
        "cd /proc/sys/net/ipv6/conf/eth0 && echo 0 >accept_dad && echo 1 >keep_addr_on_down && "
        f"ip -batch - <<<$'link set eth0 up\\naddress replace {vm.address}/24 dev eth0\\n"
        f"address replace {vm.address6}/64 dev eth0'"
    )
    await_gids(vm)


def reprobe(vm: Guest) -> None:
    """Has mana.ko let go of the function and take it again. The device forgets all objects."""
    vm.run(
        "cd /sys/bus/pci/drivers/mana && function=$(echo 0000:*) && "
        "echo $function >unbind && echo $function >bind"
    )
    vm.model("fault clear")
    restore_addresses(vm)
