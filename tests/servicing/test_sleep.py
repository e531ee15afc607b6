# SPDX-License-Identifier: GPL-2.0
"""System sleep removes the device while kernel threads are frozen."""

import pytest

from lab.consumers import wait_until
from support.load import await_progress
from support.outages import WAYS
from support.state import KernelLog, await_gids


def freeze_only_the_nic(vm) -> None:
    """Makes the NIC the first device to freeze, and that of /share the second.

    virtiofs refuses to freeze, which ends the sleep before the agent loses its port.
    """
    vm.run(
        "set -e; echo 0 >/sys/power/pm_async; umount /share; "
        "share=$(dirname $(grep -l share /sys/fs/virtiofs/*/tag)); "
        "echo 1 >$(realpath $share/device)/../remove"
    )
    with WAYS["remove"](vm):
        pass
    await_gids(vm)


@pytest.mark.stress
@pytest.mark.parametrize("is_busy", [False, True], ids=["idle-client", "busy-client"])
def test_nfs_server_hibernates(boot, is_busy):
    client, server = boot("rust", "rust", fresh=True)
    freeze_only_the_nic(server)
    server.run(
        "set -e; modprobe -a nfsd rpcrdma; mount -t nfsd nfsd /proc/fs/nfsd; "
        "mkdir -p /run/rpc_pipefs /tmp/export; mount -t rpc_pipefs rpc_pipefs /run/rpc_pipefs"
    )
    server.start("exec nfsdcld --foreground --pipefsdir /run/rpc_pipefs --storagedir /tmp/nfsdcld")
    server.start("exec rpc.mountd --foreground --no-nfs-version 2 --no-nfs-version 3")
    wait_until(server, "[ -e /tmp/nfsdcld/main.sqlite ]")
    server.run(
        "rpc.nfsd --no-nfs-version 3 --rdma=20049 2 && "
        f"exportfs -o rw,fsid=0,insecure {client.address}:/tmp/export"
    )
    server.run("chmod 777 /tmp/export")
    client.run(f"mount -t nfs -o vers=4,proto=rdma,port=20049 {server.address}:/ /media")
    write = "while date | dd of=/media/data oflag=sync status=none; do printf .; done"
    writer = client.start(write)
    await_progress(writer)
    if not is_busy:
        writer.kill()
        writer.wait(check=False)

    log = KernelLog(server)
    # A swap file is not needed, because no image gets written.
    server.start("echo disk >/sys/power/state").wait(90, check=False)
    news = log.read()
    assert "virtio-fs: suspend/resume not yet supported" in news
    assert "firmware features" in news
    await_progress(writer if is_busy else client.start(write), dots=3)
