# SPDX-License-Identifier: GPL-2.0
"""Runs the driver's KUnit suites in a guest, and judges their KTAP."""

import re

from . import products
from .cache import PROJECT
from .guest import Guest

REQUIRED = {"mana_rdma_cq_table", "mana_rdma_mr_key"}
KTAP_LINE = re.compile(r"^ *(?:KTAP version |1\.\.\d|ok |not ok |# ).*\n", re.MULTILINE)


def suites() -> set[str]:
    """The suites that must run. They come from the source, as a build can drop one silently."""
    source = "".join(file.read_text() for file in PROJECT.glob("kunit/**/*.rs"))
    return REQUIRED | set(re.findall(r"#\[kunit_tests\((\w+)\)\]", source))


def run(guest: Guest) -> str:
    """The KTAP of all suites. `guest` runs the debug kernel, with no driver loaded."""
    module = products.kunit_driver()
    log = guest.run(f"dmesg --clear && insmod {module} && rmmod mana_rdma && dmesg --notime", 600)
    return "".join(KTAP_LINE.findall(log))


def problems(ktap: str) -> list[str]:
    lines = ktap.splitlines()
    bad = [line.strip() for line in lines if re.match(r" *(not ok |ok .*# SKIP)", line)]
    ran = re.findall(r"^(?:not )?ok \d+ (\w+)", ktap, re.MULTILINE)
    return bad + [f"the suite {name} is missing" for name in sorted(suites().difference(ran))]
