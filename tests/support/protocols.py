# SPDX-License-Identifier: GPL-2.0
"""Storage protocols between two VMs, set up by the commands of docs/consumers.md."""

from lab.consumers import follow, wait_until
from lab.guest import Guest

DIRECTORY = "/tmp/export"
FILE = "/srv/demo/disk"


class Protocol:
    """A disk or a file of 64 MiB that `server` exports. `disk` is its name on `client`."""

    kernel = "stock"
    """The kernel that has the protocol's modules."""
    disk = ""

    def __init__(self, client: Guest, server: Guest) -> None:
        self.client, self.server = client, server
        self.export()
        self.connect()

    def export(self) -> None:
        raise NotImplementedError

    def connect(self) -> None:
        raise NotImplementedError

    def disconnect(self) -> None:
        raise NotImplementedError

    def restore(self, vm: Guest) -> None:
        """Makes the disk usable again, after a fault of the device of `vm` has failed its I/O."""
        wait_until(self.client, f"dd if={self.disk} of=/dev/null iflag=direct bs=4k count=1")

    def ram_disk(self) -> str:
        self.server.run("modprobe brd rd_nr=1 rd_size=65536")
        return "/dev/ram0"

    def directory(self) -> str:
        self.server.run(f"mkdir {DIRECTORY} && truncate --size 64M {DIRECTORY}/disk")
        return DIRECTORY


class Scsi(Protocol):
    def make_disk(self) -> None:
        follow(self.server, "Make a SCSI disk", disk=self.ram_disk())

    def find_disk(self) -> None:
        wait_until(self.client, "[ -b /dev/sd? ]")
        self.disk = self.client.run("echo /dev/sd?").strip()

    def await_no_disk(self) -> None:
        wait_until(self.client, "! ls /dev/sd? 2>/dev/null")


class Iser(Scsi):
    def export(self) -> None:
        self.make_disk()
        follow(self.server, "Export the disk over iSER")
        self.client.run("modprobe scsi_transport_iscsi && setsid iscsid")

    def connect(self) -> None:
        follow(self.client, "Log in over iSER", server=self.server.address)
        self.find_disk()

    def disconnect(self) -> None:
        follow(self.client, "Log out of iSER")
        self.await_no_disk()


class Srp(Scsi):
    def export(self) -> None:
        self.make_disk()
        self.export_port()

    def export_port(self) -> None:
        names = {"device": self.server.device, "server": self.server.address}
        self.id = follow(self.server, "Export the disk over SRP", **names).strip()

    def connect(self) -> None:
        names = {"device": self.client.device, "server": self.server.address}
        follow(self.client, "Log in over SRP", id=self.id, **names)
        self.find_disk()

    def disconnect(self) -> None:
        follow(self.client, "Log out of SRP")
        self.await_no_disk()

    def restore(self, vm: Guest) -> None:
        if vm is self.server:
            follow(vm, "Withdraw the disk from SRP")
            self.export_port()
            super().restore(vm)
        else:
            self.await_no_disk()
            self.connect()


class Rnbd(Protocol):
    disk = "/dev/rnbd0"

    def export(self) -> None:
        follow(self.server, "Export a disk over RNBD", disk=self.ram_disk())

    def connect(self) -> None:
        follow(self.client, "Map the disk", server=self.server.address)

    def disconnect(self) -> None:
        follow(self.client, "Unmap the disk")

    def restore(self, vm: Guest) -> None:
        follow(self.client, "Reconnect the path")
        super().restore(vm)


class Mounted(Protocol):
    kernel = "debug"
    disk = FILE

    def disconnect(self) -> None:
        self.client.run("umount /srv/demo")


class Smb(Mounted):
    def export(self) -> None:
        follow(self.server, "Share a directory", directory=self.directory(), password="a secret")
        wait_until(self.server, "rdma resource show cm_id state LISTEN | grep -q :445")

    def connect(self) -> None:
        follow(self.client, "Mount the share", server=self.server.address, password="a secret")


class NineP(Mounted):
    def export(self) -> None:
        diod = f"diod --foreground --no-auth --rfdno 0 --wfdno 1 --export {self.directory()}"
        self.server.start_server(f"exec 9p-relay 5640 {diod}", "rdma", 5640)

    def connect(self) -> None:
        follow(self.client, "Mount a 9p export", server=self.server.address, directory=DIRECTORY)
