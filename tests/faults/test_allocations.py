# SPDX-License-Identifier: GPL-2.0
"""Each allocation and user copy on the control path fails in turn, through fail-nth."""

import collections
import contextlib
import errno
import itertools
import random
import re

import pytest

from support.audit import Audit
from support.state import objects, opened
from support.uverbs import Process
from support.vms import STRICT
from support.workloads import CASES, DEVICES, GROUPS, KERNEL, PROBES, bind, prepared

# Commands of the shell that do not reach the driver.
NO_VERBS = {"open", "open_events", "map", "udmabuf", "read", "write"}

# ib_core returns its own errnos when it cannot map a doorbell page or look up a route.
ERRORS = {errno.ENOMEM, errno.EFAULT, errno.EAGAIN, errno.ENOBUFS}
# ib_uverbs copies the padding after a table's handles, and reports a failed copy as EOPNOTSUPP.
MORE_ERRORS = {"create_table": {errno.EOPNOTSUPP}}


class Spent(Exception):
    """The verb failed after it had taken effect, so the workload cannot go on."""


class Starved(Process):
    """Tries each verb with its first allocation failing, then its second, until none is left.

    A verb may take effect despite the failure. The next run of the workload continues the count.
    """

    def __init__(self, vm) -> None:
        super().__init__(vm)
        self.next_nth: dict[tuple, int | None] = {}
        self.calls: collections.Counter = collections.Counter()
        self.failures = 0

    def call(self, command: str, **arguments):
        if command in NO_VERBS:
            return super().call(command, **arguments)
        self.calls[command] += 1
        verb = (command, self.calls[command])
        while nth := self.next_nth.setdefault(verb, 1):
            before, self.next_nth[verb] = objects(self.vm), nth + 1
            try:
                answer = super().call(command, fail_nth=nth, **arguments)
            except OSError as error:
                destroys = command.startswith(("de", "free"))
                if destroys and error.errno == errno.ENOENT and nth > 1:
                    self.next_nth[verb] = nth
                    raise Spent from error
                assert self.injected, (verb, nth)
                assert error.errno in ERRORS | MORE_ERRORS.get(command, set()), (verb, nth)
                self.failures += 1
                if destroys and objects(self.vm) != before:
                    raise Spent from error
                # A failed QP uses up a ring's DMA region, and the next QP creates it again.
                assert objects(self.vm) | {"region": 0} == before | {"region": 0}, (verb, nth)
            else:
                self.next_nth[verb] = nth + 1 if self.injected else None
                return answer
        return super().call(command, **arguments)


def starve_program(vm, name: str) -> int:
    process, before = Starved(vm), objects(vm)
    with prepared(process, name) as run:
        while not process.next_nth or any(process.next_nth.values()):
            process.calls.clear()
            with contextlib.suppress(Spent):
                run()
    process.end()
    assert objects(vm) == before, name
    return process.failures


def starve_kernel(vm, name: str) -> int:
    process, failures = Process(vm), 0
    with prepared(process, name) as run:
        before = objects(vm)
        for nth in itertools.count(1):
            with contextlib.suppress(OSError):
                run(nth)
            log = process.read(f"{CASES}/log")
            assert objects(vm) == before, (nth, log)
            if not log.startswith("spare="):
                assert re.search(r"ENOMEM|-12\b|-105\b|gave 0+$", log), (nth, log)
                failures += 1
            elif log != "spare=0\n":
                break
    return failures


def starve_probe(vm, name: str, choose: random.Random) -> int:
    """Fails each allocation of the driver's probe, and a sample of ib_core's thousands.

    The other workloads cover the verbs that ib_core calls during registration.
    """
    process, failures, device = Process(vm), 0, DEVICES[name.removeprefix("probe_")]
    with prepared(process, name):
        for nth in [*range(1, 81), *choose.sample(range(81, 1000), 12)]:
            before = objects(vm)
            try:
                bind(process, device, fail_nth=nth)
            except OSError as error:
                assert process.injected, (nth, error)
                failures += 1
            else:
                try:
                    bind(process, device, "unbind", fail_nth=choose.randrange(10, 100))
                except OSError:
                    # The write failed before it reached the bus.
                    bind(process, device, "unbind")
            # mana.ko leaks the DMA region of an EQ that it fails to create.
            assert objects(vm) | {"region": 0} == before | {"region": 0}, nth
    return failures


def prepare_failures(vm) -> None:
    vm.run(
        "cd /sys/kernel/debug && tee {failslab,fail_page_alloc,fail_usercopy}/verbose "
        "{failslab,fail_page_alloc}/ignore-gfp-wait fail_page_alloc/{ignore-gfp-highmem,min-order} "
        "<<<0"
    )


def starve(vm, seed: int, names: list[str]) -> int:
    prepare_failures(vm)
    audit, total = Audit(vm), 0
    for name in names:
        if name in PROBES:
            failures = starve_probe(vm, name, random.Random(seed))
        else:
            failures = (starve_kernel if name in KERNEL else starve_program)(vm, name)
        print(name, failures)
        assert failures, name
        total += failures
    assert audit.stop_and_check() == 0
    return total


@pytest.mark.stress
def test_dma_debugger_outlasts_the_failures(boot):
    """dma-debug allocates for each newly mapped page, so some injected failures hit it."""
    (vm,) = boot("rust", **STRICT)
    prepare_failures(vm)
    with opened(vm) as process:
        pd = process.pd()
        for _, nth in itertools.product(range(30), range(1, 20)):
            with contextlib.suppress(OSError):
                process.mr(pd, fail_nth=nth)
    assert vm.run("cat /sys/kernel/debug/dma-api/disabled").strip() == "N"


def test_sample(boot, seed):
    (vm,) = boot("rust", **STRICT)
    assert starve(vm, seed, [random.Random(seed).choice(["mr", "cq", "dm_mr"])])


@pytest.mark.stress
@pytest.mark.parametrize("group", GROUPS)
def test_every_allocation(boot, seed, group, record_property):
    (vm,) = boot("rust", **STRICT)
    record_property("failures", starve(vm, seed, GROUPS[group]))
