# SPDX-License-Identifier: GPL-2.0
"""Plain `make` builds against a good KDIR, and says what is wrong with a bad one."""

import shutil
import subprocess

import pytest

from lab import kernels, root
from lab.cache import PROJECT

RELEASE = f"{kernels.tested()[-1]}.1"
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
    ("release", "config", "argument", "message"),
    [
        (None, GOOD, "V=0", "no kernel headers"),
        (RELEASE, GOOD, "KDIR=/tmp/a b", "without spaces"),
        ("6.12.1", GOOD, "V=0", "6.12.1 is of an untested series. The tested ones are: 7."),
        ("7.30.1", GOOD, "V=0", "\nTo try it all the same, add MANA_RDMA_UNTESTED=1 to the make"),
        ("7.30.1", GOOD, "MANA_RDMA_UNTESTED=1", "built with 'rustc 1.0.0'"),
        (RELEASE, "CONFIG_MICROSOFT_MANA=m\n", "V=0", "built without Rust"),
        (RELEASE, "CONFIG_RUST=y\n", "V=0", "has no mana.ko"),
        (RELEASE, GOOD, "RUSTC=absent", "absent is not installed.\nInstall bindgen and 'rustc 1."),
        (RELEASE, GOOD, "V=0", "built with 'rustc 1.0.0'"),
        (RELEASE, GOOD, "RUSTC=/tmp/kdir/rustc", f"on Ubuntu, linux-lib-rust-{RELEASE}"),
    ],
    ids=lambda value: str(value).partition("\n")[0][:20],
)
def test_names_the_cause(tmp_path, release, config, argument, message):
    (tmp_path / ".config").write_text(config)
    (tmp_path / "rustc").write_text("#!/bin/sh\necho rustc 1.0.0\n")
    (tmp_path / "rustc").chmod(0o755)
    if release:
        (tmp_path / "include/generated").mkdir(parents=True)
        (tmp_path / "include/generated/utsrelease.h").write_text(f'#define UTS_RELEASE "{release}"')
    result = make("KDIR=/tmp/kdir", argument, binds={"/tmp/kdir": tmp_path})
    assert result.returncode != 0
    assert message in result.stderr
    assert "apt-get" not in result.stderr


def test_a_host_without_apt_is_told_what_to_install(tmp_path):
    (tmp_path / "uname").symlink_to(shutil.which("uname"))
    script = PROJECT / "scripts/prepare-host"
    result = subprocess.run([script], env={"PATH": tmp_path}, capture_output=True, check=False)
    assert result.returncode == 1
    assert b"install python3 mmdebstrap bubblewrap uidmap" in result.stderr


def test_stress_lists_the_folders_after_a_wrong_name():
    command = ["make", "stress", "FOLDER=no such"]
    result = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert all(word in result.stderr for word in ("no such", "faults", "verbs"))
