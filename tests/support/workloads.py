# SPDX-License-Identifier: GPL-2.0
"""Workloads that cover the control path. Each destroys what it created, or raises `OSError`."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from lab.consumers import measure
from support.objects import ON_ETHERNET, ON_RDMA, live
from support.state import await_gids, ethernet_down
from support.uverbs import Process

CASES = "/sys/kernel/debug/verbs_test"
DRIVER = "/sys/bus/auxiliary/drivers/mana_rdma.mana_rdma"
DEVICES = {"eth": "mana.eth.0", "rdma": "mana.rdma.1"}


def _kernel(process: Process, kind: str, nth: int = 0) -> None:
    process.write(f"{CASES}/run", f"mana_0 {kind}_life {nth}")


def _counters(process: Process) -> None:
    for directory, name in (("", "sent_cnps"), ("/ports/1", "tx_bytes")):
        # ib_core would otherwise cache the counters for 10 ms.
        process.write(f"/sys/class/infiniband/mana_0{directory}/hw_counters/lifespan", 0)
        process.read(f"/sys/class/infiniband/mana_0{directory}/hw_counters/{name}")


def bind(process: Process, device: str, verb: str = "bind", **more) -> None:
    process.write(f"{DRIVER}/{verb}", device, **more)


def _probe(process: Process, device: str) -> None:
    bind(process, device)
    bind(process, device, "unbind")


KERNEL = ["kernel_rc", "kernel_ud"]
PROBES = ["probe_rdma", "probe_eth"]
GROUPS = {
    # The debug kernel has no transparent huge pages, and the commands are those of any other MR.
    "rdma": [kind for kind in ON_RDMA if kind != "huge_mr"],
    "ethernet": [*ON_ETHERNET],
    "kernel": KERNEL,
    "probes": PROBES,
}


@contextlib.contextmanager
def prepared(process: Process, name: str) -> Iterator[Callable]:
    """Makes the VM ready for a workload, and gives the function that runs it."""
    vm, (family, _, kind) = process.vm, name.partition("_")
    if name in ON_ETHERNET:
        with ethernet_down(vm):
            yield partial(live, process, name)
        await_gids(vm)
    elif name in ON_RDMA:
        yield partial(live, process, name)
    elif name == "counters":
        yield partial(_counters, process)
    elif family == "kernel":
        measure(vm, f"{kind}_life")
        yield partial(_kernel, process, kind)
    else:
        device = DEVICES[kind]
        bind(process, device, "unbind")
        yield partial(_probe, process, device)
        with contextlib.suppress(OSError):
            # If a fault leaked firmware's adapter object, this fails until mana.ko probes again.
            bind(process, device)
