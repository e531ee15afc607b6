// SPDX-License-Identifier: GPL-2.0

//! The rings of a program, and the receive work queues that are nothing more than one.

use crate::device::{Mana, Role};
use gdma::region::DmaRegion;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use mana_hw::abi::WqRequest;
use rdma::{device::Device, uverbs::udata::User, uverbs::umem::Umem, verbs::mr::Access, verbs::wq};

pub(crate) fn pin_ring(device: &Device<Mana>, address: u64, size: u32) -> Result<Umem> {
    device.pin(address, size.into(), Access::LOCAL_WRITE)
}

/// Describes a ring to firmware. It is taken only on success.
pub(crate) fn describe(mana: &Mana, umem: &mut Option<Umem>) -> Result<DmaRegion<Umem>> {
    // A ring starts at the start of a page.
    DmaRegion::from_umem(&mana.gdma, umem, mana.limits.page_size_cap, 0)
}

/// Pins a ring of the calling program, and describes it to firmware.
pub(crate) fn user_ring(device: &Device<Mana>, address: u64, size: u32) -> Result<DmaRegion<Umem>> {
    describe(device, &mut Some(pin_ring(device, address, size)?))
}

enum Stock {
    Described(DmaRegion<Umem>),
    /// Back from a QP, which used its region up.
    Pinned(Umem),
    /// With a QP, or lost with one.
    Gone,
}

/// A ring of the Ethernet device. Firmware makes no queue of it until a QP borrows it.
#[derive(Clone)]
pub(crate) struct IdleRing {
    stock: Arc<Mutex<Stock>>,
    pub(crate) size: u32,
}

impl IdleRing {
    pub(crate) fn new(region: DmaRegion<Umem>, size: u32) -> Result<Self> {
        let stock = Stock::Described(region);
        Ok(Self {
            stock: Arc::pin_init(new_mutex!(stock), GFP_KERNEL)?,
            size,
        })
    }

    /// Lends the ring out. It serves one queue at a time.
    pub(crate) fn borrow(&self, mana: &Mana) -> Result<Loan> {
        let stock = core::mem::replace(&mut *self.stock.lock(), Stock::Gone);
        let region = match stock {
            Stock::Described(region) => region,
            Stock::Pinned(umem) => {
                let mut umem = Some(umem);
                describe(mana, &mut umem).inspect_err(|_| {
                    *self.stock.lock() = umem.map_or(Stock::Gone, Stock::Pinned);
                })?
            }
            Stock::Gone => return Err(EINVAL),
        };
        Ok(Loan {
            ring: self.clone(),
            region: Some(region),
        })
    }
}

/// The use of an [`IdleRing`]. A region that was not consumed goes back when this is dropped.
pub(crate) struct Loan {
    pub(crate) ring: IdleRing,
    pub(crate) region: Option<DmaRegion<Umem>>,
}

impl Loan {
    /// Gives the memory back, once the queue that consumed the region is destroyed.
    pub(crate) fn repay(&self, umem: Umem) {
        *self.ring.stock.lock() = Stock::Pinned(umem);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            *self.ring.stock.lock() = Stock::Described(region);
        }
    }
}

pub(crate) struct Wq(pub(crate) IdleRing);

impl wq::Operations<Mana> for Wq {
    fn new(user: User<'_, Mana>, max_wr: u32, max_sge: u32) -> Result<impl PinInit<Self>> {
        let mana = user.device;
        if mana.role() != Role::Ethernet {
            return Err(EOPNOTSUPP);
        }
        let request: WqRequest = user.udata.read(size_of::<WqRequest>())?;
        if max_wr > mana.limits.max_qp_wr || max_sge > mana.limits.max_recv_sge {
            return Err(EINVAL);
        }
        let ring = IdleRing::new(
            user_ring(mana, request.address, request.size)?,
            request.size,
        )?;
        user.udata.respond(&())?;
        Ok(Self(ring))
    }
}
