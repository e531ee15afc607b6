# SPDX-License-Identifier: GPL-2.0
"""After a kernel upgrade, the package has a module, or apt's output says how to get one."""

import re

import pytest

from lab.cache import PROJECT
from support import selftest
from support.installed import boots_with_the_driver, both, drivers, is_installed, load_order
from support.vms import OLDER_SERIES

pytestmark = pytest.mark.stress


def follow_advice(machine, output: str) -> None:
    """Runs the last command that `output` advises."""
    command = re.findall(r"[Rr]un '(sudo .*)'", output)[-1].replace("sudo ", "env ")
    options = "--yes --no-download --no-install-recommends -oAPT::Sandbox::User=root"
    machine.run(command.replace("apt-get", f"apt-get {options}"))


@pytest.mark.vm
@pytest.mark.parametrize("series", OLDER_SERIES)
def test_an_upgrade_to_the_next_series(before_upgrade, upgraded, series):
    (old,) = (kernel for kernel in before_upgrade.offered if kernel.series == series)
    with before_upgrade.copy() as machine:
        boots_with_the_driver(machine, old.release)
    with upgraded.copy() as machine:
        boots_with_the_driver(machine, machine.release)


@pytest.mark.vm
def test_a_missing_source(before_upgrade):
    with before_upgrade.copy() as machine:
        new = machine.kernel
        # apt would upgrade this package with the headers, and so bring the new source.
        machine.run("dpkg --remove linux-source")
        output = machine.install(f"{new.image} {new.headers}")
        last_words = output.rpartition(f"Linux {new.release} has no mana_rdma")[2]
        assert f"linux-source-{new.series} is not installed" in last_words

        with machine.boot(new.release) as vm:
            assert drivers(vm) == both("mana_ib")
            report = vm.start("mana-rdma-selftest").wait(check=False)
            assert f"linux-source-{new.series} is not installed" in report
            assert "DKMS could not build it" in selftest.failure(vm)

        machine.seed_metadata(new)
        follow_advice(machine, last_words)
        assert is_installed(machine, new.release)
        assert (
            machine.run(f"dpkg-query -Wf '${{Version}}' linux-source-{new.series}") == new.version
        )


def test_a_newer_source(with_package):
    with with_package.copy() as machine:
        new = machine.kernel
        machine.install(new.source)
        entry = f"/^Package: linux-source\\(-{new.series}\\)\\?$/,/^$/"
        machine.run(f"sed -i '{entry}s/{new.version}/99/' /var/lib/dpkg/status")
        output = machine.install(f"{new.image} {new.headers}")
        assert f"is from source {new.version}, and linux-source-{new.series} is 99." in output
        machine.seed_metadata(new)
        follow_advice(machine, output)
        assert is_installed(machine, new.release)


def test_missing_headers(with_package):
    with with_package.copy() as machine:
        output = machine.install(machine.kernel.image)
        assert f"Run 'sudo apt-get install {machine.kernel.headers}'." in output


def test_an_untested_series(with_package):
    with with_package.copy() as machine:
        machine.run("sed -i 's/^[0-9].*/6.99/' /usr/src/mana-rdma-*/config/tested-series")
        machine.seed_metadata(machine.kernel)
        output = machine.install(f"{machine.kernel.image} {machine.kernel.headers}")
        assert f"Linux {machine.release} is of an untested series" in output
        assert "run 'sudo MANA_RDMA_UNTESTED=1 dkms install" in output
        assert not is_installed(machine, machine.release)
        follow_advice(machine, output)
        assert is_installed(machine, machine.release)


def test_an_untested_series_is_allowed_for_good(with_package):
    setting = 'PRE_BUILD="$PRE_BUILD MANA_RDMA_UNTESTED=1"'
    assert setting in (PROJECT / "docs/install.md").read_text()
    with with_package.copy() as machine:
        machine.run("sed -i 's/^[0-9].*/6.99/' /usr/src/mana-rdma-*/config/tested-series")
        machine.run(f"echo '{setting}' >/etc/dkms/mana-rdma.conf")
        machine.seed_metadata(machine.kernel)
        output = machine.install(f"{machine.kernel.image} {machine.kernel.headers}")
        assert is_installed(machine, machine.release), output


def test_a_failed_build_does_not_stop_the_upgrade(with_package):
    with with_package.copy() as machine:
        machine.run("sed -i '$a #error broken' /usr/src/mana-rdma-*/include/bindings.h")
        machine.seed_metadata(machine.kernel)
        output = machine.install(f"{machine.kernel.image} {machine.kernel.headers}")
        assert "broken" in output
        assert "Once that is mended, run 'sudo dkms install" in output
        initramfs = machine.run(f"lsinitramfs /boot/initrd.img-{machine.release}")
        assert re.findall(r"mana_\w+\.ko", initramfs) == ["mana_ib.ko"]
        assert load_order(machine, machine.release) == ["mana_ib"]
