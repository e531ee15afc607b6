// SPDX-License-Identifier: GPL-2.0

//! Polling and arming the kernel's completion queues.
//!
//! Completions come from two places: the device's ring, and the backlog of failed QPs whose
//! requests the driver must flush. The timer stands in for the device's interrupt for the second,
//! and while moderation holds the arm doorbell back.

use crate::qp::Queues;
use core::mem;
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory, vector::CqHandler};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_spinlock_irq, Arc, SpinLockIrq, SpinLockIrqGuard,
    },
    time::Delta,
};
use mana_hw::{
    completion::CompletionRing,
    id::{CqId, QueueGroup},
    moderation::Moderation,
    queues::Sides,
    wakeup::Recheck,
};
use rdma::{
    datapath::wc::Completions,
    event::CqEvents,
    timer::{Timer, TimerHandler},
};

struct State {
    ring: CompletionRing<DmaMemory>,
    doorbells: KernelDoorbells,
    /// The QPs that complete here, under both of their names.
    qps: RBTree<QueueGroup, (Arc<Queues>, Sides)>,
    moderation: Moderation,
    /// Whether the consumer waits for an event.
    armed: bool,
    /// Whether the timer runs in place of the arm doorbell.
    holding: bool,
    /// Whether the consumer has yet to hear of an overrun.
    owes_error: bool,
    /// The value of `ring.consumed()` at which the backlog's `draining` QPs can be flushed.
    horizon: u32,
}

impl State {
    /// Whether a poll has anything to do in the ring.
    #[inline]
    fn has_entries(&mut self) -> bool {
        self.ring.peek().is_some() || self.ring.is_overrun()
    }
}

type QpList = RBTree<usize, (Arc<Queues>, Sides)>;

/// Each QP has one node, which moves between the trees, so that failing allocates nothing.
///
/// What the device completed before a QP failed comes before its flush. So a QP waits until the
/// entries that were in the ring after its failure have been polled.
#[derive(Default)]
struct Backlog {
    idle: QpList,
    /// Failed since the horizon was set.
    due: QpList,
    /// Failed before the horizon was set.
    draining: QpList,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.due.is_empty() && self.draining.is_empty()
    }
}

#[pin_data]
struct Shared {
    #[pin]
    state: SpinLockIrq<State>,
    /// The innermost lock, so that a QP can join the backlog of any CQ from anywhere.
    #[pin]
    backlog: SpinLockIrq<Backlog>,
    /// Whether any QP is due or draining. It changes under `backlog`.
    has_backlog: AtomicFlag,
    events: CqEvents,
}

impl Shared {
    /// Calls the consumer's handlers if it waits for something that is there, and else arms.
    fn notify(&self, mut guard: SpinLockIrqGuard<'_, State>) {
        let state = &mut *guard;
        let waiting = self.has_backlog.load(Relaxed) || state.has_entries();
        let notify = waiting && mem::take(&mut state.armed);
        if state.armed {
            state.ring.arm(&state.doorbells);
        }
        let broken = mem::take(&mut state.owes_error);
        drop(guard);

        if broken {
            self.events.error();
        }
        if notify {
            self.events.completion();
        }
    }
}

impl TimerHandler for Shared {
    fn expire(&self) {
        let mut state = self.state.lock();
        state.holding = false;
        self.notify(state);
    }
}

#[derive(Clone)]
pub(crate) struct KernelCq(Arc<Timer<Shared>>);

impl CqHandler for KernelCq {
    fn interrupt(&mut self) {
        // The timer may have answered the consumer's request already.
        let notify = mem::take(&mut self.0.state.lock().armed);
        if notify {
            self.0.events.completion();
        }
    }

    /// Makes up for an event that the device may have replaced with a throttle event.
    fn sweep(&mut self, _throttled: bool) -> Recheck {
        let state = self.0.state.lock();
        if !state.holding {
            self.0.notify(state);
        }
        Recheck::Never
    }
}

