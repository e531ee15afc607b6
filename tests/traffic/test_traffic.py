# SPDX-License-Identifier: GPL-2.0
"""Unmodified user-space programs between two MANA VMs.

A pair names the client's driver first. The pair c-c tests only the model.
"""

import pytest

from support.traffic import PROGRAMS


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("pair", "rdma_core"),
    [
        pytest.param("c-c", "stable", marks=pytest.mark.stress),
        pytest.param("c-c", "latest", marks=pytest.mark.stress),
        ("rust-c", "stable"),
        pytest.param("rust-c", "latest", marks=pytest.mark.stress),
        pytest.param("rust-rust", "stable", marks=pytest.mark.stress),
        ("rust-rust", "latest"),
    ],
)
def test_ipv4(boot, pair, rdma_core, program):
    PROGRAMS[program](*boot(*pair.split("-"), rdma_core=rdma_core))


@pytest.mark.parametrize("program", ["pingpong", "rping", "read_bw"])
@pytest.mark.parametrize(
    "pair", ["rust-rust", "c-rust", pytest.param("c-c", marks=pytest.mark.stress)]
)
def test_ipv6(boot, pair, program):
    PROGRAMS[program](*boot(*pair.split("-")), ipv6=True)


@pytest.mark.parametrize(
    ("driver", "program"),
    [
        ("c", "pingpong"),
        ("c", "rping"),
        ("rust", "pingpong"),
        # It covers probe, rdma_cm over the GSI QP, and SEND, READ and WRITE on a user QP.
        pytest.param("rust", "rping", marks=pytest.mark.smoke),
    ],
)
def test_own_address(boot, driver, program):
    (vm,) = boot(driver)
    PROGRAMS[program](vm, vm)


@pytest.mark.parametrize(("rdma_core", "directory"), [("stable", "/usr/"), ("latest", "/cache/")])
def test_the_chosen_rdma_core_is_in_use(boot, rdma_core, directory):
    (vm,) = boot("c", rdma_core=rdma_core)
    loaded = vm.run("LD_DEBUG=files ibv_devices 2>&1 | sed -n 's/.*calling init: //p'").split()
    ours = [path for path in loaded if "libibverbs.so" in path or "libmana" in path]
    assert len(ours) == 2
    assert all(vm.run(f"realpath {path}").startswith(directory) for path in ours)
