// SPDX-License-Identifier: GPL-2.0

//! Why a work request failed.

/// The device's code for a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VendorError(pub u16);

/// The completion statuses of the verbs that the device's codes map to.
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

impl VendorError {
    /// The driver flushed the request. The device's own codes have ten bits.
    pub const FLUSHED: Self = Self(0xfff);

    /// The driver gave up on a GSI send. ib_mad would post a flushed one again.
    pub const DROPPED: Self = Self(0xffe);

    /// The status that rdma-core's provider gives the same code in user space, except that an
    /// "invalid request" NAK (0x161) gets the one that the specification names for it.
    pub fn status(self) -> Status {
        match self.0 {
            0x005 | 0x102 | 0x10f => Status::LocalLength,
            0x109 | 0x201 | 0x205 | 0x209..=0x20b | 0x210 | 0x211 | 0x215..=0x217 => {
                Status::LocalQpOperation
            }
            0x143 | 0x1c3 | 0x202..=0x204 | 0x206..=0x208 | 0x220..=0x227 => {
                Status::LocalProtection
            }
            0x1c7 | 0xfff => Status::Flushed,
            0x10b | 0x183 => Status::LocalAccess,
            0x003 | 0x161 => Status::RemoteInvalidRequest,
            0x043 | 0x083 | 0x0c3 | 0x162 => Status::RemoteAccess,
            0x163 => Status::RemoteOperation,
            0x1c6 => Status::RetryExceeded,
            0x164 => Status::RnrRetryExceeded,
            0x108 | 0x10a | 0x10c | 0x111 | 0x145 | 0x185 | 0x1c5 | 0x212..=0x214 | 0x218 => {
                Status::Fatal
            }
            _ => Status::General,
        }
    }
}
