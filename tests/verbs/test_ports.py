# SPDX-License-Identifier: GPL-2.0
"""Ports follow their netdevs: state, MTU, addresses and masters."""

import errno
import ipaddress
import json

import pytest

from lab import products
from lab.network import OTHER_SUBNET_ADDRESS, gid
from support.hardware import Feature
from support.state import (
    KernelLog,
    await_gids,
    ethernet_down,
    firmware_without,
    objects,
    opened,
    restore_addresses,
    settings,
    shell,
    until,
)
from support.traffic import rping
from support.uverbs import GID_CHANGE, PORT_ACTIVE, PORT_ERROR, refused
from support.work import check_write, rc_pair

DOWN, ACTIVE = 1, 4
OTHER, OTHER6 = OTHER_SUBNET_ADDRESS, "2001:db8:1::1"


def gid_table(vm, port: int = 1, last: int = 15) -> list[str]:
    return vm.run(
        f"cd /sys/class/infiniband/mana_0/ports/{port}; for index in {{0..{last}}}; do "
        "read -r link <gid_attrs/ndevs/$index && read -r gid <gids/$index && "
        "echo $gid $index $link; done 2>/dev/null; true"
    ).splitlines()


def gids(vm, port: int = 1) -> dict[bytes, tuple[int, str]]:
    """The index and the netdev of each GID."""
    return {
        gid(address): (int(index), link)
        for address, index, link in map(str.split, gid_table(vm, port))
    }


def check_address(vm, address: str, link: str, port: int = 1) -> None:
    until(lambda: gids(vm, port).get(gid(address), (0, ""))[1] == link)
    with opened(vm) as process:
        pd, (index, _) = process.pd(), gids(vm, port)[gid(address)]
        qp, _ = rc_pair(process, pd, address=address, gid_index=index, port=port)
        check_write(process, pd, qp)


def port_event(process) -> tuple[int, int]:
    while (event := process.event())[0] == GID_CHANGE:
        pass
    return event


def state(process, port: int = 1) -> int:
    return process.call("query_port", port_num=port).state


def test_active_mtu_leaves_room_for_headers(boot):
    (vm,) = boot("rust")
    with opened(vm) as process, ethernet_down(vm):
        for link, active in ((4096, 2048), (4200, 4096), (2048, 1024), (1500, 1024)):
            vm.run(f"ip link set eth0 mtu {link}")
            assert 128 << process.call("query_port", port_num=1).active_mtu == active


