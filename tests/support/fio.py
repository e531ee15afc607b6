# SPDX-License-Identifier: GPL-2.0
"""Data that fio writes, reads back and checks."""

import json

from lab.consumers import NVME_DISK
from lab.guest import Guest
from support.uverbs import MIB

FIO = (
    "fio --output-format=json --direct=1 --ioengine=libaio --iodepth=32 "
    "--rw=randwrite --verify=crc32c --verify_fatal=1 --verify_state_save=0"
)


def verified_bytes(output: str) -> list[int]:
    jobs = json.loads(output[output.index("{") :])["jobs"]
    assert [job["error"] for job in jobs] == [0] * len(jobs)
    return [job["read"]["io_bytes"] for job in jobs]


def verify_disk(host: Guest, sizes: dict[str, int], disk: str = NVME_DISK) -> None:
    """Writes and reads back so many MiB, for each range of block sizes."""
    jobs = [
        f"--name={blocks} --stonewall --bsrange={blocks} --size={size}m --randseed={seed}"
        for seed, (blocks, size) in enumerate(sizes.items())
    ]
    output = host.run(" ".join([FIO, f"--filename={disk}", *jobs]), timeout=300)
    for verified, size in zip(verified_bytes(output), sizes.values(), strict=True):
        assert verified > size * MIB // 2
