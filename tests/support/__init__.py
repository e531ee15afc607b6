# SPDX-License-Identifier: GPL-2.0
"""The helpers that the tests share."""
