# SPDX-License-Identifier: GPL-2.0
"""Objects and devices go while they are in use."""

import errno
import struct

import pytest

from state import KernelLog, await_gids, objects, opened, pinned_pages, settings, until
from uverbs import DEVICE_FATAL, PAGE, Process, refused
from work import SQ_DOORBELL, check_write, rc_pair

KERNELS = ["stock", pytest.param("debug", marks=pytest.mark.stress)]
COMPLETION_EVENT, QP_FATAL_EVENT = 3, 176


def has_device(vm) -> bool:
    return vm.run("[ -e /sys/class/infiniband/mana_0 ]; echo $?") == "0\n"


def check_device(vm) -> None:
    until(lambda: has_device(vm))
    await_gids(vm)
    with opened(vm) as process:
        pd = process.pd()
        check_write(process, pd, rc_pair(process, pd)[0])


def await_fatal_event(process) -> None:
    while process.event()[0] != DEVICE_FATAL:
        pass


@pytest.mark.parametrize(
    ("kernel", "rounds"), [("debug", 10), pytest.param("debug", 300, marks=pytest.mark.stress)]
)
def test_destroy_under_events(boot, kernel, rounds):
    """The process changes CPUs, so that half of the interrupts come on the other one."""
    (vm,) = boot("rust", kernel=kernel)
    errors = min(eq["id"] for eq in vm.model("eqs")["eqs"] if eq["rdma"])

    def destroy_under(event: str, command: str, **handle) -> None:
        answered = len(process.job.output)
        process.send(command, **handle)
        # An EQ must not be overrun.
        for _ in range(200):
            vm.model(event)
            if len(process.job.output) > answered:
                break
        process.answer()
        vm.model(event)

    with settings(vm, reuse_ids=1, event_after_destroy=1), opened(vm) as process:
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        for turn in range(rounds):
            process.call("run_on", cpu=turn % 2)
            cq = process.cq(comp_channel=channel, user_handle=turn)
            qp = process.rc_qp(pd, cq, user_handle=turn)
            (eq,) = (each["eq"] for each in vm.model("cqs")["cqs"] if each["id"] == cq.id)
            completion = f"event {eq} {COMPLETION_EVENT} {struct.pack('<I', cq.id).hex()}"
            fatal = f"event {errors} {QP_FATAL_EVENT} {struct.pack('<I', qp.qpn).hex()}"
            for event, fd in ((completion, channel), (fatal, None)):
                vm.model(event)
                assert process.event(fd)[1] == turn
            destroy_under(fatal, "destroy_qp", qp_handle=qp.handle)
            destroy_under(completion, "destroy_cq", cq_handle=cq.handle)
            for fd in (channel, None):
                with refused(errno.ETIMEDOUT):
                    process.event(fd, ms=10)


@pytest.mark.parametrize("kernel", KERNELS)
def test_unbind_under_doorbells(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    before, pinned, process = vm.model("objects"), pinned_pages(vm), Process(vm).open()
    pd = process.pd()
    qp, _ = rc_pair(process, pd)
    check_write(process, pd, qp)

    # The kernel destroys a process's queues before it takes the doorbell page away.
    vm.model("tolerate on")
    known, rung = len(vm.model("violations")["tolerated"]), vm.model("counters")["doorbells"]
    doorbell = {"address": process.doorbells + SQ_DOORBELL, "value": qp.sq.tail << 32 | qp.sq.id}
    process.send("store", **doorbell, repeat=1)
    until(lambda: vm.model("counters")["doorbells"] > rung + 10)
    driver = "cd /sys/bus/auxiliary/drivers/mana_rdma*"
    device = vm.run(f"{driver} && device=$(echo mana.rdma.*) && tee unbind <<<$device", timeout=30)
    assert (vm.model("objects")["rdma_total"], pinned_pages(vm)) == (0, pinned)
    assert all("doorbell" in text for text in vm.model("violations")["tolerated"][known:])
    vm.model("tolerate off")

    process.send("store", **doorbell)
    process.answer()
    process.answer()
    await_fatal_event(process)
    with refused(errno.EIO):
        process.pd()
    vm.run(f"{driver} && echo {device.strip()} >bind")
    process.close()
    check_device(vm)
    assert vm.model("objects") == before


@pytest.mark.parametrize("kernel", KERNELS)
def test_servicing_while_connecting(boot, kernel):
    """The stalled device completes no send of the GSI QP, whether posted before or meanwhile."""
    (vm,) = boot("rust", kernel=kernel)
    before = vm.model("objects")

    def posted() -> int:
        return sum(qp["sq_tail"] for qp in vm.model("qps")["qps"] if qp["type"] == "GSI")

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


@pytest.mark.parametrize("kernel", KERNELS)
def test_reset_with_live_regions(boot, kernel):
    """The pages stay pinned through the ten seconds that mana.ko waits before it starts again."""
    (vm,) = boot("rust", kernel=kernel)
    log, before, pinned = KernelLog(vm), vm.model("objects"), pinned_pages(vm)
    with settings(vm, dma_after_reset_request=1):
        process = Process(vm).open()
        process.mr(process.pd(), 100 * PAGE)
        vm.model("service reset")
        await_fatal_event(process)
        process.close()
        assert pinned_pages(vm) == pinned + 100
        until(lambda: vm.model("objects") == before, seconds=90)
    check_device(vm)
    assert pinned_pages(vm) == pinned
    assert "objects from quarantine" in log.read()
