# SPDX-License-Identifier: GPL-2.0
"""What operators and their monitoring tools read about a device."""

import re

import pytest

from lab import products
from lab.cache import PROJECT
from support.state import opened, shell
from support.work import check_write, rc_pair

DEVICE = "/sys/class/infiniband/mana_0"


def test_descriptions_and_versions(boot):
    (vm,) = boot("rust")
    files = shell(vm)
    first = files.read(f"{DEVICE}/node_desc")
    assert "Azure" in first
    for written, shown in (("rack 7\r\n", "rack 7"), ("x" * 70, "x" * 64), (first, first.strip())):
        files.write(f"{DEVICE}/node_desc", written)
        assert files.read(f"{DEVICE}/node_desc").rstrip("\n") == shown
    assert files.read(f"{DEVICE}/fw_ver").strip() == "unknown"
    version = files.read("/sys/module/mana_rdma/version").strip()
    assert f'PACKAGE_VERSION="{version}"' in (PROJECT / "dkms.conf").read_text()


def test_standard_counters(boot):
    (vm,) = boot("rust")
    with opened(vm) as process:
        pd = process.pd()
        check_write(process, pd, rc_pair(process, pd)[0])
    sent = vm.model("counters")
    for name, count in (("data", sent["tx_bytes"] // 4), ("packets", sent["tx_packets"])):
        assert int(shell(vm).read(f"{DEVICE}/ports/1/counters/port_xmit_{name}")) == count > 0


@pytest.mark.stress
def test_ibstat_and_node_exporter(boot):
    (vm,) = boot("rust", fresh=True)
    usr = products.monitoring_tools()
    report = vm.run(f"LD_LIBRARY_PATH={usr}/lib/x86_64-linux-gnu {usr}/sbin/ibstat")
    assert re.findall(r"^CA '(\w+)'", report, re.MULTILINE) == ["mana_0", "manae_0"]
    assert report.count("State: Active") == 2

    options = "--collector.disable-defaults --collector.infiniband"
    vm.start_server(f"exec {usr}/bin/prometheus-node-exporter {options}", "tcp", 9100)
    metrics = vm.run("busybox wget -q -O - http://127.0.0.1:9100/metrics")
    assert 'node_scrape_collector_success{collector="infiniband"} 1' in metrics
    assert 'node_infiniband_port_data_received_bytes_total{device="mana_0",port="1"}' in metrics
