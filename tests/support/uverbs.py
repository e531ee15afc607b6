# SPDX-License-Identifier: GPL-2.0
"""A process in a VM that calls verbs directly (programs/uverbs-shell.c), in the driver's ABI."""

import contextlib
import enum
import errno
import json
import os
import struct
from types import SimpleNamespace

import pytest

from lab.guest import Guest
from lab.network import gid

PAGE = 4096
MIB = 1 << 20
HUGE_PAGE = 2 * MIB
CQE_SIZE = 64

# From ib_verbs.h: QP types, QP states and asynchronous events.
RC, UC, UD, RAW_PACKET = 2, 3, 4, 8
RESET, INIT, RTR, RTS, ERR = 0, 1, 2, 3, 6
QP_FATAL, DEVICE_FATAL, PORT_ACTIVE, PORT_ERROR, GID_CHANGE = 1, 8, 9, 10, 18

# Flags of the driver's request to create an RC QP.
FIXED_WQES, MMQ = 1, 2

HASH_KEY = bytes(range(1, 41))

# rdma-core keeps this many bytes behind the ring of a requester SQ.
TRAILER = 16


class Access(enum.IntFlag):
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    ALL = 7
    MW_BIND = 16
    ZERO_BASED = 32
    ON_DEMAND = 64
    RELAXED_ORDERING = 1 << 20


class WcStatus(enum.IntEnum):
    """`enum ib_wc_status`."""

    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    FATAL_ERR = 19
    GENERAL_ERR = 21


# The bit of each attribute in `enum ib_qp_attr_mask`.
MASK_BITS = {
    "qp_state": 0,
    "qp_access_flags": 3,
    "pkey_index": 4,
    "port_num": 5,
    "dest__dgid": 7,
    "path_mtu": 8,
    "timeout": 9,
    "retry_cnt": 10,
    "rnr_retry": 11,
    "rq_psn": 12,
    "max_rd_atomic": 13,
    "min_rnr_timer": 15,
    "sq_psn": 16,
    "max_dest_rd_atomic": 17,
    "dest_qp_num": 20,
}


@contextlib.contextmanager
def refused(number: int):
    """Expects a verb to fail with this errno."""
    with pytest.raises(OSError) as raised:
        yield
    assert errno.errorcode[raised.value.errno] == errno.errorcode[number]


