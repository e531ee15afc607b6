// SPDX-License-Identifier: GPL-2.0

//! Memory regions and memory windows in firmware.

use crate::{memory::DmaMemory, object::FirmwareObject, region::DmaRegion, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::memory::{CreateMr, CreatedMr, DestroyMr, MrType},
    id::PdHandle,
    PAGE_SIZE,
};
use rdma::uverbs::umem::Umem;

/// The host memory that an MR owns.
enum Backing {
    Nothing,
    Pinned { _umem: Umem },
    PageList { buffer: DmaMemory, max_pages: u32 },
}

/// The owner of a memory region (MR) or memory window in firmware, and of its host memory.
///
/// Dropping it destroys the MR, as with any [`FirmwareObject`].
pub struct FirmwareMr(FirmwareObject<DestroyMr, Backing>);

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
        let backing = match mr_type {
            MrType::Fast { max_pages } => Backing::PageList {
                buffer: DmaMemory::new(gdma, PAGE_SIZE)?,
                max_pages,
            },
            _ => Backing::Nothing,
        };
        let (reply, [umem]) = gdma
            .execute_with_regions([&mut region], |[handle]| CreateMr::new(pd, mr_type, handle))?;
        let backing = umem.map_or(backing, |_umem| Backing::Pinned { _umem });
        let object = FirmwareObject::new(gdma, DestroyMr { mr: reply.mr }, backing);
        Ok((reply, Self(object)))
    }

    /// Returns the buffer for a fast MR's page list, and the most pages that it may list.
    ///
    /// The device reads the buffer when it executes an `IB_WR_REG_MR` request. The result is `None`
    /// for other types of MR, and after the MR was destroyed.
    #[inline]
    pub fn page_list(&self) -> Option<(&DmaMemory, u32)> {
        match self.0.memory()? {
            Backing::PageList { buffer, max_pages } => Some((buffer, *max_pages)),
            _ => None,
        }
    }

    /// Destroys the MR and releases its memory.
    ///
    /// # Errors
    ///
    /// The errors of [`FirmwareObject::try_destroy`]. The MR then keeps its memory.
    pub fn try_destroy(&mut self) -> Result {
        self.0.try_destroy().map(drop)
    }
}
