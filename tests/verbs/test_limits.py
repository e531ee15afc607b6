# SPDX-License-Identifier: GPL-2.0
"""Each limit of query_device holds: a verb succeeds at the limit, and gives EINVAL beyond it."""

import errno

import pytest

from support.state import commands, ethernet_down, opened
from support.uverbs import CQE_SIZE, PAGE, UD, Process, refused

OVERFLOWS = (1 << 26, (1 << 26) + 64, 1 << 31, (1 << 32) - 1)


def test_device_attributes(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        device = process.call("query_device")
        assert device.node_guid.to_bytes(8, "little").hex() == "000000fffe000001"
        assert device.sys_image_guid == device.node_guid
        assert vm.model("settings")["max_mr"] > device.max_mr == (1 << 24) - 1
    assert vm.run("cat /sys/class/infiniband/mana_0/ports/1/pkeys/*") == "0xffff\n"


@pytest.mark.parametrize("device", ["mana_0", "manae_0"])
def test_cq_sizes(boot, device):
    (vm,) = boot("rust")
    with opened(vm, device) as process:
        limits = process.call("query_device")
        assert device == "manae_0" or limits.max_cqe >= 64 * limits.max_qp_wr
        ring = process.map(limits.max_cqe * CQE_SIZE)
        assert process.cq(limits.max_cqe, ring).cqe == limits.max_cqe
        commands(vm)
        for entries in (0, limits.max_cqe + 1, *OVERFLOWS):
            with refused(errno.EINVAL):
                process.cq(entries, ring)
        with refused(errno.EINVAL):
            process.cq(64, ring, comp_vector=process.context.num_comp_vectors)
        with refused(errno.EOPNOTSUPP):
            process.cq(64, ring, flags=2)
        with refused(errno.EFAULT):
            process.cq(64, PAGE)
        assert commands(vm) == []


def check_depths(vm, create, limits: dict[str, int]) -> None:
    create(**limits).destroy()
    commands(vm)
    for name, limit in limits.items():
        for value in (limit + 1, *OVERFLOWS[2:]):
            with refused(errno.EINVAL):
                create(**{name: value})
    assert commands(vm) == []


@pytest.mark.parametrize("create", [Process.rc_qp, Process.uc_qp], ids=["rc", "uc"])
def test_qp_depths(boot, create):
    (vm,) = boot("rust")
    model = vm.model("settings")
    with opened(vm) as process:
        pd, cq, device = process.pd(), process.cq(), process.call("query_device")
        assert (device.max_qp_wr, device.max_sge) == (model["max_qp_wr"], model["max_recv_sge"])
        limits = {"max_send_wr": device.max_qp_wr, "max_recv_wr": device.max_qp_wr}
        limits |= {"max_send_sge": model["max_send_sge"] - 1, "max_recv_sge": device.max_sge}
        check_depths(vm, lambda **depths: create(process, pd, cq, **depths), limits)
        create(process, pd, cq, **dict.fromkeys(limits, 0))


def test_ethernet_depths(boot):
    (vm,) = boot("rust")
    with ethernet_down(vm), opened(vm, "manae_0") as process:
        pd, cq, device = process.pd(), process.cq(), process.call("query_device")
        limits = {"max_send_wr": device.max_qp_wr, "max_send_sge": 30}
        check_depths(vm, lambda **depths: process.raw_qp(pd, cq, **depths), limits)
        limits = {"max_wr": device.max_qp_wr, "max_sge": device.max_sge}
        check_depths(vm, lambda **depths: process.wq(pd, cq, **depths), limits)


def test_region_sizes(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, address = process.pd(), process.map()
        process.mr(pd, 1, address + PAGE - 1)
        commands(vm)
        for size in (0, (1 << 64) - 1, (1 << 64) - address, 1 << 44):
            with refused(errno.EINVAL):
                process.mr(pd, size, address)
        with refused(errno.EFAULT):
            process.mr(pd, PAGE, PAGE)
        assert commands(vm) == []


def test_inline_data_is_not_granted(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        qp = process.rc_qp(process.pd(), process.cq(), max_inline_data=1 << 20)
        assert qp.max_inline_data == process.query(qp).max_inline_data == 0


def test_what_each_device_lacks(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, cq = process.pd(), process.cq()
        for create in (process.raw_qp, process.wq, lambda *on: process.rc_qp(*on, qp_type=UD)):
            with refused(errno.EOPNOTSUPP):
                create(pd, cq)
        with refused(errno.EINVAL):
            process.call("map_doorbells", offset=PAGE)
    with opened(vm, "manae_0") as process, refused(errno.EOPNOTSUPP):
        process.rc_qp(process.pd(), process.cq())
