# SPDX-License-Identifier: GPL-2.0
"""The raw queues of manae_0, and how they share a port with the Ethernet driver."""

import errno
import ipaddress
from types import SimpleNamespace

from support.hardware import Event
from support.model import eq_of, event
from support.state import commands, ethernet_down, objects, opened, settings, until
from support.uverbs import PAGE, Process, refused
from support.work import poll, post_frame, post_receive, sge

RX_OKAY, TX_OKAY = 0x41, 0x60
ARP = b"\x08\x06\x00\x01\x08\x00\x06\x04"


def mac(vm) -> bytes:
    return bytes.fromhex(vm.run("cat /sys/class/net/eth0/address").replace(":", ""))


def port_with_wqs(process, count: int) -> SimpleNamespace:
    pd = process.pd()
    raw = process.raw_qp(pd, process.cq())
    wqs = [process.wq(pd, process.cq(comp_vector=index % 2)) for index in range(count)]
    return SimpleNamespace(pd=pd, raw=raw, wqs=wqs, table=process.table(wqs))


def queues(vm) -> dict[str, int]:
    """Firmware's objects, but for DMA regions: a queue consumes one, and the next recreates it."""
    return objects(vm) | {"region": 0}


def ping(vm, peer) -> None:
    vm.run(f"ping -c 1 -w 20 {peer.address}")


def test_raw_frames(boot):
    vm, peer = boot("rust", "c")
    own, (source, target) = (
        mac(vm),
        (ipaddress.ip_address(end.address).packed for end in (vm, peer)),
    )
    question = b"\xff" * 6 + own + ARP + b"\0\1" + own + source + bytes(6) + target
    answer = own + mac(peer) + ARP + b"\0\2" + mac(peer) + target + own + source
    with ethernet_down(vm), opened(vm, "manae_0") as process:
        port = port_with_wqs(process, 1)
        process.rss_qp(port.pd, port.table)
        (wq,), raw, mr = port.wqs, port.raw, process.mr(port.pd, 17 * 256)
        for slot in range(16):
            post_receive(process, wq.rq, sge(mr, slot * 256, 256))
        process.call("poke", address=mr.address + PAGE, data=question)
        post_frame(process, raw, sge(mr, PAGE, len(question)))
        assert poll(process, raw.cq).type == TX_OKAY

        def frames():
            """The peer may send frames of its own, for IPv6."""
            for slot in range(16):
                assert poll(process, wq.cq).type == RX_OKAY
                yield process.peek(mr.address + slot * 256, len(answer))

        assert answer in frames()
    ping(vm, peer)


def test_port_belongs_to_ethernet_or_to_one_pd(boot):
    (vm,) = boot("rust")
    with opened(vm, "manae_0") as process:
        pd, other = process.pd(), process.pd()
        with refused(errno.EBUSY):
            process.raw_qp(pd, process.cq())

        with ethernet_down(vm):
            table, eqs = process.table([process.wq(pd, process.cq())]), objects(vm)["eq"]
            with refused(errno.EINVAL):
                process.rss_qp(pd, table)
            first = process.raw_qp(pd, process.cq())
            with_port = objects(vm)["eq"]
            assert with_port > eqs
            second, rss = process.raw_qp(pd, process.cq()), process.rss_qp(pd, table)
            with refused(errno.EBUSY):
                process.raw_qp(other, process.cq())
            with refused(errno.EBUSY):
                process.rss_qp(pd, process.table([process.wq(pd, process.cq())]))
            with refused(errno.EOPNOTSUPP):
                process.modify(first, qp_state=1)

            for qp in (first, second):
                qp.destroy()
            assert objects(vm)["eq"] == with_port
            assert "busy" in vm.run("! ip link set eth0 up")
            assert "busy" in vm.run("! ethtool --set-channels eth0 combined 1")
            rss.destroy()
            assert objects(vm)["eq"] == eqs
            process.raw_qp(other, process.cq()).destroy()


def test_vectors_beyond_the_ports_channels(boot):
    (vm,) = boot("rust")
    with ethernet_down(vm):
        vm.run("ethtool --set-channels eth0 combined 1")
        with opened(vm, "manae_0") as process:
            port = port_with_wqs(process, 2)
            process.rss_qp(port.pd, port.table)
            ids = {wq.cq.id for wq in port.wqs}
            assert len({cq["eq"] for cq in vm.model("cqs")["cqs"] if cq["id"] in ids}) == 1
        vm.run("ethtool --set-channels eth0 combined 2")


