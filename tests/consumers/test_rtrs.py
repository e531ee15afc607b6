# SPDX-License-Identifier: GPL-2.0
"""Two faults of RTRS in docs/consumers.md are its own: Soft-RoCE alone shows them."""

import pytest

from lab.cache import Failure
from lab.consumers import pass_cases
from support.protocols import Rnbd

pytestmark = pytest.mark.stress

# Jobs that wake up on one CPU preempt each other inside rtrs_clt_request().
PREEMPTING = (
    "fio --filename=/dev/rnbd0 --direct=1 --rw=randread --bs=4k --cpus_allowed=0 --time_based "
    "--runtime=20 --exitall_on_error --name=busy --ioengine=libaio --iodepth=16 "
    "--name=waking --thinktime=500 --numjobs=2 --nice=-20"
)


def test_the_default_path_policy_fails_io_under_preemption(boot):
    client, server = boot("rxe", "rxe", fresh=True, kernel_arguments=("preempt=full",))
    Rnbd(client, server)
    client.run(PREEMPTING)
    client.run(f"echo min-inflight >/sys/class/rtrs-client/{client.name}/mpath_policy")
    client.start(PREEMPTING).wait(check=False)
    log = client.run("dmesg")
    assert "failed to transfer IO, err: -103" in log
    assert "disconnected" not in log


def test_the_server_sizes_its_mr_by_merged_segments(boot):
    server, client = boot("rust", "rxe", fresh=True, iommu=True, stock_peer=True)
    server.run("modprobe rtrs_server always_invalidate=0 sess_queue_depth=16")
    with pytest.raises(Failure, match=r"rnbd-client\.sh: .* I/O error"):
        Rnbd(client, server)
    assert "session allocation failed: -12" in server.run("dmesg")
    # Soft-RoCE maps nothing through an IOMMU. Given the merged segment, it fails in the same way.
    pass_cases(client, "rc_segment_longer_than_the_mr")
