// SPDX-License-Identifier: GPL-2.0

//! Memory regions and memory windows in firmware.

use crate::{memory::DmaMemory, object::FirmwareObject, region::DmaRegion, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::memory::{CreateMr, CreatedMr, DestroyMr, MrType},
    fast_mr,
    id::PdHandle,
    PAGE_SIZE,
};
use rdma::uverbs::umem::Umem;

/// The host memory that an MR owns.
enum Backing {
    Nothing,
    Pinned { _umem: Umem },
    PageList { _buffer: DmaMemory },
}

/// The owner of a memory region (MR) or memory window in firmware, and of its host memory.
///
/// Dropping it destroys the MR, as with any [`FirmwareObject`].
pub struct FirmwareMr {
    object: FirmwareObject<DestroyMr, Backing>,
    page_list: PageList,
}

/// The buffer that the device reads when it executes an `IB_WR_REG_MR` request.
///
/// Only a fast MR has one. The list of any other MR has no room and no buffer.
///
/// # Invariants
///
/// `entries` points to `max_pages` 64-bit words in one page of `buffer`.
pub struct PageList {
    entries: *mut u64,
    max_pages: u32,
    buffer: Option<DmaMemory>,
}

// SAFETY: `entries` points into `buffer`, which is `Send`.
unsafe impl Send for PageList {}

// SAFETY: `buffer` is `Sync`, and `entries` is only used for volatile writes, as `buffer` is.
unsafe impl Sync for PageList {}

impl PageList {
    // INVARIANT: There are no words.
    const NONE: Self = Self {
        entries: core::ptr::null_mut(),
        max_pages: 0,
        buffer: None,
    };

    fn new(gdma: &Gdma, max_pages: u32) -> Result<Self> {
        let buffer = DmaMemory::new(gdma, PAGE_SIZE)?;
        // INVARIANT: A page has more than `MAX_PAGES` words.
        Ok(Self {
            entries: buffer.words::<1>(0),
            max_pages: max_pages.min(fast_mr::MAX_PAGES),
            buffer: Some(buffer),
        })
    }

    /// Returns the whole buffer.
    #[inline]
    pub fn buffer(&self) -> Option<&DmaMemory> {
        self.buffer.as_ref()
    }

    /// Stores the bus address of page `index`.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if the MR has no room for that page, and `EINVAL` if it is no fast MR.
    #[inline]
    pub fn set(&self, index: u32, address: u64) -> Result {
        if index >= self.max_pages {
            return Err(self.buffer.as_ref().map_or(EINVAL, |_| ENOMEM));
        }
        // SAFETY: By the type invariant, the word at `index` is in a page that `self` owns.
        unsafe {
            self.entries
                .add(index as usize)
                .write_volatile(fast_mr::entry(address))
        };
        Ok(())
    }
}

impl FirmwareMr {
    /// Creates an MR of `mr_type` in `pd`.
    ///
    /// [`MrType::Virtual`] and [`MrType::ZeroBased`] need a `region`, and the other types take
    /// none. For [`MrType::Fast`] this function allocates the [page list](Self::page_list).
    ///
    /// # Errors
    ///
    /// - `EINVAL` if `region` does not suit `mr_type`, or belongs to another device.
    /// - `ENOMEM` if the page list cannot be allocated.
    /// - The errors of [`Gdma::call`]. After `ETIMEDOUT` the region's memory is in quarantine.
    pub fn create(
        gdma: &Arc<Gdma>,
        pd: PdHandle,
        mr_type: MrType,
        mut region: Option<DmaRegion<Umem>>,
    ) -> Result<(CreatedMr, Self)> {
        if mr_type.has_dma_region() != region.is_some() {
            return Err(EINVAL);
        }
        let page_list = match mr_type {
            MrType::Fast { max_pages } => PageList::new(gdma, max_pages)?,
            _ => PageList::NONE,
        };
        let buffer = page_list.buffer.clone();
        let backing = buffer.map_or(Backing::Nothing, |_buffer| Backing::PageList { _buffer });
        let (reply, [umem]) = gdma
            .execute_with_regions([&mut region], |[handle]| CreateMr::new(pd, mr_type, handle))?;
        let backing = umem.map_or(backing, |_umem| Backing::Pinned { _umem });
        let object = FirmwareObject::new(gdma, DestroyMr { mr: reply.mr }, backing);
        Ok((reply, Self { object, page_list }))
    }

    /// Returns the page list.
    #[inline]
    pub fn page_list(&self) -> &PageList {
        &self.page_list
    }

    /// Destroys the MR and releases its memory.
    ///
    /// # Errors
    ///
    /// The errors of [`FirmwareObject::try_destroy`]. The MR then keeps its memory.
    pub fn try_destroy(&mut self) -> Result {
        self.object.try_destroy().map(drop)
    }
}
