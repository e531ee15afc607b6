# SPDX-License-Identifier: GPL-2.0
"""The numbers of the device's interface. docs/hardware.md gives their sources."""

import enum

# Byte offsets in a firmware request.
RESPONSE_SIZE, ACTIVITY_ID = 28, 36
# Byte offsets in a firmware reply.
STATUS, BODY = 24, 32

# The status of a reply that asks for the rest of a page list.
MORE_PAGES = 0x105


class Event(enum.IntEnum):
    """Types of EQ entry."""

    COMPLETION = 3
    THROTTLE = 4
    RESET_REQUEST = 135
    QP_FATAL = 176


class Feature(enum.IntEnum):
    """Bit numbers in the features that firmware reports."""

    DEVICE_COUNTERS = 5
    MULTI_PORT = 6
    MSN_IN_WQE = 7
    PAGE_LIST_IN_SGL = 8
    EXTENDED_WQE = 9
    POWER_OF_TWO_SQ = 14
    GSI_ON_EVERY_PORT = 15


class Vendor(enum.IntEnum):
    """Vendor error codes of CQEs. RX is the receive side of a QP, and TX its send side."""

    RX_INVALID_REQUEST = 0x003
    RX_PACKET_LENGTH = 0x005
    RX_RKEY_INVALID = 0x043
    RX_RKEY_RIGHTS = 0x083
    RX_RKEY_RANGE = 0x0C3
    RX_MESSAGE_TOO_LONG = 0x102
    RX_CLIENT_MISBEHAVES = 0x108
    RX_WQE_MALFORMED = 0x109
    RX_WRONG_CLIENT = 0x10A
    RX_WRONG_FUNCTION = 0x10B
    RX_BUS_ERROR = 0x10C
    RX_READ_RESPONSE_LENGTH = 0x10F
    RX_NO_WQE = 0x111
    RX_SGE_INVALID = 0x143
    RX_WQE_INVALID = 0x145
    NAK_INVALID_REQUEST = 0x161
    NAK_REMOTE_ACCESS = 0x162
    NAK_REMOTE_OPERATION = 0x163
    RNR_RETRIES_EXCEEDED = 0x164
    RX_SGE_RIGHTS = 0x183
    RX_WQE_RIGHTS = 0x185
    RX_SGE_RANGE = 0x1C3
    RX_WQE_RANGE = 0x1C5
    RETRIES_EXCEEDED = 0x1C6
    RX_POSTED_AT_DISABLE = 0x1C7
    TX_WQE_CORRUPT = 0x201
    TX_WQE_RIGHTS = 0x202
    TX_WQE_RANGE = 0x203
    TX_WQE_INVALID = 0x204
    TX_WQE_BUS_ERROR = 0x205
    TX_SGE_RIGHTS = 0x206
    TX_SGE_RANGE = 0x207
    TX_SGE_INVALID = 0x208
    TX_SGE_BUS_ERROR = 0x209
    TX_QUEUE_STATE = 0x20A
    TX_CLIENT_MISBEHAVES = 0x20B
    TX_WQE_SIZE = 0x210
    TX_WQE_MALFORMED = 0x211
    TX_QP_STATE = 0x212
    TX_BAD_NPT = 0x213
    TX_UNKNOWN_SOURCE = 0x214
    TX_WQE_UNSUPPORTED = 0x215
    TX_MESSAGE_LENGTH = 0x216
    TX_MTU = 0x217
    TX_WRONG_FUNCTION = 0x218
    KEY_MISSING = 0x220
    KEY_INDEX = 0x221
    KEY_TAG = 0x222
    KEY_PD = 0x223
    KEY_RIGHTS = 0x224
    KEY_TOO_MANY_PAGES = 0x225
    KEY_TOO_FEW_PAGES = 0x226
    KEY_STATE = 0x227
    # No source gives this code a meaning.
    UNASSIGNED = 0x3FE
    # The driver's own code for a request that it flushed.
    FLUSHED = 0xFFF
