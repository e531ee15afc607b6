// SPDX-License-Identifier: GPL-2.0

//! Memory regions, memory windows and device memory.

use crate::{device::Mana, pd::Pd};
use gdma::{memory::DmaMemory, object::FirmwareObject, region::DmaRegion};
use kernel::prelude::*;
use mana_hw::{
    command::{
        memory::{AllocateDm, CreateMr, DestroyDm, DestroyMr, MrType},
        Command,
    },
    fast_mr::{self, Mapping},
    key::{MemoryKey, Rights},
    wqe::Sge,
    PAGE_SIZE,
};
use rdma::{
    device::Device,
    mr::{self, Access, Keys, Source, WindowType},
    umem::Umem,
    wr::Registration,
};

/// The rights that `access` stands for, if the device has them all.
pub fn rights(access: Access) -> Option<Rights> {
    let known = Access::LOCAL_WRITE
        | Access::REMOTE_READ
        | Access::REMOTE_WRITE
        | Access::REMOTE_ATOMIC
        | Access::MW_BIND
        | Access::ZERO_BASED
        | Access::OPTIONAL;
    known.contains(access).then(|| Rights {
        local_write: access.contains(Access::LOCAL_WRITE),
        remote_read: access.contains(Access::REMOTE_READ),
        remote_write: access.contains(Access::REMOTE_WRITE),
        remote_atomic: access.contains(Access::REMOTE_ATOMIC),
        bind_window: access.contains(Access::MW_BIND),
    })
}

/// What a region holds on to.
enum Backing {
    Nothing,
    Pinned {
        _umem: Umem,
    },
    /// The buffer of a fast region, and how many pages that may list.
    PageList(DmaMemory, u32),
}

pub(crate) struct Mr {
    object: FirmwareObject<DestroyMr, Backing>,
    keys: Keys,
}

impl Mr {
    fn adopt(mana: &Mana, created: <CreateMr as Command>::Reply, backing: Backing) -> Self {
        Self {
            object: FirmwareObject::new(&mana.gdma, DestroyMr { mr: created.mr }, backing),
            keys: Keys {
                local: created.lkey.0,
                remote: created.rkey.0,
            },
        }
    }

    /// Creates a region whose command names no memory.
    fn create(mana: &Mana, pd: &Pd, kind: MrType, backing: Backing) -> Result<Self> {
        let created = mana.gdma.call(&CreateMr::new(pd.handle(), kind))?;
        Ok(Self::adopt(mana, created, backing))
    }

    fn over(
        mana: &Mana,
        pd: &Pd,
        umem: Umem,
        iova: u64,
        access: Access,
        rights: Rights,
    ) -> Result<Self> {
        let region =
            DmaRegion::from_umem(&mana.gdma, &mut Some(umem), mana.limits.page_size_cap, iova)?;
        let kind = if access.contains(Access::ZERO_BASED) {
            MrType::ZeroBased(region.handle(), rights)
        } else {
            MrType::Virtual(region.handle(), iova, rights)
        };
        let command = CreateMr::new(pd.handle(), kind);
        let (created, [umem]) = mana.gdma.create(&command, [&mut Some(region)])?;
        let backing = umem.map_or(Backing::Nothing, |_umem| Backing::Pinned { _umem });
        Ok(Self::adopt(mana, created, backing))
    }

    fn page_list(&self) -> Result<(&DmaMemory, u32)> {
        match self.object.memory() {
            Some(Backing::PageList(buffer, max_pages)) => Ok((buffer, *max_pages)),
            _ => Err(EINVAL),
        }
    }

    /// Finishes the page list for a work request, which gives it to the device under `dma_key`.
    #[inline]
    pub(crate) fn prepare(request: &Registration<'_, Mana>, dma_key: MemoryKey) -> Result<Sge> {
        let (buffer, _) = request.mr.page_list()?;
        // A consumer may change the tag of either key, and nothing else.
        let (keys, index) = (request.mr.keys, MemoryKey(request.key).index());
        if index != MemoryKey(keys.remote).index() && index != MemoryKey(keys.local).index() {
            return Err(EINVAL);
        }
        let mapping = Mapping {
            pages: request.pages,
            page_size: request.page_size,
            iova: request.iova,
            length: request.length,
            rights: rights(request.access).ok_or(EINVAL)?,
        };
        Ok(Sge {
            address: buffer.address(0),
            key: dma_key,
            length: mapping.describe(buffer).ok_or(EINVAL)?,
        })
    }
}

impl mr::Operations<Mana> for Mr {
    fn new(mana: &Device<Mana>, pd: &Pd, source: Source<'_, Mana>, access: Access) -> Result<Self> {
        // Programs see these errors from mana_ib too.
        let rights = rights(access).ok_or(match source {
            Source::Dmabuf { .. } | Source::Device { .. } => EOPNOTSUPP,
            _ => EINVAL,
        })?;
        match source {
            Source::Dma if Access::LOCAL_WRITE.contains(access) => {
                Self::create(mana, pd, MrType::Physical, Backing::Nothing)
            }
            Source::User {
                address,
                length,
                iova,
            } => Self::over(
                mana,
                pd,
                mana.pin(address, length, access)?,
                iova,
                access,
                rights,
            ),
            Source::Dmabuf {
                fd,
                offset,
                length,
                iova,
            } => {
                let umem = mana.pin_dmabuf(fd, offset, length, access)?;
                Self::over(mana, pd, umem, iova, access, rights)
            }
            Source::Device { dm, offset, length } => {
                let kind = MrType::Device {
                    dm: dm.0.destroy_command().dm,
                    offset,
                    length,
                    rights,
                };
                Self::create(mana, pd, kind, Backing::Nothing)
            }
            Source::Fast(pages @ 1..=fast_mr::MAX_PAGES) => {
                let buffer = DmaMemory::new(&mana.gdma, PAGE_SIZE)?;
                Self::create(
                    mana,
                    pd,
                    MrType::Fast(pages),
                    Backing::PageList(buffer, pages),
                )
            }
            Source::Dma | Source::Fast(_) => Err(EINVAL),
        }
    }

    fn keys(&self) -> Keys {
        self.keys
    }

    #[inline]
    fn set_page(&self, index: u32, address: u64) -> Result {
        let (buffer, max_pages) = self.page_list()?;
        if index >= max_pages {
            return Err(ENOMEM);
        }
        fast_mr::set_page(buffer, index, address);
        Ok(())
    }

    fn revoke(&mut self) -> Result {
        self.object.try_destroy().map(drop)
    }
}

/// To firmware a window is a kind of region.
pub(crate) struct Mw {
    _region: Mr,
}

impl mr::WindowOperations<Mana> for Mw {
    fn new(mana: &Mana, pd: &Pd, kind: WindowType) -> Result<(Self, u32)> {
        let kind = match kind {
            WindowType::One => MrType::Window1,
            WindowType::Two => MrType::Window2,
        };
        let region = Mr::create(mana, pd, kind, Backing::Nothing)?;
        let key = region.keys.remote;
        Ok((Self { _region: region }, key))
    }
}

pub(crate) struct Dm(FirmwareObject<DestroyDm>);

impl mr::DeviceMemoryOperations<Mana> for Dm {
    fn new(mana: &Mana, length: u64, alignment: u32, flags: u32) -> Result<Self> {
        let dm = mana.gdma.call(&AllocateDm {
            length,
            alignment,
            flags,
        })?;
        Ok(Self(FirmwareObject::new(&mana.gdma, DestroyDm { dm }, ())))
    }
}
