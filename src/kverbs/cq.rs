// SPDX-License-Identifier: GPL-2.0

//! The CQs of kernel consumers: polling, arming and moderation.
//!
//! Work completions come from the device's ring, and from the [flush list](super::flush). A timer
//! takes the place of the device's interrupt for flushes, and while moderation delays the arm
//! doorbell.

use super::{datapath::QpDatapath, flush::FlushList, qp_index::QpIndex, wc::Slice};
use crate::{
    common::nic::Nic,
    rnic::{self, adapter::Adapter, cq::FirmwareCq},
};
use core::mem;
use gdma::{
    doorbell::KernelDoorbells,
    memory::DmaMemory,
    region::DmaRegion,
    vector::{AttachedCq, CqHandler},
};
use kernel::{
    prelude::*,
    rbtree::RBTreeNode,
    sync::{
        atomic::{Atomic, Full},
        Arc,
    },
    time::Delta,
};
use mana_hw::{
    command::queue::CreateCq,
    completion::{CompletionRing, RingWatch},
    id::{CqHandle, CqId, QueueGroup},
    moderation::Moderation,
    queues::{Polled, Sides},
    wakeup::Recheck,
};
use rdma::{
    datapath::wc::Completions,
    event::CqEvents,
    restrack::DriverAttrs,
    sync::{new_irq_save_lock, IrqSaveLock, Once},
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
        let consumed = self.datapath.0.state.with(|state| state.ring.consumed());
        attrs.put(c"consumed", consumed)
    }
}

/// The values of [`CqInner::request`].
mod request {
    /// The consumer waits for no event.
    pub(super) const NONE: u32 = 0;
    /// The device or the timer will raise the event.
    pub(super) const ARMED: u32 = 1;
    /// The consumer has been told to poll again. That poll arms the CQ.
    pub(super) const AFTER_POLL: u32 = 2;
}

struct CqState {
    ring: CompletionRing<DmaMemory>,
    doorbells: KernelDoorbells,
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

impl CqState {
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
    state: IrqSaveLock<CqState>,
    #[pin]
    flush_list: FlushList,
    watch: RingWatch<DmaMemory>,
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

    /// Calls the completion handler, if the consumer waits for that.
    fn notify(&self) {
        // The exchange comes before the handler, which may make the consumer arm again.
        if self.request.xchg(request::NONE, Full) != request::NONE {
            self.events.completion();
        }
    }

    /// Calls the handler of an armed CQ that has completions. Rings the arm doorbell of an empty one.
    ///
    /// It does neither while moderation delays the doorbell, unless the delay `has_expired`.
    fn notify_or_arm(&self, has_expired: bool) {
        let (has_completions, has_error) = self.state.with(|state| {
            state.is_arm_delayed &= !has_expired;
            let has_completions = self.has_completions();
            if state.is_arm_delayed {
                return (false, false);
            }
            if !has_completions && self.request.read_once() != request::NONE {
                state.ring.arm(&state.doorbells);
            }
            (has_completions, mem::take(&mut state.is_error_pending))
        });
        if has_error {
            self.events.error();
        }
        if has_completions {
            self.notify();
        }
    }
}

impl TimerHandler for CqInner {
    fn expire(&self) {
        self.notify_or_arm(true);
    }
}

/// The part of a kernel CQ that its pollers, its interrupt and its QPs share.
#[derive(Clone)]
pub(crate) struct CqDatapath(Arc<Timer<CqInner>>);

impl CqHandler for CqDatapath {
    fn interrupt(&mut self) {
        self.0.notify();
    }

