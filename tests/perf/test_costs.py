# SPDX-License-Identifier: GPL-2.0
"""Limits on the number of doorbells and firmware commands, and the effect of CQ moderation."""

import pytest

from lab import measurements, scoreboard
from lab.consumers import measure
from support.vms import COUNTING


@pytest.mark.parametrize("queue", ["send", "receive"])
@pytest.mark.parametrize("kind", ["ud", "rc"])
def test_a_list_rings_one_doorbell(boot, kind, queue):
    (vm,) = boot("rust")
    assert measurements.doorbells(vm, kind, queue) == 1


def test_no_more_commands_than_the_c_driver(boot):
    (vm,) = boot("c")
    rounds = dict.fromkeys(measurements.OBJECT_ROUNDS, 1)
    measurements.prepare_objects(vm)
    c = measurements.objects(vm, rounds)
    vm.use("rust")
    rust = measurements.objects(vm, rounds)
    measurements.release_objects(vm)
    for work in rounds:
        assert 0 < rust[f"{work}_commands"] <= c[f"{work}_commands"], work


def counting_vm(boot):
    return boot("rust", **COUNTING)[0]


def test_moderation_holds_a_completion_no_longer_than_its_period(boot):
    vm = counting_vm(boot)
    for period in (32, 1000):
        held = measure(vm, f"rc_moderation_delay={period}")
        # It takes about 1 us to reach the handler, unless the scheduler's tick gets in the way.
        assert held["longest_ns"] < 1000 * period + 30_000


def test_a_poll_keeps_interrupts_off_for_a_bounded_time(boot):
    vm = counting_vm(boot)
    stretches = measurements.interrupts_off(vm, vm.model("settings")["max_qp_wr"])
    assert 0 < max(stretches.values()) <= scoreboard.MAX_INTERRUPTS_OFF


@pytest.mark.stress
def test_doorbells_and_interrupts_of_an_nvme_read(boot):
    figures = measurements.nvme(boot("rust", fresh=True, **COUNTING)[0])
    assert figures["nvme_q1_doorbells"] < 12.1
    assert figures["nvme_q1_interrupts"] <= 2.2


@pytest.mark.stress
def test_adaptive_moderation(boot):
    figures = measurements.moderation(counting_vm(boot))
    assert figures["dim_on_interrupts"] <= 0.5 * figures["dim_off_interrupts"]
    assert figures["dim_on_latency"] <= 1.1 * figures["dim_off_latency"]
