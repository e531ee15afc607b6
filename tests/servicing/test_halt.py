# SPDX-License-Identifier: GPL-2.0
"""Firmware does not stop a QP. The driver ends DMA by itself, and the function is reset."""

import time

import pytest

from lab.consumers import pass_cases
from support.load import Ledger, await_controller, export_disk
from support.state import (
    KernelLog,
    await_gids,
    await_reset,
    is_resetting,
    objects,
    restore_addresses,
    settings,
    shell,
    until,
)
from support.traffic import rping
from support.uverbs import Process

pytestmark = pytest.mark.stress


def check_recovery(vm) -> None:
    await_reset(vm)
    assert shell(vm).read("/sys/class/net/eth0/carrier").strip() == "1"
    await_gids(vm)
    rping(vm, vm)


@pytest.mark.parametrize("everything", [1, 0], ids=["dead", "answers-queries"])
def test_no_buffer_is_written_after_its_flush(boot, everything):
    vm, peer = boot("rust", "none", fresh=True, rdma_core="latest")
    # Ethernet is busy, so a frame that the halt strands would hold the reset up for two minutes.
    vm.start(f"exec ping -q -i 0.01 {peer.address}")
    vm.model("timeout 300")
    pass_cases(vm, f"rc_flush_without_firmware={everything}")
    vm.model("fault clear")
    start = time.monotonic()
    check_recovery(vm)
    assert time.monotonic() - start < 60
    peer.run(f"ping -c 1 -w 10 {vm.address}")


def test_dma_ends_before_the_flush_of_a_reset(boot):
    """The device runs on after its request for a reset, which is no fence."""
    (vm,) = boot("rust", fresh=True, rdma_core="latest")
    export_disk(vm)
    ledger = Ledger(vm, vm)
    ledger.connect()
    with settings(vm, dma_after_reset_request=1):
        vm.model("service reset")
        await_controller(vm, "connecting")
        assert is_resetting(vm)
        check_recovery(vm)
    await_controller(vm, "live")


def test_unload_waits_until_dma_may_resume(boot):
    (vm,) = boot("rust", fresh=True, rdma_core="latest")
    log = KernelLog(vm)
    vm.model("timeout 300")
    vm.model("fault any 1+ drop")
    unload = vm.start("rmmod mana_rdma")
    until(lambda: is_resetting(vm))
    vm.model("fault clear")
    unload.wait()
    await_reset(vm)
    assert "rescanning" not in log.read()
    vm.use("rust")
    check_recovery(vm)


@pytest.mark.parametrize("fault", ["any 1+ drop", "DESTROY_MR 1+ late 1000"])
def test_pci_removal_ends_in_time(boot, fault, record_property):
    """Hyper-V waits 60 s. mana.ko has its default timeout of 30 s."""
    (vm,) = boot("rust", fresh=True)
    process = Process(vm).open()
    pd = process.pd()
    for _ in range(70):
        process.mr(pd)
    vm.model(f"fault {fault}")
    start = time.monotonic()
    vm.run("echo 1 >/sys/class/net/eth0/device/remove", timeout=45)
    record_property("seconds", time.monotonic() - start)
    assert vm.model("objects")["rdma_total"] == 0


def test_mana_ko_that_has_stopped_its_poll(boot):
    """A poll that times out during a reset is the last one. So no reset follows the next halt."""
    (vm,) = boot("rust", fresh=True, rdma_core="latest")
    log = KernelLog(vm)
    vm.model("service reset")
    until(lambda: not vm.model("function")["channel"])
    vm.model("fault QUERY_GF_STAT 1 drop")
    vm.model("fault CREATE_ADAPTER 1 late 3000")
    await_reset(vm)
    assert "Already in service" in log.read()

    await_gids(vm)
    vm.model("timeout 300")
    pass_cases(vm, "rc_flush_without_firmware=1")
    vm.model("fault clear")
    until(lambda: not is_resetting(vm) and objects(vm)["qp"], seconds=90)
    assert "probing it again" in log.read()
    restore_addresses(vm)
    await_gids(vm)
    rping(vm, vm)
