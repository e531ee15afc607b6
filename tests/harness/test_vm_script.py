# SPDX-License-Identifier: GPL-2.0
"""What scripts/vm promises to the scripts that call it. Boots are slow, so tests are long."""

import os
import pty
import select
import subprocess
import time
from pathlib import Path

import pytest

from lab.cache import PROJECT

VM = PROJECT / "scripts/vm"


@pytest.fixture
def scratch(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A TMPDIR with a comma and spaces, too long for a socket path. Each daemon mounts it."""
    directory = tmp_path / ("a, b " + "c" * 100)
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


def processes(scratch: Path) -> list[int]:
    """The live processes that have a directory of `scratch` mounted."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if scratch.parent.name + "/" in (process / "mountinfo").read_text():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def vm(*arguments, stdin: bytes = b"") -> subprocess.CompletedProcess:
    return subprocess.run([VM, *arguments], input=stdin, capture_output=True, check=False)


@pytest.mark.vm
def test_command_and_its_surroundings(scratch, tmp_path):
    share = tmp_path / "my share,1"
    share.mkdir()
    (share / "hello.c").write_text("#include <infiniband/verbs.h>\nint main(void) { return 0; }\n")
    script = """
        set -e
        printf '[%s]' "$@"; cat; echo to stderr >&2
        {
            id -u; nproc; stat -fc %T /tmp; ls /sys/module | grep ^mana_
            awk '/MemTotal/ { print int($2 / 2^20 + .5) }' /proc/meminfo
            ip -4 route | cut -d' ' -f1; ls /sys/class/net
        } | xargs >/share/facts
        ldd "$(which ibv_devices)" >/share/libraries
        gcc -o /tmp/hello /share/hello.c -libverbs && /tmp/hello
        modprobe nvme-rdma; which ib_write_bw nvme fio mount.nfs exportfs >/dev/null
        ping -c1 -w20 192.0.2.2 >/dev/null; ping -c1 -w20 2001:db8::2 >/dev/null
        until [ -s /share/peer ]; do sleep 0.1; done
        exit 7
    """
    words = ["two words", "$HOME; *", "", "--peer", "line\r\nend'"]
    data = bytes(range(256)) * 400
    result = vm(
        *("--driver", "c", "--peer", "c", "--rdma-core", "latest", "--share", share),
        *("--pcap", share / "link.pcap", "--peer-run", "hostname >/share/peer; sleep 1000"),
        *("--", "bash", "-c", script, "bash", *words),
        stdin=data,
    )
    assert result.returncode == 7, result.stderr.decode()
    assert result.stdout == "".join(f"[{word}]" for word in words).encode() + data
    assert result.stderr.endswith(b"to stderr\n")
    assert (share / "facts").read_text() == "0 2 tmpfs mana_ib 2 192.0.2.0/24 eth0 lo\n"
    assert "/cache/rdma-core-" in (share / "libraries").read_text()
    assert (share / "peer").read_text() == "vm2\n"
    assert bytes([192, 0, 2, 1, 192, 0, 2, 2]) in (share / "link.pcap").read_bytes()
    assert processes(scratch) == []
    assert list(scratch.iterdir()) == []


@pytest.mark.vm
@pytest.mark.stress
def test_a_warning_on_the_peer_and_a_violation_fail_the_run(tmp_path):
    result = vm(
        *("--driver", "c", "--peer", "rxe", "--share", tmp_path),
        *("--peer-run", "echo '<4>WARNING: a drill' >/dev/kmsg; touch /share/warned"),
        *("--", "sh", "-c", "stray-doorbell && until [ -e /share/warned ]; do :; done"),
    )
    assert result.returncode == 1
    assert b"vm1: violation:" in result.stderr
    assert b"vm2: the kernel reported:" in result.stderr


@pytest.mark.vm
@pytest.mark.stress
def test_a_panic_fails_the_run(scratch):
    result = vm("--driver", "none", "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
    assert result.returncode == 1
    assert b"Kernel panic" in result.stderr
    assert processes(scratch) == []


@pytest.mark.vm
@pytest.mark.stress
def test_shell_on_a_terminal_and_nothing_left_after_a_kill(scratch):
    ours, theirs = pty.openpty()

    def expect(text: bytes) -> None:
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 4096)

    with subprocess.Popen([VM, "--driver", "none"], stdin=theirs, stdout=theirs) as script:
        try:
            expect(b"root@vm1")
            os.write(ours, b"echo $((6 * 7)) on $(tty)\r")
            expect(b"42 on /dev/hvc0")
            assert processes(scratch) != []
        finally:
            script.kill()
    deadline = time.monotonic() + 10
    while processes(scratch):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--driver", "go"], "invalid choice"),
        (["--peer-run", "true"], "--peer-run needs --peer"),
        (["--share", "/nonexistent"], "/nonexistent is not a directory"),
        (["--pcap", "/nonexistent/link.pcap"], "No such file or directory"),
        (["--driver", "c", "--model-option=--nonsense"], "--nonsense"),
    ],
)
def test_bad_options(arguments, message):
    result = vm(*arguments, "--", "true")
    assert result.returncode != 0
    assert message in result.stderr.decode()
    assert b"Traceback" not in result.stderr


@pytest.mark.vm
@pytest.mark.stress
def test_demo():
    """What `make run` shows."""
    shown = subprocess.check_output([PROJECT / "scripts/demo"], text=True)
    assert "mana_rdma" in shown
    assert "mana_ib" not in shown
    assert "rdma-ping-2:" in shown
    assert "RDMA_Write BW Test" in shown
