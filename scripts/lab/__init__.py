# SPDX-License-Identifier: GPL-2.0
"""The private Debian root, the kernels and the virtual machines that the project runs in."""
