# SPDX-License-Identifier: GPL-2.0
"""Protection domains, and RDMA READ and WRITE on each kind of memory region."""

import errno
import struct

import pytest

from support.hardware import Vendor
from support.state import commands, objects, opened, pinned_pages
from support.uverbs import HUGE_PAGE, MIB, PAGE, Access, refused
from support.work import ACKNOWLEDGED, FAILED, READ, WRITE, equal, filled, rc_pair, request

IOVA = 0x7654_0000_0000


def page_list(vm) -> tuple[int, int]:
    """The page size and the number of pages of the last DMA region."""
    trace = [entry for entry in vm.model("trace")["trace"] if entry["name"] == "CREATE_DMA_REGION"]
    order, count = struct.unpack_from("<II", bytes.fromhex(trace[-1]["raw"]), 52)
    return PAGE << order, count


def check_region(process, pd, mr) -> None:
    """A peer READs all of `mr` and WRITEs its last bytes. A WRITE past its end must fail."""
    qp, _ = rc_pair(process, pd)
    filled(process, mr)
    copy = process.mr(pd, mr.size)
    assert request(process, qp, READ, copy, mr.size, mr).type == ACKNOWLEDGED
    assert equal(process, copy.address, mr.address, mr.size)

    size = min(mr.size // 2, 5000)
    at = mr.size - size
    process.call("fill", address=copy.address + at, size=size)
    assert request(process, qp, WRITE, copy, size, mr, at, offset=at).type == ACKNOWLEDGED
    assert equal(process, copy.address, mr.address, mr.size)

    failure = request(process, qp, WRITE, copy, 1, mr, mr.size)
    assert (failure.type, failure.error) == (FAILED, Vendor.NAK_REMOTE_ACCESS)


def shuffled(process, size: int, piece: int) -> int:
    """Memory that is physically contiguous in pieces, which are in descending order."""
    source = process.call("map_huge", size=HUGE_PAGE).address
    target = process.call("map_huge", size=HUGE_PAGE).address
    for offset in range(0, size, piece):
        process.call("move", address=source + size - piece - offset, to=target + offset, size=piece)
    return target


def test_short_pd_numbers(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        assert process.pd().number > 0xFFFF
        assert process.pd(0).number > 0xFFFF
        short = process.pd(1)
        assert 0 < short.number <= 0xFFFF
        with refused(errno.EOPNOTSUPP):
            process.pd(2)
        with refused(errno.EOPNOTSUPP):
            process.pd(udata=bytes(8) + b"\1")
        assert process.pd(out=16).out[4:] == bytes(12)
        check_region(process, short, process.mr(short))


def test_page_list_that_spans_messages(boot):
    (vm,) = boot("rust")
    pinned = pinned_pages(vm)
    with opened(vm) as process:
        pd, size = process.pd(), 1100 * PAGE
        address = process.map(size + PAGE) + 123
        commands(vm)
        mr = process.mr(pd, size, address, IOVA + 123)
        assert commands(vm) == ["CREATE_DMA_REGION", *["DMA_REGION_ADD_PAGES"] * 2, "CREATE_MR"]
        check_region(process, pd, mr)
    assert pinned_pages(vm) == pinned


@pytest.mark.parametrize(
    ("offset", "iova", "expected"),
    [
        (0, IOVA, (0x10000, 6)),
        (0x5678, IOVA + 0x35678, (0x10000, 7)),
        (0x5678, IOVA + 0x1678, (0x4000, 25)),
        (0x5678, IOVA + 0x678, (0x1000, 97)),
    ],
    ids=["aligned", "same-offset", "other-offset", "odd-page"],
)
def test_memory_in_pieces_of_64_kib(boot, offset, iova, expected):
    """The device gets the largest pages in which the iova and the address agree."""
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, address = process.pd(), shuffled(process, 7 * 0x10000, 0x10000)
        mr = process.mr(pd, 6 * 0x10000, address + offset, iova)
        assert page_list(vm) == expected
        check_region(process, pd, mr)


def test_iova_with_another_offset_in_its_page(boot):
    (vm,) = boot("rust")
    with opened(vm) as process, refused(errno.EINVAL):
        process.mr(process.pd(), iova=IOVA + 8)


def huge_pages_around(process, residue: int) -> tuple[int, int]:
    """Two huge pages that are physically adjacent, the first at `residue` modulo 4 MiB."""
    found = {}
    while len(found) < 256:
        page = process.call("map_huge", size=HUGE_PAGE).address
        found[process.call("physical", address=page).physical] = page
        for first in found:
            if first % (4 * MIB) == residue and first + HUGE_PAGE in found:
                both = process.call("map_huge", size=2 * HUGE_PAGE).address
                for offset in (0, HUGE_PAGE):
                    page = found[first + offset]
                    process.call("move", address=page, to=both + offset, size=HUGE_PAGE)
                return both, first
    pytest.fail("the VM's memory is too fragmented")


@pytest.mark.parametrize(
    ("residue", "shift", "expected"),
    [
        (0, HUGE_PAGE, [(2 * MIB, 2)]),
        (0, 0, [(4 * MIB, 1)]),
        (2 * MIB, 0, [(1 << 30, 1), (2 << 30, 1)]),
    ],
    ids=["2m", "4m", "1g"],
)
def test_huge_pages(boot, residue, shift, expected):
    """The region lies across the border of two huge pages, which may be that of 1 GiB too."""
    (vm,) = boot("rust")
    with opened(vm) as process:
        assert process.call("query_device").page_size_cap == 0xC07F_F000
        pd, (address, physical) = process.pd(), huge_pages_around(process, residue)
        offset = HUGE_PAGE - 20_000
        mr = process.mr(pd, 50_000, address + offset, IOVA + physical + shift + offset)
        assert page_list(vm) in expected
        check_region(process, pd, mr)


def test_zero_based_region(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, address = process.pd(), process.map(4 * PAGE) + 200
        access = Access.ALL | Access.ZERO_BASED
        check_region(process, pd, process.mr(pd, 3 * PAGE, address, access=access))


def test_dmabuf_region(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, buffer = process.pd(), process.call("udmabuf", size=8 * PAGE)
        check_region(process, pd, process.dmabuf_mr(pd, buffer, PAGE + 40, 5 * PAGE, IOVA + 40))
        with refused(errno.EINVAL):
            process.dmabuf_mr(pd, buffer, PAGE, 8 * PAGE, IOVA)
        with refused(errno.EINVAL):
            process.dmabuf_mr(pd, buffer, 0, PAGE, IOVA, fd=0)


def test_device_memory(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, dm = process.pd(), process.dm(2 * PAGE)
        whole, part = process.dm_mr(pd, dm, 0, 2 * PAGE), process.dm_mr(pd, dm, 1000, 3000)
        source, copy = filled(process, process.mr(pd, 3000)), process.mr(pd, 2 * PAGE)
        qp, _ = rc_pair(process, pd)
        assert request(process, qp, WRITE, source, 3000, part).type == ACKNOWLEDGED
        assert request(process, qp, READ, copy, 2 * PAGE, whole).type == ACKNOWLEDGED
        expected = bytes(1000) + process.peek(source.address, 3000) + bytes(2 * PAGE - 4000)
        assert process.peek(copy.address, 2 * PAGE) == expected

        with refused(errno.EBUSY):
            dm.destroy()
        with refused(errno.EINVAL):
            process.dm_mr(pd, dm, PAGE, PAGE + 1)
        with refused(errno.EPROTO):
            process.dm(vm.model("settings")["device_memory"])
    with opened(vm, "manae_0") as process, refused(errno.EPROTONOSUPPORT):
        process.dm(PAGE)


def test_memory_windows(boot):
    """No public source shows how to bind one, and a window that is not bound gives no access."""
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd = process.pd()
        windows = [process.mw(pd, kind) for kind in (1, 2)]
        assert objects(vm)["mw"] == len({window.rkey for window in windows}) == 2
        with refused(errno.EINVAL):
            process.mw(pd, 3)
        with refused(errno.EBUSY):
            pd.destroy()
        mr = process.mr(pd, access=Access.ALL | Access.MW_BIND)
        windows[0].iova = mr.iova
        qp, _ = rc_pair(process, pd)
        assert request(process, qp, WRITE, mr, 8, windows[0]).error == Vendor.NAK_REMOTE_ACCESS


def test_access_rights(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd = process.pd()
        local = filled(process, process.mr(pd, access=Access.ALL | Access.RELAXED_ORDERING))
        for access, allowed, denied in (
            (Access.REMOTE_READ, READ, WRITE),
            (Access.LOCAL_WRITE | Access.REMOTE_WRITE, WRITE, READ),
        ):
            mr, (qp, _) = process.mr(pd, access=access), rc_pair(process, pd)
            assert request(process, qp, allowed, local, 64, mr).type == ACKNOWLEDGED
            assert request(process, qp, denied, local, 64, mr).error == Vendor.NAK_REMOTE_ACCESS
        with refused(errno.EOPNOTSUPP):
            process.mr(pd, access=Access.ON_DEMAND)
