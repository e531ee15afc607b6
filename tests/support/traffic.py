# SPDX-License-Identifier: GPL-2.0
"""rdma-core's and perftest's programs, each run between a client and a server and checked."""

import contextlib
import functools
import re
from collections.abc import Iterator

from lab.guest import Guest
from lab.network import PERFTEST_PORT
from lab.rping import run as run_rping


def pingpong(client: Guest, server: Guest, ipv6: bool = False, options: str = "") -> None:
    serve, connect = (
        f"ibv_rc_pingpong -d {vm.device} -g {vm.gid_index(ipv6)} -c -s 8192 -n 50 {options}"
        for vm in (server, client)
    )
    serving = server.start_server(serve, "tcp", PERFTEST_PORT)
    for output in (client.run(f"{connect} {server.address}"), serving.wait()):
        assert "819200 bytes in" in output
        assert "invalid data" not in output
        assert (server.address6 if ipv6 else f"::ffff:{server.address}") in output


def rping(client: Guest, server: Guest, ipv6: bool = False) -> None:
    address = server.address6 if ipv6 else server.address
    run_rping(client, server, f"-a {address} -S 3000", 20)


@contextlib.contextmanager
def late_cm_thread(vm: Guest) -> Iterator[None]:
    """Makes each rping in `vm` lose the race that lab/rping.py describes."""
    library = "/tmp/late-cm-thread.so"
    vm.run(
        f"gcc -Wall -Werror -shared -fPIC -o {library} tests/fixtures/preloads/late-cm-thread.c && "
        f"echo {library} >/etc/ld.so.preload"
    )
    yield
    vm.run("rm /etc/ld.so.preload")


def bandwidth(verb: str, cm: bool, client: Guest, server: Guest, ipv6: bool = False) -> None:
    """Connects through rdma_cm with `cm`, and otherwise by GID index."""
    serve, connect = (
        f"ib_{verb}_bw -d {vm.device} -F -s 16384 -n 100 "
        + ("-R" if cm else f"-x {vm.gid_index(ipv6)}")
        for vm in (server, client)
    )
    serving = server.start_server(serve, "rdma" if cm else "tcp", PERFTEST_PORT)
    output = client.run(f"{connect} {server.address}")
    serving.wait()
    assert re.search(r"^ *16384 +100 +[\d.]+ +[\d.]*[1-9]", output, re.MULTILINE), output


PROGRAMS = {
    "pingpong": pingpong,
    "pingpong_events": functools.partial(pingpong, options="-e"),
    "rping": rping,
    **{
        f"{verb}_bw{'_cm' if cm else ''}": functools.partial(bandwidth, verb, cm)
        for verb in ("send", "write", "read")
        for cm in (False, True)
    },
}
