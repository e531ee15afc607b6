// SPDX-License-Identifier: GPL-2.0

//! Polling and arming the kernel's completion queues.
//!
//! Completions come from two places: the device's ring, and the backlog of failed QPs whose
//! requests the driver must flush. The timer stands in for the device's interrupt for the second,
//! and while moderation holds the arm doorbell back.

use crate::qp::Queues;
use core::mem;
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
    time::Delta,
};
use mana_hw::{
    completion::CompletionRing,
    id::{CqId, QueueGroup},
    moderation::Moderation,
    queues::Sides,
};
use rdma::{
    alarm::{Alarm, Sleeper},
    event::CqEvents,
    wc::Completions,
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
    overrun_reported: bool,
}

/// Each QP has one node, which moves between the trees, so that failing allocates nothing.
#[derive(Default)]
struct Backlog {
    idle: RBTree<QueueGroup, ()>,
    due: RBTree<QueueGroup, ()>,
}

#[pin_data]
struct Shared {
    #[pin]
    state: SpinLockIrq<State>,
    /// The innermost lock, so that a QP can join the backlog of any CQ from anywhere.
    #[pin]
    backlog: SpinLockIrq<Backlog>,
    /// Whether any QP is due. It changes under `backlog`.
    has_backlog: AtomicFlag,
    events: CqEvents,
}

impl Sleeper for Shared {
    fn wake(&self) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.holding = false;
        let waiting = self.has_backlog.load(Relaxed) || state.ring.peek().is_some();
        let notify = waiting && mem::take(&mut state.armed);
        if state.armed {
            state.ring.arm(&state.doorbells);
        }
        let broken = state.ring.is_overrun() && !mem::replace(&mut state.overrun_reported, true);
        drop(guard);

        if broken {
            self.events.error();
        }
        if notify {
            self.events.completion();
        }
    }
}

#[derive(Clone)]
pub(crate) struct KernelCq(Arc<Alarm<Shared>>);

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
            overrun_reported: false,
        };
        let shared = pin_init!(Shared {
            state <- new_spinlock_irq!(state),
            backlog <- new_spinlock_irq!(Backlog::default()),
            has_backlog: AtomicFlag::new(false),
            events,
        });
        Arc::pin_init(Alarm::new(shared), GFP_KERNEL).map(Self)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Handles the device's event.
    pub(super) fn interrupt(&self) {
        // The timer may have answered the consumer's request already.
        let notify = mem::take(&mut self.0.state.lock().armed);
        if notify {
            self.0.events.completion();
        }
    }

    #[inline]
    pub(super) fn poll(&self, out: &mut Completions<'_>) {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        let room = out.room();
        // A faulty device could keep the ring full of entries that complete nothing.
        let mut budget = state.ring.entries();
        while out.room() != 0 && budget != 0 {
            let Some(cqe) = state.ring.peek() else {
                if self.0.has_backlog.load(Relaxed) || state.ring.is_overrun() {
                    self.flush(state, out);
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

    #[cold]
    fn flush(&self, state: &mut State, out: &mut Completions<'_>) {
        if state.ring.is_overrun() && !state.overrun_reported {
            self.0.set(Delta::ZERO);
        }
        loop {
            let due = self.0.backlog.lock().due.keys().next().copied();
            // What the device completed before a QP failed comes first, so the ring must be
            // seen empty after the QP is seen due.
            match due.and_then(|name| state.qps.get(&name)) {
                Some((qp, sides)) if state.ring.peek().is_none() && qp.flush(self, *sides, out) => {
                }
                _ => return,
            }
        }
    }

    pub(super) fn arm(&self) -> bool {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        state.armed = true;
        let has_backlog = self.0.has_backlog.load(Relaxed);
        if has_backlog {
            self.0.set(Delta::ZERO);
        } else if !state.holding {
            match state.moderation.hold() {
                Some(period_us) => {
                    state.holding = true;
                    self.0.set(Delta::from_micros(period_us.into()));
                    // A QP that just fell due must not wait for the period.
                    if self.0.has_backlog.load(Relaxed) {
                        self.0.set(Delta::ZERO);
                    }
                }
                None => state.ring.arm(&state.doorbells),
            }
        }
        has_backlog || state.ring.peek().is_some()
    }

    pub(super) fn moderate(&self, count: u16, period_us: u16) {
        let mut state = self.0.state.lock();
        state.moderation = Moderation::new(count, period_us);
        if state.holding {
            self.0.set(Delta::ZERO);
        }
    }

    pub(super) fn consumed(&self) -> u32 {
        self.0.state.lock().ring.consumed()
    }

    /// Makes the QP called `name` due for flushing. The caller holds that QP's lock.
    pub(crate) fn join_backlog(&self, name: QueueGroup) {
        let mut backlog = self.0.backlog.lock();
        if let Some(node) = backlog.idle.remove_node(&name) {
            backlog.due.insert(node);
            self.0.has_backlog.store(true, Relaxed);
            self.0.set(Delta::ZERO);
        }
    }

    /// Undoes [`Self::join_backlog`], under the same lock.
    pub(crate) fn leave_backlog(&self, name: QueueGroup) {
        let mut backlog = self.0.backlog.lock();
        if let Some(node) = backlog.due.remove_node(&name) {
            backlog.idle.insert(node);
            self.0.has_backlog.store(!backlog.due.is_empty(), Relaxed);
        }
    }

    /// Starts to complete `sides` of `qp`, whose names no other QP has.
    pub(crate) fn attach(&self, qp: &Arc<Queues>, sides: Sides) -> Result {
        let [send, receive] = qp
            .groups
            .map(|name| RBTreeNode::new(name, (qp.clone(), sides), GFP_KERNEL));
        let (send, receive, idle) = (send?, receive?, RBTreeNode::new(qp.name(), (), GFP_KERNEL)?);
        // An earlier QP with these names may have left entries, if it could not be reset.
        self.discard(qp);
        let mut state = self.0.state.lock();
        state.qps.insert(send);
        state.qps.insert(receive);
        self.0.backlog.lock().idle.insert(idle);
        Ok(())
    }

    /// Drops the entries of `qp` that are in the ring.
    pub(crate) fn discard(&self, qp: &Queues) {
        let state = &mut *self.0.state.lock();
        state.ring.discard(&state.doorbells, qp.groups);
    }

    /// Undoes [`Self::attach`], if that was done. The caller has a reference of its own to `qp`.
    pub(crate) fn detach(&self, qp: &Queues) {
        let mut state = self.0.state.lock();
        for name in &qp.groups {
            state.qps.remove(name);
        }
        let mut backlog = self.0.backlog.lock();
        backlog.idle.remove(&qp.name());
        backlog.due.remove(&qp.name());
        self.0.has_backlog.store(!backlog.due.is_empty(), Relaxed);
    }
}
