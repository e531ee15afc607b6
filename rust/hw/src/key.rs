// SPDX-License-Identifier: GPL-2.0

//! Memory keys and access rights.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// A local or remote key: a 24-bit index above an 8-bit tag that the consumer rotates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct MemoryKey(pub u32);

impl MemoryKey {
    const TAG_BITS: u32 = 8;

    /// The largest index, and so the most memory regions that keys can tell apart.
    pub const MAX_INDEX: u32 = u32::MAX >> Self::TAG_BITS;

    /// Which memory region the key belongs to.
    #[inline]
    pub fn index(self) -> u32 {
        self.0 >> Self::TAG_BITS
    }
}

/// What a key allows beside local reads, which every key does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// The device may write for the local side.
    pub local_write: bool,
    /// The peer may read.
    pub remote_read: bool,
    /// The peer may write.
    pub remote_write: bool,
    /// The peer may use atomic operations.
    pub remote_atomic: bool,
    /// Windows may be bound to the region.
    pub bind_window: bool,
}

impl Rights {
    /// The device's encoding.
    #[inline]
    pub fn bits(self) -> u32 {
        1 | (u32::from(self.local_write) << 1)
            | (u32::from(self.remote_read) << 2)
            | (u32::from(self.remote_write) << 3)
            | (u32::from(self.remote_atomic) << 4)
            | (u32::from(self.bind_window) << 5)
    }
}
