# SPDX-License-Identifier: GPL-2.0
"""Each storage protocol keeps its data through faults, on the debug kernel behind an IOMMU."""

import signal
import time

import pytest

from lab.consumers import counted, wait_until
from lab.guest import Guest
from support.fio import FIO, verified_bytes, verify_disk
from support.load import Writes, await_io, await_progress, goes_on
from support.outages import WAYS
from support.protocols import Iser, Rnbd, Smb, Srp
from support.state import await_gids, settings, until

pytestmark = pytest.mark.stress


def rc_qps(vm: Guest) -> set[int]:
    return {qp["qpn"] for qp in vm.model("qps")["qps"] if qp["type"] == "RC"}


def packet_loss(vm: Guest, writes: Writes) -> None:
    with settings(vm, lose_percent=3, min_ack_timeout_ms=50), counted(vm) as moved:
        await_progress(writes.job, dots=5)
    assert moved["frames_lost"] > 10


def fatal_event(vm: Guest, writes: Writes) -> None:
    qp = max(rc_qps(vm))
    vm.model(f"qp-fatal {qp}")
    until(lambda: qp not in rc_qps(vm) or writes.job.status is not None, seconds=120)


def servicing(vm: Guest, writes: Writes) -> None:
    with WAYS["suspend"](vm):
        pass
    await_gids(vm)


# The faults through which a protocol's I/O must go on. Through the others it may fail.
SURVIVED = {
    Iser: [packet_loss, fatal_event, servicing],
    Srp: [packet_loss, fatal_event],
    Rnbd: [packet_loss],
    Smb: [packet_loss],
}


@pytest.mark.parametrize("role", ["client", "server"])
@pytest.mark.parametrize("protocol", SURVIVED)
def test_faults(boot, protocol, role):
    options = {"kernel": "debug", "iommu": True, "stock_peer": protocol.kernel == "stock"}
    vm, peer = boot("rust", "rust", fresh=True, **options)
    if (protocol, role) == (Rnbd, "server"):
        # The emulated IOMMU cannot map the default 512 buffers before the client gives up.
        vm.run("modprobe rtrs_server sess_queue_depth=16")
    session = protocol(vm, peer) if role == "client" else protocol(peer, vm)
    survived = SURVIVED[protocol] + ([servicing] if (protocol, role) == (Srp, "server") else [])
    # After a fatal event ib_srp may reconnect twice. It fails its I/O if either try is refused.
    for fault in packet_loss, servicing, fatal_event:
        writes = Writes(session.client, session.disk)
        writes.start()
        fault(vm, writes)
        if fault is servicing:
            session.device_added(vm)
        if goes_on(writes.job):
            writes.stop()
        else:
            assert fault not in survived, writes.job.output
            writes.finish()
            session.restore(vm)
        writes.verify(session.disk)
    verify_disk(session.client, {"4k-256k": 1}, session.disk)
    session.disconnect()


@pytest.mark.parametrize(
    ("side", "has_daemon"), [("client", True), ("server", True), ("client", False)]
)
def test_iser_recovers_under_fio_through_iscsid(boot, side, has_daemon):
    session = Iser(*boot("rust", "rust", fresh=True))
    vm, client = getattr(session, side), session.client
    fio = client.start(
        f"exec {FIO} --filename={session.disk} --name=load --bsrange=4k-32k --size=16m "
        "--verify_backlog=64 --loops=10000"
    )
    await_io(client, session.disk)
    (qp,) = rc_qps(vm)
    if not has_daemon:
        client.run("pkill -KILL iscsid")
    vm.model(f"qp-fatal {qp}")
    if not has_daemon:
        wait_until(client, "dmesg | grep -q 'detected conn error\\|ping timeout'")
        time.sleep(10)
        assert not rc_qps(vm) - {qp}
        client.run("setsid iscsid")
    until(lambda: rc_qps(vm) - {qp}, seconds=50)
    await_io(client, session.disk)
    fio.kill(signal.SIGINT)
    assert verified_bytes(fio.wait(check=False))[0] > 0
