// SPDX-License-Identifier: GPL-2.0

//! Commands about memory: DMA regions, protection domains, memory regions and device memory.

use super::wire;
use crate::{
    id::{DmHandle, DmaRegionHandle, MrHandle, PdHandle},
    key::{MemoryKey, Rights},
};

commands! {
    CreateDmaRegion => DmaRegionHandle: c"CREATE_DMA_REGION", 25, Function, (1, 1);
    AddDmaRegionPages => (): c"DMA_REGION_ADD_PAGES", 26, Function, (1, 1);
    DestroyDmaRegion => (): c"DESTROY_DMA_REGION", 27, Function, (1, 1);
    CreatePd => CreatedPd: c"CREATE_PD", 29, Function, (1, 1);
    DestroyPd => (): c"DESTROY_PD", 30, Function, (1, 1);
    CreateMr => CreatedMr: c"CREATE_MR", 31, Function, (2, 1);
    DestroyMr => (): c"DESTROY_MR", 32, Function, (1, 1);
    AllocateDm => DmHandle: c"ALLOC_DM", 96, Function, (1, 1);
    DestroyDm => (): c"DESTROY_DM", 97, Function, (1, 1);
}

wire! {
    /// Starts a DMA region. The addresses of its first pages follow.
    pub struct CreateDmaRegion {
        length: u64,
        /// Where the region starts in its first page.
        offset: u32,
        /// log2 of the page size, less 12.
        page_order: u32,
        total_pages: u32,
        listed_pages: u32,
    }

    /// Continues a DMA region. Page addresses follow.
    pub struct AddDmaRegionPages {
        region: DmaRegionHandle,
        listed_pages: u32,
        reserved: u32,
    }

    /// Destroys a DMA region that nothing has consumed.
    pub struct DestroyDmaRegion { region: DmaRegionHandle }

    /// Creates a protection domain.
    pub struct CreatePd { flags: u32, reserved: u32 }

    /// A new protection domain.
    pub struct CreatedPd { pd: PdHandle, number: u32, reserved: u32 }

    /// Destroys a protection domain.
    pub struct DestroyPd { pd: PdHandle }

    /// Creates a memory region or window, and consumes its DMA region.
    pub struct CreateMr {
        pd: PdHandle,
        kind: u32,
        reserved: u32,
        /// Their meaning depends on `kind`.
        arguments: [u64; 4],
    }

    /// A new memory region or window.
    pub struct CreatedMr { mr: MrHandle, lkey: MemoryKey, rkey: MemoryKey }

    /// Destroys a memory region or window.
    pub struct DestroyMr { mr: MrHandle }

    /// Allocates memory on the device.
    pub struct AllocateDm { length: u64, alignment: u32, flags: u32 }

    /// Frees memory on the device.
    pub struct DestroyDm { dm: DmHandle }
}

impl CreatePd {
    /// The domain may hold a region that covers all bus addresses.
    pub const PHYSICAL_MRS: u32 = 1 << 0;
    /// The domain may hold fast memory regions.
    pub const FAST_MRS: u32 = 1 << 1;
    /// The domain's number fits in 16 bits.
    pub const SHORT_NUMBER: u32 = 1 << 2;
}

/// What a memory key gives access to.
#[derive(Clone, Copy, Debug)]
pub enum MrType {
    /// All bus addresses, for the local side only.
    Physical,
    /// A DMA region, from the given address on.
    Virtual(DmaRegionHandle, u64, Rights),
    /// A DMA region, from address zero on.
    ZeroBased(DmaRegionHandle, Rights),
    /// Nothing yet; a work request will map at most this many pages.
    Fast(u32),
    /// Part of an allocation of device memory.
    Device {
        /// The allocation.
        dm: DmHandle,
        /// Where the part starts.
        offset: u64,
        /// Its length.
        length: u64,
        /// What the key allows.
        rights: Rights,
    },
    /// A type 1 memory window.
    Window1,
    /// A type 2 memory window.
    Window2,
}

impl CreateMr {
    /// A region of `kind` in `pd`.
    pub fn new(pd: PdHandle, kind: MrType) -> Self {
        let bits = |rights: Rights| u64::from(rights.bits());
        let (kind, arguments) = match kind {
            MrType::Physical => (1, [0; 4]),
            MrType::Virtual(region, iova, rights) => (2, [region.0, iova, bits(rights), 0]),
            MrType::Fast(pages) => (3, [u64::from(pages) << 32, 0, 0, 0]),
            MrType::ZeroBased(region, rights) => (4, [region.0, bits(rights), 0, 0]),
            MrType::Device {
                dm,
                offset,
                length,
                rights,
            } => (5, [dm.0, offset, bits(rights), length]),
            MrType::Window1 => (6, [0; 4]),
            MrType::Window2 => (7, [0; 4]),
        };
        Self {
            pd,
            kind,
            reserved: 0,
            arguments,
        }
    }
}
