# SPDX-License-Identifier: GPL-2.0
"""Checks on the report of mana-rdma-selftest."""

from lab.guest import Guest


def assert_passed(report: str) -> None:
    assert report.splitlines()[-1].startswith("PASS")
    assert report.count("bytes arrived intact") == 2


def ledger(report: str) -> dict[str, int]:
    """The figures of the report's Ledger lines."""
    lines = report.partition("\nLedger ")[2].partition("\nStorage ")[0]
    return {name: int(value) for name, value in (line.split("=") for line in lines.split())}


def failure(vm: Guest, command: str = "mana-rdma-selftest") -> str:
    """Runs the self-test, which must fail, and returns its last line."""
    job = vm.start(command)
    report = job.wait(check=False)
    assert job.status == 1, report
    return report.splitlines()[-1]
