# SPDX-License-Identifier: GPL-2.0
"""The device reports false CQEs and events. The cases in verbs_test/faults.c check the outcome."""

import errno
import struct

import pytest

from lab.consumers import measure, pass_cases
from support.audit import Audit
from support.hardware import Event
from support.load import Ledger, await_controller, await_progress, export_disk
from support.model import eq_of, event, overrun, tolerated
from support.state import KernelLog, opened, settings, until
from support.uverbs import refused
from support.vms import STRICT


def make_noise(vm, seeds: range) -> None:
    """False CQEs make the driver reuse unprocessed WQE slots, which the model must tolerate."""
    cases = [f"{kind}_made_up_cqes={seed}" for seed in seeds for kind in ("rc", "ud")]
    vm.model("stall")
    with tolerated(vm) as violations:
        figures = pass_cases(vm, *cases, timeout=600)
    vm.model("resume")
    assert all(text.startswith("doorbell") for text in violations)
    assert sum(figure["successes"] for figure in figures.values()) > len(cases)


def test_sample(boot, seed):
    (vm,) = boot("rust", **STRICT)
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
    (vm,) = boot("rust", **STRICT)
    with opened(vm) as process:
        following = process.cq().id + 1
    assert pass_cases(vm, f"{kind}_cq_overrun={following}")


@pytest.mark.stress
def test_overrun_of_a_pooled_cq(boot):
    """ib_core gives the same CQ to the host's next connection."""
    (vm,) = boot("rust", **STRICT)
    audit, ledger = Audit(vm), Ledger(vm, vm)
    export_disk(vm)
    ledger.connect()
    ledger.start()
    log = KernelLog(vm)
    pooled = {qp["send_cq"] for qp in vm.model("qps")["qps"] if qp["type"] == "RC"}
    for cq in sorted(pooled):
        overrun(vm, cq)
    until(lambda: "starting error recovery" in log.read(), seconds=10)
    await_controller(vm, "live")
    await_progress(ledger.job, dots=8)
    ledger.stop()
    ledger.disconnect()
    ledger.connect()
    ledger.verify()
    ledger.disconnect()
    assert audit.stop_and_check() == 0


@pytest.mark.parametrize("kind", [pytest.param("ud", marks=pytest.mark.stress), "rc"])
def test_no_flush_before_the_qp_has_stopped(boot, kind):
    (vm,) = boot("rust", **STRICT)
    cases = ["error_move_refused", "error_move_and_reset_refused", "fatal_event_of_running_qp"]
    cases += ["send_error_of_receiving_qp", "flush_before_first_arm"]
    with settings(vm, runs_after_fatal_event=1, receives_after_send_error=1):
        assert len(pass_cases(vm, *(f"{kind}_{case}" for case in cases))) == len(cases)


def test_busy_cq_does_not_hold_a_flush_up(boot):
    """The flush comes right behind the 128 entries that were waiting, and the error CQE."""
    (vm,) = boot("rust", **STRICT)
    assert 128 < measure(vm, "ud_flush_on_busy_cq")["polls"] <= 130


@pytest.mark.stress
def test_no_event_for_an_object_whose_create_fails(boot):
    """Floods the next CQ id with events, to hit the gap between CREATE_CQ and copy_to_user.

    The ioctl method that rdma-core uses would leave them queued. The write command frees them.
    """
    (vm,) = boot("rust", kernel="debug")

    def is_streaming() -> bool:
        return any(eq["unread"] for eq in vm.model("eqs")["eqs"] if eq["rdma"])

    with settings(vm, reuse_ids=1), opened(vm) as process:
        channel, cq = process.call("create_comp_channel").fd, process.cq()
        eq = eq_of(vm, cq.id)
        cq.destroy()
        request = {"cqe": 64, "comp_channel": channel, "udata": struct.pack("<Q8x", cq.ring)}
        for turn in range(60):
            process.call("run_on", cpu=turn % 2)
            if not is_streaming():
                vm.model(f"{event(eq, Event.COMPLETION, cq.id)} 1000")
            with refused(errno.EFAULT):
                process.call("create_cq_method", out=8, unwritable="driver", **request)
        until(lambda: not is_streaming())
        assert process.cq().id == cq.id
        with refused(errno.ETIMEDOUT):
            process.event(channel, ms=10)


def test_fatal_event_flushes_a_kernel_qp(boot):
    (vm,) = boot("rust", **STRICT)
    cases = {"ud_fatal_event_flushes", "rc_fatal_event_flushes"}
    assert pass_cases(vm, *cases).keys() == cases
