# SPDX-License-Identifier: GPL-2.0
"""The cases of the in-kernel consumer, tests/fixtures/modules/verbs_test."""

import pytest

from lab import rping
from lab.consumers import measure, pass_cases, run_cases
from lab.guest import Guest
from support.audit import OTHER_DEVICE
from support.hardware import Feature, Vendor
from support.state import KernelLog, firmware_without, settings
from support.uverbs import WcStatus
from support.vms import KERNELS, OLDER_SERIES
from support.workloads import CASES

# The cases that Soft-RoCE fails, each with the message of the failed check.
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

# These cases take most of the time, and no switch of OTHER_DEVICE affects them.
LONG = ("ud_cq_sizes", "rc_rsn_wrap", "ud_deepest_queues", "rc_deepest_queues")

# The vendor's error codes for each ib_wc_status, from rdma-core's providers/mana and the kernel's
# kernel RC patches. NAK_INVALID_REQUEST has the status that the specification gives it.
STATUS_OF_CODES = {
    WcStatus.LOC_LEN_ERR: [
        Vendor.RX_PACKET_LENGTH,
        Vendor.RX_MESSAGE_TOO_LONG,
        Vendor.RX_READ_RESPONSE_LENGTH,
    ],
    WcStatus.LOC_QP_OP_ERR: [
        Vendor.RX_WQE_MALFORMED,
        Vendor.TX_WQE_CORRUPT,
        Vendor.TX_WQE_BUS_ERROR,
        Vendor.TX_SGE_BUS_ERROR,
        Vendor.TX_QUEUE_STATE,
        Vendor.TX_CLIENT_MISBEHAVES,
        Vendor.TX_WQE_SIZE,
        Vendor.TX_WQE_MALFORMED,
        Vendor.TX_WQE_UNSUPPORTED,
        Vendor.TX_MESSAGE_LENGTH,
        Vendor.TX_MTU,
    ],
    WcStatus.LOC_PROT_ERR: [
        Vendor.RX_SGE_INVALID,
        Vendor.RX_SGE_RANGE,
        Vendor.RX_SGE_RIGHTS,
        Vendor.TX_WQE_RIGHTS,
        Vendor.TX_WQE_RANGE,
        Vendor.TX_WQE_INVALID,
        Vendor.TX_SGE_RIGHTS,
        Vendor.TX_SGE_RANGE,
        Vendor.TX_SGE_INVALID,
        Vendor.KEY_MISSING,
        Vendor.KEY_INDEX,
        Vendor.KEY_TAG,
        Vendor.KEY_PD,
        Vendor.KEY_RIGHTS,
        Vendor.KEY_TOO_MANY_PAGES,
        Vendor.KEY_TOO_FEW_PAGES,
        Vendor.KEY_STATE,
    ],
    WcStatus.WR_FLUSH_ERR: [Vendor.RX_POSTED_AT_DISABLE],
    WcStatus.LOC_ACCESS_ERR: [Vendor.RX_WRONG_FUNCTION],
    WcStatus.REM_INV_REQ_ERR: [Vendor.RX_INVALID_REQUEST, Vendor.NAK_INVALID_REQUEST],
    WcStatus.REM_ACCESS_ERR: [
        Vendor.RX_RKEY_INVALID,
        Vendor.RX_RKEY_RIGHTS,
        Vendor.RX_RKEY_RANGE,
        Vendor.NAK_REMOTE_ACCESS,
    ],
    WcStatus.REM_OP_ERR: [Vendor.NAK_REMOTE_OPERATION],
    WcStatus.RETRY_EXC_ERR: [Vendor.RETRIES_EXCEEDED],
    WcStatus.RNR_RETRY_EXC_ERR: [Vendor.RNR_RETRIES_EXCEEDED],
    WcStatus.FATAL_ERR: [
        Vendor.RX_CLIENT_MISBEHAVES,
        Vendor.RX_WRONG_CLIENT,
        Vendor.RX_BUS_ERROR,
        Vendor.RX_NO_WQE,
        Vendor.RX_WQE_INVALID,
        Vendor.RX_WQE_RIGHTS,
        Vendor.RX_WQE_RANGE,
        Vendor.TX_QP_STATE,
        Vendor.TX_BAD_NPT,
        Vendor.TX_UNKNOWN_SOURCE,
        Vendor.TX_WRONG_FUNCTION,
    ],
    WcStatus.GENERAL_ERR: [Vendor.UNASSIGNED],
}


def short_cases(vm: Guest) -> list[str]:
    measure(vm, "ud_source_address")
    cases = vm.run(f"cat {CASES}/cases").split()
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


@pytest.mark.stress
@pytest.mark.parametrize("series", OLDER_SERIES)
def test_cases_on_an_older_series(boot, series):
    (vm,) = boot("rust", series=series, fresh=True)
    assert pass_cases(vm, timeout=900).keys() >= {*short_cases(vm), *LONG}
    assert_nothing_left(vm)


@pytest.mark.parametrize("kernel", KERNELS)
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


def test_kernel_consumers_do_not_see_the_ethernet_device(boot):
    (vm,) = boot("rust")
    assert "manae_0" in vm.run("ibv_devices")
    output = vm.start("verbs-test manae_0 ud_flush_sends").wait(check=False)
    assert "there is no device manae_0" in output


def test_a_refusal_names_its_cause(boot):
    (vm,) = boot("rust")
    log = KernelLog(vm)
    pass_cases(vm, "ud_no_global_rkey", "rc_mr_limits")
    assert log.read().count("cannot have a global rkey: load it with register_always=Y") == 1
    assert "cannot have an MR of 505 pages: the limit is 504" in log.read()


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


@pytest.mark.parametrize(
    "feature", [Feature.EXTENDED_WQE, Feature.POWER_OF_TWO_SQ], ids=["bit-9", "bit-14"]
)
def test_firmware_without_kernel_rc(boot, feature):
    (vm,) = boot("rust")
    count = "dmesg | grep -c 'kernel RC' || true"
    before = int(vm.run(count))
    with firmware_without(vm, feature):
        pass_cases(vm, "ud_rc_refused")
        rping.run(vm, vm, f"-a {vm.address}", 2)
        assert int(vm.run(count)) == before + 1


def test_firmware_without_the_optional_features(boot):
    (vm,) = boot("rust")
    with firmware_without(vm, Feature.MSN_IN_WQE, Feature.PAGE_LIST_IN_SGL):
        pass_cases(vm, "rc_random_lists", "rc_short_page_lists", "rc_longest_page_list")


@pytest.mark.stress
@pytest.mark.parametrize("kernel", ["stock", "debug"])
def test_fsn_wrap(boot, kernel):
    (vm,) = boot("rust", kernel=kernel)
    pass_cases(vm, "rc_fsn_wrap", timeout=3600)
