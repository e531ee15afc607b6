# SPDX-License-Identifier: GPL-2.0
"""rdma_cm survives a fault of the GSI QP (QP1), and works with the limits that firmware reports."""

import contextlib
import itertools
import json
import random
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import network, rping
from lab.cache import Failure
from lab.consumers import counted
from lab.guest import Guest
from lab.network import OTHER_SUBNET_ADDRESS, SPARE_ADDRESS
from support.audit import Audit
from support.hardware import Feature, Vendor
from support.load import Ledger, await_progress, export_disk
from support.model import DEFAULT_TIMEOUT, SHORT_TIMEOUT, gsi_qps, has_working_gsi_qp, overrun
from support.state import (
    KernelLog,
    commands,
    driver_counter,
    objects,
    opened,
    reload_driver,
    reprobe,
    settings,
    until,
)
from support.uverbs import ERR
from support.vms import STRICT
from support.work import rc_pair

RESTARTS = "gsi_qp_restarts"
LARGEST = (1 << 32) - 1
SEND_ERROR = f"qp-error 1 {Vendor.TX_UNKNOWN_SOURCE:#x} sq"
RECEIVE_ERROR = f"qp-error 1 {Vendor.RX_MESSAGE_TOO_LONG:#x} rq"

FAULTS = {
    "send": lambda vm: vm.model(SEND_ERROR),
    "receive": lambda vm: vm.model(RECEIVE_ERROR),
    "fatal": lambda vm: vm.model("qp-fatal 1"),
    "overrun": lambda vm: overrun(vm, gsi_qps(vm)[0]["recv_cq"]),
}


def connect(vm: Guest, address: str = "", seconds: float = 10) -> None:
    """Makes a new connection, which takes a message each way through QP1."""
    rping.run(vm, vm, f"-a {address or vm.address}", 2, seconds)


def lines(log: KernelLog) -> list[str]:
    """All that the driver, mana.ko and ib_core have logged."""
    return re.findall(r"^(?:mana|infiniband).*", log.read(), re.MULTILINE)


@contextlib.contextmanager
def flood(vm: Guest) -> Iterator[None]:
    """A peer keeps sending datagrams that are too long for ib_mad's buffers."""
    done, received = threading.Event(), vm.model("counters")["rx_packets"]

    def send() -> None:
        for size in itertools.cycle((257, 1024, 4096)):
            if done.wait(0.005):
                return
            vm.model(f"datagram {size}")

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send)
        try:
            until(lambda: vm.model("counters")["rx_packets"] > received + 10)
            yield
        finally:
            done.set()
        sender.result()


@contextlib.contextmanager
def undisturbed_io(vm: Guest) -> Iterator[None]:
    export_disk(vm)
    ledger = Ledger(vm, vm)
    ledger.connect()
    ledger.start()
    log = KernelLog(vm)
    yield
    await_progress(ledger.job, dots=2)
    ledger.stop_and_verify()
    assert "nvme" not in log.read()
    ledger.disconnect()


def test_each_fault(boot):
    (vm,) = boot("rust", rdma_core="latest", fresh=True)
    with undisturbed_io(vm):
        for name, fault in FAULTS.items():
            log, restarts = KernelLog(vm), driver_counter(vm, RESTARTS)
            fault(vm)
            connect(vm)
            (line,) = lines(log)
            assert "port 1: restarting the GSI QP" in line, name
            assert driver_counter(vm, RESTARTS) == restarts + 1

        log, restarts = KernelLog(vm), driver_counter(vm, RESTARTS)
        with flood(vm):
            connect(vm)
        assert (lines(log), driver_counter(vm, RESTARTS)) == ([], restarts)


@pytest.mark.stress
def test_oversized_datagrams_without_room_for_a_second_sge(boot):
    """Each one stops the GSI QP, or arrives while the QP restarts."""
    (vm,) = boot("rust", rdma_core="latest", fresh=True, model_options=("--set", "max_recv_sge=1"))
    start, log = time.monotonic(), KernelLog(vm)
    with flood(vm):
        until(lambda: driver_counter(vm, RESTARTS) > 3)
    connect(vm)
    seconds = time.monotonic() - start
    assert driver_counter(vm, RESTARTS) <= 10 * seconds + 1
    assert len(lines(log)) <= 10 * (seconds / 5 + 1)


def await_working_qp(vm: Guest) -> None:
    """The wait between failed restarts is at most 30 s."""
    until(lambda: has_working_gsi_qp(vm), 45)


