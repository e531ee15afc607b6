# SPDX-License-Identifier: GPL-2.0
"""Addresses and ports on the link between the VMs. scripts/guest/init assigns the addresses."""

import ipaddress

RPING_PORT = 7174
# That of perftest and of ibv_rc_pingpong.
PERFTEST_PORT = 18515

# For tests that add an address: one on the link's subnet, and one on a subnet without a route.
SPARE_ADDRESS = "192.0.2.77"
OTHER_SUBNET_ADDRESS = "198.51.100.1"


def ipv4(host: int) -> str:
    return f"192.0.2.{host}"


def ipv6(host: int) -> str:
    return f"2001:db8::{host}"


def mac(host: int) -> str:
    return f"02:00:00:00:00:{host:02}"


def gid(address: str) -> bytes:
    """The RoCEv2 GID of an IPv4 or IPv6 address."""
    return ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed
