# SPDX-License-Identifier: GPL-2.0
"""Single firmware faults, each with its exact outcome. test_command_faults.py sweeps them all."""

import errno
import struct

import pytest

from support.hardware import BODY, MORE_PAGES, STATUS
from support.state import (
    KernelLog,
    commands,
    ethernet_down,
    objects,
    opened,
    pinned_pages,
    reprobe,
)
from support.uverbs import PAGE, Process, refused
from support.vms import KERNELS
from support.work import ACKNOWLEDGED, WRITE, filled, rc_pair, request


def patch(vm, command: str, offset: int, word: int, nth: int = 1) -> None:
    vm.model(f"fault {command} {nth} patch {offset} {struct.pack('<I', word).hex()}")


def check_rejected(vm, create, *fault) -> None:
    """`create` fails on the patched reply, and firmware is left with no more than it had."""
    before = objects(vm)
    patch(vm, *fault)
    with refused(errno.EPROTO):
        create()
    assert vm.model("fault clear") == {"pending": 0}
    assert all(count <= before[kind] for kind, count in objects(vm).items()), fault


@pytest.mark.parametrize("kernel", KERNELS)
def test_unwritable_responses(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    pinned = pinned_pages(vm)
    with opened(vm) as process:
        pd, cq, dm = process.pd(), process.cq(), process.dm(PAGE)
        second, both = Process(vm), ("core", "driver")
        second.call("open", device="mana_0")
        before = objects(vm)
        for parts, create, arguments in (
            (both, lambda **how: second.call("get_context", out=8, **how), ()),
            (both, process.pd, ()),
            (both, process.cq, ()),
            (both, process.rc_qp, (pd, cq)),
            (both, process.uc_qp, (pd, cq)),
            (["core"], process.mr, (pd,)),
            (["core"], process.mw, (pd, 1)),
            (["core"], process.dm_mr, (pd, dm, 0, PAGE)),
        ):
            for part in parts:
                with refused(errno.EFAULT):
                    create(*arguments, unwritable=part)
                assert objects(vm) == before, (create, part)
    assert pinned_pages(vm) == pinned


@pytest.mark.parametrize("kernel", KERNELS)
def test_ids_out_of_range_or_in_use(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    ethernets = next(cq["id"] for cq in vm.model("cqs")["cqs"] if not cq["rdma"])
    with opened(vm) as process:
        pd, cq = process.pd(), process.cq()
        qp = process.rc_qp(pd, cq)
        for number in (1 << 15, 1 << 24, (1 << 32) - 1, cq.id, ethernets):
            check_rejected(vm, process.cq, "CREATE_CQ", BODY + 8, number)
        for command, create, send, receive in (
            ("CREATE_RC_QP", lambda: process.rc_qp(pd, cq), 8, 24),
            ("CREATE_UC_QP", lambda: process.uc_qp(pd, cq), 8, 12),
        ):
            for offset, taken in ((send, qp.sq.id), (receive, qp.qpn)):
                for number in (0, 1 << 24, taken):
                    check_rejected(vm, create, command, BODY + offset, number)
        check_rejected(vm, lambda: process.pd(1), "CREATE_PD", BODY + 8, 1 << 16)

        with ethernet_down(vm), opened(vm, "manae_0") as raw:
            port = (raw.pd(), raw.cq())
            for offset, number in ((0, 1 << 24), (4, 1 << 15), (4, cq.id)):
                check_rejected(
                    vm, lambda: raw.raw_qp(*port), "CREATE_WQ_OBJ", BODY + offset, number
                )


@pytest.mark.parametrize("kernel", KERNELS)
def test_wrong_status_in_a_page_list(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    with opened(vm) as process:
        pd, size = process.pd(), 1100 * PAGE
        address = process.map(size)
        for length, command, status, nth in (
            (PAGE, "CREATE_DMA_REGION", MORE_PAGES, 1),
            (size, "CREATE_DMA_REGION", 0, 1),
            (size, "DMA_REGION_ADD_PAGES", 0, 1),
            (size, "DMA_REGION_ADD_PAGES", MORE_PAGES, 2),
        ):
            check_rejected(
                vm, lambda n=length: process.mr(pd, n, address, 0), command, STATUS, status, nth
            )


@pytest.mark.parametrize("kernel", KERNELS)
def test_doorbell_page_out_of_range_or_in_use(boot, kernel):
    """The patched reply hides the page that firmware allocated. Only a new probe frees it."""
    (vm,) = boot("rust", kernel=kernel)
    owner, process = Process(vm).open(), Process(vm)
    qp = owner.rc_qp(owner.pd(), owner.cq())
    pages = {each["qpn"]: each["doorbell"] for each in vm.model("qps")["qps"]}
    process.call("open", device="mana_0")
    for page, freed in ((1 << 20, True), (pages[qp.qpn], False), (pages[1], False)):
        commands(vm)
        patch(vm, "ALLOCATE_RESOURCE_RANGE", BODY, page)
        with refused(errno.EPROTO):
            process.call("get_context", out=8)
        assert ("DESTROY_RESOURCE_RANGE" in commands(vm)) == freed
    reprobe(vm)


@pytest.mark.parametrize("kernel", KERNELS)
def test_refused_deregistration_is_reported(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    pinned = pinned_pages(vm)
    with opened(vm) as process:
        pd = process.pd()
        (qp, _), source, mr = rc_pair(process, pd), filled(process, process.mr(pd)), process.mr(pd)
        vm.model("fault DESTROY_MR 1 refuse")
        with refused(errno.EPROTO):
            mr.destroy()
        assert request(process, qp, WRITE, source, 8, mr).type == ACKNOWLEDGED
        assert process.peek(mr.address, 8) == process.peek(source.address, 8)
        mr.destroy()
        assert request(process, qp, WRITE, source, 8, mr).type != ACKNOWLEDGED
    assert pinned_pages(vm) == pinned


def test_refused_deregistration_does_not_fail_the_unwinding_of_a_registration(boot):
    """ib_uverbs warns if it cannot destroy an object whose handle it failed to copy out."""
    (vm,) = boot("rust")
    pinned, process = pinned_pages(vm), Process(vm).open()
    pd = process.pd()
    vm.model("fault DESTROY_MR 1 refuse")
    with refused(errno.EFAULT):
        process.mr(pd, unwritable="core")
    process.close()
    assert pinned_pages(vm) == pinned + 1
    reprobe(vm)
    assert pinned_pages(vm) == pinned


@pytest.mark.parametrize("kernel", KERNELS)
def test_refused_destroy_keeps_memory_until_the_device_stops(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    log, pinned, process = KernelLog(vm), pinned_pages(vm), Process(vm)
    for command, create, pages in (
        ("DESTROY_MR", lambda: process.mr(process.pd(), 3 * PAGE), 3),
        ("DESTROY_CQ", process.cq, 1),
        # The QP still uses its CQ, so firmware cannot destroy that either.
        ("DESTROY_RNIC_QP", lambda: process.rc_qp(process.pd(), process.cq()), 5 + 1),
    ):
        before = pinned_pages(vm)
        process.open()
        create()
        vm.model(f"fault {command} 1 refuse")
        process.close()
        assert pinned_pages(vm) == before + pages

    assert log.read().count("quarantine") == 1

    reprobe(vm)
    assert "released 4 objects from quarantine" in log.read()
    assert pinned_pages(vm) == pinned