def test_fault_during_a_restart(boot):
    (vm,) = boot("rust", rdma_core="latest")
    fired = vm.model("counters")["faults_fired"]
    vm.model("fault SET_QP_STATE 4 late 1000")
    vm.model("qp-fatal 1")
    until(lambda: vm.model("counters")["faults_fired"] > fired)
    vm.model("qp-fatal 1")
    await_working_qp(vm)
    vm.model("fault clear")
    connect(vm)
    reprobe(vm)


@pytest.mark.stress
def test_random_faults(boot, seed):
    """Slow replies stretch each restart, so that the faults hit every step of it."""
    (vm,) = boot("rust", rdma_core="latest", fresh=True)
    choose, before = random.Random(seed), objects(vm)
    faults = [*FAULTS.values(), lambda vm: vm.model(f"fault any {choose.randint(1, 9)} refuse")]
    for burst in range(25):
        vm.model(f"set fatal_with_error_cqe {choose.getrandbits(1)}")
        for name in ("SET_QP_STATE", "CREATE_UD_QP", "DESTROY_UD_QP"):
            vm.model(f"fault {name} 1+ late 40")
        for _ in range(choose.randint(2, 6)):
            # The model refuses a fault of a QP that does not exist, or does not run.
            with contextlib.suppress(Failure, IndexError):
                choose.choice(faults)(vm)
            time.sleep(choose.uniform(0, 0.3))
        vm.model("fault clear")
        print("burst", burst)
        # An overrun leaves the QP running until the driver has seen it.
        time.sleep(0.3)
        await_working_qp(vm)
        connect(vm, seconds=60)
    assert objects(vm)["qp"] == before["qp"]
    assert driver_counter(vm, RESTARTS) >= 20


@pytest.mark.stress
def test_requests_move_to_the_new_qp(boot):
    """A restart posts an unsent MAD to the new QP at once, without waiting for ib_cm's retry."""
    (vm,) = boot("rust", rdma_core="latest", **STRICT)
    audit = Audit(vm)
    with settings(vm, reset_rewinds_ud=0, runs_after_fatal_event=1, reuse_ids=1):
        connect(vm, seconds=60)
        posted, receives = (gsi_qps(vm)[0][name] for name in ("sq_tail", "rq_tail"))
        vm.model("stall")
        client = vm.start(f"rping -c -a {vm.address} -C 1")
        until(lambda: gsi_qps(vm)[0]["sq_tail"] > posted, seconds=60)
        vm.model("qp-fatal 1")
        until(lambda: [qp for qp in gsi_qps(vm) if 0 < qp["sq_tail"] < posted])
        assert 0 < gsi_qps(vm)[0]["rq_tail"] < receives
        vm.model("resume")
        assert "REJECTED" in client.wait(check=False)
        connect(vm, seconds=60)
    assert audit.stop_and_check() == 0


@pytest.mark.stress
def test_restart_is_repeated_until_it_works(boot):
    (vm,) = boot("rust", rdma_core="latest", **STRICT)
    audit = Audit(vm)
    commands(vm)
    vm.model("qp-fatal 1")
    until(lambda: driver_counter(vm, RESTARTS) == 1)
    steps = [name for name in commands(vm) if not name.startswith("QUERY")]
    for nth in range(1, len(steps) + 1):
        vm.model(f"fault any {nth} refuse")
        vm.model(RECEIVE_ERROR)
        until(lambda: has_working_gsi_qp(vm))
        assert vm.model("fault clear") == {"pending": 0}
        connect(vm, seconds=60)
    audit.stop_and_check()


@pytest.mark.stress
def test_source_address_is_deleted_while_ib_cm_retransmits(boot):
    (vm,) = boot("rust", rdma_core="latest", fresh=True)
    count, nobody = objects(vm)["gid"], network.ipv4(99)
    vm.run(
        f"ip address add {SPARE_ADDRESS}/24 dev eth0 && "
        f"ip neighbour add {nobody} lladdr {network.mac(99)} dev eth0"
    )
    until(lambda: objects(vm)["gid"] > count)
    with undisturbed_io(vm):
        sent, log = gsi_qps(vm)[0]["sq_tail"], KernelLog(vm)
        client = vm.start(f"rping -c -I {SPARE_ADDRESS} -a {nobody} -C 1")
        until(lambda: gsi_qps(vm)[0]["sq_tail"] > sent)
        vm.run(f"ip address del {SPARE_ADDRESS}/24 dev eth0")
        assert "UNREACHABLE" in client.wait(timeout=30, check=False)
        connect(vm)
        (line,) = lines(log)
        assert "its source address was deleted" in line

    # The address is deleted after the post, but before the device reads the WQE.
    vm.run(f"ip address add {SPARE_ADDRESS}/24 dev eth0")
    until(lambda: objects(vm)["gid"] > count)
    sent, log = gsi_qps(vm)[0]["sq_tail"], KernelLog(vm)
    vm.model("stall")
    client = vm.start(f"rping -c -I {SPARE_ADDRESS} -a {nobody} -C 1")
    until(lambda: gsi_qps(vm)[0]["sq_tail"] > sent)
    vm.run(f"ip address del {SPARE_ADDRESS}/24 dev eth0")
    until(lambda: objects(vm)["gid"] == count)
    with counted(vm) as moved:
        vm.model("resume")
        assert "UNREACHABLE" in client.wait(timeout=30, check=False)
        connect(vm)
    restart, refusal = lines(log)
    assert f"after vendor error {Vendor.TX_UNKNOWN_SOURCE:#x}" in restart
    assert "source address was deleted" in refusal
    assert moved["unknown_sources"] == 1


