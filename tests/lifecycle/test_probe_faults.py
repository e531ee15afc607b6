# SPDX-License-Identifier: GPL-2.0
"""Each firmware command of probe and remove fails in each way. firmware/ covers the verbs."""

import pytest

from support.command_faults import sweep_group
from support.vms import STRICT


@pytest.mark.stress
@pytest.mark.parametrize("group", ["probes"])
def test_every_command(boot, seed, group, record_property):
    (vm,) = boot("rust", **STRICT)
    record_property("cases", sweep_group(vm, seed, group))
