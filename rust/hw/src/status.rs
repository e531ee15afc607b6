// SPDX-License-Identifier: GPL-2.0

//! Vendor error codes, and the work completion statuses that they map to.

/// The device's reason for a failed work request, which ULPs see in `ib_wc.vendor_err`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VendorError(pub u16);

/// The values of `enum ib_wc_status` that vendor error codes map to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are those of the verbs")]
pub enum Status {
    LocalLength,
    LocalQpOperation,
    LocalProtection,
    Flushed,
    LocalAccess,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetryExceeded,
    RnrRetryExceeded,
    Fatal,
    General,
}

// The device's codes. The names, spelling included, are those of `enum mana_error_code` in
// rdma-core's `providers/mana/gdma.h`, without the prefix `VENDOR_ERR_`.
impl VendorError {
    const RX_OP_REQ: Self = Self(0x003);
    const RX_PKT_LEN: Self = Self(0x005);
    const RX_ATB_RKEY_MISCONFIG_ERR: Self = Self(0x043);
    const RX_ATB_RKEY_ADDR_RIGHT: Self = Self(0x083);
    const RX_ATB_RKEY_ADDR_RANGE: Self = Self(0x0c3);
    const RX_MSG_LEN_OVFL: Self = Self(0x102);
    const RX_MISBEHAVING_CLIENT: Self = Self(0x108);
    const RX_MALFORMED_WQE: Self = Self(0x109);
    const RX_CLIENT_ID: Self = Self(0x10a);
    const RX_GFID: Self = Self(0x10b);
    const RX_PCIE: Self = Self(0x10c);
    const RX_READRESP_LEN_MISMATCH: Self = Self(0x10f);
    const RX_NO_AVAIL_WQE: Self = Self(0x111);
    const RX_ATB_SGE_MISSCONFIG: Self = Self(0x143);
    const RX_ATB_WQE_MISCONFIG: Self = Self(0x145);
    const RX_INVALID_REQ_NAK: Self = Self(0x161);
    const RX_REMOTE_ACCESS_NAK: Self = Self(0x162);
    const RX_REMOTE_OP_ERR_NAK: Self = Self(0x163);
    const RX_RNR_NAK: Self = Self(0x164);
    const RX_ATB_SGE_ADDR_RIGHT: Self = Self(0x183);
    const RX_ATB_WQE_ADDR_RIGHT: Self = Self(0x185);
    const RX_ATB_SGE_ADDR_RANGE: Self = Self(0x1c3);
    const RX_ATB_WQE_ADDR_RANGE: Self = Self(0x1c5);
    const TX_RETRY_LIMIT_EXCEEDED: Self = Self(0x1c6);
    const RX_NOT_EMPTY_ON_DISABLE: Self = Self(0x1c7);
    const TX_GDMA_CORRUPTED_WQE: Self = Self(0x201);
    const TX_ATB_WQE_ACCESS_VIOLATION: Self = Self(0x202);
    const TX_ATB_WQE_ADDR_RANGE: Self = Self(0x203);
    const TX_ATB_WQE_CONFIG_ERR: Self = Self(0x204);
    const TX_PCIE_WQE: Self = Self(0x205);
    const TX_ATB_MSG_ACCESS_VIOLATION: Self = Self(0x206);
    const TX_ATB_MSG_ADDR_RANGE: Self = Self(0x207);
    const TX_ATB_MSG_CONFIG_ERR: Self = Self(0x208);
    const TX_PCIE_MSG: Self = Self(0x209);
    const TX_GDMA_INVALID_STATE: Self = Self(0x20a);
    const TX_MISBEHAVING_CLIENT: Self = Self(0x20b);
    const TX_RDMA_MALFORMED_WQE_SIZE: Self = Self(0x210);
    const TX_RDMA_MALFORMED_WQE_FIELD: Self = Self(0x211);
    const TX_RDMA_INVALID_STATE: Self = Self(0x212);
    const TX_RDMA_INVALID_NPT: Self = Self(0x213);
    const TX_RDMA_INVALID_SGID: Self = Self(0x214);
    const TX_RDMA_WQE_UNSUPPORTED: Self = Self(0x215);
    const TX_RDMA_WQE_LEN_ERR: Self = Self(0x216);
    const TX_RDMA_MTU_ERR: Self = Self(0x217);
    const TX_RDMA_VFID_MISMATCH: Self = Self(0x218);
    const TX_RDMA_ATB_CMD_MISS: Self = Self(0x220);
    const TX_RDMA_ATB_CMD_IDX_ERROR: Self = Self(0x221);
    const TX_RDMA_ATB_CMD_TAG_MISMATCH_ERROR: Self = Self(0x222);
    const TX_RDMA_ATB_CMD_PDID_MISMATCH_ERROR: Self = Self(0x223);
    const TX_RDMA_ATB_CMD_AR_ERROR: Self = Self(0x224);
    const TX_RDMA_ATB_CMD_PT_OVF: Self = Self(0x225);
    const TX_RDMA_ATB_CMD_PT_LENGHT_MISMATCH: Self = Self(0x226);
    const TX_RDMA_ATB_CMD_ILLEGAL_CMD: Self = Self(0x227);
}

