# SPDX-License-Identifier: GPL-2.0
"""The cases of the in-kernel consumer, tests/fixtures/modules/verbs_test."""

import pytest

from lab.consumers import measure, pass_cases, run_cases
from lab.guest import Guest
from support.audit import OTHER_DEVICE
from support.state import firmware_without, settings

# Where Soft-RoCE fails a case: the check that stops it, and the cause.
NO_MODERATION = "is -95, not 0"
FLUSHED = "with 'WR flushed'"
SOFT_ROCE_FAILURES = {
    # It has no modify_cq.
    "ud_moderation_loses_nothing": NO_MODERATION,
    "rc_moderation_loses_nothing": NO_MODERATION,
    "rc_moderation_switched_off_while_held": NO_MODERATION,
    "rc_moderation_timer_dies_with_cq": NO_MODERATION,
    # rxe_requester() enters ERR at a local error, and the flush then drops the request's status.
    "ud_bad_local_key": FLUSHED,
    "rc_bad_local_key": FLUSHED,
    "ud_reuse_right_after_error": FLUSHED,
    "rc_reuse_right_after_error": FLUSHED,
    "rc_bad_invalidation": FLUSHED,
    # send_data_in() expects ENOSPC from copy_data(), which gives another error for a short buffer.
    "rc_receive_too_short": "with 'local QP operation error'",
    # rxe_alloc_mr() does not compare the page count with the limit that it reports.
    "rc_mr_limits": "max_fast_reg_page_list_len + 1) is 0",
    # It checks the opcode even in ERR, so ib_drain_sq() cannot drain its UD QPs.
    "ud_drain_marker": "is -22, not 0",
    # The specification allows these three, but our driver promises more.
    "ud_reused_qp_id": "completions outlived their QP",
    "rc_reused_qp_id": "completions outlived their QP",
    "ud_no_global_rkey": "opened to remote access",
}

# These take most of the time, and none of the behaviours of OTHER_DEVICE has a part in them.
LONG = ("ud_cq_sizes", "rc_rsn_wrap", "ud_deepest_queues", "rc_deepest_queues")

EXTENDED_WQE, POWER_OF_TWO_SQ, MSN_IN_WQE, PAGE_LIST_IN_SGL = 9, 14, 7, 8

# The vendor's error codes for each ib_wc_status, from rdma-core's providers/mana and the kernel's
# kernel RC patches. A NAK for an invalid request (0x161) has the specification's status.
STATUS_OF_CODES = {
    1: [0x005, 0x102, 0x10F],
    2: [0x109, 0x201, 0x205, 0x209, 0x20A, 0x20B, 0x210, 0x211, 0x215, 0x216, 0x217],
    4: [0x143, 0x1C3, 0x202, 0x203, 0x204, 0x206, 0x207, 0x208, *range(0x220, 0x228)],
    5: [0x1C7],
    8: [0x10B, 0x183],
    9: [0x003, 0x161],
    10: [0x043, 0x083, 0x0C3, 0x162],
    11: [0x163],
    12: [0x1C6],
    13: [0x164],
    19: [0x108, 0x10A, 0x10C, 0x111, 0x145, 0x185, 0x1C5, 0x212, 0x213, 0x214, 0x218],
    21: [0x3FE],
}


def short_cases(vm: Guest) -> list[str]:
    measure(vm, "ud_source_address")
    cases = vm.run("cat /sys/kernel/debug/verbs_test/cases").split()
    return [case for case in cases if case not in LONG]


def assert_nothing_left(vm: Guest) -> None:
    vm.run("rmmod verbs_test")
    vm.use("none")
    assert vm.model("objects")["rdma_total"] == 0


@pytest.mark.stress
def test_cases_on_soft_roce(boot):
    _, rxe = boot("rust", "rxe")
    results = run_cases(rxe, timeout=600)
    failures = {case: why for case, why in results.items() if isinstance(why, str)}
    assert failures.keys() == SOFT_ROCE_FAILURES.keys()
    for case, check in SOFT_ROCE_FAILURES.items():
        assert check in failures[case]


