# SPDX-License-Identifier: GPL-2.0
"""Leak checks on the debug kernel: firmware objects, pinned pages and DMA mappings."""

import re
from typing import ClassVar

from lab.guest import Guest
from support.state import KernelLog, await_gids, pinned_pages, reprobe

# The opposite of the model's default for each behaviour that no public source settles.
OTHER_DEVICE = {
    "unsignalled_ud_cqes": 0,
    "unsignalled_mmq_cqes": 1,
    "reuse_ids": 1,
    "event_after_destroy": 1,
    "fatal_with_error_cqe": 1,
}


def dma_mappings(vm: Guest) -> int:
    """Counts the mappings of rings and pinned memory, but not Ethernet's packet buffers."""
    return int(vm.run("grep -c -e coherent -e scatter-gather /sys/kernel/debug/dma-api/dump"))


def holdings(vm: Guest) -> dict:
    await_gids(vm)
    return {"objects": vm.model("objects"), "pinned": pinned_pages(vm), "dma": dma_mappings(vm)}


class Audit:
    """The baseline is a newly probed PCI function, which has no pooled CQs or cached AHs."""

    _baselines: ClassVar[dict[Guest, dict]] = {}

    def __init__(self, vm: Guest) -> None:
        if vm not in self._baselines:
            reprobe(vm)
            self._baselines[vm] = holdings(vm)
        self.vm, self.log, self.baseline = vm, KernelLog(vm), self._baselines[vm]

    def stop_and_check(self) -> int:
        """Reprobes, checks for leaks, and returns the number of objects freed from quarantine."""
        reprobe(self.vm)
        assert holdings(self.vm) == self.baseline
        news = self.log.read()
        assert "for good" not in news
        return sum(map(int, re.findall(r"released (\d+) objects from quarantine", news)))