@pytest.mark.stress
def test_late_reply_leaves_the_gsi_qp_alone(boot):
    (vm,) = boot("rust", rdma_core="latest", **STRICT)
    audit, (before,) = Audit(vm), gsi_qps(vm)
    with opened(vm) as process:
        qp, _ = rc_pair(process, process.pd())
        vm.model(SHORT_TIMEOUT)
        vm.model("fault SET_QP_STATE 1 late next")
        with pytest.raises(TimeoutError):
            process.modify(qp, qp_state=ERR)
        process.modify(qp, qp_state=ERR)
        vm.model(DEFAULT_TIMEOUT)
    connect(vm, seconds=60)
    assert gsi_qps(vm)[0]["sq_id"] == before["sq_id"]
    audit.stop_and_check()


@pytest.mark.stress
def test_each_port_has_a_gsi_qp(boot):
    (vm,) = boot("rust", rdma_core="latest", fresh=True, model_options=("--set", "ports=2"))
    second, count = OTHER_SUBNET_ADDRESS, objects(vm)["gid"]
    vm.run(f"ip link set eth1 up && ip address add {second}/24 dev eth1")
    until(lambda: objects(vm)["gid"] > count)
    shown = json.loads(vm.run("rdma -j res show qp"))
    assert [(qp["port"], qp["lqpn"]) for qp in shown if qp["type"] == "GSI"] == [(1, 1), (2, 1)]
    connect(vm, second)

    log = KernelLog(vm)
    vm.model(f"qp-fatal {gsi_qps(vm)[1]['qpn']}")
    connect(vm, second)
    connect(vm)
    (line,) = lines(log)
    assert "port 2: restarting the GSI QP" in line

    features = vm.model("settings")["features"] & ~(1 << Feature.GSI_ON_EVERY_PORT)
    vm.model(f"set features {features}")
    reload_driver(vm)
    assert len(gsi_qps(vm)) == 1
    connect(vm)


@contextlib.contextmanager
def firmware_with(vm: Guest, **limits: int) -> Iterator[KernelLog]:
    vm.use("none")
    log = KernelLog(vm)
    with settings(vm, **limits):
        reload_driver(vm)
        yield log
        vm.use("none")


def test_small_limits(boot):
    (vm,) = boot("rust", rdma_core="latest")
    with firmware_with(vm, max_qp_wr=64, max_send_sge=2, max_recv_sge=1):
        # More messages than the queue has receives.
        for _ in range(2):
            vm.model("datagram 256 60")
            connect(vm)


@pytest.mark.parametrize(
    ("name", "value"), [("max_send_sge", 1), ("max_recv_sge", 0), ("max_qp_wr", 15), ("max_pd", 0)]
)
def test_a_limit_that_is_too_small_is_named(boot, name, value):
    (vm,) = boot("rust")
    with firmware_with(vm, **{name: value}) as log:
        (line,) = (line for line in lines(log) if "firmware features" not in line)
        assert f"no rdma_cm: the firmware's {name} is {value}," in line


def test_huge_limits(boot):
    (vm,) = boot("rust", rdma_core="latest")
    names = ["qp", "cq", "mr", "pd", "qp_wr", "send_sge", "recv_sge", "rd_atomic"]
    with firmware_with(vm, **{f"max_{name}": LARGEST for name in names}):
        values = re.findall(r"^\tmax_\w+:\s+(-?\d+)$", vm.run("ibv_devinfo -v"), re.MULTILINE)
        assert len(values) > 20 and min(map(int, values)) == 0
        connect(vm)
        with undisturbed_io(vm):
            pass
