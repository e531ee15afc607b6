# SPDX-License-Identifier: GPL-2.0
"""Creates and destroys each kind of verbs object, using only verbs that both drivers have.

Addresses and sizes are fixed, so that two runs give the same firmware commands.
"""

from collections.abc import Callable
from functools import partial

from support.uverbs import ERR, HUGE_PAGE, PAGE, RESET, Access, Process

IOVA = 1 << 40


def _destroy(*objects) -> None:
    for each in objects:
        each.destroy()


def _pd(process: Process, flags: int | None = None) -> None:
    process.pd(flags).destroy()


def _mr(process: Process, size: int, offset: int = 0, access: Access = Access.ALL) -> None:
    pd, address = process.pd(), process.map(offset + size) + offset
    _destroy(process.mr(pd, size, address, IOVA + offset, access), pd)


def _huge_mr(process: Process) -> None:
    pd, address = process.pd(), process.call("map_huge", size=HUGE_PAGE).address
    _destroy(process.mr(pd, HUGE_PAGE, address, IOVA), pd)


def _dmabuf_mr(process: Process) -> None:
    pd, buffer = process.pd(), process.call("udmabuf", size=2 * PAGE)
    _destroy(process.dmabuf_mr(pd, buffer, PAGE + 8, 1000, IOVA + 8), pd)


def _dm_mr(process: Process) -> None:
    pd, dm = process.pd(), process.dm(2 * PAGE, alignment=6)
    _destroy(process.dm_mr(pd, dm, 64, PAGE), dm, pd)


def _mw(process: Process, kind: int) -> None:
    pd = process.pd()
    _destroy(process.mw(pd, kind), pd)


def _cq(process: Process) -> None:
    process.cq(256, flags=1, comp_vector=process.context.num_comp_vectors - 1).destroy()


def _qp(process: Process, create: Callable, ipv6: bool = False) -> None:
    vm, pd, cq = process.vm, process.pd(), process.cq()
    qp = create(process, pd, cq)
    address = vm.address6 if ipv6 else vm.address
    init, rtr, rts = process.steps(qp, qp.qpn, address, vm.gid_index(ipv6))
    rtr["dest__traffic_class"] = 0x68
    for step in (init, rtr, rts, {"qp_state": ERR}, {"qp_state": RESET}):
        process.modify(qp, **step)
    _destroy(qp, cq, pd)


def _raw_qp(process: Process) -> None:
    pd, cq = process.pd(), process.cq()
    _destroy(process.raw_qp(pd, cq), cq, pd)


def _wq(process: Process) -> None:
    pd, cq = process.pd(), process.cq()
    wq = process.wq(pd, cq)
    _destroy(process.table([wq]), wq, cq, pd)


def _rss_qp(process: Process) -> None:
    vectors = (0, 0, process.context.num_comp_vectors - 1)
    pd, cqs = process.pd(), [process.cq(comp_vector=vector) for vector in vectors]
    raw, wqs = process.raw_qp(pd, cqs[0]), [process.wq(pd, cq) for cq in cqs[1:]]
    table = process.table(wqs)
    _destroy(process.rss_qp(pd, table), table, *wqs, raw, *cqs, pd)


ON_RDMA = {
    "context": lambda process: None,
    "pd": _pd,
    "short_pd": partial(_pd, flags=1),
    "mr": partial(_mr, size=1000, offset=24),
    "long_mr": partial(_mr, size=1100 * PAGE),
    "huge_mr": _huge_mr,
    "zero_based_mr": partial(_mr, size=2 * PAGE, access=Access.ALL | Access.ZERO_BASED),
    "dmabuf_mr": _dmabuf_mr,
    "dm_mr": _dm_mr,
    "mw_1": partial(_mw, kind=1),
    "mw_2": partial(_mw, kind=2),
    "cq": _cq,
    "rc_qp": partial(_qp, create=Process.rc_qp),
    "rc_qp_ipv6": partial(_qp, create=Process.rc_qp, ipv6=True),
    "uc_qp": partial(_qp, create=Process.uc_qp),
}

# These need `state.ethernet_down`.
ON_ETHERNET = {
    "ethernet_mr": ON_RDMA["mr"],
    "raw_qp": _raw_qp,
    "wq": _wq,
    "rss_qp": _rss_qp,
}


def live(process: Process, kind: str) -> None:
    """Opens the device, creates and destroys an object of this kind, and closes the device."""
    try:
        process.open("mana_0" if kind in ON_RDMA else "manae_0")
        (ON_RDMA | ON_ETHERNET)[kind](process)
    finally:
        process.close()
