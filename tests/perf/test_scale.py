# SPDX-License-Identifier: GPL-2.0
"""The cost of an object stays flat with ten times as many. CPU time is counted in instructions."""

import pytest

from lab.consumers import measure
from support.state import opened
from support.uverbs import PAGE
from support.vms import COUNTING
from support.work import check_write, connect


def for_program(vm, count: int) -> dict[str, int]:
    """As many QPs and CQs, and five times as many MRs."""

    def clock() -> int:
        return process.call("cpu_time").ns

    def slab() -> int:
        return int(process.read("/proc/meminfo").partition("SUnreclaim:")[2].split()[0]) * 1024

    with opened(vm) as process:
        pd, address, qps = process.pd(), process.map(PAGE), []
        start, memory = clock(), slab()
        for _ in range(count):
            qps.append(process.rc_qp(pd, process.cq()))
            for _ in range(5):
                process.mr(pd, PAGE, address)
        figures = {"create_ns": clock() - start, "bytes": slab() - memory}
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
    # The allocators' caches hide the memory of a few objects.
    for name in usual.keys() - (["bytes"] if count < 200 else []):
        assert 0 < tenfold[name] <= 10 * usual[name] * 1.25, name