def test_cases(boot):
    (vm,) = boot("rust", kernel="debug")
    figures = pass_cases(vm, *short_cases(vm), timeout=900)
    assert figures["ud_flush_sends"] == figures["rc_flush_sends"] == {"flushed": 6}
    assert_nothing_left(vm)


@pytest.mark.parametrize("kernel", ["stock", pytest.param("debug", marks=pytest.mark.stress)])
def test_long_cases(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    figures = pass_cases(vm, *LONG, timeout=900)
    depth = {"depth": vm.model("settings")["max_qp_wr"]}
    assert figures["ud_deepest_queues"] == figures["rc_deepest_queues"] == depth
    assert_nothing_left(vm)


@pytest.mark.stress
def test_cases_on_a_device_that_chooses_otherwise(boot):
    (vm,) = boot("rust", kernel="debug")
    assert not vm.model("settings").items() & OTHER_DEVICE.items()
    with settings(vm, error_cqe_on_disable=0, **OTHER_DEVICE):
        figures = pass_cases(vm, *short_cases(vm), timeout=900)
    assert figures["ud_reused_qp_id"] == figures["rc_reused_qp_id"] == {"reused": 1}
    assert_nothing_left(vm)


@pytest.mark.stress
def test_deepest_queues_in_fragmented_memory(boot):
    (vm,) = boot("rust", kernel="debug")
    measure(vm, "ud_source_address")
    faults = "cd /sys/kernel/debug/fail_page_alloc"
    vm.run(
        f"{faults} && echo 4 >min-order && echo N >ignore-gfp-wait && echo N >ignore-gfp-highmem "
        "&& echo 0 >verbose && echo -1 >times && echo 100 >probability"
    )
    pass_cases(vm, "ud_deepest_queues_fragmented", "rc_deepest_queues_fragmented", timeout=300)
    vm.run(f"{faults} && echo 0 >probability && echo 1 >min-order && echo 1 >times")


def test_vendor_errors(boot):
    """Each code on one RC queue, and one code for each status on both UD queues."""
    (vm,) = boot("rust")
    expected = {}
    for status, codes in STATUS_OF_CODES.items():
        for code in codes:
            expected[f"rc_injected_{'send' if code % 2 else 'receive'}_error={code}"] = status
        for queue in ("send", "receive"):
            expected[f"ud_injected_{queue}_error={codes[0]}"] = status
    vm.model("stall")
    figures = pass_cases(vm, *expected)
    vm.model("resume")
    assert {case: figure["status"] for case, figure in figures.items()} == expected


@pytest.mark.parametrize("feature", [EXTENDED_WQE, POWER_OF_TWO_SQ], ids=["bit-9", "bit-14"])
def test_firmware_without_kernel_rc(boot, feature):
    (vm,) = boot("rust")
    count = "dmesg | grep -c 'kernel RC' || true"
    before = int(vm.run(count))
    with firmware_without(vm, feature):
        pass_cases(vm, "ud_rc_refused")
        rping = f"rping -a {vm.address} -C 2 -V"
        server = vm.start(f"{rping} -s")
        vm.run(f"wait-listening rdma 7174 && {rping} -c")
        server.wait()
        assert int(vm.run(count)) == before + 1


def test_firmware_without_the_optional_features(boot):
    (vm,) = boot("rust")
    with firmware_without(vm, MSN_IN_WQE, PAGE_LIST_IN_SGL):
        pass_cases(vm, "rc_random_lists", "rc_short_page_lists", "rc_longest_page_list")


@pytest.mark.stress
@pytest.mark.parametrize("kernel", ["stock", "debug"])
def test_fsn_wrap(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    pass_cases(vm, "rc_fsn_wrap", timeout=3600)
