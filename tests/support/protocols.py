# SPDX-License-Identifier: GPL-2.0
"""Storage protocols between two VMs, set up by the commands of docs/consumers.md."""

from lab.consumers import NVME_DISK, follow, hostnqn, wait_until
from lab.guest import Guest
from lab.hosts import Host

DIRECTORY = "/tmp/export"
ACCOUNT = {"user": "backup", "password": "a secret"}


class Protocol:
    """A disk or a file that `server` exports. `disk` is its name on `client`.

    `store` is the server's disk or directory. By default it is 64 MiB in memory.
    """

    kernel = "stock"
    """The kernel that has the protocol's modules."""
    disk = ""
    server_steps: tuple[str, ...] = ()
    client_steps: tuple[str, ...] = ()
    """The headings whose commands need systemd, and make the storage last."""

    def __init__(self, client: Guest, server: Guest, store: str | None = None) -> None:
        self.client, self.server = client, server
        self.store = store or self.make_store()
        self.export()
        self.connect()

    def make_store(self) -> str:
        self.server.run("modprobe brd rd_nr=1 rd_size=65536")
        return "/dev/ram0"

    def export(self) -> None:
        raise NotImplementedError

    def connect(self) -> None:
        raise NotImplementedError

    def disconnect(self) -> None:
        raise NotImplementedError

    def keep(self) -> None:
        for heading in self.server_steps:
            follow(self.server, heading)
        for heading in self.client_steps:
            follow(self.client, heading, server=self.server.address, disk=self.disk)

    def device_added(self, vm: Guest) -> None:
        """Stands for the page's udev rule, in a VM without udev."""

    def await_disk(self) -> None:
        wait_until(self.client, f"dd if={self.disk} of=/dev/null iflag=direct bs=4k count=1")

    def restore(self, vm: Guest) -> None:
        """Makes the disk usable again, after a fault of the device of `vm` has failed its I/O."""
        self.await_disk()


class Nvme(Protocol):
    disk = NVME_DISK
    server_steps = ("Export the disk at each boot",)
    client_steps = ("Connect to the disk at each boot", "Mount a disk at each boot")

    def export(self) -> None:
        follow(self.server, "Export a disk", hostnqn=hostnqn(self.client), disk=self.store)

    def connect(self) -> None:
        follow(self.client, "Connect to the disk", server=self.server.address)
        self.await_disk()

    def keep(self) -> None:
        """`disk` becomes a file in the disk's file system."""
        super().keep()
        self.disk = "/srv/disk/disk"


class Scsi(Protocol):
    driver = ""

    def make_disk(self) -> None:
        """iSER and SRP can share the disk."""
        if not self.server.run("compgen -G '/sys/kernel/config/target/core/*/demo' || true"):
            follow(self.server, "Make a SCSI disk", disk=self.store)

    def await_disk(self) -> None:
        hosts = f"grep -lsx {self.driver} /sys/class/scsi_host/*/proc_name"
        block = "${host%/*}/device/{.,session*}/target*/*/block/*"
        find = f"for host in $({hosts}); do ls -d {block}; done 2>/dev/null | grep -o 'sd.$'"
        self.disk = "/dev/" + self.client.run(f"until {find}; do sleep 0.1; done").strip()
        super().await_disk()

    def await_no_disk(self) -> None:
        wait_until(self.client, f"[ ! -e {self.disk} ]")


class Iser(Scsi):
    driver = "iscsi_iser"
    server_steps = ("Save the SCSI target",)
    client_steps = ("Log in over iSER at each boot",)

    def export(self) -> None:
        self.make_disk()
        iqn = self.client.run("sed -n s/^InitiatorName=//p /etc/iscsi/initiatorname.iscsi")
        follow(self.server, "Export the disk over iSER", iqn=iqn.strip())
        if not isinstance(self.client, Host):
            self.client.run("modprobe scsi_transport_iscsi && setsid iscsid")

    def connect(self) -> None:
        follow(self.client, "Log in over iSER", server=self.server.address)
        self.await_disk()

    def disconnect(self) -> None:
        follow(self.client, "Log out of iSER")
        self.await_no_disk()


class Srp(Scsi):
    driver = "ib_srp"
    server_steps = ("Save the SCSI target", "Keep the SRP export")
    client_steps = ("Stay logged in over SRP",)

    def export(self) -> None:
        self.make_disk()
        name = follow(self.client, "Find the client's SRP name", device=self.client.device)
        names = {"device": self.server.device, "initiator": name.strip()}
        self.id = follow(self.server, "Export the disk over SRP", **names).strip()

    def connect(self) -> None:
        names = {"device": self.client.device, "server": self.server.address}
        follow(self.client, "Log in over SRP", id=self.id, **names)
        self.await_disk()

    def disconnect(self) -> None:
        follow(self.client, "Log out of SRP")
        self.await_no_disk()

    def device_added(self, vm: Guest) -> None:
        wait_until(vm, f"sh -e /etc/rdma/srp-{'server' if vm is self.server else 'client'}.sh")


class Rnbd(Protocol):
    disk = "/dev/rnbd0"
    client_steps = ("Keep the disk mapped",)

    def export(self) -> None:
        follow(self.server, "Export a disk over RNBD", disk=self.store, session=self.client.name)

    def connect(self) -> None:
        follow(self.client, "Map the disk", server=self.server.address, session=self.client.name)

    def disconnect(self) -> None:
        follow(self.client, "Unmap the disk")

    def restore(self, vm: Guest) -> None:
        follow(self.client, "Reconnect the path")
        super().restore(vm)


class Mounted(Protocol):
    kernel = "debug"
    disk = "/srv/demo/disk"

    def make_store(self) -> str:
        self.server.run(f"mkdir {DIRECTORY} && umask 0 && truncate --size 64M {DIRECTORY}/disk")
        return DIRECTORY

    def disconnect(self) -> None:
        self.client.run(f"umount {self.disk.removesuffix('/disk')}")


class Nfs(Mounted):
    """The server must run nfs-kernel-server."""

    kernel = "stock"
    client_steps = ("Mount the directory at each boot",)

    def export(self) -> None:
        follow(self.server, "Export a directory", client=self.client.address, directory=self.store)

    def connect(self) -> None:
        follow(self.client, "Mount the directory", server=self.server.address)


class Smb(Mounted):
    disk = "/srv/share/disk"
    client_steps = ("Mount the share at each boot",)

    def export(self) -> None:
        follow(self.server, "Share a directory", directory=self.store, **ACCOUNT)
        if isinstance(self.server, Host):
            follow(self.server, "Start the SMB server")
        else:
            self.server.run("modprobe ksmbd && ksmbd.mountd")
        wait_until(self.server, "rdma resource show cm_id state LISTEN | grep -q :445")

    def connect(self) -> None:
        follow(self.client, "Mount the share", server=self.server.address, **ACCOUNT)


class NineP(Mounted):
    def export(self) -> None:
        diod = f"diod --foreground --no-auth --rfdno 0 --wfdno 1 --export {self.store}"
        self.server.start_server(f"exec 9p-relay 5640 {diod}", "rdma", 5640)

    def connect(self) -> None:
        follow(self.client, "Mount a 9p export", server=self.server.address, directory=self.store)
