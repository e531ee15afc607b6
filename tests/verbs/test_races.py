# SPDX-License-Identifier: GPL-2.0
"""Races: destroy against interrupts, post against flush and reset, and reuse of queue ids."""

import errno

import pytest

from lab.consumers import measure, pass_cases
from support.audit import OTHER_DEVICE, Audit
from support.hardware import Event
from support.model import eq_of, event
from support.state import opened, settings
from support.uverbs import refused


def destroy_under_events(vm, rounds: int) -> None:
    """The process changes CPUs, so that most of the interrupts come on another."""
    errors = min(eq["id"] for eq in vm.model("eqs")["eqs"] if eq["rdma"])

    def destroy_under(injection: str, command: str, **handle) -> None:
        process.send(command, **handle)
        # An EQ must not be overrun.
        for _ in range(200):
            vm.model(injection)
            if process.job.output:
                break
        process.answer()
        vm.model(injection)

    with opened(vm) as process:
        pd, channel = process.pd(), process.call("create_comp_channel").fd
        for turn in range(rounds):
            process.call("run_on", cpu=turn % vm.machine.options.cpus)
            cq = process.cq(comp_channel=channel, user_handle=turn)
            qp = process.rc_qp(pd, cq, user_handle=turn)
            eq = eq_of(vm, cq.id)
            completion = event(eq, Event.COMPLETION, cq.id)
            fatal = event(errors, Event.QP_FATAL, qp.qpn)
            for injection, fd in ((completion, channel), (fatal, None)):
                vm.model(injection)
                assert process.event(fd)[1] == turn
            destroy_under(fatal, "destroy_qp", qp_handle=qp.handle)
            destroy_under(completion, "destroy_cq", cq_handle=cq.handle)
            for fd in (channel, None):
                with refused(errno.ETIMEDOUT):
                    process.event(fd, ms=10)


def race_in_the_kernel(vm, rounds: int, *more: str) -> None:
    cases = [f"post_against_{what}={rounds}" for what in ("flush", "reset")]
    cases += ["destroy_under_events", "reused_qp_id", *more]
    pass_cases(vm, *(f"{kind}_{case}" for kind in ("ud", "rc") for case in cases), timeout=600)


def test_destroy_waits_for_a_running_handler(boot):
    (vm,) = boot("rust", kernel="debug")
    assert measure(vm, "ud_destroy_waits_for_handler") == {"overlaps": 1}


def test_sample(boot):
    (vm,) = boot("rust", kernel="debug")
    with settings(vm, **OTHER_DEVICE):
        destroy_under_events(vm, 10)
        race_in_the_kernel(vm, 2)


@pytest.mark.stress
@pytest.mark.parametrize("cpus", [2, 4])
def test_races(boot, cpus):
    (vm,) = boot("rust", kernel="debug", cpus=cpus, fresh=cpus == 4)
    audit = Audit(vm)
    for device in ({}, OTHER_DEVICE):
        with settings(vm, **device):
            destroy_under_events(vm, 75)
            race_in_the_kernel(vm, 16, "two_posters", "reuse_right_after_error")
    assert audit.stop_and_check() == 0
