# SPDX-License-Identifier: GPL-2.0
"""The module and the provider cross-build for arm64, and carry traffic on Debian's cloud kernel."""

import contextlib

import pytest

from lab import arm64, products, system
from lab.guest import Guest
from lab.machine import Link, Machine, Options
from support import traffic

pytestmark = [pytest.mark.stress, pytest.mark.vm]


@pytest.fixture(scope="module")
def build():
    """A build/ for the arm64 guest. Plain `make` builds the module."""
    with arm64.cross_system().copy() as cross:
        cross.clone_checkout()
        cross.run(
            f"""
            cd mana_rdma
            make -j"$(nproc)" KDIR=/lib/modules/{arm64.release()}/build METADATA={system.METADATA}
            mv build/module build/module-arm64
            mkdir build/bin
            aarch64-linux-gnu-gcc-14 -O2 -o build/bin/agent scripts/guest/agent.c
            make --file provider/Makefile OUTPUT=build/provider-stable CC=aarch64-linux-gnu-gcc-14 \
                RDMA_CORE={products.rdma_core_source("stable")} \
                RUSTC='rustc --target=aarch64-unknown-linux-gnu -Clinker=$(CC) -Dwarnings' \
                BINDGEN_EXTRA_CLANG_ARGS=--target=aarch64-linux-gnu
            """
        )
        yield cross.path / "root/mana_rdma/build"


def test_ping_pong_with_an_x86_peer(build):
    with contextlib.closing(Link()) as link:
        machines = [arm64.Arm64Machine(link, build), Machine(link, 2, Options())]
        arm, x86 = map(Guest, machines)
        assert arm.run("uname -rm").split() == [arm64.release(), "aarch64"]
        arm.run("use-driver rust")
        x86.use("c")
        owner = arm.run("readlink /sys/bus/auxiliary/devices/mana.rdma.*/driver/module")
        assert owner.endswith("/mana_rdma\n")

        traffic.pingpong(arm, x86)
        traffic.pingpong(x86, arm, options="-e")
        # rdma_cm goes through the kernel's own queues. With rdma-core's provider, rping would hang.
        traffic.rping(arm, x86)

        arm.run("use-driver none")
        assert arm.model("objects")["rdma_total"] == 0
        assert arm.problems() + x86.problems() == []
