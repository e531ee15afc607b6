# SPDX-License-Identifier: GPL-2.0
"""Each firmware command of each verb fails in each way. lifecycle/ covers probe and remove."""

import pytest

from support.command_faults import EFFECTS, sweep, sweep_group
from support.vms import STRICT
from support.workloads import GROUPS


def test_sample(boot, seed):
    (vm,) = boot("rust", **STRICT)
    assert sweep(vm, seed, ["mr", "kernel_rc"], share=0.4) > 50


@pytest.mark.stress
def test_counters(boot, seed):
    (vm,) = boot("rust", **STRICT)
    assert sweep(vm, seed, ["counters"]) == 2 * len(EFFECTS)


@pytest.mark.stress
@pytest.mark.parametrize("group", [group for group in GROUPS if group != "probes"])
def test_every_command(boot, seed, group, record_property):
    (vm,) = boot("rust", **STRICT)
    record_property("cases", sweep_group(vm, seed, group))