class Process:
    """Its methods return the shell's answers, and raise `OSError` when a verb fails.

    Keywords that a method does not name go to the shell, and replace the method's own.
    """

    def __init__(self, vm: Guest) -> None:
        self.vm = vm
        self.job = vm.start("exec uverbs-shell", stdin=True)

    def send(self, command: str, **arguments) -> None:
        """A name's `__` stands for a dot, and `udata` for `in`."""
        words = [command]
        for name, value in arguments.items():
            text = value.hex() if isinstance(value, bytes) else value
            text = int(text) if isinstance(text, int) else text
            words.append(f"{'in' if name == 'udata' else name.replace('__', '.')}={text}")
        self.job.write(f"{' '.join(words)}\n".encode())

    def answer(self, command: str = "") -> SimpleNamespace:
        line = self.job.take_line()
        assert line.endswith(b"}\n"), line
        fields = {
            name.removeprefix("base.").replace(".", "__"): (
                bytes.fromhex(value) if isinstance(value, str) else value
            )
            for name, value in json.loads(line).items()
        }
        self.injected = fields.pop("injected", 0)
        if number := fields.pop("errno"):
            raise OSError(number, f"{command}: {os.strerror(number)}")
        return SimpleNamespace(**fields)

    def call(self, command: str, **arguments) -> SimpleNamespace:
        self.send(command, **arguments)
        return self.answer(command)

    def _create(self, command: str, undo: str, handle: str, arguments: dict) -> SimpleNamespace:
        made = self.call(command, **arguments)
        made.handle = getattr(made, handle)
        made.destroy = lambda: self.call(undo, **{handle: made.handle})
        return made

    def open(self, device: str = "mana_0") -> "Process":
        self.call("open", device=device)
        self.context = self.call("get_context", out=8)
        self.events = self.call("open_events").fd
        self.doorbells = self.call("map_doorbells").address
        return self

    def close(self) -> None:
        """Closes the device, and with it all objects. It can be opened again."""
        self.call("close")

    def read(self, path: str) -> str:
        return self.call("read", path=path).data.decode()

    def write(self, path: str, text: object, **more) -> None:
        self.call("write", path=path, data=str(text).encode(), **more)

    def end(self) -> None:
        self.job.write(b"")
        self.job.wait()

    def event(self, fd: int | None = None, ms: int = 20_000) -> tuple[int, int]:
        """The next event's type, and its port or the `user_handle` of its object."""
        event = self.call("read_event", fd=self.events if fd is None else fd, ms=ms)
        return event.type, event.element

    def await_event(self, kind: int) -> None:
        while self.event()[0] != kind:
            pass

    def map(self, size: int = PAGE) -> int:
        return self.call("map", size=size).address

    def peek(self, address: int, size: int) -> bytes:
        return self.call("peek", address=address, size=size).data

    def pd(self, flags: int | None = None, **more) -> SimpleNamespace:
        udata = b"" if flags is None else struct.pack("<II", flags, 0)
        pd = self._create("alloc_pd", "dealloc_pd", "pd_handle", {"udata": udata, "out": 8, **more})
        pd.number = int.from_bytes(pd.out[:4], "little")
        return pd

    def mr(self, pd, size=PAGE, address=None, iova=None, access=Access.ALL, **more):
        address = self.map(size) if address is None else address
        iova = address if iova is None else iova
        arguments = {"start": address, "length": size, "hca_va": iova, "access_flags": access}
        arguments |= {"pd_handle": pd.handle, **more}
        mr = self._create("reg_mr", "dereg_mr", "mr_handle", arguments)
        mr.address, mr.iova, mr.size = address, 0 if access & Access.ZERO_BASED else iova, size
        return mr

    def dmabuf_mr(self, pd, buffer, offset, size, iova, access=Access.ALL, **more):
        """`buffer` is the answer to the shell's `udmabuf`."""
        arguments = {"fd": buffer.fd, "offset": offset, "length": size, "iova": iova}
        arguments |= {"pd_handle": pd.handle, "access_flags": access, **more}
        mr = self._create("reg_dmabuf_mr", "dereg_mr", "mr_handle", arguments)
        mr.address, mr.iova, mr.size = buffer.address + offset, iova, size
        return mr

    def dm(self, size: int, **more) -> SimpleNamespace:
        return self._create("alloc_dm", "free_dm", "dm_handle", {"length": size, **more})

    def dm_mr(self, pd, dm, offset, size, access=Access.ALL | Access.ZERO_BASED, **more):
        arguments = {"pd_handle": pd.handle, "dm_handle": dm.handle, "offset": offset}
        arguments |= {"length": size, "access_flags": access, **more}
        mr = self._create("reg_dm_mr", "dereg_mr", "mr_handle", arguments)
        mr.iova, mr.size = 0, size
        return mr

    def mw(self, pd, kind: int, **more) -> SimpleNamespace:
        arguments = {"pd_handle": pd.handle, "mw_type": kind, **more}
        return self._create("alloc_mw", "dealloc_mw", "mw_handle", arguments)

    def cq(self, entries: int = 64, ring: int | None = None, flags: int = 0, **more):
        ring = self.map(entries * CQE_SIZE) if ring is None else ring
        arguments = {"cqe": entries, "comp_channel": -1, "out": 8}
        arguments |= {"udata": struct.pack("<QH6x", ring, flags), **more}
        cq = self._create("create_cq", "destroy_cq", "cq_handle", arguments)
        cq.ring, cq.id, cq.polled = ring, int.from_bytes(cq.out[:4], "little"), 0
        return cq

    def _qp(self, kind: int, pd, cq, udata: bytes, out: int, more: dict) -> SimpleNamespace:
        arguments = {"qp_type": kind, "pd_handle": pd.handle, "udata": udata, "out": out}
        if cq:
            arguments |= {"send_cq_handle": cq.handle, "recv_cq_handle": cq.handle}
            arguments |= {"max_send_wr": 16, "max_recv_wr": 16}
            arguments |= {"max_send_sge": 1, "max_recv_sge": 1}
        qp = self._create("create_qp", "destroy_qp", "qp_handle", arguments | more)
        qp.kind, qp.cq, qp.ids = kind, cq, [word for (word,) in struct.iter_unpack("<I", qp.out)]
        return qp

    def _rings(self, sizes: list[int]) -> list[int]:
        """Maps page-aligned rings. Only the first may be larger than a page."""
        start = self.map((len(sizes) + 1) * PAGE)
        return [start] + [start + (index + 2) * PAGE for index in range(len(sizes) - 1)]

    def rc_qp(self, pd, cq, flags: int | None = None, **more) -> SimpleNamespace:
        """With `flags` the request has the form that came after Linux 7.3."""
        sizes = [PAGE if flags and flags & FIXED_WQES else PAGE + TRAILER] + [PAGE] * 4
        rings = self._rings(sizes)
        udata, out = struct.pack("<4Q4I", *rings[:4], *sizes[:4]), 16
        if flags is not None:
            mmq = (rings[4], sizes[4]) if flags & MMQ else (0, 0)
            udata, out = udata + struct.pack("<QII", *mmq, flags), 24
        qp = self._qp(RC, pd, cq, udata, out, more)
        qp.sq, _, qp.reads, qp.rq, *mmq = map(Ring, rings, qp.ids)
        qp.mmq, qp.fixed = mmq and mmq[0], bool(flags and flags & FIXED_WQES)
        return qp

    def uc_qp(self, pd, cq, flags: int = 0, **more) -> SimpleNamespace:
        rings = self._rings([PAGE] * 3)
        qp = self._qp(UC, pd, cq, struct.pack("<3Q4I", *rings, *[PAGE] * 3, flags), 16, more)
        qp.sq, qp.rq, qp.mmq = map(Ring, rings, qp.ids)
        qp.fixed = False
        return qp

    def raw_qp(self, pd, cq, port: int = 1, **more) -> SimpleNamespace:
        ring = self.map()
        qp = self._qp(RAW_PACKET, pd, cq, struct.pack("<QII", ring, PAGE, port), 16, more)
        qp.sq, cq.id, qp.vport_offset = Ring(ring, qp.ids[0]), qp.ids[1], qp.ids[2]
        cq.polled = 0
        return qp

    def wq(self, pd, cq, **more) -> SimpleNamespace:
        ring = self.map()
        arguments = {"pd_handle": pd.handle, "cq_handle": cq.handle, "max_wr": 16, "max_sge": 1}
        arguments |= {"udata": struct.pack("<QI4x", ring, PAGE), **more}
        wq = self._create("create_wq", "destroy_wq", "wq_handle", arguments)
        wq.cq, wq.rq = cq, Ring(ring, 0)
        return wq

    def table(self, wqs: list, **more) -> SimpleNamespace:
        handles = b"".join(struct.pack("<I", wq.handle) for wq in wqs)
        arguments = {"log_ind_tbl_size": len(wqs).bit_length() - 1, "wq_handles": handles, **more}
        table = self._create("create_table", "destroy_table", "ind_tbl_handle", arguments)
        table.wqs = wqs
        return table

    def rss_qp(self, pd, table, port=1, key_length=40, function=1, **more) -> SimpleNamespace:
        udata = struct.pack("<QB7xI40sI", 0xF, function, key_length, HASH_KEY, port)
        more = {"comp_mask": 1, "rwq_ind_tbl_handle": table.handle, **more}
        qp = self._qp(RAW_PACKET, pd, None, udata, 8 + 64 * 8, more)
        for index, wq in enumerate(table.wqs):
            wq.cq.id, wq.rq.id = qp.ids[2 + 2 * index : 4 + 2 * index]
        return qp

    def modify(self, qp, **attributes) -> None:
        mask = sum(1 << bit for name, bit in MASK_BITS.items() if name in attributes)
        attributes.pop("pkey_index", None)
        self.call("modify_qp", **{"qp_handle": qp.handle, "attr_mask": mask, **attributes})

    def query(self, qp) -> SimpleNamespace:
        return self.call("query_qp", qp_handle=qp.handle, attr_mask=(1 << 21) - 1)

    def steps(self, qp, peer: int, address: str, gid_index: int, port: int = 1) -> list[dict]:
        """The attributes that take `qp` to INIT, RTR and RTS, towards QP `peer` at `address`."""
        init = {"qp_state": INIT, "pkey_index": 0, "port_num": port, "qp_access_flags": Access.ALL}
        rtr = {"qp_state": RTR, "path_mtu": 3, "dest_qp_num": peer, "rq_psn": Ring.FIRST_PSN}
        rtr |= {"dest__dgid": gid(address), "dest__sgid_index": gid_index, "dest__port_num": port}
        rtr |= {"dest__is_global": 1, "dest__hop_limit": 64, "dest__flow_label": 0x12345}
        rts = {"qp_state": RTS, "sq_psn": Ring.FIRST_PSN}
        if qp.kind == RC:
            rtr |= {"max_dest_rd_atomic": 4, "min_rnr_timer": 12}
            rts |= {"timeout": 14, "retry_cnt": 6, "rnr_retry": 5, "max_rd_atomic": 2}
        return [init, rtr, rts]


class Ring:
    """A work queue of one page. A test must not post enough WQEs to wrap it."""

    FIRST_PSN = 0x1234

    def __init__(self, address: int, number: int) -> None:
        self.address, self.id = address, number
        self.tail, self.psn, self.ssn = 0, self.FIRST_PSN, 1
