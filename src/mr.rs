// SPDX-License-Identifier: GPL-2.0

//! Memory regions, memory windows and device memory.

use crate::{device::Mana, pd::Pd};
use gdma::{memory::DmaMemory, mr::FirmwareMr, object::FirmwareObject, region::DmaRegion};
use kernel::prelude::*;
use mana_hw::{
    command::memory::{AllocateDm, DestroyDm, MrType},
    fast_mr::{self, Mapping},
    key::{MemoryKey, Rights},
    wqe::Sge,
};
use rdma::{
    datapath::wr::Registration,
    device::Device,
    uverbs::umem::Umem,
    verbs::mr::{self, Access, Keys, Source, WindowType},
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

pub(crate) struct Mr {
    object: FirmwareMr,
    keys: Keys,
}

impl Mr {
    fn create(mana: &Mana, pd: &Pd, kind: MrType, region: Option<DmaRegion<Umem>>) -> Result<Self> {
        let (created, object) = FirmwareMr::create(&mana.gdma, pd.handle(), kind, region)?;
        Ok(Self {
            object,
            keys: Keys {
                local: created.lkey.0,
                remote: created.rkey.0,
            },
        })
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
            MrType::ZeroBased { rights }
        } else {
            MrType::Virtual { iova, rights }
        };
        Self::create(mana, pd, kind, Some(region))
    }

    fn page_list(&self) -> Result<(&DmaMemory, u32)> {
        self.object.page_list().ok_or(EINVAL)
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
                Self::create(mana, pd, MrType::Physical, None)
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
                Self::create(mana, pd, kind, None)
            }
            Source::Fast(max_pages @ 1..=fast_mr::MAX_PAGES) => {
                Self::create(mana, pd, MrType::Fast { max_pages }, None)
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
        self.object.try_destroy()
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
        let region = Mr::create(mana, pd, kind, None)?;
        let key = region.keys.remote;
        Ok((Self { _region: region }, key))
    }
}

pub(crate) struct Dm(FirmwareObject<DestroyDm>);

impl mr::DeviceMemoryOperations<Mana> for Dm {
    fn new(mana: &Mana, length: u64, alignment: u32, flags: u32) -> Result<Self> {
        let (_, object) = mana.gdma.create(&AllocateDm {
            length,
            alignment,
            flags,
        })?;
        Ok(Self(object))
    }
}
