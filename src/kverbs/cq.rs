// SPDX-License-Identifier: GPL-2.0

//! The CQs of kernel consumers, and the QPs that complete on them.

mod notify;
mod poll;
mod qp_index;

use super::{datapath::QpDatapath, flush::FlushList, shadow::CqRing};
use crate::{
    common::nic::Nic,
    rnic::{self, adapter::Adapter, cq::FirmwareCq},
};
use compat::code::EPROTO;
use gdma::{
    cursor::{DmaCursor, DmaFollower},
    doorbell::KernelDoorbells,
    memory::DmaMemory,
    region::DmaRegion,
    vector::AttachedCq,
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
    time::Delta,
};
use mana_hw::{
    command::queue::CreateCq,
    completion::{RingWatch, CQE_SIZE},
    id::{CqHandle, QueueGroup},
    moderation::Moderation,
    queues::Sides,
};
use notify::request;
use qp_index::{QpIndex, Reservation};
use rdma::{
    event::CqEvents,
    restrack::DriverAttrs,
    sync::{new_irq_save_lock, IrqSaveLock},
    timer::Timer,
    verbs::cq::InitAttr,
};

/// The least size of a CQ in ib_core's pool, unless `max_cqe` is smaller: `IB_MAX_SHARED_CQ_SZ`.
const POOLED_ENTRIES: u32 = 4096;

/// Lowers `max_cqe` to mana_ib's value, `max_qp_wr`, if firmware refuses a CQ of ib_core's pool.
///
/// Firmware reports no limit for a CQ, and NVMe and iSER have no other CQs than the pool's.
pub(crate) fn learn_max_cqe(nic: &mut Nic, adapter: &Adapter) -> Result {
    if !nic.limits.has_kernel_rc() || nic.limits.max_qp_wr >= POOLED_ENTRIES {
        return Ok(());
    }
    let doorbell = KernelDoorbells::new(&nic.gdma)?.page();
    let memory = DmaMemory::new(&nic.gdma, POOLED_ENTRIES * CQE_SIZE)?;
    let region = DmaRegion::from_dma_memory(&nic.gdma, &memory)?;
    match rnic::cq::create(nic, adapter, region, 0, doorbell) {
        Err(EPROTO) => {
            // A kernel CQ's ring is a power of two.
            nic.limits.max_cqe = 1 << nic.limits.max_qp_wr.max(1).ilog2();
            dev_info!(
                nic.gdma.parent(),
                "firmware refuses a CQ of {} entries: max_cqe is {}\n",
                POOLED_ENTRIES,
                nic.limits.max_cqe
            );
            Ok(())
        }
        created => created.map(drop),
    }
}

/// The CQ of a kernel consumer, between its create verb and its destroy verb.
pub(crate) struct KernelCq {
    // Fields drop in order. The id must leave the CQ table before firmware can reuse it.
    attached: AttachedCq,
    pub(crate) datapath: CqDatapath,
    object: FirmwareCq<DmaMemory>,
}

impl KernelCq {
    /// Creates a CQ whose ring has `size` bytes.
    pub(crate) fn new(nic: &Nic, adapter: &Adapter, attr: InitAttr, size: u32) -> Result<Self> {
        let vector = adapter.vector(attr.vector)?;
        let doorbells = KernelDoorbells::new(&nic.gdma)?;
        let memory = DmaMemory::new(&nic.gdma, size)?;
        let region = DmaRegion::from_dma_memory(&nic.gdma, &memory)?;
        let (object, id) = rnic::cq::create(nic, adapter, region, attr.vector, doorbells.page())?;
        let ring = CqRing::new(DmaCursor::new(memory)?, doorbells, id);
        let datapath = CqDatapath::new(ring, attr.events)?;
        let handler = KBox::new(datapath.clone(), GFP_KERNEL)?;
        Ok(Self {
            attached: nic.attach_cq::<CreateCq>(vector, id, Some(handler))?,
            datapath,
            object,
        })
    }

    pub(crate) fn handle(&self) -> CqHandle {
        self.object.destroy_command().cq
    }

    pub(crate) fn describe(&self, attrs: &mut DriverAttrs) -> Result {
        attrs.put(c"cq_id", self.attached.id().0)?;
        let consumed = self.datapath.0.state.with(|state| state.ring.consumed());
        attrs.put(c"consumed", consumed)
    }
}

