# SPDX-License-Identifier: GPL-2.0
"""A user's machine: stock Debian and the package's declared dependencies, and nothing of ours."""

import contextlib
import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import kernels, products, root
from .archive import Suite
from .cache import CACHE, PROJECT, Failure, cached, key
from .guest import Guest
from .machine import Link, Machine, Options

# What a Debian cloud image has, as far as booting goes, and git for the clone.
STOCK = ["git", "initramfs-tools", "iproute2", "linux-image-cloud-amd64", "systemd-sysv", "zstd"]

# The user namespace maps only root, and no one is there to answer a prompt.
APT = ["apt-get", "--yes", "--no-install-recommends", "-oAPT::Sandbox::User=root"]

METADATA = Path("/var/cache/mana-rdma")
SHUTDOWN_SECONDS = 180

# These systemd units are slow under emulation, and loading a driver does not need them.
SLOW_UNITS = ["getty@tty1", "getty-static", "ldconfig", "systemd-binfmt", "systemd-hwdb-update"]
SLOW_UNITS += ["systemd-journal-catalog-update", "systemd-journal-flush", "systemd-sysusers"]

AGENT_UNIT = """\
[Service]
Environment=HOME=/root
WorkingDirectory=/root
ExecStart=sh -c 'udevadm settle && exec /usr/local/sbin/agent /dev/vport*p1'
"""


class System:
    """A root directory that commands may change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.binds: dict[Path, Path] = {}

    def attempt(self, command: str, network: bool = False) -> subprocess.CompletedProcess[str]:
        """Runs a shell command in /root, without a VM. Its errors are part of its output."""
        variables = {"HOME": "/root", "DEBIAN_FRONTEND": "noninteractive"}
        line = root.enter(
            ["sh", "-ec", command], Path("/root"), variables, self.binds, network, self.path
        )
        return subprocess.run(
            line, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )

    def run(self, command: str, network: bool = False) -> str:
        """The output of a command, which must succeed."""
        result = self.attempt(command, network)
        if result.returncode != 0:
            raise Failure(f"`{command}` ended with status {result.returncode}\n{result.stdout}")
        return result.stdout

    def apt(self, arguments: str, network: bool = False) -> str:
        return self.run(f"{' '.join(APT)} {arguments}", network)

    @property
    def release(self) -> str:
        """The kernel that the driver supports. Its packages wait in apt's cache."""
        return (self.path / "root/release").read_text()

    @property
    def old_release(self) -> str:
        """The kernel before it, whose image also waits there. The model cannot serve 6.12."""
        return (self.path / "root/old-release").read_text()

    def copy_to(self, directory: Path) -> "System":
        """dpkg and depmod replace a file and never write into it, so /usr can be hard links."""
        rest = [path for path in self.path.iterdir() if path.name != "usr"]
        subprocess.run(["cp", "--archive", "--link", self.path / "usr", directory], check=True)
        subprocess.run(["cp", "--archive", *rest, directory], check=True)
        return System(directory)

    @contextlib.contextmanager
    def copy(self) -> Iterator["System"]:
        with tempfile.TemporaryDirectory(prefix="copy-", dir=CACHE) as directory:
            copy = self.copy_to(Path(directory))
            copy.binds = self.binds or {METADATA: self._metadata()}
            yield copy

    def _metadata(self) -> Path:
        """The Rust metadata takes minutes to rebuild, so the copies of a system share it."""
        scripts = [PROJECT / "scripts/prepare-kdir", *kernels.METADATA_SCRIPTS]
        name = f"metadata-{key(self.path.name, *map(Path.read_text, scripts))}"
        return cached(name, lambda _: None)

    def install_kernel(self) -> str:
        """Installs `release` and its headers."""
        return self.apt(f"install --no-download {_kernel_packages(self.release)}")

    def clone_checkout(self) -> None:
        """Clones the checkout's files, as they are now, to /root/mana_rdma."""
        self.run(
            f"""
            git init --quiet --bare --initial-branch=main /srv/mana_rdma.git
            git="git --git-dir=/srv/mana_rdma.git --work-tree={root.SRC}"
            $git add --all
            $git -c user.name=test -c user.email=test@localhost commit --quiet --message=Test
            git clone --quiet file:///srv/mana_rdma.git
            """
        )

    @contextlib.contextmanager
    def boot(self, release: str) -> Iterator[Guest]:
        """Runs the system from a kernel and initramfs in its /boot until it has shut down."""
        products.guest_programs()
        shutil.copy(PROJECT / "build/bin/agent", self.path / "usr/local/sbin")
        (self.path / "etc/systemd/system/agent.service").write_text(AGENT_UNIT)
        with contextlib.closing(Link()) as link:
            guest = Guest(_SystemMachine(link, self, release))
            yield guest
            if problems := guest.problems():
                raise Failure("\n".join(problems))
            guest.start("systemctl reboot")
            agent = guest.machine.agent
            if not agent.wait_for(lambda: not agent.alive, SHUTDOWN_SECONDS):
                raise Failure(f"{release} did not shut down\n{guest.machine.last_words()}")


