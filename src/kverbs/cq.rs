// SPDX-License-Identifier: GPL-2.0

//! The CQs of kernel consumers: polling, arming and moderation.
//!
//! Work completions come from the device's ring, and from the [flush list](super::flush). A timer
//! takes the place of the device's interrupt for flushes, and while moderation delays the arm
//! doorbell.

use super::{
    datapath::QpDatapath,
    flush::{CqUser, FlushList},
};
use crate::{
    common::nic::Nic,
    rnic::{self, adapter::Adapter, cq::FirmwareCq},
};
use compat::sync::{new_spinlock_irq, SpinLockIrq, SpinLockIrqGuard};
use core::mem;
use gdma::{
    doorbell::KernelDoorbells,
    memory::DmaMemory,
    region::DmaRegion,
    vector::{AttachedCq, CqHandler},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::Arc,
    time::Delta,
};
use mana_hw::{
    command::queue::CreateCq,
    completion::CompletionRing,
    id::{CqHandle, CqId, QueueGroup},
    moderation::Moderation,
    queues::Sides,
    wakeup::Recheck,
};
use rdma::{
    datapath::wc::Completions,
    event::CqEvents,
    restrack::DriverAttrs,
    timer::{Timer, TimerHandler},
    verbs::cq::InitAttr,
};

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
        let datapath = CqDatapath::new(memory, id, doorbells, attr.events)?;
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
        let consumed = self.datapath.0.state.lock().ring.consumed();
        attrs.put(c"consumed", consumed)
    }
}

struct CqState {
    ring: CompletionRing<DmaMemory>,
    doorbells: KernelDoorbells,
    /// The QPs that complete on this CQ, each under its send and its receive queue group.
    qps: RBTree<QueueGroup, CqUser>,
    moderation: Moderation,
    /// Whether the consumer waits for a completion event.
    armed: bool,
    /// Whether moderation delays the arm doorbell. The timer runs meanwhile.
    is_arm_delayed: bool,
    /// Whether the consumer has yet to get `IB_EVENT_CQ_ERR` for an overrun.
    is_error_pending: bool,
    /// The value of `ring.consumed()` at which the flush list's current batch may be flushed.
    flush_after: u32,
}

impl CqState {
    /// Returns whether the ring has anything for a poll to do.
    #[inline]
    fn has_entries(&mut self) -> bool {
        self.ring.peek().is_some() || self.ring.is_overrun()
    }

    /// Returns whether the CQEs that precede the flush list's current batch have been polled.
    fn may_flush(&mut self, is_new_batch: bool) -> bool {
        if is_new_batch {
            self.flush_after = self.ring.consumed().wrapping_add(self.ring.waiting());
        }
        let is_ahead = self.flush_after.wrapping_sub(self.ring.consumed()) as i32 > 0;
        !is_ahead || self.ring.peek().is_none()
    }
}

#[pin_data]
struct CqInner {
    #[pin]
    state: SpinLockIrq<CqState>,
    #[pin]
    flush_list: FlushList,
    events: CqEvents,
}

impl CqInner {
    /// Calls the handler of an armed CQ that has completions. Rings the arm doorbell of an empty one.
    fn notify_or_arm(&self, mut guard: SpinLockIrqGuard<'_, CqState>) {
        let state = &mut *guard;
        let has_completions = self.flush_list.has_work() || state.has_entries();
        let notify = has_completions && mem::take(&mut state.armed);
        if state.armed {
            state.ring.arm(&state.doorbells);
        }
        let is_error_pending = mem::take(&mut state.is_error_pending);
        drop(guard);

        if is_error_pending {
            self.events.error();
        }
        if notify {
            self.events.completion();
        }
    }
}

impl TimerHandler for CqInner {
    fn expire(&self) {
        let mut state = self.state.lock();
        state.is_arm_delayed = false;
        self.notify_or_arm(state);
    }
}

/// The part of a kernel CQ that its pollers, its interrupt and its QPs share.
#[derive(Clone)]
pub(crate) struct CqDatapath(Arc<Timer<CqInner>>);

impl CqHandler for CqDatapath {
    fn interrupt(&mut self) {
        // The timer may have raised the event already.
        let notify = mem::take(&mut self.0.state.lock().armed);
        if notify {
            self.0.events.completion();
        }
    }

    /// Makes up for a completion event that the device may have replaced with a throttle event.
    fn check_lost_event(&mut self, _throttled: bool) -> Recheck {
        let state = self.0.state.lock();
        if !state.is_arm_delayed {
            self.0.notify_or_arm(state);
        }
        Recheck::Never
    }
}

