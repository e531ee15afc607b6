# SPDX-License-Identifier: GPL-2.0
"""An unprivileged process passes bad arguments to uverbs, and uses another process's objects."""

import collections
import errno
import random
import struct

import pytest

from support.audit import Audit
from support.state import await_gids, ethernet_down, model_qp, opened, pinned_pages
from support.uverbs import ERR, PAGE, RESET, Process, refused
from support.vms import STRICT
from support.work import (
    ACKNOWLEDGED,
    SQ_DOORBELL,
    WRITE,
    check_write,
    doorbell,
    filled,
    rc_pair,
    request,
)

NOBODY = 65534
EDGES = [0, 1, 2, 63, 255, PAGE - 1, PAGE, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
EDGES += [
    1 << 32,
    1 << 47,
    0xFFFF_8880_0000_0000,
    0xFFFF_FFFF_8100_0000,
    (1 << 64) - PAGE,
    2**64 - 1,
]

# Commands of the shell that are no verbs.
SETUP = {"open", "open_events", "close", "map", "udmabuf", "become"}

# The bytes of each response that the driver's ABI defines.
RESPONSES = {"get_context": 8, "alloc_pd": 8, "create_cq": 8, "create_qp": 8 + 64 * 8}


def ordinary(process: Process, pages: int) -> Process:
    process.vm.run("chmod 666 /dev/infiniband/*")
    process.call("become", uid=NOBODY, memlock=pages * PAGE)
    return process


class Careless(Process):
    """Corrupts up to two arguments of most verbs, and checks responses for leaked kernel data."""

    def __init__(self, vm, seed: int) -> None:
        super().__init__(vm)
        self.random, self.careless = random.Random(seed), False
        self.outcomes: collections.Counter = collections.Counter()

    def number(self, value: int) -> int:
        near = [value ^ 1 << self.random.randrange(32), value + 1, self.random.getrandbits(64)]
        return self.random.choice([*near, *near, *EDGES]) % 2**64

    def spoil(self, name: str, value):
        if name == "out":
            return self.random.choice([0, 4, 8, 12, 24, 64, 1024])
        if not isinstance(value, bytes):
            return self.number(int(value))
        if name == "udata" and (not value or self.random.random() < 0.3):
            tail = self.random.choice([bytes(64), self.random.randbytes(64)])
            return (value + tail)[: self.random.randrange(len(value) + 64)]
        size = self.random.choice([4, 8]) if len(value) >= 8 else len(value)
        at = self.random.randrange(len(value) // size) * size
        word = self.number(int.from_bytes(value[at : at + size], "little"))
        return value[:at] + word.to_bytes(8, "little")[:size] + value[at + size :]

    def call(self, command: str, **arguments):
        if command in SETUP or not self.careless:
            return super().call(command, **arguments)
        if command != "map_doorbells":
            arguments = {"udata": b"", "out": 0} | arguments
        for name in self.random.sample(sorted(arguments), self.random.choice([0, 1, 1, 2])):
            arguments[name] = self.spoil(name, arguments[name])
        try:
            answer = super().call(command, **arguments)
        except OSError as error:
            self.outcomes[command, "refused"] += 1
            assert error.errno in errno.errorcode, (command, arguments, error)
            raise
        self.outcomes[command, "done"] += 1
        # uverbs-shell fills the response with 0xee before the call.
        out, defined = getattr(answer, "out", b""), RESPONSES.get(command, 0)
        assert set(out[defined:]) <= {0, 0xEE}, (command, arguments, out)
        words = struct.unpack_from(f"<{len(out) // 4}I", out)
        assert all(word < 1 << 24 or word == 0xFFFF_FFFF for word in words[: defined // 4]), out
        answer.out = out.ljust(defined, b"\0")
        return answer


def fumble(process: Careless, device: str, calls: int) -> None:
    """Creates valid objects of each kind, then calls random verbs with corrupted arguments."""
    vm, choose = process.vm, process.random
    process.careless = False
    process.open(device)
    made = {"pd": [process.pd()], "cq": [process.cq() for _ in range(4)]}
    index = vm.gid_index()

    def some(kind: str):
        return choose.choice(made[kind])

    def connect():
        qp = some("qp")
        steps = process.steps(qp, qp.qpn, vm.address, index)
        for step in [{"qp_state": RESET}, *steps, {"qp_state": ERR}]:
            process.modify(qp, **step)

    verbs = [
        ("pd", lambda: process.pd(choose.choice([None, 0, 1]))),
        ("cq", lambda: process.cq(comp_vector=0)),
        ("mr", lambda: process.mr(some("pd"), choose.choice([1, PAGE, 5 * PAGE]))),
        (None, lambda: process.call("query_port", port_num=1)),
        (None, lambda: process.call("query_device")),
        (None, lambda: process.call("map_doorbells", offset=0, size=PAGE, prot=0)),
        (None, lambda: some(choose.choice([*made])).destroy()),
        ("qp", lambda: process.raw_qp(some("pd"), some("cq"))),
    ]
    if device == "mana_0":
        made |= {"qp": [process.rc_qp(some("pd"), some("cq"))], "dm": [process.dm(PAGE)]}
        verbs += [
            (
                "qp",
                lambda: process.rc_qp(some("pd"), some("cq"), choose.choice([None, 0, 1, 2, 3])),
            ),
            ("qp", lambda: process.uc_qp(some("pd"), some("cq"))),
            ("mw", lambda: process.mw(some("pd"), choose.choice([1, 2]))),
            ("dm", lambda: process.dm(PAGE, alignment=6)),
            ("mr", lambda: process.dm_mr(some("pd"), some("dm"), 0, PAGE)),
            (None, connect),
            (None, lambda: process.query(some("qp"))),
        ]
    else:
        made["wq"] = [process.wq(some("pd"), cq) for cq in made["cq"][:2]]
        made["table"] = [process.table(made["wq"])]
        verbs += [
            ("wq", lambda: process.wq(some("pd"), some("cq"))),
            ("qp", lambda: process.rss_qp(some("pd"), some("table"))),
        ]

    process.careless = True
    for kind, verb in choose.choices(verbs, k=calls):
        try:
            new = verb()
        except OSError:
            continue
        if kind:
            made.setdefault(kind, []).append(new)
    process.close()


def fumble_beside_a_victim(vm, seed: int, rounds: int) -> collections.Counter:
    audit = Audit(vm)
    with opened(vm) as victim:
        pd = victim.pd()
        qp, _ = rc_pair(victim, pd)
        user, root = ordinary(Careless(vm, seed), pages=1024), Careless(vm, seed)
        for _ in range(rounds):
            fumble(user, "mana_0", 150)
            fumble(user, "manae_0", 30)
        # Only root gets as far as the driver with a raw QP.
        with ethernet_down(vm):
            for _ in range(rounds):
                fumble(root, "manae_0", 40)
        await_gids(vm)
        check_write(victim, pd, qp)
    assert audit.stop_and_check() == 0
    return user.outcomes + root.outcomes


def test_sample(boot, seed):
    outcomes = fumble_beside_a_victim(*boot("rust", **STRICT), seed, rounds=1)
    assert outcomes["create_qp", "done"] and outcomes["create_qp", "refused"]


@pytest.mark.stress
def test_nonsense(boot, seed, record_property):
    (vm,) = boot("rust", **STRICT)
    outcomes = fumble_beside_a_victim(vm, 100 * seed, rounds=20)
    record_property("calls", outcomes.total())
    for verb in ("alloc_pd", "reg_mr", "create_cq", "create_qp", "modify_qp", "map_doorbells"):
        assert min(outcomes[verb, "done"], outcomes[verb, "refused"]) > 20, verb


def test_no_way_into_another_process(boot):
    (vm,) = boot("rust", **STRICT)
    with opened(vm) as victim:
        victim_pd = victim.pd()
        theirs, _ = rc_pair(victim, victim_pd)
        secret = filled(victim, victim.mr(victim_pd))
        contents = victim.peek(secret.address, 64)
        user = ordinary(Process(vm), pages=64).open()
        pd = user.pd()
        ours, _ = rc_pair(user, pd)
        assert model_qp(vm, ours.qpn)["doorbell"] != model_qp(vm, theirs.qpn)["doorbell"]
        for how in ({"offset": PAGE}, {"offset": 2**64 - PAGE}, {"size": 2 * PAGE}, {"private": 1}):
            with pytest.raises(OSError):
                user.call("map_doorbells", **how)

        vm.model("tolerate on")
        doorbell(user, SQ_DOORBELL, theirs.sq.id, 0, 64)
        assert "the queue belongs to page" in vm.model("violations")["tolerated"][-1]
        vm.model("tolerate off")

        # The other process's key as the target of a WRITE, and then as its source.
        own = user.mr(pd)
        assert request(user, ours, WRITE, own, 64, secret).type != ACKNOWLEDGED
        assert request(user, rc_pair(user, pd)[0], WRITE, secret, 64, own).type != ACKNOWLEDGED
        assert (victim.peek(secret.address, 64), user.peek(own.address, 64)) == (
            contents,
            bytes(64),
        )
        user.close()
        check_write(victim, victim_pd, theirs)


@pytest.mark.stress
def test_memlock_limit(boot):
    """Rings count against RLIMIT_MEMLOCK as MRs do, and so does memory in quarantine."""
    (vm,) = boot("rust", **STRICT)
    audit, user = Audit(vm), ordinary(Process(vm), pages=16).open()
    pd, cq = user.pd(), user.cq()
    with refused(errno.ENOMEM):
        user.mr(pd, 16 * PAGE)
    user.mr(pd, 15 * PAGE)
    for create in (user.cq, lambda: user.mr(pd, 1), lambda: user.rc_qp(pd, cq)):
        with refused(errno.ENOMEM):
            create()
    assert pinned_pages(vm) == audit.baseline["pinned"] + 16

    vm.model("fault DESTROY_MR 1 refuse")
    user.close()
    pd = user.open().pd()
    with refused(errno.ENOMEM):
        user.mr(pd, 2 * PAGE)
    user.close()
    assert audit.stop_and_check() == 1
