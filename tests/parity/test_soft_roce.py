# SPDX-License-Identifier: GPL-2.0
"""Linux's Soft-RoCE and Wireshark both accept the model's frames as RoCEv2."""

import subprocess
from pathlib import Path

import pytest

from lab import network, root
from support.traffic import PROGRAMS, pingpong, rping


@pytest.mark.parametrize("program", ["pingpong", "rping"])
@pytest.mark.parametrize(
    ("ipv6", "role"),
    [
        pytest.param(False, "client", id="ipv4-client", marks=pytest.mark.stress),
        pytest.param(False, "server", id="ipv4-server"),
        pytest.param(True, "client", id="ipv6-client"),
        pytest.param(True, "server", id="ipv6-server", marks=pytest.mark.stress),
    ],
)
def test_against_soft_roce(boot, ipv6, role, program):
    ours, theirs = boot("rust", "rxe", rdma_core="latest")
    client, server = (ours, theirs) if role == "client" else (theirs, ours)
    PROGRAMS[program](client, server, ipv6=ipv6)


def tshark(capture: Path, condition: str, field: str) -> list[str]:
    """A field of each frame that meets `condition`."""
    inside = Path("/tmp/link.pcap")
    # The payloads are test patterns, which must not be taken for NFS.
    options = ["-o", "ip.check_checksum:TRUE", "--disable-protocol", "rpcordma"]
    # RoCEv2 relies on its ICRC, and Soft-RoCE too sends no UDP checksum.
    options += ["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]
    command = ["tshark", "-n", "-r", inside, *options, "-Y", condition, "-T", "fields", "-e", field]
    return subprocess.check_output(root.enter(command, binds={inside: capture}), text=True).split()


@pytest.mark.stress
def test_tshark_decodes_the_link(boot):
    ours, theirs = boot("rust", "rxe", rdma_core="latest", capture=True, fresh=True)
    pingpong(ours, theirs)
    rping(ours, theirs, ipv6=True)
    rping(theirs, ours)
    ours.end_jobs()
    assert ours.problems() == []
    ours.machine.stop()
    capture = ours.machine.link.capture

    bad = "_ws.malformed || _ws.expert.severity == error || (udp.dstport == 4791 && !infiniband)"
    assert tshark(capture, bad, "frame.number") == []
    sent = tshark(capture, f"infiniband && eth.src == {network.mac(1)}", "infiniband.bth.opcode")
    # The opcodes of the base transport header.
    send, write, read = {0, 1, 2, 4}, {6, 7, 8}, {12, 13, 14, 15}
    acknowledge, datagram = 17, 100
    assert set(map(int, sent)) >= {*send, *write, *read, acknowledge, datagram}
