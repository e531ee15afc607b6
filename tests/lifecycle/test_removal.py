# SPDX-License-Identifier: GPL-2.0
"""Device removal at chosen moments. servicing/ removes the device under load."""

import errno
import re
import time

import pytest

from support.audit import Audit
from support.load import Ledger, await_controller, export_disk
from support.model import DEFAULT_TIMEOUT, gsi_qps, tolerated
from support.outages import WAYS
from support.state import (
    KernelLog,
    await_gids,
    objects,
    opened,
    pinned_pages,
    settings,
    shell,
    until,
)
from support.uverbs import DEVICE_FATAL, PAGE, Process, refused
from support.vms import KERNELS, STRICT
from support.work import SQ_DOORBELL, check_write, rc_pair
from support.workloads import DEVICES, DRIVER, bind


def check_device(vm) -> None:
    await_gids(vm)
    with opened(vm) as process:
        pd = process.pd()
        check_write(process, pd, rc_pair(process, pd)[0])


@pytest.mark.parametrize("kernel", KERNELS)
def test_unbind_under_doorbells(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    before, pinned, process = vm.model("objects"), pinned_pages(vm), Process(vm).open()
    pd = process.pd()
    qp, _ = rc_pair(process, pd)
    check_write(process, pd, qp)

    # ib_uverbs destroys a process's queues before it unmaps the doorbell page.
    doorbell = {"address": process.doorbells + SQ_DOORBELL, "value": qp.sq.tail << 32 | qp.sq.id}
    with tolerated(vm) as violations:
        rung = vm.model("counters")["doorbells"]
        process.send("store", **doorbell, repeat=1)
        until(lambda: vm.model("counters")["doorbells"] > rung + 10)
        bind(shell(vm), DEVICES["rdma"], "unbind")
        assert (vm.model("objects")["rdma_total"], pinned_pages(vm)) == (0, pinned)
    assert all("doorbell" in text for text in violations)

    process.send("store", **doorbell)
    process.answer()
    process.answer()
    process.await_event(DEVICE_FATAL)
    with refused(errno.EIO):
        process.pd()
    bind(shell(vm), DEVICES["rdma"])
    process.close()
    check_device(vm)
    assert vm.model("objects") == before


@pytest.mark.parametrize("kernel", KERNELS)
def test_servicing_while_connecting(boot, kernel):
    """The stalled device completes no send of the GSI QP, whether posted before or meanwhile."""
    (vm,) = boot("rust", kernel=kernel)
    before = vm.model("objects")

    def posted() -> int:
        return sum(qp["sq_tail"] for qp in gsi_qps(vm))

    vm.model("stall")
    start = posted()
    clients = vm.start(f"while :; do timeout 3 rping -c -a {vm.address} -C 1 & sleep 0.7; done")
    until(lambda: posted() > start)
    start = posted()
    until(lambda: posted() > start)
    vm.model("service suspend")
    until(lambda: not objects(vm)["adapter"])
    clients.kill()
    clients.wait(check=False)
    until(lambda: vm.model("objects")["rdma_total"] == 0)

    vm.model("resume")
    vm.model("service resume")
    check_device(vm)
    assert vm.model("objects") == before


def test_a_serviced_target_disconnects_its_host(boot):
    """The target ignores flushed receives. It disconnects only when ib_core removes the device."""
    host, target = boot("rust", "rust", fresh=True)
    export_disk(target)
    log, ledger = KernelLog(host), Ledger(host, target)
    ledger.connect()
    with WAYS["suspend"](target):
        await_controller(host, "connecting")
    first = re.search(r"starting error recovery|timeout|failed", log.read())
    assert first[0] == "starting error recovery", log.read()
    await_gids(target)
    ledger.disconnect()


@pytest.mark.parametrize("kernel", KERNELS)
def test_reset_with_live_regions(boot, kernel):
    """The pages stay pinned through the ten seconds that mana.ko waits before it starts again."""
    (vm,) = boot("rust", kernel=kernel)
    log, before, pinned = KernelLog(vm), vm.model("objects"), pinned_pages(vm)
    with settings(vm, dma_after_reset_request=1):
        process = Process(vm).open()
        process.mr(process.pd(), 100 * PAGE)
        vm.model("service reset")
        process.await_event(DEVICE_FATAL)
        process.close()
        assert pinned_pages(vm) == pinned + 100
        until(lambda: vm.model("objects") == before, seconds=90)
    check_device(vm)
    assert pinned_pages(vm) == pinned
    assert "objects from quarantine" in log.read()


@pytest.mark.stress
@pytest.mark.parametrize("where", ["device", "network"])
def test_first_nvme_connect_has_stalled(boot, where):
    """The host's CM request is never sent, or never answered, while the host holds a pooled CQ."""
    (vm,) = boot("rust", **STRICT)
    audit, ledger = Audit(vm), Ledger(vm, vm)
    export_disk(vm)
    with settings(vm, lose_percent=100 * (where == "network")):
        vm.model("stall" if where == "device" else "resume")
        connecting = ledger.start_connecting()
        until(lambda: any(qp["sq_tail"] for qp in vm.model("qps")["qps"]), seconds=60)
        vm.model("service suspend")
        until(lambda: vm.model("objects")["rdma_total"] == 0)
    connecting.wait(check=False)
    assert connecting.status != 0
    vm.model("resume")
    vm.model("service resume")
    await_gids(vm)
    assert audit.stop_and_check() == 0


@pytest.mark.stress
@pytest.mark.parametrize("device", ["works", "has-stopped"])
def test_pci_removal_between_the_handshake_and_nvmes_connect(boot, device, record_property):
    """Only NVMe's own timeout ends a Connect command that is lost. rdma_cm waits for that."""
    (vm,) = boot("rust", fresh=True)
    export_disk(vm)
    ledger, timeout = Ledger(vm, vm), 20
    vm.run(f"echo {timeout} >/sys/module/nvme_core/parameters/admin_timeout")
    ledger.connect()
    old = {qp["qpn"] for qp in vm.model("qps")["qps"]}

    def new_states() -> list[str]:
        return [qp["state"] for qp in vm.model("qps")["qps"] if qp["qpn"] not in old]

    vm.model("fault SET_QP_STATE 1+ late 200")
    vm.start(f"echo 1 >{ledger.controller}/reset_controller")
    until(lambda: new_states() == ["RTS", "RTS"])
    vm.model("stall")
    vm.model("fault clear")
    start = time.monotonic()
    removal = vm.start("echo 1 >/sys/class/net/eth0/device/remove")
    if device == "works":
        # The Connect command is held until the removal has begun.
        time.sleep(0.5)
        vm.model("resume")
    removal.wait()
    record_property("seconds", seconds := time.monotonic() - start)
    assert seconds < (timeout / 2 if device == "works" else timeout + 10)
    assert ledger.has_controller()


@pytest.mark.stress
def test_signal_does_not_shorten_the_wait_for_nvme(boot):
    (vm,) = boot("rust", **STRICT)
    audit, ledger = Audit(vm), Ledger(vm, vm)
    export_disk(vm)
    ledger.connect()
    vm.model(DEFAULT_TIMEOUT)
    vm.model("fault DESTROY_MR 1+ late 15")
    fired = vm.model("counters")["faults_fired"]
    unbind = vm.start(f"echo {DEVICES['rdma']} >{DRIVER}/unbind")
    until(lambda: vm.model("counters")["faults_fired"] > fired)
    unbind.kill()
    unbind.wait(check=False)
    until(lambda: vm.model("objects")["rdma_total"] == 0)
    vm.model("fault clear")
    assert ledger.has_controller()
    ledger.disconnect()
    assert audit.stop_and_check() == 0


@pytest.mark.stress
def test_thousand_qps_and_slow_firmware(boot, record_property):
    """Moving each QP to ERR and then to RESET would take 100 s. The destroys are not delayed."""
    (vm,) = boot("rust", fresh=True)
    vm.run("rmmod mana_rdma && insmod /run/modules/mana_rdma.ko removal_timeout=5")
    await_gids(vm)
    holder = vm.start("verbs-test mana_0 ud_hold_qps=1000")
    until(lambda: [qp["state"] for qp in vm.model("qps")["qps"]].count("INIT") == 1000, 300)
    vm.model("fault SET_QP_STATE 1+ late 50")
    start = time.monotonic()
    unbind = vm.start(f"echo {DEVICES['rdma']} >{DRIVER}/unbind")
    until(lambda: objects(vm)["qp"] <= 1000, seconds=10)
    assert time.monotonic() - start >= 5
    unbind.wait(20)
    record_property("seconds", time.monotonic() - start)
    holder.wait()
    assert vm.model("objects")["rdma_total"] == 0