struct CqState {
    ring: CqRing,
    /// The QPs that complete on this CQ, each under its send and its receive queue group.
    qps: QpIndex,
    moderation: Moderation,
    /// Whether moderation delays the arm doorbell. The timer runs meanwhile.
    is_arm_delayed: bool,
    /// Whether the consumer has yet to get `IB_EVENT_CQ_ERR` for an overrun.
    is_error_pending: bool,
    /// The value of `ring.consumed()` at which the flush list's current batch may be flushed.
    flush_after: u32,
}

#[pin_data]
struct CqInner {
    #[pin]
    state: IrqSaveLock<CqState>,
    #[pin]
    flush_list: FlushList,
    watch: RingWatch<DmaFollower>,
    /// The consumer's [request] for a completion event.
    request: Atomic<u32>,
    events: CqEvents,
}

impl CqInner {
    /// Returns whether a poll may find completions. It takes no lock.
    #[inline(always)]
    fn has_completions(&self) -> bool {
        !self.watch.is_empty() || self.flush_list.has_work()
    }
}

/// The part of a kernel CQ that its pollers, its interrupt and its QPs share.
#[derive(Clone)]
pub(crate) struct CqDatapath(Arc<Timer<CqInner>>);

impl CqDatapath {
    fn new(ring: CqRing, events: CqEvents) -> Result<Self> {
        let watch = ring.watch();
        let state = CqState {
            qps: QpIndex::new(ring.entries())?,
            ring,
            moderation: Moderation::default(),
            is_arm_delayed: false,
            is_error_pending: false,
            flush_after: 0,
        };
        let inner = pin_init!(CqInner {
            state <- new_irq_save_lock!(state),
            flush_list <- FlushList::new(),
            watch,
            request: Atomic::new(request::NONE),
            events,
        });
        Arc::pin_init(Timer::new(inner), GFP_KERNEL).map(Self)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Makes a later poll flush `qp`, and notifies the consumer. The caller holds the QP's lock.
    pub(super) fn schedule_flush(&self, qp: &QpDatapath) {
        if self.0.flush_list.schedule(qp) {
            self.0.start(Delta::ZERO);
        }
    }

    /// Undoes [`Self::schedule_flush`]. The caller holds the QP's lock.
    pub(super) fn cancel_flush(&self, qp: &QpDatapath) {
        self.0.flush_list.cancel(qp);
    }

    /// Lets `sides` of `qp` be flushed on this CQ.
    pub(super) fn add_qp(&self, qp: &Arc<QpDatapath>, sides: Sides) -> Result {
        self.0.flush_list.add(qp, sides)
    }

    /// Undoes [`Self::add_qp`], if that was done. The caller has a reference of its own to `qp`.
    pub(super) fn remove_qp(&self, qp: &QpDatapath) {
        // A poll may be flushing the QP.
        self.0.state.with(|_| self.0.flush_list.remove(qp));
    }

    /// Gives the CQEs of `groups` to `sides` of `qp`. No other QP has these queue ids.
    pub(super) fn map_ids(
        &self,
        groups: [QueueGroup; 2],
        qp: &Arc<QpDatapath>,
        sides: Sides,
    ) -> Result {
        let (send, receive) = (Reservation::new(GFP_KERNEL)?, Reservation::new(GFP_KERNEL)?);
        // An earlier QP with these ids may have left CQEs behind, if firmware did not reset it.
        self.discard_cqes(groups);
        self.0.state.with(|state| {
            state.qps.insert(groups[0], (qp.clone(), sides), send);
            state.qps.insert(groups[1], (qp.clone(), sides), receive);
        });
        Ok(())
    }

    /// Undoes [`Self::map_ids`], if that was done. The caller has a reference of its own to the QP.
    pub(super) fn unmap_ids(&self, groups: [QueueGroup; 2]) {
        self.0
            .state
            .with(|state| groups.map(|group| state.qps.remove(group)));
    }

    /// Removes the CQEs of `groups` from the ring.
    pub(super) fn discard_cqes(&self, groups: [QueueGroup; 2]) {
        self.0.state.with(|state| {
            let before = state.ring.consumed();
            state.ring.discard(groups);
            // Each remaining CQE has moved up by at most the number of CQEs that were removed.
            let removed = state.ring.consumed().wrapping_sub(before);
            state.flush_after = state.flush_after.wrapping_add(removed);
        });
    }
}
