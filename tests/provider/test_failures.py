# SPDX-License-Identifier: GPL-2.0
"""Programs whose QP, device or process ends while they have work pending."""

import pytest

from support import provider
from support.audit import Audit
from support.outages import WAYS
from support.servicing import late_doorbells
from support.state import await_gids, objects, until
from support.vms import STRICT

WAITS = ["poll_until_flushed", "read_fatal_event"]


@pytest.mark.parametrize("case", [*WAITS, "sleep_until_flushed", "read_stale_event"])
def test_a_fatal_event_flushes(boot, case):
    (vm,) = boot("rust")
    job = provider.start(vm, case)
    vm.model(f"qp-fatal {provider.waiting_qp(job)}")
    job.wait()


@pytest.mark.parametrize("driver", ["rust", pytest.param("c", marks=pytest.mark.stress)])
def test_removal_flushes(boot, driver):
    (vm,) = boot(driver)
    jobs = [provider.start(vm, case) for case in WAITS]
    for job in jobs:
        provider.waiting_qp(job)
    with WAYS["suspend"](vm):
        for job in jobs:
            job.wait()
    await_gids(vm)


def test_the_watchdog_does_not_disturb_a_program(boot):
    (vm,) = boot("rust")
    assert provider.start(vm, "watchdog").wait() == ""


def test_closing_a_context_frees_its_objects(boot):
    (vm,) = boot("rust")
    before = objects(vm)
    provider.start(vm, "close_with_objects").expect("closed")
    until(lambda: objects(vm) == before)


@pytest.mark.stress
def test_kills_and_servicing_under_traffic_leak_nothing(boot):
    (vm,) = boot("rust", **STRICT)
    audit = Audit(vm)

    def busy_programs():
        sent = vm.model("counters")["tx_packets"]
        jobs = [provider.start(vm, "endless_traffic", kind) for kind in ("rc", "uc")]
        for job in jobs:
            job.expect("running")
        until(lambda: vm.model("counters")["tx_packets"] > sent + 200)
        return jobs

    for _ in range(3):
        for job in busy_programs():
            job.kill()
            job.wait(check=False)
    with late_doorbells(vm):
        for way in ("suspend", "reset", "unbind"):
            jobs = busy_programs()
            with WAYS[way](vm):
                assert all("flushed" in job.wait() for job in jobs)
            await_gids(vm)
    audit.stop_and_check()