impl KernelCq {
    pub(super) fn new(
        memory: DmaMemory,
        id: CqId,
        doorbells: KernelDoorbells,
        events: CqEvents,
    ) -> Result<Self> {
        let state = State {
            ring: CompletionRing::new(memory, id),
            doorbells,
            qps: RBTree::new(),
            moderation: Moderation::default(),
            armed: false,
            holding: false,
            owes_error: false,
            horizon: 0,
        };
        let shared = pin_init!(Shared {
            state <- new_spinlock_irq!(state),
            backlog <- new_spinlock_irq!(Backlog::default()),
            has_backlog: AtomicFlag::new(false),
            events,
        });
        Arc::pin_init(Timer::new(shared), GFP_KERNEL).map(Self)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(super) fn poll(&self, out: &mut Completions<'_>) {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        let room = out.room();
        // A faulty device could keep the ring full of entries that complete nothing.
        let mut budget = state.ring.entries();
        while out.room() != 0 && budget != 0 {
            if self.0.has_backlog.load(Relaxed) && !self.flush(state, out) {
                break;
            }
            let Some(cqe) = state.ring.peek() else {
                if state.ring.is_overrun() {
                    self.fail_all(state);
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
        state.ring.keep_pace(&state.doorbells);
        state.moderation.polled(room.wrapping_sub(out.room()));
    }

    /// Flushes the QPs whose earlier entries have all been polled. Returns whether room is left.
    #[cold]
    fn flush(&self, state: &mut State, out: &mut Completions<'_>) -> bool {
        loop {
            let mut guard = self.0.backlog.lock();
            let backlog = &mut *guard;
            if backlog.draining.is_empty() {
                mem::swap(&mut backlog.due, &mut backlog.draining);
                state.horizon = state.ring.consumed().wrapping_add(state.ring.waiting());
            }
            let is_ahead = state.horizon.wrapping_sub(state.ring.consumed()) as i32 > 0;
            let is_held_up = is_ahead && state.ring.peek().is_some();
            let next = backlog.draining.values().next().filter(|_| !is_held_up);
            let Some((qp, sides)) = next.cloned() else {
                return true;
            };
            drop(guard);
            if !qp.flush(self, sides, out) || out.room() == 0 {
                return false;
            }
        }
    }

    /// Ends an overrun. Any QP may have lost a completion, but the CQ can serve new ones: ib_core
    /// keeps a pooled CQ for as long as the device.
    #[cold]
    fn fail_all(&self, state: &mut State) {
        state.ring.skip_to_producer(&state.doorbells);
        state.qps.values().for_each(|(qp, _)| qp.fault());
        state.owes_error = true;
        self.0.start(Delta::ZERO);
    }

    pub(super) fn arm(&self) -> bool {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        state.armed = true;
        let has_backlog = self.0.has_backlog.load(Relaxed);
        if has_backlog {
            self.0.start(Delta::ZERO);
        } else if !state.holding {
            match state.moderation.hold() {
                Some(period_us) => {
                    state.holding = true;
                    self.0.start(Delta::from_micros(period_us.into()));
                    // A QP that just fell due must not wait for the period.
                    if self.0.has_backlog.load(Relaxed) {
                        self.0.start(Delta::ZERO);
                    }
                }
                None => state.ring.arm(&state.doorbells),
            }
        }
        has_backlog || state.has_entries()
    }

    pub(super) fn moderate(&self, count: u16, period_us: u16) {
        let mut state = self.0.state.lock();
        state.moderation = Moderation::new(count, period_us);
        if state.holding {
            self.0.start(Delta::ZERO);
        }
    }

    pub(super) fn consumed(&self) -> u32 {
        self.0.state.lock().ring.consumed()
    }

    /// Makes `qp` due for flushing. The caller holds that QP's lock.
    pub(crate) fn join_backlog(&self, qp: &Queues) {
        let mut backlog = self.0.backlog.lock();
        if let Some(node) = backlog.idle.remove_node(&qp.key()) {
            backlog.due.insert(node);
            self.0.has_backlog.store(true, Relaxed);
            self.0.start(Delta::ZERO);
        }
    }

    /// Undoes [`Self::join_backlog`], under the same lock.
    pub(crate) fn leave_backlog(&self, qp: &Queues) {
        let (backlog, key) = (&mut *self.0.backlog.lock(), qp.key());
        let node = backlog.draining.remove_node(&key);
        if let Some(node) = node.or_else(|| backlog.due.remove_node(&key)) {
            backlog.idle.insert(node);
            self.0.has_backlog.store(!backlog.is_empty(), Relaxed);
        }
    }

    /// Lets `sides` of `qp` be flushed here.
    pub(crate) fn attach(&self, qp: &Arc<Queues>, sides: Sides) -> Result {
        let node = RBTreeNode::new(qp.key(), (qp.clone(), sides), GFP_KERNEL)?;
        self.0.backlog.lock().idle.insert(node);
        Ok(())
    }

    /// Undoes [`Self::attach`], if that was done. The caller has a reference of its own to `qp`.
    pub(crate) fn detach(&self, qp: &Queues) {
        // A poll may be flushing the QP.
        let _state = self.0.state.lock();
        let backlog = &mut *self.0.backlog.lock();
        for list in [&mut backlog.idle, &mut backlog.due, &mut backlog.draining] {
            list.remove(&qp.key());
        }
        self.0.has_backlog.store(!backlog.is_empty(), Relaxed);
    }

    /// Gives the entries of `groups`, which no other QP has, to `sides` of `qp`.
    pub(crate) fn route(&self, groups: [QueueGroup; 2], qp: &Arc<Queues>, sides: Sides) -> Result {
        let nodes = groups.map(|group| RBTreeNode::new(group, (qp.clone(), sides), GFP_KERNEL));
        let [send, receive] = nodes;
        let (send, receive) = (send?, receive?);
        // An earlier QP with these ids may have left entries, if it could not be reset.
        self.discard(groups);
        let mut state = self.0.state.lock();
        state.qps.insert(send);
        state.qps.insert(receive);
        Ok(())
    }

    /// Undoes [`Self::route`], if that was done. The caller has a reference of its own to the QP.
    pub(crate) fn unroute(&self, groups: [QueueGroup; 2]) {
        let mut state = self.0.state.lock();
        for group in &groups {
            state.qps.remove(group);
        }
    }

    /// Drops the entries of `groups` that are in the ring.
    pub(crate) fn discard(&self, groups: [QueueGroup; 2]) {
        let state = &mut *self.0.state.lock();
        let before = state.ring.consumed();
        state.ring.discard(&state.doorbells, groups);
        // The entries that are left have moved up by as many places, at most.
        let gap = state.ring.consumed().wrapping_sub(before);
        state.horizon = state.horizon.wrapping_add(gap);
    }
}
