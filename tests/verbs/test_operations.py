# SPDX-License-Identifier: GPL-2.0
"""What an operator sees: `rdma res`, counters, tracepoints and the log."""

import contextlib
import errno
import json
import re

from lab.consumers import pass_cases
from support.hardware import BODY, Feature, Vendor
from support.state import KernelLog, ethernet_down, firmware_without, model_qp, opened
from support.uverbs import ERR, refused
from support.work import check_write, rc_pair

EACH = "for each in /sys/class/infiniband/mana_0/{,ports/1/}hw_counters; do"


def resources(vm, kind: str, device: str = "mana_0") -> list[dict]:
    return json.loads(
        vm.run(f"rdma -j -dd res show {kind} {'link' if kind == 'qp' else 'dev'} {device}")
    )


def counters(vm) -> dict[str, int]:
    """By their paths under /sys/class/infiniband."""
    lines = vm.run(
        "cd /sys/class/infiniband && shopt -s nullglob && "
        "grep -H . */hw_counters/* */ports/*/hw_counters/*"
    )
    return {path: int(value) for path, value in (line.split(":") for line in lines.split())}


@contextlib.contextmanager
def traced(vm, event: str):
    """Enables a tracepoint. After the block, the list holds the lines that it logged."""
    lines, tracing = [], "cd /sys/kernel/tracing"
    vm.run("[ -e /sys/kernel/tracing/trace ] || mount -t tracefs tracefs /sys/kernel/tracing")
    vm.run(f"{tracing} && : >trace && echo 1 >events/mana_rdma/{event}/enable")
    yield lines
    text = vm.run(f"{tracing} && echo 0 >events/mana_rdma/{event}/enable && cat trace")
    lines += re.findall(rf"{event}: 0000:\S+ (.*)", text)


def test_res_show_lists_every_qp(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd, cq = process.pd(), process.cq(128)
        (a, b), idle = rc_pair(process, pd), process.uc_qp(pd, cq)
        process.modify(b, qp_state=ERR)
        shown = {qp["lqpn"]: qp for qp in resources(vm, "qp")}
        assert {number: (qp["type"], qp["state"]) for number, qp in shown.items()} == {
            1: ("GSI", "RTS"),
            a.qpn: ("RC", "RTS"),
            b.qpn: ("RC", "ERR"),
            idle.qpn: ("UC", "RESET"),
        }
        assert shown[a.qpn]["rqpn"] == b.qpn
        for number, qp in shown.items():
            assert (qp["drv_sq_id"], qp["drv_rq_id"]) == (model_qp(vm, number)["sq_id"], number)
        assert "drv_sq_posted" not in shown[a.qpn]

        sizes = {each["drv_cq_id"]: each["cqe"] for each in resources(vm, "cq")}
        assert sizes == {
            each["id"]: each["entries"] for each in vm.model("cqs")["cqs"] if each["rdma"]
        }
        assert sizes[cq.id] == 128


def test_res_show_has_the_positions_of_kernel_queues(boot):
    """The connection manager's messages go through the GSI QP."""
    (vm,) = boot("rust", rdma_core="latest")

    def positions() -> dict[str, int]:
        (qp,) = (qp for qp in resources(vm, "qp") if qp["type"] == "GSI")
        (cq,) = (cq for cq in resources(vm, "cq") if cq["drv_cq_id"] == model_qp(vm, 1)["send_cq"])
        return {name: value for name, value in (qp | cq).items() if name.startswith("drv_")}

    before = positions()
    assert before["drv_rq_posted"] > before["drv_rq_retired"]
    assert "rejected" in vm.run(f"! rping -c -a {vm.address} -C 1").lower()
    moved = {name: value - before[name] for name, value in positions().items()}
    # A request and its rejection are both sent and received here.
    assert moved == {"drv_sq_id": 0, "drv_rq_id": 0, "drv_cq_id": 0, "drv_consumed": 4} | {
        f"drv_{queue}_{position}": 2 for queue in ("sq", "rq") for position in ("posted", "retired")
    }


def test_res_show_lists_raw_qps(boot):
    (vm,) = boot("rust")
    with ethernet_down(vm), opened(vm, "manae_0") as process:
        pd = process.pd()
        raw = process.raw_qp(pd, process.cq())
        process.rss_qp(pd, process.table([process.wq(pd, process.cq()) for _ in range(2)]))
        first, second = resources(vm, "qp", "manae_0")
        assert (first["type"], first["state"]) == ("RAW_PACKET", "RTS")
        assert (first["drv_sq_id"], first["drv_cq_id"]) == (raw.sq.id, raw.cq.id)
        assert second["drv_work_queues"] == 2


def test_counters_are_mana_ibs(boot):
    """Firmware answers with a different value in each word, which both drivers must name alike."""
    seen = {}
    for driver in ("c", "rust"):
        (vm,) = boot(driver)
        for command, size in (("QUERY_VF_COUNTERS", 272), ("QUERY_DEVICE_COUNTERS", 32)):
            words = b"".join(word.to_bytes(4, "little") for word in range(1, size // 4 + 1))
            vm.model(f"fault {command} 1 patch {BODY} {words.hex()}")
        # One read fetches all of a directory's counters, which the kernel then keeps for a while.
        vm.run(f"{EACH} cat $each/rate_inc_events && echo 10000 >$each/lifespan; done")
        seen[driver] = counters(vm)
        vm.run(f"{EACH} echo 10 >$each/lifespan; done")
        assert vm.model("fault clear") == {"pending": 0}
    own = {f"mana_0/hw_counters/{name}" for name in ("eq_throttle_events", "gsi_qp_restarts")}
    own |= {f"manae_0/hw_counters/{name}" for name in ("eq_throttle_events", "lifespan")}
    assert seen["rust"].keys() == seen["c"].keys() | own
    assert seen["rust"].items() > seen["c"].items()
    assert len(set(seen["c"].values())) == 34 + 6 + 1

    with firmware_without(vm, Feature.DEVICE_COUNTERS):
        before = counters(vm)
        assert before.keys() == {path for path in seen["c"] if "/ports/" in path} | own | {
            "mana_0/hw_counters/lifespan"
        }
        with opened(vm) as process:
            pd = process.pd()
            check_write(process, pd, rc_pair(process, pd)[0])
        writes = "mana_0/ports/1/hw_counters/rx_write_requests"
        assert counters(vm)[writes] == before[writes] + 1


def test_refused_command_is_traced_and_logged(boot):
    (vm,) = boot("rust")
    log = KernelLog(vm)
    with opened(vm) as process, traced(vm, "mana_rdma_command") as lines:
        process.pd().destroy()
        vm.model("fault CREATE_PD 1 refuse 0x2a")
        with refused(errno.EPROTO):
            process.pd()
    assert lines == [
        "CREATE_PD status=0x0 error=0",
        "DESTROY_PD status=0x0 error=0",
        f"CREATE_PD status=0x2a error={-errno.EPROTO}",
    ]
    assert log.read().count("CREATE_PD failed: firmware status 0x2a\n") == 1


def test_error_completion_is_traced(boot):
    (vm,) = boot("rust")
    with traced(vm, "mana_rdma_error_completion") as lines:
        pass_cases(vm, "rc_bad_local_key")
    (qpn,) = {line.split()[0] for line in lines}
    # The send with the bad key, the send behind it, and the receive that the move to ERR ends.
    codes = Vendor.TX_SGE_INVALID, Vendor.FLUSHED, Vendor.RX_POSTED_AT_DISABLE
    assert sorted(lines) == sorted(f"{qpn} vendor_error={code:#x}" for code in codes)
    vm.run("rmmod verbs_test")
