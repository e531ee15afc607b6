# SPDX-License-Identifier: GPL-2.0
"""The driver under KASAN, lockdep, kCFI, the DMA API's checks and kmemleak."""

import pytest

from support.traffic import PROGRAMS


@pytest.mark.parametrize(
    ("rdma_core", "program"), [("stable", "pingpong_events"), ("latest", "rping")]
)
def test_own_address(boot, rdma_core, program):
    """Completion events, and rdma_cm with READ and WRITE. Loopback saves a second VM's boot."""
    (vm,) = boot("rust", kernel="debug", rdma_core=rdma_core)
    PROGRAMS[program](vm, vm)


@pytest.mark.stress
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("rdma_core", ["stable", "latest"])
def test_traffic(boot, rdma_core, program):
    PROGRAMS[program](*boot("rust", "rust", kernel="debug", rdma_core=rdma_core))


@pytest.mark.stress
def test_loads_and_unloads_leave_nothing(boot):
    first, second = boot("rust", "rust", kernel="debug")
    first.use("none")
    second.use("none")
    for _ in range(20):
        first.run("insmod /run/modules/mana_rdma.ko")
        assert first.model("objects")["rdma"]["qp"] == 1
        first.run("rmmod mana_rdma")
        assert first.model("objects")["rdma_total"] == 0
    assert second.model("objects")["rdma_total"] == 0