def test_bad_raw_and_rss_requests(boot):
    (vm,) = boot("rust")
    with ethernet_down(vm), opened(vm, "manae_0") as process:
        pd, cq = process.pd(), process.cq()
        before = objects(vm)
        for number in (0, 2, (1 << 32) - 1):
            with refused(errno.EINVAL):
                process.raw_qp(pd, cq, number)
        assert objects(vm) == before

        port = port_with_wqs(process, 2)
        shared_cq = process.table([port.wqs[0], process.wq(port.pd, port.wqs[0].cq)])
        cq_of_raw_qp = process.table([process.wq(port.pd, port.raw.cq)])
        before = queues(vm)
        for table, arguments in (
            (port.table, {"port": 0}),
            (port.table, {"port": 2}),
            (port.table, {"key_length": 41}),
            (port.table, {"key_length": (1 << 32) - 1}),
            (port.table, {"function": 0}),
            (shared_cq, {}),
            (cq_of_raw_qp, {}),
            (process.table(port.wqs[:1] * 2), {}),
        ):
            with refused(errno.EINVAL):
                process.rss_qp(port.pd, table, **arguments)
            assert queues(vm) == before
        with refused(errno.EINVAL):
            process.raw_qp(port.pd, port.raw.cq)
        with refused(errno.EOPNOTSUPP):
            process.call("modify_wq", wq_handle=port.wqs[0].handle, attr_mask=1, wq_state=1)
        for key_length in (0, 16, 40):
            process.rss_qp(port.pd, port.table, key_length=key_length).destroy()


def test_largest_indirection_table(boot):
    (vm,) = boot("rust")
    with ethernet_down(vm), opened(vm, "manae_0") as process:
        port = port_with_wqs(process, 64)
        commands(vm)
        with refused(errno.EINVAL):
            process.rss_qp(port.pd, process.table(port.wqs * 2))
        assert commands(vm) == []
        assert process.rss_qp(port.pd, port.table).ids[0] == 64
        assert len({wq.rq.id for wq in port.wqs}) == len({wq.cq.id for wq in port.wqs}) == 64


def test_failed_rss_qp_is_undone(boot):
    (vm,) = boot("rust")
    with settings(vm, reuse_ids=1), ethernet_down(vm), opened(vm, "manae_0") as process:
        port = port_with_wqs(process, 4)
        before = queues(vm)
        for fault in (*(f"CREATE_WQ_OBJ {nth}" for nth in (1, 2, 3, 4)), "CONFIG_VPORT_RX 1"):
            vm.model(f"fault {fault} refuse")
            with refused(errno.EPROTO):
                process.rss_qp(port.pd, port.table)
            assert queues(vm) == before
        for part in ("driver", "core"):
            commands(vm)
            with refused(errno.EFAULT):
                process.rss_qp(port.pd, port.table, unwritable=part)
            assert commands(vm)[-6:] == ["CONFIG_VPORT_RX"] * 2 + ["DESTROY_WQ_OBJ"] * 4
            assert queues(vm) == before
        # Firmware reuses the CQ ids, so a stale entry in the CQ table would make this fail.
        process.rss_qp(port.pd, port.table)


def test_failed_raw_qp_gives_the_port_back(boot):
    (vm,) = boot("rust")
    with opened(vm, "manae_0") as process, ethernet_down(vm):
        pd, cq = process.pd(), process.cq()
        before = queues(vm)
        for part in ("driver", "core"):
            with refused(errno.EFAULT):
                process.raw_qp(pd, cq, unwritable=part)
            assert queues(vm) == before
        wq = process.wq(pd, cq)
        for create in (
            lambda **how: process.wq(pd, cq, **how),
            lambda **how: process.table([wq], **how),
        ):
            before = objects(vm)
            with refused(errno.EFAULT):
                create(unwritable="core")
            assert objects(vm) == before


def test_cq_outlives_its_id(boot):
    """Ethernet gets the id that the CQ had while it served a raw QP."""
    vm, peer = boot("rust", "c")
    with settings(vm, reuse_ids=1), opened(vm, "manae_0") as process:
        with ethernet_down(vm):
            cq = process.cq()
            process.raw_qp(process.pd(), cq).destroy()
        eq = eq_of(vm, cq.id)
        cq.destroy()
        # mana.ko warns of an event for a CQ that is not in its table.
        vm.model(event(eq, Event.COMPLETION, cq.id))
        ping(vm, peer)


def test_steering_stops_before_the_queues_go(boot):
    vm, peer = boot("rust", "c")
    neighbour = f"{vm.address} lladdr {mac(vm).hex(':')} dev eth0"
    with ethernet_down(vm):
        before = vm.model("objects")
        process = Process(vm).open("manae_0")
        port = port_with_wqs(process, 2)
        process.rss_qp(port.pd, port.table)
        mr = process.mr(port.pd)
        for wq in port.wqs:
            post_receive(process, wq.rq, sge(mr, 0, PAGE))
        received = vm.model("counters")["ethernet_rx"]
        flood = peer.start(f"ip neighbour replace {neighbour} && exec ping -qf {vm.address}")
        until(lambda: vm.model("counters")["ethernet_rx"] > received)

        commands(vm)
        process.job.kill()
        until(lambda: vm.model("objects") == before)
        steps = [name for name in commands(vm) if name in ("CONFIG_VPORT_RX", "DESTROY_WQ_OBJ")]
        assert steps == ["CONFIG_VPORT_RX", *["DESTROY_WQ_OBJ"] * 3]
    flood.kill()
    peer.run(f"ip neighbour del {neighbour}")
    ping(vm, peer)
