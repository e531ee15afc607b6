# SPDX-License-Identifier: GPL-2.0
"""Plain `make` builds against a good KDIR, and says what is wrong with a bad one."""

import shutil
import subprocess

import pytest

from lab import kernels, root
from lab.cache import PROJECT

GOOD = 'CONFIG_RUST=y\nCONFIG_MICROSOFT_MANA=m\nCONFIG_RUSTC_VERSION_TEXT="rustc 1.0.0"\n'


def make(*arguments: str, binds=None) -> subprocess.CompletedProcess:
    command = root.enter(["make", *arguments], binds=binds)
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_builds_for_kdir():
    kernel = kernels.stock()
    result = make(kernels.JOBS, f"KDIR={root.inner(kernel.build)}", *kernel.make_flags)
    assert result.returncode == 0, result.stderr
    modinfo = root.enter(["modinfo", "--field=vermagic", "build/module/mana_rdma.ko"])
    assert subprocess.check_output(modinfo, text=True).split()[0] == kernel.release


@pytest.mark.parametrize(
    ("config", "metadata", "argument", "message"),
    [
        (None, False, "V=0", "no kernel headers"),
        (GOOD, True, "KDIR=/tmp/a b", "without spaces"),
        ("CONFIG_MICROSOFT_MANA=m\n", False, "V=0", "built without Rust"),
        ("CONFIG_RUST=y\n", True, "V=0", "has no mana.ko"),
        (GOOD, False, "V=0", "lacks the kernel's Rust metadata"),
        (GOOD, True, "RUSTC=absent", "absent is not installed"),
        (GOOD, True, "V=0", "built with 'rustc 1.0.0'"),
    ],
    ids=["headers", "path", "rust", "mana", "metadata", "no-rustc", "wrong-rustc"],
)
def test_names_the_cause(tmp_path, config, metadata, argument, message):
    if config:
        (tmp_path / ".config").write_text(config)
    if metadata:
        (tmp_path / "rust").mkdir()
        (tmp_path / "rust/libkernel.rmeta").touch()
    result = make("KDIR=/tmp/kdir", argument, binds={"/tmp/kdir": tmp_path})
    assert result.returncode != 0
    assert message in result.stderr


def test_a_host_without_apt_is_told_what_to_install(tmp_path):
    (tmp_path / "uname").symlink_to(shutil.which("uname"))
    script = PROJECT / "scripts/prepare-host"
    result = subprocess.run([script], env={"PATH": tmp_path}, capture_output=True, check=False)
    assert result.returncode == 1
    assert b"install python3 mmdebstrap bubblewrap uidmap" in result.stderr
