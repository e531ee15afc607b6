# SPDX-License-Identifier: GPL-2.0
"""Compile-fail tests: safe code cannot misuse rust/rdma and rust/gdma in these ways."""

import re
import subprocess

import pytest

from lab import kernels, products, root
from lab.cache import PROJECT

SOURCE = "tests/fixtures/soundness"

# Each `hole` of attempts.rs, and the error that rustc must give for it.
HOLES = {
    "number_as_wr_id": r"E0308.*expected `WrId<'_>`, found `u64`",
    "forge_wr_id": r"E0451.*`id`.* of struct `[\w:]*WrId` (is|are) private",
    "complete_twice": r"E0382.*use of moved value: `id`",
    "clone_wr_id": r"E0599.*no method named `clone` found for struct `[\w:]*WrId",
    "complete_after_reset": r"E0499.*cannot borrow `\*queue` as mutable more than once",
    "keep_unposted_wr_id": r"E0521.*borrowed data escapes outside of closure",
    "post_twice": r"E0382.*use of moved value: `id`",
    "complete_while_posting": r"E0499.*cannot borrow `\*queue` as mutable more than once",
    "forget_registration": r"E0603.*module `registration` is private",
    "call_with_bus_addresses": r"E0277.*CreateDmaRegion: [\w:]*PlainCommand` is not satisfied",
    "create_with_bus_addresses": r"E0277.*CreateDmaRegion: [\w:]*CreateCommand<0>` is not satisf",
    "forge_destroy": r"E0277.*DestroyMr: [\w:]*PlainCommand` is not satisfied",
    "allow_own_command": r"E0277.*Own: [\w:]*Sealed` is not satisfied",
}


def compile_with(hole):
    kernel = kernels.stock()
    crates = products.driver(kernel).parent
    options = [f"CRATES={crates}", f"HOLE={hole}"]
    command = products.kbuild(kernel, root.SRC / SOURCE, products.BUILD / "soundness", *options)
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_correct_use_compiles():
    result = compile_with("none")
    assert result.returncode == 0, result.stderr


def test_each_attempt_has_an_expected_error():
    source = (PROJECT / SOURCE / "attempts.rs").read_text()
    assert set(re.findall(r'hole = "(\w+)"', source)) == set(HOLES)


@pytest.mark.parametrize("hole", HOLES)
def test_misuse_does_not_compile(hole):
    result = compile_with(hole)
    assert result.returncode != 0
    assert re.search(HOLES[hole], result.stderr, re.DOTALL), result.stderr