impl VendorError {
    /// The driver flushed the work request (`VENDOR_ERR_SW_FLUSHED`).
    ///
    /// The device's own codes have ten bits, so they cannot collide with this one.
    pub const FLUSHED: Self = Self(0xfff);

    /// The driver dropped a GSI send.
    ///
    /// This is not reported as a flush, because ib_mad would post a flushed send again.
    pub const DROPPED: Self = Self(0xffe);

    /// Returns the work completion status for this code.
    ///
    /// The mapping is that of rdma-core's provider, with one exception. `RX_INVALID_REQ_NAK` gets
    /// `IB_WC_REM_INV_REQ_ERR`, as the InfiniBand specification requires.
    pub fn status(self) -> Status {
        match self {
            Self::RX_PKT_LEN | Self::RX_MSG_LEN_OVFL | Self::RX_READRESP_LEN_MISMATCH => {
                Status::LocalLength
            }
            Self::RX_MALFORMED_WQE
            | Self::TX_GDMA_CORRUPTED_WQE
            | Self::TX_PCIE_WQE
            | Self::TX_PCIE_MSG
            | Self::TX_GDMA_INVALID_STATE
            | Self::TX_MISBEHAVING_CLIENT
            | Self::TX_RDMA_MALFORMED_WQE_SIZE
            | Self::TX_RDMA_MALFORMED_WQE_FIELD
            | Self::TX_RDMA_WQE_UNSUPPORTED
            | Self::TX_RDMA_WQE_LEN_ERR
            | Self::TX_RDMA_MTU_ERR => Status::LocalQpOperation,
            Self::RX_ATB_SGE_MISSCONFIG
            | Self::RX_ATB_SGE_ADDR_RANGE
            | Self::TX_ATB_WQE_ACCESS_VIOLATION
            | Self::TX_ATB_WQE_ADDR_RANGE
            | Self::TX_ATB_WQE_CONFIG_ERR
            | Self::TX_ATB_MSG_ACCESS_VIOLATION
            | Self::TX_ATB_MSG_ADDR_RANGE
            | Self::TX_ATB_MSG_CONFIG_ERR
            | Self::TX_RDMA_ATB_CMD_MISS
            | Self::TX_RDMA_ATB_CMD_IDX_ERROR
            | Self::TX_RDMA_ATB_CMD_TAG_MISMATCH_ERROR
            | Self::TX_RDMA_ATB_CMD_PDID_MISMATCH_ERROR
            | Self::TX_RDMA_ATB_CMD_AR_ERROR
            | Self::TX_RDMA_ATB_CMD_PT_OVF
            | Self::TX_RDMA_ATB_CMD_PT_LENGHT_MISMATCH
            | Self::TX_RDMA_ATB_CMD_ILLEGAL_CMD => Status::LocalProtection,
            Self::RX_NOT_EMPTY_ON_DISABLE | Self::FLUSHED => Status::Flushed,
            Self::RX_GFID | Self::RX_ATB_SGE_ADDR_RIGHT => Status::LocalAccess,
            Self::RX_OP_REQ | Self::RX_INVALID_REQ_NAK => Status::RemoteInvalidRequest,
            Self::RX_ATB_RKEY_MISCONFIG_ERR
            | Self::RX_ATB_RKEY_ADDR_RIGHT
            | Self::RX_ATB_RKEY_ADDR_RANGE
            | Self::RX_REMOTE_ACCESS_NAK => Status::RemoteAccess,
            Self::RX_REMOTE_OP_ERR_NAK => Status::RemoteOperation,
            Self::TX_RETRY_LIMIT_EXCEEDED => Status::RetryExceeded,
            Self::RX_RNR_NAK => Status::RnrRetryExceeded,
            Self::RX_MISBEHAVING_CLIENT
            | Self::RX_CLIENT_ID
            | Self::RX_PCIE
            | Self::RX_NO_AVAIL_WQE
            | Self::RX_ATB_WQE_MISCONFIG
            | Self::RX_ATB_WQE_ADDR_RIGHT
            | Self::RX_ATB_WQE_ADDR_RANGE
            | Self::TX_RDMA_INVALID_STATE
            | Self::TX_RDMA_INVALID_NPT
            | Self::TX_RDMA_INVALID_SGID
            | Self::TX_RDMA_VFID_MISMATCH => Status::Fatal,
            _ => Status::General,
        }
    }
}
