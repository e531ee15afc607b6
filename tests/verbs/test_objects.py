# SPDX-License-Identifier: GPL-2.0
"""Creating and destroying each kind of verbs object leaves no firmware object behind."""

import pytest

from support.objects import ON_ETHERNET, ON_RDMA, live
from support.state import ethernet_down
from support.uverbs import Process


def _live_each(process, kinds):
    vm = process.vm
    before = vm.model("objects")
    for kind in kinds:
        counters = vm.model("counters")
        live(process, kind)
        assert vm.model("counters")["refused"] == counters["refused"], kind
        assert vm.model("objects") == before, kind


@pytest.mark.parametrize("driver", ["c", "rust"])
def test_create_and_destroy(boot, driver):
    (vm,) = boot(driver)
    process = Process(vm)
    _live_each(process, ON_RDMA)
    with ethernet_down(vm):
        _live_each(process, ON_ETHERNET)
