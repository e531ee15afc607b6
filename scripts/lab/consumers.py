# SPDX-License-Identifier: GPL-2.0
"""Kernel ULPs in a guest: the verbs_test module, and the ULPs of docs/consumers.md."""

import contextlib
import re
import shlex
from collections.abc import Iterator

from .agent import TIMEOUT
from .cache import PROJECT, Failure
from .guest import Guest

MANUAL = PROJECT / "docs/consumers.md"
NVME_DISK = "/dev/nvme0n1"

Figures = dict[str, int]


def run_cases(guest: Guest, *cases: str, timeout: float = TIMEOUT) -> dict[str, Figures | str]:
    """Each case's figures, or why it failed. By default, all cases that need no preparation."""
    job = guest.start(shlex.join(["verbs-test", guest.device, *cases]))
    output = job.wait(timeout, check=False)
    results: dict[str, Figures | str] = {}
    for failed, case, log in re.findall(r"^(not )?ok (\S+) ?(.*)$", output, re.MULTILINE):
        figures = {name: int(value) for name, value in re.findall(r"(\w+)=(-?\d+)", log)}
        results[case] = log if failed else figures
    if not results or job.status != any(isinstance(result, str) for result in results.values()):
        raise Failure(f"{guest.name}: verbs-test ended with status {job.status}\n{output}")
    return results


def pass_cases(guest: Guest, *cases: str, timeout: float = TIMEOUT) -> dict[str, Figures]:
    """The figures of cases that must all pass."""
    results = run_cases(guest, *cases, timeout=timeout)
    if failures := [f"{case}: {why}" for case, why in results.items() if isinstance(why, str)]:
        repeat = f"scripts/vm --kernel {guest.machine.kernel.name} -- verbs-test {guest.device}"
        raise Failure("\n".join([*failures, f"To repeat one: {repeat} CASE"]))
    return {case: figures for case, figures in results.items() if isinstance(figures, dict)}


def measure(guest: Guest, case: str, timeout: float = TIMEOUT) -> Figures:
    return pass_cases(guest, case, timeout=timeout)[case]


@contextlib.contextmanager
def counted(guest: Guest) -> Iterator[Figures]:
    """After the block, the dictionary holds the increase of each of the model's counters."""
    moved: Figures = {}
    before = guest.model("counters")
    yield moved
    moved.update({name: count - before[name] for name, count in guest.model("counters").items()})


def follow(guest: Guest, heading: str, **variables: str) -> str:
    """Runs the commands that docs/consumers.md gives under a heading. Returns their output."""
    pattern = rf"^### {re.escape(heading)}\n(?:(?!^#).)*?^```sh\n(.*?)^```"
    block = re.search(pattern, MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    if not block:
        raise Failure(f"{MANUAL} has no commands under '{heading}'")
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return guest.run("\n".join(["set -eu", *settings, block[1]]))


def wait_until(guest: Guest, condition: str) -> None:
    guest.run(f"until {condition}; do sleep 0.1; done")


def hostnqn(guest: Guest) -> str:
    return guest.run("read -r name </etc/nvme/hostnqn; echo $name").strip()


@contextlib.contextmanager
def nvme_disk(host: Guest, target: Guest) -> Iterator[None]:
    """Gives `host` an empty RAM disk of `target` as NVME_DISK."""
    target.run("modprobe brd rd_nr=1 rd_size=65536")
    follow(target, "Export a disk", hostnqn=hostnqn(host), disk="/dev/ram0")
    follow(host, "Connect to the disk", server=target.address)
    wait_until(host, f"[ -b {NVME_DISK} ]")
    yield
    follow(host, "Disconnect from the disk")
    follow(target, "Withdraw the disk")
    target.run("rmmod brd")
