# SPDX-License-Identifier: GPL-2.0
"""One virtual machine: QEMU, its file servers and its model of the MANA device."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import tempfile
from pathlib import Path

from . import kernels, network, products, root
from .agent import Agent
from .daemon import Daemon

# Where the daemons see the directory of the link, which holds all their sockets and logs.
RUN = Path("/run")
KVM = Path("/dev/kvm")
MEMORY = "2G"

KERNEL_ARGUMENTS = (
    "root=root rootfstype=virtiofs ro init=/src/scripts/guest/init "
    "console=ttyS0 loglevel=5 printk.devkmsg=on oops=panic panic=-1 "
    # Self-tests that are slow under emulation, or that fail when the host is busy.
    "cryptomgr.notests no_timer_check tsc=reliable"
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What is fixed when a VM boots."""

    kernel: str = "stock"
    series: str | None = None
    """That of the stock or the azure kernel, if not the default one."""
    cpus: int = 2
    icount: bool = False
    lockstep: bool = False
    """Whether a CPU stands still until the model has served its doorbell."""
    iommu: bool = False
    stock_peer: bool = False
    """Whether the second VM is an ordinary one, whatever the first is."""
    second_nic: bool = False
    """Whether each VM has one more MANA function, with a model of its own and no link."""
    standby_nic: bool = False
    """Whether each VM has a virtio-net device that takes the MANA NIC as its lower device."""
    kernel_arguments: tuple[str, ...] = ()
    model_options: tuple[str, ...] = ()
    capture: bool = False
    """Whether the first VM's model records its frames in `Link.capture`."""