def test_port_events(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        with ethernet_down(vm):
            assert (port_event(process), state(process)) == ((PORT_ERROR, 1), DOWN)
        assert (port_event(process), state(process)) == ((PORT_ACTIVE, 1), ACTIVE)
        vm.model("link down")
        assert (port_event(process), state(process)) == ((PORT_ERROR, 1), DOWN)
        vm.model("link up")
        assert (port_event(process), state(process)) == ((PORT_ACTIVE, 1), ACTIVE)


def test_gids_follow_addresses(boot):
    (vm,) = boot("rust")
    await_gids(vm)
    before, count = gids(vm), objects(vm)["gid"]
    assert before.keys() == set(map(gid, ("fe80::ff:fe00:1", vm.address, vm.address6)))
    for address, prefix in ((OTHER, 24), (OTHER6, 64)):
        vm.run(f"ip address add {address}/{prefix} dev eth0")
        check_address(vm, address, "eth0")
        assert objects(vm)["gid"] == count + 1
        vm.run(f"ip address del {address}/{prefix} dev eth0")
        until(lambda: objects(vm)["gid"] == count)
        assert gids(vm) == before


@pytest.mark.parametrize("reload", [False, True], ids=["after-the-driver", "before-the-driver"])
def test_gids_follow_a_bond(boot, reload):
    (vm,) = boot("rust")
    await_gids(vm)
    before = vm.model("objects")
    vm.run(
        "modprobe bonding max_bonds=0 && ip -batch - <<EOF\n"
        "link add bond0 type bond mode active-backup\nlink set eth0 down\n"
        f"link set eth0 master bond0\nlink set bond0 up\naddress add {OTHER}/24 dev bond0\nEOF"
    )
    if reload:
        vm.run("use-driver rust")
    assert json.loads(vm.run("rdma -j link show mana_0/1"))[0]["netdev"] == "bond0"
    check_address(vm, OTHER, "bond0")

    vm.run("ip link del bond0 && rmmod bonding", timeout=30)
    restore_addresses(vm)
    until(lambda: {link for _, link in gids(vm).values()} == {"eth0"})
    check_address(vm, vm.address, "eth0")
    until(lambda: vm.model("objects") == before)
    assert len(gid_table(vm)) == len(gids(vm))


def test_port_follows_the_vf_under_an_upper_device(boot):
    """Like netvsc, net_failover takes the VF with its MAC address, and keeps its own carrier."""
    (vm,) = boot("rust", rdma_core="latest", fresh=True, standby_nic=True)
    vm.run("ip address flush dev eth0 scope global && modprobe virtio_net")
    (upper,) = (link["master"] for link in json.loads(vm.run("ip -j link show eth0")))
    vm.run(
        f"echo 0 >/proc/sys/net/ipv6/conf/{upper}/accept_dad && ip link set {upper} up && "
        f"ip address add {vm.address}/24 dev {upper}"
    )
    for reload in (False, True):
        if reload:
            vm.run("use-driver rust")
        check_address(vm, vm.address, upper)
        assert {link for _, link in gids(vm).values()} == {upper}
        assert len(gid_table(vm)) == len(gids(vm))
        with opened(vm) as process:
            vm.model("link down")
            assert (port_event(process), state(process)) == ((PORT_ERROR, 1), DOWN)
            assert vm.run(f"cat /sys/class/net/{upper}/carrier") == "1\n"
            assert vm.run("cat /sys/class/infiniband/mana_0/ports/1/state") == "1: DOWN\n"
            vm.model("link up")
            assert (port_event(process), state(process)) == ((PORT_ACTIVE, 1), ACTIVE)
        rping(vm, vm)


@pytest.mark.parametrize("counts", [1, 0], ids=["counted", "not-counted"])
def test_two_gids_with_one_address(boot, counts):
    (vm,) = boot("rust")
    await_gids(vm)
    before = gid_table(vm)
    with settings(vm, counts_addresses=counts):
        vm.run(
            "ip link add link eth0 name twin type ipvlan && "
            f"ip address add {vm.address}/32 dev twin"
        )
        until(lambda: len(gid_table(vm)) > len(before))
        vm.run("ip link del twin")
        until(lambda: gid_table(vm) == before)
        check_address(vm, vm.address, "eth0")


@pytest.mark.parametrize(
    ("kind", "cause"), [("vlan id 5", "a VLAN"), ("macvlan", "a netdev with another MAC address")]
)
def test_no_gid_for_an_upper_device_that_the_port_cannot_serve(boot, kind, cause):
    (vm,) = boot("rust")
    await_gids(vm)
    before, log = gid_table(vm), KernelLog(vm)
    vm.run(f"ip link add link eth0 name top type {kind} && ip address add {OTHER}/24 dev top")
    until(lambda: f"port 1: no GID for an address on {cause}" in log.read())
    assert gid_table(vm) == before
    vm.run("ip link del top")


def test_an_ipvlan_carries_traffic(boot):
    (vm,) = boot("rust")
    await_gids(vm)
    before = gid_table(vm)
    vm.run(f"ip link add link eth0 name top up type ipvlan && ip address add {OTHER}/24 dev top")
    check_address(vm, OTHER, "top")
    vm.run("ip link del top")
    until(lambda: gid_table(vm) == before)


def test_gids_stay_in_a_vrf(boot):
    (vm,) = boot("rust")
    await_gids(vm)
    before = gids(vm).keys()
    vm.run("ip link add blue up type vrf table 10 && ip link set eth0 master blue")
    assert json.loads(vm.run("rdma -j link show mana_0/1"))[0]["netdev"] == "eth0"
    until(lambda: gids(vm).keys() == before)
    check_address(vm, vm.address, "eth0")
    vm.run("ip link del blue")
    await_gids(vm)


@pytest.mark.stress
def test_link_is_enslaved_during_the_probe(boot):
    """ib_core reads the counters after it fills the GID table, and before it follows events."""
    (vm,) = boot("none", fresh=True)
    vm.run(f"ip link add top up type bridge && ip address add {OTHER}/24 dev top")
    vm.model("fault QUERY_DEVICE_COUNTERS 1 late 5000")
    products.driver(vm.machine.kernel)
    probe = vm.start("use-driver rust")
    until(lambda: vm.model("counters")["faults_fired"])
    vm.run("ip link set eth0 master top")
    assert probe.status is None
    probe.wait()
    until(lambda: {link for _, link in gids(vm).values()} == {"top"})
    check_address(vm, OTHER, "top")


@pytest.mark.stress
def test_each_address_is_a_gid_until_the_table_is_full(boot):
    (vm,) = boot("rust", fresh=True)
    await_gids(vm)
    log, addresses = KernelLog(vm), [f"198.51.100.{host}" for host in range(1, 255)]
    vm.model("fault CONFIG_IP_ADDR 1 refuse")
    vm.run("ip address add 203.0.113.1/24 dev eth0")
    until(lambda: "CONFIG_IP_ADDR failed" in log.read())

    lines = "\n".join(f"address add {address}/24 dev eth0" for address in addresses)
    vm.run(f"ip -batch - <<EOF\n{lines}\nEOF")
    until(lambda: f"error=-{errno.ENOSPC}" in log.read())
    *_, last = table = gid_table(vm, last=255)
    assert len(table) == objects(vm)["gid"] == 256
    with opened(vm) as process:
        pd, address = process.pd(), str(ipaddress.IPv6Address(last.split()[0]).ipv4_mapped)
        check_write(process, pd, rc_pair(process, pd, address=address, gid_index=255)[0])


def test_every_sysfs_file_can_be_read(boot):
    """ib_core itself refuses the attributes of a GID that is not in use."""
    (vm,) = boot("rust")
    files = vm.run("find -H /sys/class/infiniband/mana{,e}_0 -type f -perm -u=r").split()
    files = [file for file in files if "/gid_attrs/" not in file and "/power/" not in file]
    files = [file for file in files if "/gids/" not in file or file.endswith("/0")]
    assert len(files) > 80
    for file in files:
        shell(vm).read(file)
    rates = {shell(vm).read(file).split()[0] for file in files if file.endswith("/rate")}
    assert rates == {str(int(shell(vm).read("/sys/class/net/eth0/speed")) // 1000)}


def test_second_port(boot):
    """This device also lacks the large page sizes, to save a boot."""
    options = ("--set", "ports=2", "--set", "large_pages=0")
    (vm,) = boot("rust", fresh=True, model_options=options)
    await_gids(vm)
    with opened(vm, "manae_0") as process:
        assert [state(process, port) for port in (1, 2)] == [ACTIVE, DOWN]
        pd = process.pd()
        qp = process.raw_qp(pd, process.cq(), port=2)
        assert qp.vport_offset == 17
        with refused(errno.EINVAL):
            process.raw_qp(pd, process.cq(), port=1)

    vm.run("echo 0 >/proc/sys/net/ipv6/conf/eth1/accept_dad")
    with opened(vm) as process:
        device = process.call("query_device")
        assert (device.phys_port_cnt, device.page_size_cap) == (2, 0x3F_F000)
        assert objects(vm)["mac"] == 2
        vm.run("ip link set eth1 up")
        assert port_event(process) == (PORT_ACTIVE, 2)
        vm.run(f"ip address add {OTHER}/24 dev eth1")
        check_address(vm, OTHER, "eth1", port=2)
        assert gid(OTHER) not in gids(vm, 1)
        count = objects(vm)["gid"]
        vm.run(f"ip address flush dev eth1 to {OTHER} && ip link set eth1 down")
        assert port_event(process) == (PORT_ERROR, 2)
        until(lambda: objects(vm)["gid"] < count)

    with firmware_without(vm, Feature.MULTI_PORT), opened(vm) as process:
        assert process.call("query_device").phys_port_cnt == objects(vm)["mac"] == 1
    vm.use("none")
    assert vm.model("objects")["rdma_total"] == 0
