# SPDX-License-Identifier: GPL-2.0
"""The device replaces completion events with throttle events, which name no CQ."""

import errno

import pytest

from lab.consumers import counted, measure, pass_cases
from support.hardware import Event
from support.model import eq_of, event
from support.state import driver_counter, ethernet_down, opened, reload_driver, settings
from support.uverbs import PAGE, refused
from support.vms import OLDER_SERIES
from support.work import (
    arm,
    check_write,
    connect,
    poll,
    post_frame,
    sge,
)

THROTTLES = "eq_throttle_events"


def assert_no_event(process, channel: int) -> None:
    with refused(errno.ETIMEDOUT):
        process.event(channel, ms=200)


def evented_qp(process, pd, channel: int, name: int, vector: int):
    cq = process.cq(comp_channel=channel, comp_vector=vector, user_handle=name)
    return connect(process, process.rc_qp(pd, cq), process.rc_qp(pd, process.cq()))[0]


def test_kernel_handlers_run(boot):
    (vm,) = boot("rust", kernel="debug")
    before = driver_counter(vm, THROTTLES)
    cases = ["poll_softirq", "poll_workqueue", "completion_before_arm", "destroy_under_events"]
    with settings(vm, throttle=1), counted(vm) as moved:
        pass_cases(vm, *(f"{kind}_{case}" for kind in ("ud", "rc") for case in cases), timeout=300)
    assert 0 < driver_counter(vm, THROTTLES) - before <= moved["throttled"]


def test_only_the_cq_with_a_completion_wakes_its_program(boot):
    """A needless event would make rdma-core arm the idle CQ past its last entry."""
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        for vector in range(process.context.num_comp_vectors):
            idle, busy = (evented_qp(process, pd, channel, name, vector) for name in (1, 2))
            arm(process, idle.cq, 0)
            check_write(process, pd, idle)
            assert process.event(channel)[1] == 1
            arm(process, idle.cq, 1)
            with settings(vm, throttle=1):
                for index in range(3):
                    arm(process, busy.cq, index)
                    check_write(process, pd, busy)
                    assert process.event(channel)[1] == 2
                    assert_no_event(process, channel)

                idle.destroy()
                idle.cq.destroy()
                arm(process, busy.cq, 3)
                check_write(process, pd, busy)
                assert process.event(channel)[1] == 2


def test_own_event_right_after_a_throttle_event(boot):
    """The throttle event comes while the EQ has no CQ. The CQ's own event brings no new CQE."""
    (vm,) = boot("rust")
    reload_driver(vm)
    with opened(vm) as process:
        channel, vector = process.call("create_comp_channel").fd, 1
        earlier = process.cq(comp_vector=vector)
        eq = eq_of(vm, earlier.id)
        earlier.destroy()
        vm.model(event(eq, Event.THROTTLE, 0))
        cq = process.cq(comp_channel=channel, comp_vector=vector, user_handle=5)
        vm.model(event(eq, Event.COMPLETION, cq.id))
        assert process.event(channel, ms=2000)[1] == 5


@pytest.mark.stress
@pytest.mark.parametrize("series", [None, *OLDER_SERIES])
def test_no_armed_cq_sleeps_long(boot, series, record_property):
    """The guest's clock counts instructions, so a busy host does not lengthen the wait."""
    (vm,) = boot("rust", series=series, fresh=True, cpus=1, icount=True)
    with settings(vm, throttle=1):
        longest = measure(vm, "rc_wait_for_event")["longest_ms"]
    record_property("ms", longest)
    assert longest < 100
    assert driver_counter(vm, THROTTLES) > 0


def test_arm_that_a_throttle_event_used_up(boot):
    """The process arms a CQ that holds an unpolled CQE. The next CQE must still wake it."""
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        qp = evented_qp(process, pd, channel, 1, 0)
        for _ in range(2):
            check_write(process, pd, qp)
        arm(process, qp.cq, 0)
        process.event(channel)
        with settings(vm, throttle=1), counted(vm) as moved:
            arm(process, qp.cq, 1)
            assert_no_event(process, channel)
        assert moved["throttled"] == 1
        check_write(process, pd, qp)
        assert process.event(channel)[1] == 1


def test_raw_queue_wakes_its_program(boot):
    (vm,) = boot("rust")
    before = driver_counter(vm, THROTTLES, "manae_0")
    with ethernet_down(vm), opened(vm, "manae_0") as process, settings(vm, throttle=1):
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        raw = process.raw_qp(pd, process.cq(comp_channel=channel, user_handle=7))
        for index in range(2):
            arm(process, raw.cq, index)
            post_frame(process, raw, sge(process.mr(pd, PAGE), 0, 60))
            assert process.event(channel)[1] == 7
            poll(process, raw.cq)
        assert driver_counter(vm, THROTTLES, "manae_0") == before + 2
