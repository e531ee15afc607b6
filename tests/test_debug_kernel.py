# SPDX-License-Identifier: GPL-2.0
"""The driver under KASAN, lockdep, kCFI, the DMA API's checks and kmemleak."""

import itertools

import pytest

from traffic import PROGRAMS

# A run takes a quarter of a minute on this kernel, so `make test` has a sample: an interrupt-driven
# program, rdma_cm with READ and WRITE, and both rdma-cores.
SAMPLE = [("stable", "pingpong_events"), ("latest", "rping")]
RUNS = [
    pytest.param(*run, marks=[] if run in SAMPLE else [pytest.mark.stress])
    for run in itertools.product(["stable", "latest"], PROGRAMS)
]


@pytest.mark.parametrize(("rdma_core", "program"), RUNS)
def test_traffic(boot, rdma_core, program):
    PROGRAMS[program](*boot("rust", "rust", kernel="debug", rdma_core=rdma_core))


@pytest.mark.stress
def test_loads_and_unloads_leave_nothing(boot):
    """It shares its VMs with the traffic above, so it also finds what that leaked."""
    first, second = boot("rust", "rust", kernel="debug")
    first.use("none")
    second.use("none")
    for _ in range(20):
        first.run("insmod /run/modules/mana_rdma.ko")
        assert first.model("objects")["rdma"]["qp"] == 1
        first.run("rmmod mana_rdma")
        assert first.model("objects")["rdma_total"] == 0
    assert second.model("objects")["rdma_total"] == 0
    scans = [vm.start("kmemleak") for vm in (first, second)]
    assert [scan.wait(600) for scan in scans] == ["", ""]
