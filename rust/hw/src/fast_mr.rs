// SPDX-License-Identifier: GPL-2.0

//! The buffer that a fast registration hands to the device: page addresses, then a descriptor.

use crate::{key::Rights, ring::Memory, PAGE_SIZE};

const DESCRIPTOR_SIZE: u32 = 64;

/// The most pages in a fast memory region: list and descriptor then fill one device page.
pub const MAX_PAGES: u32 = (PAGE_SIZE - DESCRIPTOR_SIZE) / 8;

/// Stores the address of the region's page `index`, which is below [`MAX_PAGES`].
#[inline]
pub fn set_page(buffer: &impl Memory, index: u32, address: u64) {
    const PRESENT: u64 = 1;
    buffer.write(index.wrapping_mul(8), [address | PRESENT]);
}

/// How the pages of a fast memory region appear under its key.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// How many pages were stored.
    pub pages: u32,
    /// Their size.
    pub page_size: u32,
    /// The address of the region's first byte, as its users give it.
    pub iova: u64,
    /// The region's length.
    pub length: u64,
    /// What the key allows.
    pub rights: Rights,
}

impl Mapping {
    /// Writes the descriptor behind the pages and returns the length of the whole, or `None` if
    /// the device cannot express the mapping.
    #[inline]
    pub fn describe(&self, buffer: &impl Memory) -> Option<u32> {
        const INVALIDATE_AND_FAST: u32 = 0xc0;
        const VIRTUAL_ADDRESSES: u32 = 2;

        if self.pages > MAX_PAGES || !self.page_size.is_power_of_two() {
            return None;
        }
        let order = self
            .page_size
            .trailing_zeros()
            .checked_sub(PAGE_SIZE.ilog2())?;
        let access = self.rights.bits() | INVALIDATE_AND_FAST;
        let control = u64::from((order << 8) | (access << 16) | (VIRTUAL_ADDRESSES << 24));
        let offset = (self.pages * 8).next_multiple_of(DESCRIPTOR_SIZE);
        buffer.write(
            offset,
            [control << 32, 0, self.iova, self.length, 0, 0, 0, 0],
        );
        Some(offset + DESCRIPTOR_SIZE)
    }
}
