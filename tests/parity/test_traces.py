# SPDX-License-Identifier: GPL-2.0
"""Both drivers send the firmware the same commands, but for trace_differences.toml."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
import tomli

from lab.guest import Guest
from lab.network import SPARE_ADDRESS, gid
from support.hardware import ACTIVITY_ID
from support.objects import ON_ETHERNET, ON_RDMA, live
from support.state import ethernet_down
from support.uverbs import Process

INTENDED = tomli.loads(Path(__file__).with_name("trace_differences.toml").read_text())["difference"]

KINDS = ["probe", "gid", "counters", *ON_RDMA, *ON_ETHERNET, "remove"]
ACTIVITY_DIGITS = slice(2 * ACTIVITY_ID, 2 * (ACTIVITY_ID + 4))
DEVICE = "/sys/class/infiniband/mana_0"


def add_and_delete_gids(vm: Guest) -> None:
    for address in (SPARE_ADDRESS, "fd00::7"):
        vm.run(
            f"set -e; ip address add {address} dev eth0; "
            f"index=$(gid-index mana_0 {gid(address).hex()}); ip address del {address} dev eth0; "
            f"while grep -q '[1-9a-f]' {DEVICE}/ports/1/gids/$index; do :; done"
        )


def record(vm: Guest, driver: str) -> dict[str, list[dict]]:
    traces = {}

    @contextlib.contextmanager
    def traced(kind: str) -> Iterator[None]:
        vm.model("trace")
        yield
        traces[kind] = vm.model("trace")["trace"]

    vm.use("none")
    with traced("probe"):
        vm.use(driver)
        vm.gid_index(ipv6=True)
    with traced("gid"):
        add_and_delete_gids(vm)
    with traced("counters"):
        vm.run(f"cat {DEVICE}/ports/1/hw_counters/requester_timeout {DEVICE}/hw_counters/sent_cnps")
    process = Process(vm)
    for kinds, setting in ((ON_RDMA, contextlib.nullcontext()), (ON_ETHERNET, ethernet_down(vm))):
        with setting:
            for kind in kinds:
                with traced(kind):
                    live(process, kind)
    with traced("remove"):
        vm.use("none")
    return traces


def masked(entry: dict) -> str:
    """The model has masked handles and addresses. This also masks mana.ko's activity id."""
    request = entry["request"]
    activity = "........" if request[ACTIVITY_DIGITS].strip("0") else request[ACTIVITY_DIGITS]
    return request[: ACTIVITY_DIGITS.start] + activity + request[ACTIVITY_DIGITS.stop :]


def changed_bytes(c: dict, rust: dict) -> list[str]:
    """Each run of bytes in which two requests differ."""
    old, new = (re.findall("..", masked(entry)) for entry in (c, rust))
    if len(old) != len(new):
        return [f"length: c {len(old)}, rust {len(new)}"]
    pairs = zip(itertools.count(), old, new)
    found = []
    for differs, run in itertools.groupby(pairs, key=lambda pair: pair[1] != pair[2]):
        offsets, theirs, ours = zip(*run, strict=True)
        if differs:
            found.append(f"byte {offsets[0]}: c {''.join(theirs)}, rust {''.join(ours)}")
    if c["status"] != rust["status"]:
        found.append(f"status: c {c['status']}, rust {rust['status']}")
    return found


def differences(c: list[dict], rust: list[dict]) -> list[str]:
    """All that differs. NAME#N is the Nth such command, counted in the C trace if both have it."""

    def label(trace: list[dict], index: int) -> str:
        name = trace[index]["name"]
        return f"{name}#{sum(entry['name'] == name for entry in trace[: index + 1])}"

    names = ([entry["name"] for entry in trace] for trace in (c, rust))
    found = []
    for tag, *bounds in difflib.SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        theirs, ours = range(*bounds[:2]), range(*bounds[2:])
        if tag == "equal":
            for i, j in zip(theirs, ours, strict=True):
                found += [f"{label(c, i)} {change}" for change in changed_bytes(c[i], rust[j])]
        else:
            found += [f"{label(c, i)} only in c" for i in theirs]
            found += [f"{label(rust, j)} only in rust" for j in ours]
    return found


@pytest.fixture(scope="module")
def traces() -> dict[str, dict[str, list[dict]]]:
    """By driver and kind. The first test that needs them records them all."""
    return {}


@pytest.mark.parametrize("kind", KINDS)
def test_same_commands(boot, traces, kind):
    if not traces:
        (vm,) = boot("rust")
        traces.update({driver: record(vm, driver) for driver in ("c", "rust")})

    c, rust = traces["c"][kind], traces["rust"][kind]
    assert c and rust

    found = differences(c, rust)
    listed = [line for entry in INTENDED if kind in entry["kinds"] for line in entry["lines"]]
    unlisted, stale = (
        [line for line in a if line not in b] for a, b in [(found, listed), (listed, found)]
    )
    assert not unlisted, "\n".join(["not in trace_differences.toml:", *unlisted])
    assert not stale, "\n".join(["in trace_differences.toml, but no longer so:", *stale])


def test_every_listed_difference_has_a_workload_and_a_reason():
    for entry in INTENDED:
        assert entry["kinds"] and set(entry["kinds"]) <= set(KINDS)
        assert entry["reason"].strip()


def test_the_comparison_sees_bytes_and_commands():
    def trace(**requests: str) -> list[dict]:
        return [{"name": name, "request": text, "status": 0} for name, text in requests.items()]

    assert differences(trace(A="00..0102", B="00"), trace(A="00000103", C="00")) == [
        "A#1 byte 1: c .., rust 00",
        "A#1 byte 3: c 02, rust 03",
        "B#1 only in c",
        "C#1 only in rust",
    ]
