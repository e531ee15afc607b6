# SPDX-License-Identifier: GPL-2.0
"""rdma-core's own test suite on both drivers, against the outcomes in pyverbs_outcomes.toml."""

import json
from pathlib import Path

import pytest
import tomli

GROUPS = tomli.loads(Path(__file__).with_name("pyverbs_outcomes.toml").read_text())["group"]
DRIVERS = ["rust", "c"]


def pinned(driver: str) -> dict[str, dict]:
    """The group of each test."""
    return {
        test: group for group in GROUPS if driver in group["drivers"] for test in group["tests"]
    }


def surprises(driver: str, output: str) -> list[str]:
    expected = pinned(driver)
    found = []
    for result in map(json.loads, output.splitlines()):
        group = expected.pop(result["test"], {"outcome": "not pinned"})
        if result["outcome"] != group["outcome"] or group.get("says", "") not in result["detail"]:
            found.append(
                f"{driver}: {result['test']}: {group['outcome']} {group.get('says', '')} "
                f"is now {result['outcome']} {result['detail']}"
            )
    return found + [f"{driver}: {test} did not run" for test in expected]


@pytest.mark.stress
def test_outcomes(boot):
    """Each VM talks only to itself, so the two suites run at the same time."""
    vms = boot(*DRIVERS)
    jobs = [vm.start(f"pyverbs-suite --dev mana_0 --gid {vm.gid_index()}") for vm in vms]
    outputs = [job.wait(900) for job in jobs]
    found = [line for pair in zip(DRIVERS, outputs, strict=True) for line in surprises(*pair)]
    assert not found, "\n".join(found)


def test_the_rust_driver_passes_all_that_the_c_driver_does():
    rust, c = map(pinned, DRIVERS)
    assert rust.keys() == c.keys()
    assert all(rust[test]["outcome"] == "pass" for test in c if c[test]["outcome"] == "pass")
    assert all(group["cause"] for group in GROUPS if group["outcome"] != "pass")
