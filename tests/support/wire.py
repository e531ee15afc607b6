# SPDX-License-Identifier: GPL-2.0
"""The numbers that it takes to have the model spoil a reply or make up an event."""

# Offsets in a reply.
STATUS, BODY = 24, 32

MORE_PAGES = 0x105
COMPLETION_EVENT, QP_FATAL_EVENT = 3, 176
