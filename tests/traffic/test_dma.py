# SPDX-License-Identifier: GPL-2.0
"""Traffic behind an IOMMU and through swiotlb, where a missing DMA mapping or sync shows."""

import errno

import pytest

from lab.consumers import pass_cases
from support.audit import Audit
from support.fio import FIO, verified_bytes
from support.load import Ledger, await_progress, export_disk
from support.state import opened, settings
from support.traffic import PROGRAMS
from support.uverbs import refused
from support.vms import KERNELS, STRICT

BOUNCING = {"kernel_arguments": ("swiotlb=force",), "stock_peer": True}

# Together these cases use every ring, page list and address vector that the device reads.
CASES = ["ud_send_sizes", "ud_scatter_gather", "rc_scatter_gather", "rc_short_page_lists"]
CASES += ["rc_tag_rotation", "rc_register_and_use_in_one_list", "rc_flush_both_send_queues"]


def run_nvme(host, target) -> Ledger:
    export_disk(target)
    ledger = Ledger(host, target)
    ledger.connect()
    ledger.start()
    return ledger


def end_nvme(ledger: Ledger) -> None:
    ledger.stop_and_verify()
    ledger.disconnect()


@pytest.mark.stress
def test_iommu_and_a_lossy_link(boot, seed):
    (vm,) = boot("rust", **STRICT)
    assert vm.run("cat /sys/class/net/eth0/device/iommu_group/type") == "DMA\n"
    audit, before = Audit(vm), vm.model("counters")
    ledger = run_nvme(vm, vm)
    with settings(vm, lose_percent=1, reorder_percent=5, seed=seed + 1, min_ack_timeout_ms=50):
        await_progress(ledger.job, dots=4)
    end_nvme(ledger)
    assert vm.model("counters")["retransmits"] > before["retransmits"]
    assert audit.stop_and_check() == 0


@pytest.mark.stress
def test_iommu(boot):
    (vm,) = boot("rust", **STRICT)
    audit = Audit(vm)
    pass_cases(vm, *CASES)
    for program in ("pingpong_events", "read_bw_cm"):
        PROGRAMS[program](vm, vm)
    assert audit.stop_and_check() == 0


@pytest.mark.stress
@pytest.mark.parametrize("kernel", KERNELS)
def test_bounce_buffers(boot, kernel):
    """With either driver, ib_core refuses to pin user memory that would need a bounce buffer."""
    vm, peer = boot("c", "rust", kernel=kernel, fresh=True, **BOUNCING)
    for driver in ("c", "rust"):
        vm.use(driver)
        with opened(vm) as process, refused(errno.EIO):
            process.mr(process.pd())
    pass_cases(vm, *CASES)
    # nvmet-rdma maps a buffer before it fills it and never syncs, so the target cannot bounce.
    ledger = run_nvme(vm, peer)
    ledger.stop_and_verify()
    # swiotlb maps at most 256 KiB in one piece, and a huge page is contiguous.
    job = f"--filename={ledger.disk} --name=large --bs=1m --size=4m --iodepth=2"
    if kernel == "stock":
        vm.run("echo 8 >/proc/sys/vm/nr_hugepages")
        job += " --iomem=shmhuge"
    assert verified_bytes(vm.run(f"{FIO} {job}", timeout=120)) == [4 << 20]
    ledger.disconnect()
    assert int(vm.run("cat /sys/kernel/debug/swiotlb/io_tlb_used")) > 0
