# SPDX-License-Identifier: GPL-2.0
"""mana-rdma-selftest's command line and its traffic. test_install.py runs the installed one."""

import re
import subprocess

import pytest

from lab import root
from lab.cache import PROJECT
from lab.guest import Guest
from lab.network import OTHER_SUBNET_ADDRESS
from support import selftest
from support.traffic import late_cm_thread

SELFTEST = "packaging/mana-rdma-selftest"


def outside(*arguments: str) -> subprocess.CompletedProcess:
    """The root has no /sys and no network."""
    command = root.enter([SELFTEST, *arguments])
    return subprocess.run(command, capture_output=True, text=True, check=False)


def failure(vm: Guest, arguments: str) -> str:
    return selftest.failure(vm, f"{SELFTEST} {arguments}")


def test_the_manual_page_has_every_option():
    options = set(re.findall(r"--[a-z]+", outside("--help").stdout))
    manual = (PROJECT / f"{SELFTEST}.1").read_text().replace("\\-", "-")
    assert "--listen" in options
    assert options == set(re.findall(r"--[a-z]+", manual))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("peer; true", "does not appear to be an IPv4 or IPv6 address"),
        ("fe80::1", "is link-local"),
        ("--port=65536", "not a number from 1 to 65535"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    result = outside(argument)
    assert result.returncode == 2
    assert message in result.stderr


def test_fails_without_a_nic():
    result = outside()
    assert result.returncode == 1
    assert "FAIL: there is no MANA NIC" in result.stdout


@pytest.mark.stress
@pytest.mark.parametrize(("rdma_core", "ipv6"), [("stable", False), ("latest", True)])
def test_passes_with_a_peer(boot, rdma_core, ipv6):
    client, server = boot("rust", "rust", rdma_core=rdma_core)
    listener = server.start(f"{SELFTEST} --listen {server.address6 if ipv6 else ''}")
    advice = listener.expect(r"run on the peer: mana-rdma-selftest (.*)\n")[1]
    assert advice.endswith(server.address6 if ipv6 else server.address)
    for report in (client.run(f"{SELFTEST} {advice}"), listener.wait()):
        selftest.assert_passed(report)


@pytest.mark.stress
@pytest.mark.parametrize("rdma_core", ["stable", "latest"])
def test_passes_if_the_rping_client_ends_badly(boot, rdma_core):
    client, server = boot("rust", "rust", rdma_core=rdma_core)
    listener = server.start(f"{SELFTEST} --listen")
    listener.expect("run on the peer")
    with late_cm_thread(client):
        selftest.assert_passed(client.run(f"{SELFTEST} {server.address}"))
    selftest.assert_passed(listener.wait())


@pytest.mark.stress
def test_names_what_is_wrong_with_an_address(boot):
    client, server = boot("rust", "rust")
    assert f"Does {server.address} run" in failure(client, f"--timeout 5 {server.address}")
    assert f"no route to {OTHER_SUBNET_ADDRESS}" in failure(client, OTHER_SUBNET_ADDRESS)
    assert "not an address of an active MANA port" in failure(client, f"--listen {server.address}")


@pytest.mark.stress
def test_fails_when_no_frame_arrives(boot):
    client, server = boot("rust", "rust")
    listener = server.start(f"{SELFTEST} --listen")
    listener.expect("run on the peer")
    client.model("set lose_percent 100")
    assert "traffic failed: SEND" in failure(client, f"--timeout 5 {server.address}")
    client.model("set lose_percent 0")


@pytest.mark.stress
def test_fails_on_a_provider_that_returns_wrong_results(boot):
    (vm,) = boot("rust", provider="stock")
    assert "wrong results from this libibverbs provider" in failure(vm, "")