impl CqDatapath {
    fn new(
        memory: DmaMemory,
        id: CqId,
        doorbells: KernelDoorbells,
        events: CqEvents,
    ) -> Result<Self> {
        let state = CqState {
            ring: CompletionRing::new(memory, id),
            doorbells,
            qps: RBTree::new(),
            moderation: Moderation::default(),
            armed: false,
            is_arm_delayed: false,
            is_error_pending: false,
            flush_after: 0,
        };
        let inner = pin_init!(CqInner {
            state <- new_spinlock_irq!(state),
            flush_list <- FlushList::new(),
            events,
        });
        Arc::pin_init(Timer::new(inner), GFP_KERNEL).map(Self)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn poll(&self, out: &mut Completions<'_>) {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        let room = out.room();
        // A faulty device could keep the ring full of CQEs that complete nothing.
        let mut budget = state.ring.entries();
        while out.room() != 0 && budget != 0 {
            if self.0.flush_list.has_work() && !self.flush(state, out) {
                break;
            }
            let Some(cqe) = state.ring.peek() else {
                if state.ring.is_overrun() {
                    self.recover_from_overrun(state);
                }
                break;
            };
            if let Some((qp, sides)) = state.qps.get(&cqe.group()) {
                qp.poll(&mut state.ring, cqe, *sides, &mut budget, out);
            } else {
                state.ring.advance();
                budget -= 1;
            }
        }
        state.ring.update_consumer_index(&state.doorbells);
        state.moderation.polled(room.wrapping_sub(out.room()));
    }

    /// Flushes the QPs whose earlier CQEs have all been polled. Returns whether `out` has room left.
    #[cold]
    fn flush(&self, state: &mut CqState, out: &mut Completions<'_>) -> bool {
        while let Some((qp, sides)) = self.0.flush_list.next(|is_new| state.may_flush(is_new)) {
            if !qp.flush(self, sides, out) || out.room() == 0 {
                return false;
            }
        }
        true
    }

    /// Fails each QP of an overrun CQ, because any of them may have lost a CQE.
    ///
    /// The CQ itself goes on to serve new QPs. ib_core keeps a pooled CQ for as long as the device.
    #[cold]
    fn recover_from_overrun(&self, state: &mut CqState) {
        state.ring.skip_to_producer(&state.doorbells);
        state.qps.values().for_each(|(qp, _)| qp.report_fault());
        state.is_error_pending = true;
        self.0.start(Delta::ZERO);
    }

    /// Requests a completion event. Returns whether the CQ holds completions already.
    pub(crate) fn arm(&self) -> bool {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        state.armed = true;
        let has_flushes = self.0.flush_list.has_work();
        if has_flushes {
            self.0.start(Delta::ZERO);
        } else if !state.is_arm_delayed {
            match state.moderation.hold() {
                Some(period_us) => {
                    state.is_arm_delayed = true;
                    self.0.start(Delta::from_micros(period_us.into()));
                    // That may have replaced the expiry time of a flush that was just scheduled.
                    if self.0.flush_list.has_work() {
                        self.0.start(Delta::ZERO);
                    }
                }
                None => state.ring.arm(&state.doorbells),
            }
        }
        has_flushes || state.has_entries()
    }

    pub(crate) fn moderate(&self, count: u16, period_us: u16) {
        let mut state = self.0.state.lock();
        state.moderation = Moderation::new(count, period_us);
        if state.is_arm_delayed {
            self.0.start(Delta::ZERO);
        }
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
        let _state = self.0.state.lock();
        self.0.flush_list.remove(qp);
    }

    /// Gives the CQEs of `groups` to `sides` of `qp`. No other QP has these queue ids.
    pub(super) fn map_ids(
        &self,
        groups: [QueueGroup; 2],
        qp: &Arc<QpDatapath>,
        sides: Sides,
    ) -> Result {
        let nodes = groups.map(|group| RBTreeNode::new(group, (qp.clone(), sides), GFP_KERNEL));
        let [send, receive] = nodes;
        let (send, receive) = (send?, receive?);
        // An earlier QP with these ids may have left CQEs behind, if firmware did not reset it.
        self.discard_cqes(groups);
        let mut state = self.0.state.lock();
        state.qps.insert(send);
        state.qps.insert(receive);
        Ok(())
    }

    /// Undoes [`Self::map_ids`], if that was done. The caller has a reference of its own to the QP.
    pub(super) fn unmap_ids(&self, groups: [QueueGroup; 2]) {
        let mut state = self.0.state.lock();
        for group in &groups {
            state.qps.remove(group);
        }
    }

    /// Removes the CQEs of `groups` from the ring.
    pub(super) fn discard_cqes(&self, groups: [QueueGroup; 2]) {
        let state = &mut *self.0.state.lock();
        let before = state.ring.consumed();
        state.ring.discard(&state.doorbells, groups);
        // Each remaining CQE has moved up by at most the number of CQEs that were removed.
        let removed = state.ring.consumed().wrapping_sub(before);
        state.flush_after = state.flush_after.wrapping_add(removed);
    }
}
