# SPDX-License-Identifier: GPL-2.0
"""Replies that do not echo the request's type or activity id, and a timeout on one of two NICs."""

import errno
import struct

import pytest

from support.audit import Audit
from support.hardware import ACTIVITY_ID
from support.model import DEFAULT_TIMEOUT, SHORT_TIMEOUT
from support.state import opened, reprobe, settings
from support.uverbs import Process, refused
from support.vms import STRICT
from support.work import check_write, rc_pair

ECHOES = [(0, 0), (1, 0), (0, 1)]


def activity_ids(trace: dict) -> set[int]:
    return {
        struct.unpack_from("<I", bytes.fromhex(each["raw"]), ACTIVITY_ID)[0]
        for each in trace["trace"]
    }


@pytest.mark.parametrize(
    ("echo_type", "echo_activity"),
    [ECHOES[0], *(pytest.param(*echo, marks=pytest.mark.stress) for echo in ECHOES[1:])],
)
def test_no_echo(boot, echo_type, echo_activity):
    (vm,) = boot("rust", **STRICT)
    audit = Audit(vm)
    with settings(vm, echo_type=echo_type, echo_activity=echo_activity):
        reprobe(vm)
        process = Process(vm).open()
        pd = process.pd()
        check_write(process, pd, rc_pair(process, pd)[0])

        # The late reply is to a command of the same type, and names the next PD.
        vm.model(SHORT_TIMEOUT)
        vm.model("fault CREATE_PD 1 late next")
        with refused(errno.ETIMEDOUT):
            process.pd()
        vm.model(DEFAULT_TIMEOUT)
        assert process.pd().number == pd.number + 2
        check_write(process, pd, rc_pair(process, pd)[0])
        process.close()
    audit.stop_and_check()


@pytest.mark.stress
def test_timeout_of_one_nic_leaves_the_other_alone(boot):
    (vm,) = boot("rust", fresh=True, cpus=1, lockstep=True, second_nic=True)
    first = Process(vm).open()
    vm.model(SHORT_TIMEOUT)
    vm.model("fault CREATE_PD 1 drop")
    with refused(errno.ETIMEDOUT):
        first.pd()
    vm.model(DEFAULT_TIMEOUT)
    vm.model("trace")
    first.pd()
    assert 0 not in activity_ids(vm.model("trace"))

    vm.model("trace", nic=2)
    with opened(vm, "mana_1") as second:
        second.mr(second.pd())
    assert activity_ids(vm.model("trace", nic=2)) == {0}
