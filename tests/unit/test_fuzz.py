# SPDX-License-Identifier: GPL-2.0
"""The fuzz targets of rust/hw under libFuzzer. `cargo test` runs a seeded sample without it."""

import re
import subprocess

import pytest

from lab import fuzzing
from lab.cache import PROJECT

pytestmark = pytest.mark.stress

# A count makes a run repeatable where a time would not. Each takes about 20 s.
RUNS = {
    "completions": 400_000,
    "connected": 50_000,
    "datagram": 80_000,
    "replies": 4_000_000,
    "requests": 500_000,
}


def test_clippy():
    subprocess.run(fuzzing.clippy(), check=True)


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_target(target):
    command = ["scripts/fuzz", target, "-seed=1", f"-runs={RUNS[target]}", "-len_control=5"]
    result = subprocess.run(
        command, cwd=PROJECT, capture_output=True, errors="replace", check=False
    )
    report = "\n".join([*result.stderr.splitlines()[-60:], f"To repeat: {' '.join(command)}"])
    assert result.returncode == 0, report
    assert re.search(rf"^Done {RUNS[target]} runs", result.stderr, re.MULTILINE), report
