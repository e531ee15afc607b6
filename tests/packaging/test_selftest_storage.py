# SPDX-License-Identifier: GPL-2.0
"""mana-rdma-selftest's kernel traffic, its verdict on storage, and its probes of the ledger."""

import re

import pytest

from lab import products
from lab.cache import PROJECT
from lab.consumers import counted
from lab.guest import Guest
from support import selftest
from support.hardware import Feature
from support.load import Ledger, export_disk
from support.model import tolerated
from support.state import firmware_without, reload_driver, settings
from support.vms import KERNELS

SELFTEST = "packaging/mana-rdma-selftest"
STATE = "ls -d /sys/module/mana*; rdma resource show; ip -brief address"
# What the model does whatever its switches are.
FIXED = {
    "answers_old_psn": 1,
    "completes_after_nak": 1,
    "reset_rewinds_rc": 1,
    "deepest_qp": 1,
}


def command(vm: Guest) -> str:
    return f"{SELFTEST} --module {products.selftest_module(vm.machine.kernel)}"


def check_ledger(vm: Guest) -> dict[str, int]:
    """Runs the self-test, and returns the switches that it reports. They must be the model's."""
    with counted(vm) as moved:
        report = vm.run(command(vm), timeout=300)
    selftest.assert_passed(report)
    assert "\nStorage    yes" in report
    figures, model = selftest.ledger(report), vm.model("settings")
    manual = (PROJECT / "docs/hardware.md").read_text()
    assert figures.keys() <= set(re.findall(r"`(\w+)`", manual))
    assert 0 < figures.pop("throttle_events") <= moved["throttled"]
    assert {name: figures.pop(name) for name in FIXED} == FIXED
    assert figures == {name: model[name] for name in figures}
    return figures


@pytest.mark.parametrize("kernel", KERNELS)
def test_reports_the_device_and_leaves_nothing(boot, kernel):
    """A shared VM may have an NVMe port, and the self-test fills no EQ beside a listener."""
    (vm,) = boot("rust", kernel=kernel, fresh=True)
    before = vm.run(STATE), vm.model("objects")
    assert len(check_ledger(vm)) == 13
    assert (vm.run(STATE), vm.model("objects")) == before


@pytest.mark.stress
def test_the_report_follows_the_switches(boot):
    (vm,) = boot("rust", fresh=True)
    usual = check_ledger(vm)
    vm.use("none")
    # The probe of a UD QP's rings breaks the protocol of a device that does not rewind them.
    with settings(vm, **{name: 1 - value for name, value in usual.items()}), tolerated(vm) as seen:
        reload_driver(vm)
        assert check_ledger(vm) == {name: 1 - value for name, value in usual.items()}
    assert all("doorbell" in violation for violation in seen)


@pytest.mark.stress
def test_fills_no_eq_while_nvme_is_busy(boot):
    (vm,) = boot("rust", fresh=True)
    disk = Ledger(vm, vm)
    export_disk(vm)
    disk.connect()
    disk.start()
    with counted(vm) as moved:
        report = vm.run(command(vm), timeout=300)
    disk.stop_and_verify()
    assert moved["throttled"] == 0
    assert "fills an EQ: left out, as the device is in use by nvme_rdma, nvmet_rdma" in report
    selftest.assert_passed(report)
    assert "\nStorage    yes" in report


@pytest.mark.stress
def test_fails_on_a_corrupt_fast_registration(boot):
    (vm,) = boot("rust")
    with settings(vm, corrupt_fast_mr=1):
        verdict = selftest.failure(vm, command(vm))
    assert re.match("FAIL: fast registration fails on a kernel RC QP: .* is wrong", verdict)
    assert "mana_rdma_selftest" not in vm.run("lsmod")


@pytest.mark.stress
def test_says_why_storage_was_not_verified(boot):
    (vm,) = boot("rust")
    assert re.search("\nStorage    not tested: .*mana_rdma_selftest not found", vm.run(SELFTEST))
    with firmware_without(vm, Feature.EXTENDED_WQE):
        assert "\nStorage    no: the driver offers no kernel RC" in vm.run(command(vm))


@pytest.mark.stress
def test_a_peers_run_passes_if_the_own_address_fails(boot):
    """The two QPs that reach the peer are the last that firmware creates."""
    client, server = boot("rust", "rust", fresh=True)
    listener = server.start(f"{SELFTEST} --listen")
    listener.expect("run on the peer")
    client.model("fault CREATE_RC_QP 3+ refuse")
    report = client.run(f"{command(client)} {server.address}")
    assert "\nStorage    not tested: a program cannot reach" in report
