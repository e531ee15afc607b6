# SPDX-License-Identifier: GPL-2.0
"""Under systemd and udev, each recipe admits only its client, and outlives servicing and reboots.

The tests share two VMs, which run all recipes at once.
"""

import contextlib
import copy
import dataclasses
import json
import re
import signal
import uuid
from collections.abc import Iterator

import pytest

from lab.agent import Job
from lab.cache import Failure
from lab.consumers import NVME_DISK, counted, follow, wait_until
from lab.hosts import ROOT_DISK, Host, HostMachine
from lab.machine import Link
from support.fio import FIO, verified_bytes
from support.load import await_io, link_down
from support.outages import WAYS
from support.protocols import Iser, Nfs, Nvme, Protocol, Rnbd, Smb, Srp
from support.state import until

pytestmark = [pytest.mark.stress, pytest.mark.vm]

BLOCK = 256 * 1024
DISK = "/dev/disk/by-id/virtio-"
STORES = {
    Nvme: f"{DISK}nvme",
    Nfs: f"{ROOT_DISK}/nfs",
    Iser: f"{DISK}scsi",
    Srp: f"{DISK}scsi",
    Rnbd: f"{DISK}rnbd",
    Smb: f"{ROOT_DISK}/smb",
}

# The protocols whose I/O waits while a side is away. That of the others may fail.
PATIENT = {"server": [Nvme, Nfs, Iser, Srp], "client": [Nvme, Nfs, Iser]}


@dataclasses.dataclass
class Site:
    client: Host
    server: Host
    sessions: dict[type, Protocol]

    def dd(self, kind: type, direction: str) -> str:
        """Each protocol has its own block, because iSER and SRP share a disk."""
        disk, block = self.sessions[kind].disk, [*STORES].index(kind)
        dd = f"dd status=none bs={BLOCK}"
        if direction == "in":
            return f"{dd} count=1 iflag=direct skip={block} if={disk} | tr -d '\\0'"
        return f"{dd} conv=sync,notrunc,fsync oflag=direct seek={block} of={disk}"

    def start_writing(self, kinds, text: str) -> list[Job]:
        return [self.client.start(f"printf {text} | {self.dd(kind, 'out')}") for kind in kinds]

    def write(self, kinds=STORES) -> str:
        text = uuid.uuid4().hex
        for job in self.start_writing(kinds, text):
            job.wait()
        return text

    def expect(self, kinds, text: str) -> None:
        for kind in kinds:
            self.sessions[kind].await_disk()
            assert self.client.run(self.dd(kind, "in")) == text, kind

    @contextlib.contextmanager
    def interrupted(self, side: str) -> Iterator:
        """The block calls what it is given while `side` is away. No write may be lost."""
        old, new, jobs = self.write(), uuid.uuid4().hex, []
        yield lambda: jobs.extend(self.start_writing(PATIENT[side], new))
        for job in jobs:
            job.wait(300)
        self.expect(PATIENT[side], new)
        self.expect([kind for kind in STORES if kind not in PATIENT[side]], old)
        self.expect_rdma()

    def await_paths(self) -> None:
        """After a boot the disk has another name, because a discovery controller comes first."""

        def are_both_live() -> bool:
            print(paths := self.client.run("nvme list-subsys"))
            return sorted(re.findall(r"(\w+) traddr=\S+ live", paths)) == ["rdma", "tcp"]

        until(are_both_live, seconds=120)

    def expect_rdma(self) -> None:
        """Each protocol works, and none has fallen back on TCP."""
        self.await_paths()
        text = self.write()
        for kind in STORES:
            with counted(self.client) as moved:
                assert self.client.run(self.dd(kind, "in")) == text, kind
            assert moved["rx_packets"] >= BLOCK // 4096, kind


