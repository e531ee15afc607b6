# SPDX-License-Identifier: GPL-2.0
"""The data path of a `Process`: WQEs of one buffer, doorbells and CQEs, as in docs/hardware.md."""

import struct
from types import SimpleNamespace

from support.uverbs import CQE_SIZE, RC, Process, Ring

# WQE opcodes, and CQE types.
SEND, WRITE, READ = 2, 5, 7
UC_SENT, RECEIVED, ACKNOWLEDGED, FAILED = 1, 3, 7, 34
SQ_DOORBELL, RQ_DOORBELL, PSN_DOORBELL, CQ_DOORBELL = 0, 0x400, 0x408, 0x800
MTU = 1024
CHECK_SN, CHECK_RSN, SIGNALLED, GENERATION = 1 << 30, 1 << 12, 1 << 6, 1 << 5


def doorbell(process: Process, register: int, queue: int, count: int, position: int) -> None:
    value = position << 32 | count << 24 | queue
    process.call("store", address=process.doorbells + register, value=value)


def sge(mr, offset: int, size: int) -> bytes:
    return struct.pack("<QII", mr.iova + offset, mr.lkey, size)


def post(process: Process, ring: Ring, register: int, wqe: bytes) -> None:
    process.call("poke", address=ring.address + ring.tail, data=wqe)
    ring.tail += len(wqe)
    doorbell(process, register, ring.id, register == RQ_DOORBELL, ring.tail)


def post_receive(process: Process, ring: Ring, buffer: bytes, flags=0, oob=(0, 0)) -> None:
    post(process, ring, RQ_DOORBELL, struct.pack("<4I", 0, 1 | 2 << 8 | flags, *oob) + buffer)


def post_frame(process: Process, qp, buffer: bytes) -> None:
    """Sends one Ethernet frame on a raw packet QP."""
    header = struct.pack("<4I", 0, 1 | 2 << 8, qp.cq.id << 8, qp.vport_offset << 24)
    post(process, qp.sq, SQ_DOORBELL, header + buffer)


def arm(process: Process, cq, index: int) -> None:
    """Asks for a completion event, having polled `index` entries."""
    doorbell(process, CQ_DOORBELL, cq.id, 0, 1 << 31 | cq.cqe + index)


def poll(process: Process, cq) -> SimpleNamespace:
    """Waits for the next CQE. It works only until the CQ wraps, as it tests for owner bits."""
    address = cq.ring + cq.polled * CQE_SIZE
    cq.polled += 1
    process.call("await", address=address + CQE_SIZE - 1)
    words = struct.unpack("<16I", process.peek(address, CQE_SIZE))
    return SimpleNamespace(type=words[0] & 0xFF, error=words[0] >> 8 & 0x3FF, words=words)


def request(process: Process, qp, kind: int, local, size: int, remote=None, at=0, offset=0):
    """Moves `size` bytes between `offset` in `local` and `at` in `remote`, and returns the CQE."""
    sq, buffer, details = qp.sq, sge(local, offset, size), (0, 0, 0, 0)
    if remote:
        details = (*divmod(remote.iova + at, 1 << 32), remote.rkey, size)
    if kind == READ:
        post_receive(process, qp.reads, buffer, CHECK_SN, (sq.psn, sq.ssn))
        buffer = struct.pack("<QII", 1, 0, 0)
    oob = struct.pack("<6I", kind | SIGNALLED | sq.psn << 8, sq.ssn, *details)
    flags = MTU << 16 | (CHECK_SN if kind != READ else CHECK_RSN * qp.fixed)
    if qp.fixed:
        rsn = qp.reads.tail // 32 if kind == READ else 0
        header, rest = (GENERATION, 1 | 7 << 8 | flags), struct.pack("<I12x", rsn) + buffer
    else:
        header, rest = (1, 2 | 6 << 8 | flags), buffer + bytes(16)
    sq.psn, sq.ssn = sq.psn + max(1, -(-size // MTU)), sq.ssn + 1
    if qp.kind == RC:
        doorbell(process, PSN_DOORBELL, qp.reads.id, 1, sq.psn - 1)
    post(process, sq, SQ_DOORBELL, struct.pack("<2I", *header) + oob + rest)
    return poll(process, qp.cq)


def connect(process: Process, a, b, address: str = "", gid_index: int | None = None, **more):
    """Connects two QPs through an address of the VM. `more` are attributes for the move to RTR."""
    address, port = address or process.vm.address, more.pop("port", 1)
    gid_index = process.vm.gid_index(":" in address) if gid_index is None else gid_index
    for qp, peer in ((a, b), (b, a)):
        init, rtr, rts = process.steps(qp, peer.qpn, address, gid_index, port)
        for step in (init, rtr | more, rts):
            process.modify(qp, **step)
    return a, b


def rc_pair(process: Process, pd, **route):
    return connect(process, *(process.rc_qp(pd, process.cq()) for _ in range(2)), **route)


def filled(process: Process, mr):
    process.call("fill", address=mr.address, size=mr.size)
    return mr


def equal(process: Process, address: int, other: int, size: int) -> bool:
    return bool(process.call("compare", address=address, other=other, size=size).equal)


def check_write(process: Process, pd, qp, size: int = 3000) -> None:
    source, target = filled(process, process.mr(pd, size)), process.mr(pd, size)
    assert request(process, qp, WRITE, source, size, target).type == ACKNOWLEDGED
    assert equal(process, source.address, target.address, size)
