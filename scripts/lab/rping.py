# SPDX-License-Identifier: GPL-2.0
"""Runs rping between two guests, and judges it by its output.

rping's exit says nothing about the device. Its main thread destroys the cm_id and the event channel
while its CM thread may still ask for an event. The rping of rdma-core 56 then exits with status
255, and that of rdma-core 65 hangs.
"""

import re

from .agent import TIMEOUT, Job
from .cache import Failure
from .guest import Guest
from .network import RPING_PORT


def _finish(guest: Guest, job: Job, count: int, timeout: float) -> list[str]:
    if guest.device == "mana_0" and (guest.rdma_core, guest.provider) == ("stable", "stock"):
        # rping waits for a flushed receive. rdma-core 56's mana provider never returns one,
        # whichever the driver.
        job.expect("DISCONNECT EVENT", timeout)
        job.expect(f"rdma-ping-{count - 1}:.*\n", timeout)
    else:
        # By this debug line rping has had its flush, and has destroyed its QP, CQ and MRs.
        job.expect("destroy cm_id", timeout)
    job.kill()
    output = job.wait(check=False)
    pings = [*re.finditer(r"ping data: rdma-ping-(\d+):.*", output)]
    has_all = [int(ping[1]) for ping in pings] == [*range(count)]
    if not has_all or re.search("rping (client|server) failed", output):
        raise Failure(f"{guest.name}: `{job.command}` failed\n{output}")
    return [ping[0] for ping in pings]


def run(
    client: Guest, server: Guest, options: str, count: int, timeout: float = TIMEOUT
) -> list[str]:
    """Returns the client's line for each of `count` verified pings. `timeout` is the client's."""
    command = f"exec stdbuf -oL rping {options} -C {count} -V -v -d"
    serving = server.start_server(f"{command} -s", "rdma", RPING_PORT)
    pings = _finish(client, client.start(f"{command} -c"), count, timeout)
    _finish(server, serving, count, TIMEOUT)
    return pings