class _SystemMachine(Machine):
    def __init__(self, link: Link, system: System, release: str) -> None:
        self._system = system
        self._release = release
        arguments = ["rw", "init=/sbin/init", "net.ifnames=0", "noresume", "systemd.show_status=0"]
        arguments += ["systemd.wants=agent.service", "systemd.getty_auto=0"]
        arguments += [f"systemd.mask={unit}.service" for unit in SLOW_UNITS]
        super().__init__(link, 1, Options(kernel_arguments=tuple(arguments)))

    def _serve_root(self) -> list[str]:
        top = Path("/tmp/guest")
        binds = {top / path.relative_to("/"): host for path, host in self._system.binds.items()}
        return self._serve("root", {top: self._system.path, **binds}, "--cache=always")

    def _platform(self, arguments: str) -> list[str]:
        boot = root.inner(self._system.path) / "boot"
        # QEMU takes the last -kernel, and the kernel the last of each argument.
        return [
            *super()._platform(arguments),
            *("-kernel", f"{boot}/vmlinuz-{self._release}"),
            *("-initrd", f"{boot}/initrd.img-{self._release}"),
        ]


def _kernel_packages(release: str) -> str:
    return f"linux-image-{release} linux-headers-{release} linux-base/{root.SUITE}-backports"


def _download_kernels(system: System, release: str) -> None:
    names = system.run(f"apt-cache pkgnames linux-image- | grep '{kernels.FLAVOUR}$' | sort -V")
    images = names.split()
    old_image = images[images.index(f"linux-image-{release}") - 1]
    system.apt(f"install --download-only {_kernel_packages(release)} {old_image}", network=True)
    (system.path / "root/release").write_text(release)
    (system.path / "root/old-release").write_text(old_image.removeprefix("linux-image-"))


def _dependencies() -> list[str]:
    control = (PROJECT / "packaging/deb/control").read_text()
    (line,) = re.findall(r"^Depends: (.*)", control, re.MULTILINE)
    return [entry.split()[0] for entry in line.split(",")]


@functools.cache
def stock() -> System:
    """The machine before anything is installed. Work on a copy."""
    packages = sorted({*STOCK, *_dependencies()})

    def make(directory: Path) -> None:
        version, release = kernels.newest(Suite(f"{root.SUITE}-backports"), "image", "headers")
        source = f"linux-source-{kernels.SERIES}"
        root.bootstrap(
            [f"{name}={version}" if name == source else name for name in packages], directory
        )
        (directory / "etc/ssl/certs/ca-certificates.crt").touch()
        system = System(directory)
        system.apt("update", network=True)
        _download_kernels(system, release)

    return System(cached(f"system-{key(*packages)}", make))


@functools.cache
def with_lintian() -> System:
    return System(cached("lintian", functools.partial(root.bootstrap, ["lintian"])))
