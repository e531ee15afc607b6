# SPDX-License-Identifier: GPL-2.0
"""User-space RC and UC QPs."""

import errno
import struct

import pytest

from support.hardware import Feature
from support.state import commands, firmware_without, model_qp, opened
from support.uverbs import ERR, FIXED_WQES, INIT, MMQ, QP_FATAL, RESET, RTS, Process, refused
from support.work import (
    ACKNOWLEDGED,
    READ,
    RECEIVED,
    SEND,
    UC_SENT,
    WRITE,
    arm,
    check_write,
    connect,
    equal,
    filled,
    poll,
    post_receive,
    rc_pair,
    request,
    sge,
)

# Bits of the driver's response to alloc_ucontext.
PD_NUMBERS, RC_EXTENSIONS, POWER_OF_TWO_SQ = 1, 2, 4


def check_send(process, pd, a, b, completion: int) -> None:
    source, target = filled(process, process.mr(pd)), process.mr(pd)
    post_receive(process, b.rq, sge(target, 0, target.size))
    assert request(process, a, SEND, source, 2500).type == completion
    received = poll(process, b.cq)
    assert (received.type, received.words[1]) == (RECEIVED, 2500)
    assert equal(process, source.address, target.address, 2500)


def test_uc_traffic(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd = process.pd()
        a, b = connect(process, *(process.uc_qp(pd, process.cq()) for _ in range(2)))
        assert (a.qpn, a.mmq.id) == (a.rq.id, a.sq.id | 2)
        source, target = filled(process, process.mr(pd)), process.mr(pd)
        assert request(process, a, WRITE, source, source.size, target).type == UC_SENT
        check_send(process, pd, a, b, UC_SENT)
        assert equal(process, source.address, target.address, source.size)
        with refused(errno.EOPNOTSUPP):
            process.uc_qp(pd, a.cq, flags=1)


@pytest.mark.parametrize("flags", [None, 0, FIXED_WQES, MMQ, FIXED_WQES | MMQ])
def test_rc_request_forms(boot, flags):
    """With `flags` None, the udata has the form of Linux 7.3."""
    (vm,) = boot("rust")
    fixed, mmq = bool((flags or 0) & FIXED_WQES), bool((flags or 0) & MMQ)
    with opened(vm) as process:
        pd = process.pd()
        a, b = connect(process, *(process.rc_qp(pd, process.cq(), flags) for _ in range(2)))
        seen = model_qp(vm, a.qpn)
        assert (seen["wqe_size"], seen["has_mmq"]) == (64 if fixed else None, mmq)
        assert a.ids[4:] == ([] if flags is None else [seen["sq_id"] | 2 if mmq else 0, 0])
        check_send(process, pd, a, b, ACKNOWLEDGED)
        source, copy = filled(process, process.mr(pd)), process.mr(pd)
        assert request(process, a, READ, copy, copy.size, source).type == ACKNOWLEDGED
        assert equal(process, source.address, copy.address, copy.size)


def test_rc_extensions(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        assert process.context.out == struct.pack(
            "<Q", PD_NUMBERS | RC_EXTENSIONS | POWER_OF_TWO_SQ
        )
        pd, cq = process.pd(), process.cq()
        for sges, size in ((0, 64), (2, 128), (5, 128), (6, 256), (29, 512)):
            qp = process.rc_qp(pd, cq, FIXED_WQES, max_send_sge=sges)
            assert model_qp(vm, qp.qpn)["wqe_size"] == size
        for udata, error in ((bytes(40), errno.EINVAL), (bytes(64) + b"\1", errno.EOPNOTSUPP)):
            with refused(error):
                process.rc_qp(pd, cq, udata=udata)
        with refused(errno.EOPNOTSUPP):
            process.rc_qp(pd, cq, 4)


def test_rc_on_older_firmware(boot):
    (vm,) = boot("rust")
    missing = Feature.MSN_IN_WQE, Feature.EXTENDED_WQE, Feature.POWER_OF_TWO_SQ
    with firmware_without(vm, *missing), opened(vm) as process:
        assert process.context.out == struct.pack("<Q", PD_NUMBERS | RC_EXTENSIONS)
        pd = process.pd()
        qp, _ = rc_pair(process, pd)
        check_write(process, pd, qp)
        with refused(errno.EPROTO):
            process.rc_qp(pd, qp.cq, FIXED_WQES)


@pytest.mark.parametrize("create", [Process.rc_qp, Process.uc_qp], ids=["rc", "uc"])
def test_query_qp(boot, create):
    (vm,) = boot("rust")
    with opened(vm) as process:
        depths = {"max_send_wr": 9, "max_recv_wr": 7, "max_send_sge": 3, "max_recv_sge": 2}
        qp = create(process, process.pd(), process.cq(), **depths)
        fresh, expected = process.query(qp), dict(depths)
        assert fresh.qp_state == RESET
        for step in [*process.steps(qp, 0x4321, vm.address, vm.gid_index()), {"qp_state": ERR}]:
            process.modify(qp, **step)
            expected |= step
            expected.pop("pkey_index", None)
            answer = vars(process.query(qp))
            assert {name: answer[name] for name in expected} == expected
        process.modify(qp, qp_state=RESET)
        assert vars(process.query(qp)) == vars(fresh) | {"port_num": 1}


def test_bad_changes_do_not_reach_firmware(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        qp = process.rc_qp(process.pd(), process.cq())
        init, rtr, rts = process.steps(qp, qp.qpn, vm.address, vm.gid_index())
        for step, bad in (
            (init, [rtr, rts, {"qp_state": INIT}, init | {"port_num": 2}]),
            (rtr, [rts, rtr | {"path_mtu": 6}, rtr | {"max_dest_rd_atomic": 17}]),
            (rts, [init, rts | {"retry_cnt": 8}, rts | {"timeout": 32}, {"qp_state": RTS}]),
        ):
            commands(vm)
            for change in bad:
                with refused(errno.EINVAL):
                    process.modify(qp, **change)
            assert commands(vm) == []
            process.modify(qp, **step)


@pytest.mark.parametrize("family", ["address", "address6"])
def test_traffic_class_becomes_dscp(boot, family):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd = process.pd()
        qp, _ = rc_pair(process, pd, address=getattr(vm, family), dest__traffic_class=46 << 2 | 2)
        assert model_qp(vm, qp.qpn)["dscp"] == 46
        assert process.query(qp).dest__traffic_class == 46 << 2 | 2
        check_write(process, pd, qp)


def test_completion_event(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        for vector in range(process.context.num_comp_vectors):
            cq = process.cq(comp_channel=channel, comp_vector=vector, user_handle=vector + 10)
            qp, _ = connect(process, process.rc_qp(pd, cq), process.rc_qp(pd, process.cq()))
            arm(process, cq, 0)
            check_write(process, pd, qp)
            assert process.event(channel)[1] == vector + 10


@pytest.mark.parametrize("create", [Process.rc_qp, Process.uc_qp], ids=["rc", "uc"])
def test_fatal_event(boot, create):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, cq = process.pd(), process.cq()
        a, b = connect(process, *(create(process, pd, cq, user_handle=name) for name in (5, 6)))
        vm.model(f"qp-fatal {b.qpn}")
        assert process.event() == (QP_FATAL, 6)
        assert [process.query(qp).qp_state for qp in (a, b)] == [RTS, ERR]
        with refused(errno.ETIMEDOUT):
            process.event(ms=0)

        for qp in (a, b):
            process.modify(qp, qp_state=RESET)
        connect(process, a, b)
        assert process.query(b).qp_state == RTS