    /// Makes up for a completion event that the device may have replaced with a throttle event.
    fn check_lost_event(&mut self, _throttled: bool) -> Recheck {
        self.0.notify_or_arm(false);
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
        let ring = CompletionRing::new(memory, id);
        let watch = ring.watch();
        let state = CqState {
            qps: QpIndex::new(ring.entries())?,
            ring,
            doorbells,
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

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut Completions<'_>) {
        if !self.0.has_completions() && self.0.request.read_once() != request::AFTER_POLL {
            return;
        }
        // Interrupts come on between two slices.
        let mut first = None;
        while self.poll_slice(out, &mut first) {}
    }

    /// Returns whether the poll needs another slice. `first` is for the slices of one poll.
    #[inline(always)]
    fn poll_slice(&self, out: &mut Completions<'_>, first: &mut Option<u32>) -> bool {
        self.0.state.with(
            #[inline(always)]
            |state| {
                let room = out.room();
                let is_drained = self.drain(state, &mut Slice::new(out));
                state.ring.update_consumer_index(&state.doorbells);
                state.moderation.polled(room.wrapping_sub(out.room()));
                if self.0.request.read_once() == request::AFTER_POLL {
                    self.request_event(state);
                }
                // A faulty device could keep the ring full of CQEs that complete nothing.
                let consumed = state.ring.consumed();
                !is_drained
                    && out.room() != 0
                    && consumed.wrapping_sub(*first.get_or_insert(consumed)) < state.ring.entries()
            },
        )
    }

    /// Returns whether it has taken all that the ring and the flush list have.
    #[inline(always)]
    fn drain(&self, state: &mut CqState, slice: &mut Slice<'_, '_>) -> bool {
        while slice.has_room() {
            if self.0.flush_list.has_work() && !self.flush(state, slice) {
                break;
            }
            let polled = match state.ring.peek() {
                None => Polled::Empty,
                Some(cqe) => match state.qps.get(cqe.group()) {
                    Some((qp, sides)) => qp.poll(&mut state.ring, cqe, *sides, slice),
                    None => {
                        state.ring.advance();
                        Polled::OtherQp
                    }
                },
            };
            match polled {
                Polled::Empty if state.ring.is_overrun() => self.recover_from_overrun(state),
                Polled::Empty if !self.0.flush_list.has_work() => return true,
                Polled::Paused => break,
                _ => {}
            }
            if !slice.step() {
                break;
            }
        }
        false
    }

    /// Flushes the QPs whose earlier CQEs have all been polled. Returns whether `slice` has room left.
    #[cold]
    fn flush(&self, state: &mut CqState, slice: &mut Slice<'_, '_>) -> bool {
        while let Some((qp, sides)) = self.0.flush_list.next(|is_new| state.may_flush(is_new)) {
            if !(qp.flush(self, sides, slice) && slice.has_room() && slice.step()) {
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
        state.qps.iter().for_each(|(qp, _)| qp.report_fault());
        state.is_error_pending = true;
        self.0.start(Delta::ZERO);
    }

    /// Requests a completion event. With `report_missed`, it returns whether the CQ holds completions.
    ///
    /// The consumer then polls those at once. An arm doorbell
    /// before that poll would raise an interrupt for nothing.
    #[inline(always)]
    pub(crate) fn arm(&self, report_missed: bool) -> bool {
        if report_missed && self.0.has_completions() {
            self.0.request.write_once(request::AFTER_POLL);
            return true;
        }
        // The doorbell has the consumer index, so a CQE that comes before it raises the event too.
        self.0.state.with(
            #[inline(always)]
            |state| self.request_event(state),
        );
        false
    }

    #[inline(always)]
    fn request_event(&self, state: &mut CqState) {
        self.0.request.write_once(request::ARMED);
        if self.0.flush_list.has_work() {
            self.0.start(Delta::ZERO);
        } else if !state.is_arm_delayed {
            match state.moderation.hold() {
                Some(period_us) => self.delay_arm(state, period_us),
                None => state.ring.arm(&state.doorbells),
            }
        }
    }

    #[inline(never)]
    fn delay_arm(&self, state: &mut CqState, period_us: u16) {
        state.is_arm_delayed = true;
        self.0.start(Delta::from_micros(period_us.into()));
        // That may have replaced the expiry time of a flush that was just scheduled.
        if self.0.flush_list.has_work() {
            self.0.start(Delta::ZERO);
        }
    }

    pub(crate) fn moderate(&self, count: u16, period_us: u16) {
        self.0.state.with(|state| {
            state.moderation = Moderation::new(count, period_us);
            if state.is_arm_delayed {
                self.0.start(Delta::ZERO);
            }
        });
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
        let nodes = groups.map(|group| RBTreeNode::new(group, (qp.clone(), sides), GFP_KERNEL));
        let [send, receive] = nodes;
        let (send, receive) = (send?, receive?);
        // An earlier QP with these ids may have left CQEs behind, if firmware did not reset it.
        self.discard_cqes(groups);
        self.0.state.with(|state| {
            state.qps.insert(groups[0], send);
            state.qps.insert(groups[1], receive);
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
            state.ring.discard(&state.doorbells, groups);
            // Each remaining CQE has moved up by at most the number of CQEs that were removed.
            let removed = state.ring.consumed().wrapping_sub(before);
            state.flush_after = state.flush_after.wrapping_add(removed);
        });
    }
}
