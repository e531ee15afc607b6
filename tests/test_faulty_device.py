# SPDX-License-Identifier: GPL-2.0
"""The device makes up CQEs and events. tests/modules/verbs_test/faults.c checks the outcome."""

import pytest

from audit import EXACTING, Audit
from lab.consumers import pass_cases
from state import opened


def make_noise(vm, seeds: range) -> None:
    """A driver that believes such CQEs takes back slots that the model has not worked on."""
    known = len(vm.model("violations")["tolerated"])
    vm.model("stall")
    vm.model("tolerate on")
    cases = [f"{kind}_made_up_cqes={seed}" for seed in seeds for kind in ("rc", "ud")]
    figures = pass_cases(vm, *cases, timeout=600)
    vm.model("tolerate off")
    vm.model("resume")
    assert all(text.startswith("doorbell") for text in vm.model("violations")["tolerated"][known:])
    assert sum(figure["successes"] for figure in figures.values()) > len(cases)


def test_sample(boot, seed):
    (vm,) = boot("rust", **EXACTING)
    make_noise(vm, range(seed, seed + 1))


@pytest.mark.stress
def test_noise(boot, seed):
    (vm,) = boot("rust", kernel="debug")
    audit = Audit(vm)
    make_noise(vm, range(100 * seed, 100 * seed + 15))
    pass_cases(vm, "rc_send_sizes", "ud_send_sizes")
    assert audit.stop_and_check() == 0


@pytest.mark.parametrize("kind", ["ud", "rc"])
def test_cq_overrun(boot, kind):
    (vm,) = boot("rust", **EXACTING)
    with opened(vm) as process:
        following = process.cq().id + 1
    assert pass_cases(vm, f"{kind}_cq_overrun={following}")


def test_fatal_event_flushes_a_kernel_qp(boot):
    (vm,) = boot("rust", **EXACTING)
    cases = {"ud_fatal_event_flushes", "rc_fatal_event_flushes"}
    assert pass_cases(vm, *cases).keys() == cases
