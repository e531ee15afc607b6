# SPDX-License-Identifier: GPL-2.0
"""Guards on what can be counted: doorbells, firmware commands and the effect of moderation."""

import pytest

from lab import measurements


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
