# SPDX-License-Identifier: GPL-2.0
"""Firmware refuses, keeps silent or answers nonsense, and responses cannot be copied out."""

import errno
import struct

import pytest

from objects import ON_ETHERNET, ON_RDMA, live
from state import (
    KernelLog,
    await_gids,
    commands,
    ethernet_down,
    objects,
    opened,
    pinned_pages,
    reprobe,
)
from uverbs import PAGE, Process, refused
from work import ACKNOWLEDGED, WRITE, filled, rc_pair, request

KERNELS = ["stock", pytest.param("debug", marks=pytest.mark.stress)]
STATUS, BODY, MORE_PAGES = 24, 32, 0x105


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
    """The patch hides the page that firmware really gave, which only a new probe takes back."""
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
    """The core warns if it cannot destroy an object that it could not hand to the program."""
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
        # Its CQ is still in use, and so cannot go either.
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


# Kinds of firmware object that can write to a program's memory.
WITH_MEMORY = {"region", "mr", "cq", "qp", "wq"}


def refuse_in_turn(vm, kind: str, seen: set[str] | None) -> None:
    """Refuses each command in the life of `kind`, or with `seen` those whose names are new."""
    process = Process(vm)
    commands(vm)
    live(process, kind)
    names, pinned = commands(vm), pinned_pages(vm)
    for nth, name in enumerate(names, 1):
        if seen is not None:
            if name in seen:
                continue
            seen.add(name)
        case, before, failed = f"{kind}: fault any {nth} refuse ({name})", objects(vm), False
        vm.model(f"fault any {nth} refuse")
        try:
            live(process, kind)
        except OSError as error:
            failed = True
            assert error.errno == errno.EPROTO, case
        assert vm.model("fault clear") == {"pending": 0}, case

        left = {each for each, count in objects(vm).items() if count != before[each]}
        now = pinned_pages(vm) if kind not in ("dmabuf_mr", "dm_mr") else None
        held = now is not None and now > pinned
        if failed:
            # mana.ko leaves the region of an EQ that it could not make.
            assert (left, held) == ({"region"} if name == "CREATE_QUEUE" else set(), False), case
        else:
            # Only a destroy may fail unseen.
            assert left or held, case
            assert held or now is None or not left & WITH_MEMORY, case
        pinned = now
        if left & {"wq", "eq"}:
            reprobe(vm)
            vm.run("ip link set eth0 down")
            pinned = pinned_pages(vm)
    process.job.write(b"")
    process.job.wait()


def test_each_command_refused_once(boot):
    (vm,) = boot("rust")
    log, pinned, before, seen = KernelLog(vm), pinned_pages(vm), vm.model("objects"), set()
    for kind in ON_RDMA:
        refuse_in_turn(vm, kind, seen)
    text = log.read()
    assert all(f"{name} failed: firmware status 0x1" in text for name in seen)
    assert "quarantine" in text
    reprobe(vm)
    assert (vm.model("objects"), pinned_pages(vm)) == (before, pinned)


@pytest.mark.stress
@pytest.mark.parametrize("kernel", ["stock", "debug"])
@pytest.mark.parametrize("kind", ON_RDMA | ON_ETHERNET)
def test_every_command_refused(boot, kind, kernel):
    (vm,) = boot("rust", kernel=kernel)
    before = vm.model("objects")
    if kind in ON_ETHERNET:
        vm.run("ip link set eth0 down")
    refuse_in_turn(vm, kind, None)
    reprobe(vm)
    assert vm.model("objects") == before


@pytest.mark.stress
@pytest.mark.parametrize("kernel", ["stock", "debug"])
def test_every_command_of_probe_refused(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    await_gids(vm)
    driver = "cd /sys/bus/auxiliary/drivers/mana_rdma*"
    device = vm.run(f"{driver} && echo mana.rdma.*").strip()
    bind, unbind = (f"{driver} && echo {device} >{file}" for file in ("bind", "unbind"))
    vm.run(unbind)
    commands(vm)
    vm.run(bind)
    await_gids(vm)
    names = commands(vm)
    vm.run(unbind)
    for nth, name in enumerate(names, 1):
        before = objects(vm)
        vm.model(f"fault any {nth} refuse")
        job = vm.start(f"{bind} && {unbind}")
        job.wait(check=False)
        assert vm.model("fault clear") == {"pending": 0}
        # mana.ko leaves the region of an EQ that it could not make.
        before["region"] += name == "CREATE_QUEUE"
        assert objects(vm) == before, f"fault any {nth} refuse ({name})"
        assert job.status or name not in ("CREATE_ADAPTER", "CONFIG_MAC_ADDR", "CREATE_QUEUE")
    reprobe(vm)
