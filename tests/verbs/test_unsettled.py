# SPDX-License-Identifier: GPL-2.0
"""Device behaviour that no source confirms: the model's switches that no other test changes."""

import errno
import re

from lab.cache import PROJECT
from lab.consumers import counted, measure, pass_cases, run_cases
from support.state import opened, settings
from support.uverbs import WcStatus, refused
from support.work import check_write, rc_pair


def test_the_ledger_names_every_switch(boot):
    (vm,) = boot("rust")
    usual = vm.model("settings")
    with settings(vm, harsh=1):
        switches = {name for name, value in vm.model("settings").items() if value != usual[name]}
    ledger = (PROJECT / "docs/hardware.md").read_text().partition("## The ledger")[2]
    named = set(re.findall(r"`(\w+)[=`]", ledger))
    assert len(switches) > 15 and switches <= named


def test_peer_acknowledges_only_when_asked(boot):
    (vm,) = boot("rust")
    with settings(vm, lazy_acks=1), counted(vm) as moved:
        pass_cases(vm, "rc_invalidate_behind_unsignalled_send")
    assert moved["timeouts"] == 0


def test_late_psn_doorbell_and_cqes_for_naks(boot):
    (vm,) = boot("rust")
    with settings(vm, late_psn_doorbell=1, nak_cqes=1), counted(vm) as moved:
        pass_cases(vm, "rc_send_through_naks", "rc_random_lists")
    assert moved["rnr_naks_received"] > 0


def test_separate_rkeys(boot):
    (vm,) = boot("rust")
    with settings(vm, separate_rkeys=1), opened(vm) as process:
        pd = process.pd()
        mr = process.mr(pd)
        assert mr.lkey >> 8 != mr.rkey >> 8
        check_write(process, pd, rc_pair(process, pd)[0])
        pass_cases(vm, "rc_register_under_lkey", "rc_register_and_use_in_one_list")


def test_what_the_driver_can_only_pass_on(boot):
    """The driver cannot prevent these failures. Only the one request fails, with its cause."""
    (vm,) = boot("rust")
    assert measure(vm, "rc_invalidate_free_mr") == {"status": 0}
    with settings(vm, strict_invalidate=1, two_ud_sges=1, small_cqs=1), opened(vm) as process:
        assert measure(vm, "rc_invalidate_free_mr") == {"status": WcStatus.LOC_PROT_ERR}
        assert "local QP operation error" in run_cases(vm, "ud_scatter_gather")["ud_scatter_gather"]
        largest = vm.model("settings")["max_qp_wr"]
        process.cq(largest)
        with refused(errno.EPROTO):
            process.cq(2 * largest)
