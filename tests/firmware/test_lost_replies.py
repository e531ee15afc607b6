# SPDX-License-Identifier: GPL-2.0
"""One command gets no reply. The device is healthy again within a minute, with no operator."""

import errno
import time

import pytest

from lab.network import SPARE_ADDRESS, gid
from support.load import Ledger, await_controller, await_progress, export_disk
from support.model import has_working_gsi_qp
from support.outages import WAYS
from support.state import (
    KernelLog,
    await_gids,
    await_reset,
    commands,
    is_resetting,
    objects,
    opened,
    reprobe,
    until,
)
from support.traffic import rping
from support.uverbs import refused

# On one CPU in lockstep with the model, mana.ko's own poll beats even its wait of 1 ms. So mana.ko
# never resets the function by itself.
PATIENT = {"cpus": 1, "lockstep": True, "rdma_core": "latest"}


def await_rdma_cm(vm, seconds: float = 60) -> None:
    until(lambda: has_working_gsi_qp(vm), seconds)
    await_gids(vm)
    rping(vm, vm)


def test_slow_firmware_is_waited_for_again(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        vm.model("timeout 500")
        vm.model("fault CREATE_PD 1 drop")
        vm.model("fault any 1+ late 10")
        with refused(errno.ETIMEDOUT):
            process.pd()
        process.mr(process.pd())
    reprobe(vm)


@pytest.mark.stress
def test_nvme_reconnects_after_a_lost_reply(boot, record_property):
    """This waits for mana.ko's default timeout of 30 s."""
    (vm,) = boot("rust", fresh=True, **PATIENT)
    export_disk(vm)
    ledger = Ledger(vm, vm)
    ledger.connect()
    ledger.start()
    vm.model("fault CREATE_RC_QP 1 mute")
    vm.model("fault any 1+ late 10")
    commands(vm)
    start, sent = time.monotonic(), []
    vm.start(f"echo 1 >{ledger.controller}/reset_controller")
    until(lambda: sent.extend(commands(vm)) or sent.count("CREATE_RC_QP") > 1, 60)
    await_controller(vm, "live")
    await_progress(ledger.job, dots=2)
    record_property("seconds", time.monotonic() - start)
    assert 30 < time.monotonic() - start < 60
    ledger.stop_and_verify()


@pytest.mark.stress
@pytest.mark.parametrize("effect", ["drop", "mute"])
def test_each_command_of_the_probe_after_a_servicing(boot, effect):
    (vm,) = boot("rust", fresh=True, **PATIENT)
    with WAYS["suspend"](vm):
        commands(vm)
    await_gids(vm)
    for name in dict.fromkeys(commands(vm)):
        print(name)
        with WAYS["suspend"](vm):
            fired = vm.model("counters")["faults_fired"]
            vm.model("timeout 300")
            vm.model(f"fault {name} 1 {effect}")
        until(lambda: vm.model("counters")["faults_fired"] > fired)  # noqa: B023
        await_rdma_cm(vm)
        # This frees what the lost reply has leaked.
        reprobe(vm)


@pytest.mark.stress
@pytest.mark.parametrize("fault", ["CREATE_UD_QP 1 mute", "DESTROY_UD_QP 1 drop"])
def test_lost_reply_in_a_restart_of_the_gsi_qp(boot, fault):
    """Firmware keeps a GSI QP that the driver cannot destroy, and refuses another."""
    (vm,) = boot("rust", fresh=True, **PATIENT)
    vm.model("timeout 300")
    vm.model(f"fault {fault}")
    vm.model("qp-fatal 1")
    await_rdma_cm(vm)


@pytest.mark.stress
@pytest.mark.parametrize("effect", ["drop", "mute"])
def test_lost_reply_for_an_address(boot, effect):
    (vm,) = boot("rust", fresh=True, **PATIENT)
    await_gids(vm)
    count = objects(vm)["gid"]
    vm.model("timeout 300")
    vm.model(f"fault CONFIG_IP_ADDR 1 {effect}")
    vm.run(f"ip address add {SPARE_ADDRESS}/24 dev eth0")
    vm.run(f"gid-index mana_0 {gid(SPARE_ADDRESS).hex()}")
    assert objects(vm)["gid"] == count + 1


@pytest.mark.stress
def test_a_reset_that_does_not_help_is_not_repeated(boot):
    (vm,) = boot("rust", fresh=True, **PATIENT)
    log = KernelLog(vm)
    with WAYS["suspend"](vm):
        # A wrong size counts as a lost reply, without the wait.
        vm.model("fault CREATE_ADAPTER 1+ resize 4096")
    until(lambda: is_resetting(vm))
    await_reset(vm)
    assert log.read().count("probing once more") == 2
    assert log.read().count("stopping all DMA") == 1
    assert not is_resetting(vm)
