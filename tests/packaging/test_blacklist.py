# SPDX-License-Identifier: GPL-2.0
"""An administrator can turn the driver off, and keeps each other setting of modprobe.d."""

import pytest

from lab.guest import Guest
from support import selftest
from support.installed import both, drivers

pytestmark = [pytest.mark.stress, pytest.mark.vm]

SETTINGS = "/etc/modprobe.d/zz-local.conf"
# udevd reads modprobe.d again only if the directory itself has changed, as it does for a new file.
UDEV = "udevadm control --reload && udevadm trigger --settle -c add -s auxiliary"
EITHER_WAY = pytest.mark.parametrize("command", [UDEV, "modprobe mana_ib"], ids=["udev", "by-name"])


def loaded_with(vm: Guest, settings: str, command: str) -> set[str]:
    """Unloads both drivers, and returns those that `command` loads under `settings`."""
    vm.run(
        "for name in mana_ib mana_rdma; do [ ! -d /sys/module/$name ] || rmmod $name; done; "
        f"rm -f {SETTINGS}; printf '%s\\n' '{settings}' >{SETTINGS}; {command} || true"
    )
    return {*vm.run("ls /sys/module").split()} & {"mana_ib", "mana_rdma"}


def test_the_kernels_command_line(upgraded):
    option = "modprobe.blacklist=mana_rdma"
    with upgraded.copy() as machine, machine.boot(machine.release, option) as vm:
        assert drivers(vm) == both("mana_ib")
        assert f"turned off by '{option}' on the kernel's command line" in selftest.failure(vm)


class TestSettings:
    @pytest.fixture(scope="class")
    def vm(self, upgraded):
        with upgraded.copy() as machine, machine.boot(machine.release) as vm:
            yield vm

    @EITHER_WAY
    @pytest.mark.parametrize("line", ["blacklist mana_rdma", "install mana_rdma /bin/false"])
    def test_turning_the_driver_off(self, vm, command, line):
        assert loaded_with(vm, line, command) == {"mana_ib"}
        assert drivers(vm) == both("mana_ib")
        assert f"turned off by '{line}' in modprobe.d" in selftest.failure(vm)

    @EITHER_WAY
    def test_an_install_line_for_mana_ib_holds(self, vm, command):
        assert "mana_ib" not in loaded_with(vm, "install mana_ib /bin/false", command)

    def test_a_blacklist_of_mana_ib_holds(self, vm):
        assert loaded_with(vm, "blacklist mana_ib", UDEV) == {"mana_rdma"}

    @EITHER_WAY
    def test_options_hold(self, vm, command):
        loaded_with(vm, "options mana_ib local_option=1", f"dmesg --clear; {command}")
        assert drivers(vm) == both("mana_rdma")
        assert "mana_ib: unknown parameter 'local_option'" in vm.run("dmesg")

    @EITHER_WAY
    def test_a_softdep_holds(self, vm, command):
        vm.run("modprobe --remove brd")
        assert "mana_ib" in loaded_with(vm, "softdep mana_ib pre: brd", command)
        assert "brd" in vm.run("lsmod")
