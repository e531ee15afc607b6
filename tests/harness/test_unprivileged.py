# SPDX-License-Identifier: GPL-2.0
"""`make run` from an empty cache, for a user who is not root."""

import os
import pwd
import subprocess
import tempfile
from pathlib import Path

import pytest

from lab import root, system

pytestmark = [pytest.mark.stress, pytest.mark.vm]

KEPT = ("DEBIAN_MIRROR", "SSL_CERT_FILE", *root.PROXY_VARIABLES)


def as_nobody(home: Path) -> list[str]:
    """The start of a command line. Only that command sees the subordinate ids of a normal user."""
    nobody = pwd.getpwnam("nobody")
    (home / "subid").write_text("nobody:100000:65536\n")
    subprocess.run(["chown", "-R", f"{nobody.pw_uid}:{nobody.pw_gid}", home], check=True)
    bind = 'mount --bind "$0" /etc/subuid && mount --bind "$0" /etc/subgid && exec "$@"'
    ids = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    return ["unshare", "--mount", "sh", "-c", bind, str(home / "subid"), "setpriv", *ids]


def test_make_run():
    # pytest's own temporary directories are closed to other users.
    with tempfile.TemporaryDirectory(prefix="mana_rdma-user-") as directory:
        home = Path(directory)
        system.copy_checkout(home / "mana_rdma")
        environment = {name: os.environ[name] for name in KEPT if name in os.environ}
        environment |= {"HOME": directory, "PATH": "/usr/local/bin:/usr/bin:/bin"}
        user = as_nobody(home) if os.getuid() == 0 else []
        command = [*user, "sh", "-c", "id -u && make run"]
        result = subprocess.run(
            command, cwd=home / "mana_rdma", env=environment, capture_output=True, check=False
        )
    assert result.returncode == 0, result.stderr.decode()
    assert int(result.stdout.split()[0]) != 0
    assert b"packets through mana_rdma" in result.stdout
