// SPDX-License-Identifier: GPL-2.0

//! The access flags of memory regions.

use crate::bindings;
use core::ops::BitOr;

/// A set of `enum ib_access_flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// The device may write the memory for local work requests.
    pub const LOCAL_WRITE: Self = Self(bindings::IB_ACCESS_LOCAL_WRITE);
    /// The peer may write the memory.
    pub const REMOTE_WRITE: Self = Self(bindings::IB_ACCESS_REMOTE_WRITE);
    /// The peer may read the memory.
    pub const REMOTE_READ: Self = Self(bindings::IB_ACCESS_REMOTE_READ);
    /// The peer may use atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(bindings::IB_ACCESS_REMOTE_ATOMIC);
    /// Memory windows may be bound to the region.
    pub const MW_BIND: Self = Self(bindings::IB_ACCESS_MW_BIND);
    /// The region's addresses start at zero.
    pub const ZERO_BASED: Self = Self(bindings::IB_ZERO_BASED);
    /// The flags that a provider may ignore.
    pub const OPTIONAL: Self = Self(bindings::IB_ACCESS_OPTIONAL);

    /// Returns whether all of `flags` are set.
    #[inline]
    pub fn contains(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
