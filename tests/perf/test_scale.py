# SPDX-License-Identifier: GPL-2.0
"""The cost of an object stays flat with ten times as many. CPU time is counted in instructions."""

import pytest

from lab.consumers import measure
from support.state import opened
from support.uverbs import PAGE
from support.vms import COUNTING
from support.work import check_write, connect


def slab_bytes(vm) -> int:
    """Counts objects, because new ones may fill slabs that an earlier run left half empty.

    The counts are exact once RCU has freed what it holds and the caches have shrunk.
    """
    caches = vm.run(
        "echo 1 >/sys/module/rcutree/parameters/do_rcu_barrier && "
        "for cache in /sys/kernel/slab/*; do echo 1 >$cache/shrink; done && cat /proc/slabinfo"
    )
    return sum(int(row[1]) * int(row[3]) for row in map(str.split, caches.splitlines()[2:]))


def for_program(vm, count: int) -> dict[str, int]:
    """As many QPs and CQs, and five times as many MRs."""

    def clock() -> int:
        return process.call("cpu_time").ns

    with opened(vm) as process:
        pd, address, qps = process.pd(), process.map(PAGE), []
        memory, start = slab_bytes(vm), clock()
        for _ in range(count):
            qps.append(process.rc_qp(pd, process.cq()))
            for _ in range(5):
                process.mr(pd, PAGE, address)
        figures = {"create_ns": clock() - start, "bytes": slab_bytes(vm) - memory}
        check_write(process, pd, connect(process, qps[0], qps[-1])[0])
        start = clock()
    return figures | {"destroy_ns": clock() - start}


def for_kernel(vm, count: int) -> dict[str, int]:
    return measure(vm, f"rc_many_objects={count}", timeout=900)


@pytest.mark.stress
@pytest.mark.parametrize("count", [10, 200])
@pytest.mark.parametrize("load", [for_program, for_kernel])
def test_cost_for_each_object_is_flat(boot, load, count, record_property):
    (vm,) = boot("rust", **COUNTING)
    # A reply that comes before its caller sleeps saves a fifth of a destroy's instructions, and the
    # host's scheduler would decide that. With late replies, each command sleeps in both runs.
    vm.model("fault any 1+ late 2")
    usual, tenfold = load(vm, count), load(vm, 10 * count)
    vm.model("fault clear")
    record_property("each", {it: (usual[it] // count, tenfold[it] // count // 10) for it in usual})
    # The rest of the system's allocations hide the memory of a few objects.
    for name in usual.keys() - (["bytes"] if count < 200 else []):
        assert 0 < tenfold[name] <= 10 * usual[name] * 1.25, name