class Link:
    """The wire between the first VM and the second. Closing it stops them."""

    def __init__(self) -> None:
        self.resources = contextlib.ExitStack()
        temporary = tempfile.TemporaryDirectory(prefix="mana_rdma-")
        self.directory = Path(self.resources.enter_context(temporary))
        self.capture = self.directory / "link.pcap"
        self.share = self.directory / "share"
        """An empty directory, for callers that need one to share."""
        self.share.mkdir()
        self._descriptor = os.open(self.directory, os.O_PATH)
        self.resources.callback(os.close, self._descriptor)

    def connect(self, name: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        # A socket's address holds 107 bytes, and TMPDIR may be longer.
        connection.connect(f"/proc/self/fd/{self._descriptor}/{name}")
        return connection

    def close(self) -> None:
        self.resources.close()


def _accelerator(options: Options) -> list[str]:
    # Five-level paging and the default cache of translations make emulation slower and larger.
    emulation = ["-accel", "tcg,tb-size=512", "-cpu", "max,la57=off"]
    if options.icount:
        return [*emulation, "-icount", "shift=0"]
    hardware = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    if hardware and os.access(KVM, os.R_OK | os.W_OK):
        return ["-accel", "kvm", "-cpu", "host"]
    return emulation


class Machine:
    """A VM that is booting. Number 1 listens on the link, and number 2 connects to it."""

    def __init__(
        self,
        link: Link,
        number: int,
        options: Options,
        mana: bool = True,
        share: Path | None = None,
        terminal: bool = False,
    ) -> None:
        self.link = link
        self.number = number
        self.name = f"vm{number}"
        if options.stock_peer and number == 2:
            options = Options(series=options.series)
        self.options = options
        self.kernel = kernels.named(options.kernel, options.series)
        self.console = link.directory / f"{self.name}.console"
        self.models: list[Daemon] = []
        self._daemons: list[Daemon] = []
        self._mac = network.mac(number)
        products.guest_programs()
        products.provider("stable")
        products.test_modules(self.kernel)

        # Caching mode has the guest report each mapping, which QEMU passes on to the model.
        devices = ["-device", "intel-iommu,caching-mode=on"] if options.iommu else []
        devices += self._serve_root()
        if share:
            devices += self._serve("share", {Path("/share"): share}, "--cache=auto")
        devices += self._virtio_serial(terminal)
        devices += self._mana() if mana else self._virtio_net()
        devices += self._serve_model(2, f"02:00:00:00:02:{number:02}") if options.second_nic else []
        devices += self._standby() if options.standby_nic else []
        settings = {
            "host": number,
            "kernel": self.kernel.label,
            "modules": products.guest_modules(self.kernel),
            "nic": "mana" if mana else "virtio_net",
            "share": "yes" if share else "no",
        }
        arguments = [KERNEL_ARGUMENTS, *options.kernel_arguments]
        arguments += ["intel_iommu=on", "iommu.strict=1"] if options.iommu else []
        arguments += [f"lab_{name}={value}" for name, value in settings.items()]
        self._start_qemu(" ".join(arguments), devices, terminal)

    @property
    def model(self) -> Daemon | None:
        """The model of the first NIC."""
        return next(iter(self.models), None)

    def _socket(self, name: str) -> Path:
        return RUN / f"{self.name}.{name}"

    def _spawn(
        self, name: str, command: list[str], binds: dict[Path, Path], terminal: bool = False
    ) -> Daemon:
        log = self.link.directory / f"{self.name}.{name}.log"
        daemon = Daemon(command, {RUN: self.link.directory, **binds}, log, terminal)
        self.link.resources.callback(daemon.stop)
        self._daemons.append(daemon)
        return daemon

    def _serve(self, tag: str, binds: dict[Path, Path], *options: str) -> list[str]:
        """Exports the first of `binds` over virtiofs."""
        path = self._socket(tag)
        command = ["/usr/libexec/virtiofsd", f"--socket-path={path}", "--log-level=error"]
        command += [f"--shared-dir={next(iter(binds))}", "--sandbox=none", *options]
        command += ["--inode-file-handles=never", "--no-announce-submounts"]
        self._spawn(tag, command, binds).wait_until((self.link.directory / path.name).exists)
        device = f"vhost-user-fs-pci,chardev={tag},tag={tag}"
        return ["-chardev", f"socket,id={tag},path={path}", "-device", device]

    def _serve_root(self) -> list[str]:
        top = Path("/tmp/guest")
        binds = {top / inside.name: outside for inside, outside in root.BINDS.items()}
        return self._serve("root", {top: root.path(), **binds}, "--readonly", "--cache=always")

    def _virtio_serial(self, terminal: bool) -> list[str]:
        devices = ["-device", "virtio-serial-pci,max_ports=3"]
        devices += ["-chardev", f"socket,id=agent,path={self._socket('agent')},server=on"]
        devices += ["-device", "virtserialport,chardev=agent,nr=1"]
        if terminal:
            devices += ["-chardev", "stdio,id=terminal,signal=off"]
            devices += ["-device", "virtconsole,chardev=terminal"]
        return devices

    def _mana(self) -> list[str]:
        options = ["--link-listen" if self.number == 1 else "--link-connect", f"{RUN}/link"]
        if self.options.capture and self.number == 1:
            options += ["--pcap", f"{RUN}/{self.link.capture.name}"]
        devices = self._serve_model(1, self._mac, *options)
        devices += ["-chardev", f"socket,id=control,path={self._socket('control1')}"]
        return [*devices, "-device", "virtserialport,chardev=control,nr=2"]

    def _serve_model(self, nic: int, mac: str, *options: str) -> list[str]:
        device, control = self._socket(f"vfio{nic}"), self._socket(f"control{nic}")
        command = [str(products.model()), "--socket", str(device), "--control", str(control)]
        command += ["--mac", mac, *self.options.model_options, *options]
        model = self._spawn(f"model{nic}", command, {})
        self.models.append(model)
        model.wait_until(lambda: "ready" in model.log.read_text().splitlines())
        pci = {
            "driver": "vfio-user-pci",
            "socket": {"type": "unix", "path": str(device)},
            # A busy host can hold the model up for longer than QEMU's five seconds.
            "x-msg-timeout": 60000,
            # Instruction counts repeat only if the guest stands still while the model works.
            "x-no-posted-writes": self.options.icount or self.options.lockstep,
        }
        if not self.kernel.release.startswith("6.18."):
            return ["-device", json.dumps(pci)]
        # config/azure-6.18-kernel.config says why the function needs a slot.
        port = f"pcie-root-port,id=port{nic},chassis={nic}"
        return ["-device", port, "-device", json.dumps({**pci, "bus": f"port{nic}"})]

    def _virtio_net(self) -> list[str]:
        server = "on" if self.number == 1 else "off"
        backend = f"stream,id=link,server={server},addr.type=unix,addr.path={RUN}/link"
        device = f"virtio-net-pci,netdev=link,mac={self._mac},romfile="
        return ["-netdev", backend, "-device", device]

    def _standby(self) -> list[str]:
        """A virtio-net failover device. Its carrier is always up, and it has no peer."""
        device = f"virtio-net-pci,netdev=standby,mac={self._mac},failover=on,romfile="
        return ["-netdev", "hubport,id=standby,hubid=0", "-device", device]

    def _platform(self, arguments: str) -> list[str]:
        """QEMU, the board and what it boots."""
        command = ["qemu-system-x86_64", "-machine", "q35,sata=off,smbus=off,i8042=off"]
        command += _accelerator(self.options)
        return [*command, "-kernel", str(root.inner(self.kernel.image)), "-append", arguments]

    def _start_qemu(self, arguments: str, devices: list[str], terminal: bool) -> None:
        command = [*self._platform(arguments), "-nodefaults", "-display", "none", "-no-reboot"]
        command += ["-object", f"memory-backend-memfd,id=memory,size={MEMORY},share=on"]
        command += ["-machine", "memory-backend=memory", "-m", MEMORY]
        command += ["-smp", str(self.options.cpus)]
        command += ["-serial", f"file:{RUN}/{self.console.name}", *devices]
        self.console.touch()
        self._qemu = self._spawn("qemu", command, {KVM: KVM} if "kvm" in command else {}, terminal)
        self.link.resources.callback(self.stop)
        self._qemu.wait_until(lambda: "waiting for connection" in self._qemu.log.read_text())
        port = self.link.resources.enter_context(self.link.connect(self._socket("agent").name))
        self.agent = Agent(self.name, port, self.last_words)
        self._qemu.wait_until((self.link.directory / "link").exists)

    def control(self, nic: int = 1) -> socket.socket:
        """A new connection to the control socket of a NIC's model."""
        return self.link.connect(self._socket(f"control{nic}").name)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """The guest does not run inside the block. Its models do."""
        return self._qemu.paused()

    def last_words(self) -> str:
        logs = [self.console, *(daemon.log for daemon in self._daemons)]
        tails = {log.name: log.read_text(errors="replace").splitlines()[-80:] for log in logs}
        return "\n".join("\n".join([f"--- {name}", *tail]) for name, tail in tails.items() if tail)

    def stop(self) -> None:
        """Lets QEMU restore the terminal, and the model finish its files."""
        if self._qemu.status is None:
            self._qemu.stop(signal.SIGTERM)
            for model in self.models:
                model.wait()
