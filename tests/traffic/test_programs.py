# SPDX-License-Identifier: GPL-2.0
"""The programs of docs/programs.md, but for those of test_traffic.py and test_dpdk.py."""

import re

import pytest

from lab import products
from lab.cache import PROJECT
from lab.consumers import counted
from lab.guest import Guest
from support.state import opened, reload_driver

pytestmark = pytest.mark.stress

MEM_MGT_EXTENSIONS = 1 << 21
QPERF_PORT, RDMA_SERVER_PORT, FI_PINGPONG_PORT, RSTREAM_PORT = 19765, 7471, 47592, 7471


def install_provider(vm: Guest) -> None:
    vm.run(f"install -m 644 {products.patched_provider()}/libmana.so.* /usr/lib/x86_64-linux-gnu")


def qperf(client: Guest, server: Guest) -> str:
    serving = server.start_server("exec qperf", "tcp", QPERF_PORT)
    command = f"qperf {server.address} --use_cm 1 --msg_size 4096 --time 1 --timeout 30 rc_bw"
    output = client.start(command).wait(check=False)
    serving.kill()
    serving.wait(check=False)
    return output


def rdma_server(client: Guest, server: Guest) -> str:
    serving = server.start_server("exec rdma_server", "rdma", RDMA_SERVER_PORT)
    client.start(f"exec rdma_client -s {server.address}")
    return serving.wait(check=False)


def test_the_patched_provider(boot):
    products.patched_provider()
    client, server = guests = boot("rust", "rust", fresh=True)
    assert re.search("ibv_query_qp: .*rdma_server: end 95", rdma_server(client, server), re.DOTALL)
    assert "query QP failed" in qperf(client, server)
    assert "MEM_MGT_EXTENSIONS" in client.run("ibv_devinfo -v -d mana_0")

    for vm in guests:
        vm.end_jobs()
        install_provider(vm)
    assert "rdma_server: end 0" in rdma_server(client, server)
    assert re.search(r"bw +=  *[1-9]", qperf(client, server))
    assert "MEM_MGT_EXTENSIONS" not in client.run("ibv_devinfo -v -d mana_0")


def test_kernel_rc_0_hides_the_flag_as_mana_ib_does(boot):
    def has_flag() -> bool:
        with opened(vm) as process:
            return bool(process.call("query_device").device_cap_flags & MEM_MGT_EXTENSIONS)

    (vm,) = boot("c")
    assert not has_flag()
    vm.run("use-driver none && insmod /run/modules/mana_rdma.ko kernel_rc=0")
    assert not has_flag()
    reload_driver(vm)
    assert has_flag()


def test_rsockets(boot):
    client, server = boot("rust", "rust", rdma_core="latest")
    command = "rstream -S 8192 -C 20 -I 2 -T verify -T blocking"
    serving = server.start_server(f"{command} -b {server.address}", "rdma", RSTREAM_PORT)
    for output in (client.run(f"{command} -s {server.address}"), serving.wait()):
        assert re.search(r"^custom +8k +20 +2 ", output, re.MULTILINE), output


def hpc_guests(boot, count: int) -> list[Guest]:
    tree = products.hpc_programs()
    guests = boot(*["rust"] * count, fresh=True)
    for vm in guests:
        vm.run(f"cp --recursive --symbolic-link --no-clobber {tree}/* /")
    return guests


def test_libfabric(boot):
    client, server = hpc_guests(boot, 2)
    for endpoint in ("msg", "rdm"):
        command = f"fi_pingpong -p verbs -d mana_0 -e {endpoint} -c -I 10 -S 65536"
        serving = server.start_server(command, "tcp", FI_PINGPONG_PORT)
        with counted(client) as moved:
            assert re.search(r"^64k +10 +=10 ", client.run(f"{command} {server.address}"), re.M)
        serving.wait()
        assert moved["rx_packets"] > 10 * 16


def test_ucx_works_only_over_tcp(boot):
    (vm,) = hpc_guests(boot, 1)
    command = "ucx_perftest -l -t tag_bw -n 20 -w 1 -s 65536"
    assert "failed to create UD QP" in vm.start(command).wait(check=False)
    assert "Transport: rc_verbs" not in vm.run("ucx_info -d")
    assert re.search(r"^Final: +20 ", vm.run(f"UCX_TLS=tcp,sm,self {command}"), re.MULTILINE)


def test_open_mpi(boot):
    """Both ranks are in one VM. The setting leaves them no shared-memory transport."""
    (vm,) = hpc_guests(boot, 1)
    setting = "--mca pml cm --mca mtl ofi --mca opal_common_ofi_provider_include 'verbs;ofi_rxm'"
    assert setting in (PROJECT / "docs/programs.md").read_text()
    mpirun = f"mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 {setting}"
    with counted(vm) as moved:
        output = vm.run(f"{mpirun} NPopenmpi -i -l 1024 -u 65536 -n 3 -p 0 -o /tmp/netpipe")
    assert output.count("Integrity check passed") == 13
    assert moved["rx_packets"] > 1000
