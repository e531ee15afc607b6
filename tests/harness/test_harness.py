# SPDX-License-Identifier: GPL-2.0
"""The test harness itself: guest commands, and the detection of kernel reports."""

import pytest

from lab.cache import Failure
from lab.guest import CONSUMER_REPORT, FOREIGN_LEAK, MANA_KO_REPORT, unexcused
from support.load import goes_on
from support.protocols import Iser
from support.state import restore_addresses


def test_commands(boot):
    (vm,) = boot("c")
    assert vm.run("echo out; echo error >&2") == "out\nerror\n"
    with pytest.raises(Failure, match="status 3"):
        vm.run("exit 3")
    with pytest.raises(Failure, match="still running"):
        vm.run("sleep 100", timeout=0.1)

    job = vm.start("cat", stdin=True)
    job.write(b"x" * 100_000 + b"end")
    job.expect("end")
    job.kill()
    assert (len(job.wait(check=False)), job.status) == (100_003, 137)


def test_a_daemon_does_not_hold_up_its_command(boot):
    (vm,) = boot("c")
    daemon = int(vm.run("sleep 1000 & echo $!"))
    assert vm.run(f"kill {daemon}") == ""


@pytest.mark.stress
def test_the_excused_warning_needs_no_rdma_driver(boot):
    (vm,) = boot("none", kernel="debug")
    vm.run("echo 1 >/sys/class/net/eth0/device/remove && echo 1 >/sys/bus/pci/rescan")
    restore_addresses(vm)
    assert MANA_KO_REPORT.search(vm.machine.console.read_text())


def test_the_excused_leak_hides_no_other():
    def leak(*frames: str) -> str:
        head = "unreferenced object 0xffff88800dbbf600 (size 576):\n  backtrace (crc aa915f67):\n"
        return head + "".join(f"    {frame}+0x37/0x70\n" for frame in frames)

    node = leak("radix_tree_node_alloc", "radix_tree_insert", "uapi_add_elm", "uapi_merge_def")
    entry = leak("__kmalloc_noprof", "uapi_add_elm", "uapi_merge_def")
    other_node = leak("radix_tree_node_alloc", "radix_tree_insert", "add_dma_entry")
    assert FOREIGN_LEAK.sub("", entry + node + other_node + node) == entry + other_node
    record = leak("__kmalloc_cache_noprof", "smbdirect_connection_create_mr_list")
    mr = leak("__kmalloc_cache_noprof", "ib_alloc_mr", "smbdirect_connection_create_mr_list")
    assert FOREIGN_LEAK.sub("", mr + record) == mr


def test_the_excused_reports_of_consumers_hide_no_other():
    def report(head: str, caller: str) -> str:
        lines = [head, "WARNING: CPU#1", f" {caller}+0xeb/0x150", "---[ end trace 0000 ]---"]
        return "".join(f"[   30.149035] {line}\n" for line in lines)

    sync = "DMA-API: mana 0000:00:04.0: device driver tries to sync DMA memory it has not allocated"
    cfi = "CFI failure at dev_attr_store+0x6b/0xc8 (target: {}+0x0/0x748)"
    theirs = report(sync, "isert_create_send_desc")
    theirs += report(cfi.format("rnbd_clt_map_device_store"), "sysfs_kf_write")
    ours = report(sync, "post_send") + report(cfi.format("poll_cq"), "sysfs_kf_write")
    assert unexcused(ours + theirs + ours) == f"{ours}\n\n{ours}"


@pytest.mark.parametrize(
    "lines",
    [
        ["WARNING: include/net/netdev_lock.h:1", " mana_remove+0x1"],
        [
            "DMA-API: to sync DMA memory it has not allocated",
            "WARNING:",
            " isert_create_send_desc+",
        ],
    ],
)
def test_an_excused_report_hides_none_that_is_mixed_into_it(lines):
    def log(*more: str) -> str:
        return "".join(f"[ 1.0] {line}\n" for line in [*lines, *more, "---[ end trace 0 ]---"])

    assert unexcused(log()) == "\n"
    assert "post_send" in unexcused(log("BUG: KASAN: use-after-free in post_send"))


@pytest.mark.stress
def test_the_excused_dma_report_silences_no_later_one(boot):
    vm, peer = boot("rust", "rust", kernel="debug", stock_peer=True, fresh=True)
    Iser(peer, vm).disconnect()
    errors = int(vm.run("cat /sys/kernel/debug/dma-api/error_count"))
    assert vm.problems() == []
    assert len(CONSUMER_REPORT.findall(vm.machine.console.read_text())) == errors > 1


def test_a_stalled_job_does_not_go_on(boot):
    (vm,) = boot("c")
    assert goes_on(vm.start("while printf .; do sleep 0.01; done"))
    assert not goes_on(vm.start("printf ."))
    with pytest.raises(Failure, match="still running"):
        goes_on(vm.start("printf .; sleep 100"), timeout=0.1)


def test_kernel_warning_is_a_problem(boot):
    (vm,) = boot("c")
    vm.run("echo '<4>WARNING: a drill' >/dev/kmsg")
    (problem,) = vm.problems()
    assert "a drill" in problem
