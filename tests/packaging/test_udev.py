# SPDX-License-Identifier: GPL-2.0
"""rdma-core's udev rules, and those of docs/install.md."""

import re

import pytest

from lab import products
from lab.cache import PROJECT
from lab.guest import Guest
from support import selftest
from support.load import Ledger, await_controller, export_disk
from support.outages import WAYS

pytestmark = pytest.mark.stress

SELFTEST = "packaging/mana-rdma-selftest"
ADD = "udevadm trigger --settle --action add --subsystem-match infiniband"


def follow(vm: Guest, heading: str, variables: str = "") -> str:
    """Runs the commands that docs/install.md gives under a heading."""
    section = (PROJECT / "docs/install.md").read_text().partition(f"\n### {heading}\n")[2]
    commands = re.search(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]
    return vm.run(f'set -eu; sudo() {{ "$@"; }}; {variables}\n{commands}')


@pytest.fixture
def vm(boot):
    (vm,) = boot("rust", fresh=True)
    vm.run(f"/usr/lib/systemd/systemd-udevd --daemon >/dev/null 2>&1 && {ADD}")
    return vm


def test_rdma_cores_names(vm):
    raw, roce = vm.run("ls /sys/class/infiniband").split()
    assert (raw[:5], roce[:5]) == ("rdmap", "rocep")
    module = products.selftest_module(vm.machine.kernel)
    report = vm.run(f"{SELFTEST} --module {module}", timeout=300)
    selftest.assert_passed(report)
    assert report.count(": verified\n") == 4

    vm.run(f"echo 'infiniband {roce}: as ib_core logs' >/dev/kmsg")
    failed = vm.start(f"{SELFTEST} --listen 198.51.100.1").wait(check=False)
    assert f"{roce}: as ib_core logs" in failed
    assert follow(vm, "Find the RoCE device") == f"{roce}\n"


def test_moderation_and_a_name_outlive_servicing(vm):
    disk = Ledger(vm, vm)
    export_disk(vm)
    disk.connect()
    disk.start()
    device = vm.run("cd /sys/class/infiniband && echo roce*").strip()
    follow(vm, "Keep moderation on")
    follow(vm, "Keep a name", f"device={device} name=storage0")

    # Under emulation udev takes seconds. With this delay, it comes before the first attempt.
    vm.run(f"echo 30 >{disk.controller}/reconnect_delay")
    with WAYS["suspend"](vm):
        await_controller(vm, "connecting")
    await_controller(vm, "live")
    disk.stop_and_verify()
    vm.run("udevadm settle")

    pooled = re.findall(r".* poll-ctx SOFTIRQ .*", vm.run("rdma resource show cq dev storage0"))
    assert pooled
    assert all("adaptive-moderation on" in cq for cq in pooled)
    vm.run(ADD)
    assert follow(vm, "Find the RoCE device") == "storage0\n"
