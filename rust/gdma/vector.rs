// SPDX-License-Identifier: GPL-2.0

//! A completion vector: one EQ, and the CQs that raise their events on it.
//!
//! A busy EQ replaces completion events with a throttle event, which names no CQ. mana.ko counts
//! that event, and calls the EQ's `child_cq` entries as if they had a completion. It skips a child
//! that is not in the CQ table, and firmware owns all ids of that table.
//!
//! So one of the vector's own CQs serves as the child. A call that comes with a new count is a
//! throttle event, and starts a sweep of all the vector's CQs.

use crate::{
    bindings,
    cq_table::{self, CqTable, Installed},
    eq::CompletionEq,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, static_lock_class, Arc, Mutex,
    },
    time::Msecs,
};
use mana_hw::{
    id::{CqId, EqId},
    wakeup::Recheck,
};
use rdma::work::{Work, WorkHandler, WorkQueue};

/// The wait between sweeps starts at the first of these, and doubles up to the second.
const SOON_MS: Msecs = 1;
const LATER_MS: Msecs = 32;

/// Hears of the events of one CQ. Both methods run with interrupts off, and never together.
pub trait Handler: Send + Unpin + 'static {
    /// The device raised a completion event for the CQ.
    fn interrupt(&mut self);

    /// The CQ may have missed an event. `throttled` says whether the EQ has had a throttle event
    /// since the last sweep.
    fn sweep(&mut self, throttled: bool) -> Recheck;
}

/// A [`Handler`], as the CQ table holds it.
pub struct Member<H: Handler> {
    vector: Vector<H>,
    handler: H,
}

impl<H: Handler> cq_table::Handler for Member<H> {
    fn interrupt(&mut self) {
        let sweeper = &self.vector.0;
        // mana.ko handles the events of an EQ one at a time, so only this CPU uses `noticed`.
        let count = sweeper.eq.throttle_events();
        if count == sweeper.noticed.load(Relaxed) {
            self.handler.interrupt();
        } else {
            sweeper.noticed.store(count, Relaxed);
            sweeper.run_now();
        }
    }
}

/// # Invariants
///
/// The EQ's first `child_cq` is the table entry of `child`, which is one of `cqs`, or else null.
struct Members<H: Handler> {
    cqs: RBTree<CqId, Installed<Member<H>>>,
    child: Option<CqId>,
    /// The EQ's count of throttle events at the last sweep.
    swept: u64,
    delay: Msecs,
}

#[pin_data]
struct Sweeper<H: Handler> {
    #[pin]
    members: Mutex<Members<H>>,
    /// The EQ's count of throttle events at the last call of a handler.
    noticed: Atomic<u64>,
    total: Arc<Atomic<u64>>,
    eq: CompletionEq,
}

impl<H: Handler> Sweeper<H> {
    /// Makes any CQ the EQ's child, or none if the vector has none.
    fn choose_child(&self, members: &mut Members<H>) {
        let first = members.cqs.iter().next();
        members.child = first.map(|(&id, _)| id);
        let queue = first.map_or(core::ptr::null_mut(), |(_, installed)| installed.as_raw());
        // SAFETY: The EQ is valid by the invariant of `CompletionEq`, and mana.ko has made no CQ on
        // it. A table entry lasts for a grace period after its `Installed`, and by the invariant
        // of `Members` it is no longer the child by then.
        unsafe { bindings::mana_helper_eq_set_child(self.eq.as_raw(), queue) };
    }
}

impl<H: Handler> WorkHandler for Sweeper<H> {
    fn run(&self) -> Option<Msecs> {
        let members = &mut *self.members.lock();
        let count = self.eq.throttle_events();
        let new = count.wrapping_sub(core::mem::replace(&mut members.swept, count));
        self.total.add(new, Relaxed);

        let cqs = members.cqs.values();
        let wishes = cqs.filter_map(|cq| cq.with_handler(|cq| cq.handler.sweep(new != 0)));
        members.delay = match wishes.max()? {
            // The device may fold later completions into a throttle event, until mana.ko has rung
            // the EQ's doorbell. This sweep may have come before that.
            _ if new != 0 => SOON_MS,
            Recheck::Soon => SOON_MS,
            Recheck::Later => (2 * members.delay).min(LATER_MS),
            Recheck::Never => return None,
        };
        Some(members.delay)
    }
}

/// A completion vector. Clones share it, and the last one releases the EQ.
pub struct Vector<H: Handler>(Arc<Work<Sweeper<H>>>);

impl<H: Handler> Clone for Vector<H> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<H: Handler> Vector<H> {
    /// A vector that sweeps on `queue`, and adds its throttle events to `total`.
    pub fn new(eq: CompletionEq, queue: WorkQueue, total: Arc<Atomic<u64>>) -> Result<Self> {
        let members = Members {
            cqs: RBTree::new(),
            child: None,
            swept: 0,
            delay: SOON_MS,
        };
        let sweeper = pin_init!(Sweeper::<H> {
            members <- new_mutex!(members),
            noticed: Atomic::new(0),
            total,
            eq,
        });
        let class = (c"mana_rdma CQ sweep", static_lock_class!());
        Arc::pin_init(Work::new(queue, class, sweeper), GFP_KERNEL).map(Self)
    }

    /// The EQ's name in commands.
    pub fn id(&self) -> EqId {
        self.0.eq.id()
    }

    /// Sends the events of CQ `id` to `handler`, until the result is dropped.
    ///
    /// The errors are those of [`CqTable::install`].
    pub fn attach(
        &self,
        table: &Arc<CqTable<Member<H>>>,
        id: CqId,
        handler: H,
    ) -> Result<Attached<H>> {
        let (vector, node) = (self.clone(), RBTreeNodeReservation::new(GFP_KERNEL)?);
        let installed = table.install(id, Member { vector, handler })?;
        let members = &mut *self.0.members.lock();
        members.cqs.insert(node.into_node(id, installed));
        if members.child.is_none() {
            self.0.choose_child(members);
        }
        Ok(Attached {
            vector: self.clone(),
            id,
        })
    }
}

/// A CQ's place in a vector. Once it is dropped the handler is not running, and will not.
pub struct Attached<H: Handler> {
    vector: Vector<H>,
    id: CqId,
}

impl<H: Handler> Attached<H> {
    /// The CQ that it is for.
    pub fn id(&self) -> CqId {
        self.id
    }
}

impl<H: Handler> Drop for Attached<H> {
    fn drop(&mut self) {
        let sweeper = &self.vector.0;
        let mut members = sweeper.members.lock();
        let installed = members.cqs.remove_node(&self.id);
        if members.child == Some(self.id) {
            sweeper.choose_child(&mut members);
            // mana.ko may be about to call the old child, which will be vacant by then.
            members.child.inspect(|_| sweeper.run_after(SOON_MS));
        }
        // The table's lock is held across allocations, which a sweep must not wait for.
        drop(members);
        drop(installed);
    }
}