def set_up(client: Host, server: Host) -> Site:
    for vm in client, server:
        vm.await_boot()
        # The VMs boot from one image, so they start with the same names.
        vm.run(
            f"""set -e
            uuidgen >/etc/nvme/hostid
            echo nqn.2026-01.com.example:{vm.name} >/etc/nvme/hostnqn
            echo InitiatorName=iqn.2026-01.com.example:{vm.name} >/etc/iscsi/initiatorname.iscsi"""
        )
        follow(vm, "Install the unit")
    server.run(f"cd {ROOT_DISK} && umask 0 && mkdir nfs smb && truncate -s 2M nfs/disk smb/disk")
    sessions = {}
    for kind, store in STORES.items():
        sessions[kind] = kind(client, server, store)
        sessions[kind].keep()
    follow(server, "Export the disk over TCP too")
    follow(client, "Add the TCP path", server=server.address)
    site = Site(client, server, sessions)
    site.expect_rdma()
    return site


@pytest.fixture(scope="module")
def shared_site() -> Iterator[Site]:
    with contextlib.closing(Link()) as link:
        machines = [HostMachine(link, number) for number in (1, 2)]
        yield set_up(*map(Host, machines))


@pytest.fixture
def site(shared_site: Site) -> Iterator[Site]:
    yield shared_site
    assert shared_site.client.problems() + shared_site.server.problems() == []


REFUSALS = {
    Nvme: "not allowed",
    Nfs: "No such file or directory|access denied",
    Iser: "not authorized",
    Srp: "Rejected login",
    Rnbd: "Opening device .* failed",
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_another_host_is_refused(site, kind):
    """The link has two ends, so the server plays the third machine, under its own names."""
    stranger = copy.copy(site.sessions[kind])
    stranger.client = site.server
    site.server.run("dmesg --clear")
    with pytest.raises(Failure, match="ended with status") as failure:
        stranger.connect()
    assert re.search(REFUSALS[kind], str(failure.value) + site.server.run("dmesg"))


def test_another_smb_user_is_refused(site):
    site.server.run("ksmbd.adduser --password other daemon && ksmbd.control --reload")
    with pytest.raises(Failure, match="Permission denied"):
        names = {"user": "daemon", "password": "other", "server": site.server.address}
        follow(site.server, "Mount the share", **names)


def test_nfs_squashes_root(site):
    site.client.run("touch /srv/demo/new")
    assert site.server.run(f"stat --format %U {STORES[Nfs]}/new") == "nobody\n"


@pytest.mark.parametrize("side", PATIENT)
def test_servicing(site, side):
    with site.interrupted(side) as start_writing, WAYS["suspend"](getattr(site, side)):
        start_writing()


@pytest.mark.parametrize("side", ["client", "server"])
def test_multipath_shortens_the_stall(site, side, record_property):
    text = site.write()
    fio = site.client.start(
        f"exec {FIO} --filename=/srv/disk/load --name=load --size=1m --iodepth=4 --rate_iops=50 "
        "--verify_backlog=16 --loops=10000 --overwrite=1"
    )
    wait_until(site.client, "[ -s /srv/disk/load ]")
    await_io(site.client, NVME_DISK)
    with WAYS["suspend"](getattr(site, side)):
        await_io(site.client, NVME_DISK)
    site.await_paths()
    await_io(site.client, NVME_DISK)
    fio.kill(signal.SIGINT)
    output = fio.wait(check=False)
    assert verified_bytes(output)[0] > 0
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    stall = max(job[direction]["lat_ns"]["max"] for direction in ("read", "write")) / 1e9
    record_property("stall_seconds", stall)
    assert stall < 2
    site.expect(STORES, text)
    site.expect_rdma()


def test_reboot_of_the_server(site):
    with site.interrupted("server") as start_writing:
        site.server.shut_down()
        start_writing()
        site.server.await_boot()


def test_reboot_of_the_client_while_the_server_is_away(site):
    text = site.write()
    site.client.shut_down()
    with link_down(site.server):
        site.client.await_boot()
    site.expect(STORES, text)
    site.expect_rdma()
