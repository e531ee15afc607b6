# SPDX-License-Identifier: GPL-2.0
"""The test harness itself: guest commands, and the detection of kernel reports."""

import pytest

from lab.cache import Failure
from lab.guest import FOREIGN_LEAK, MANA_KO_REPORT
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


def test_kernel_warning_is_a_problem(boot):
    (vm,) = boot("c")
    vm.run("echo '<4>WARNING: a drill' >/dev/kmsg")
    (problem,) = vm.problems()
    assert "a drill" in problem
