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
    cq_table::{CqCallback, CqTable, InstalledCq},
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
pub trait CqHandler: Send + 'static {
    /// The device raised a completion event for the CQ.
    fn interrupt(&mut self);

    /// The CQ may have missed an event. `throttled` says whether the EQ has had a throttle event
    /// since the last sweep.
    fn sweep(&mut self, throttled: bool) -> Recheck;
}

/// A [`CqHandler`], as the CQ table holds it.
pub struct VectorCallback {
    vector: CompletionVector,
    handler: Option<KBox<dyn CqHandler>>,
}

impl VectorCallback {
    fn sweep(&mut self, throttled: bool) -> Recheck {
        let handler = self.handler.as_mut();
        handler.map_or(Recheck::Never, |handler| handler.sweep(throttled))
    }
}

impl CqCallback for VectorCallback {
    fn interrupt(&mut self) {
        let inner = &self.vector.0;
        // mana.ko handles the events of an EQ one at a time, so only this CPU uses `throttles_at_interrupt`.
        let count = inner.eq.throttle_events();
        if count == inner.throttles_at_interrupt.load(Relaxed) {
            if let Some(handler) = &mut self.handler {
                handler.interrupt();
            }
        } else {
            inner.throttles_at_interrupt.store(count, Relaxed);
            inner.run_now();
        }
    }
}

/// # Invariants
///
/// The EQ's first `child_cq` is the table entry of `child`, which is one of `cqs`, or else null.
struct AttachedCqs {
    cqs: RBTree<CqId, InstalledCq<VectorCallback>>,
    child: Option<CqId>,
    /// The EQ's count of throttle events at the last sweep.
    throttles_at_sweep: u64,
    delay: Msecs,
}

#[pin_data]
struct VectorInner {
    #[pin]
    attached: Mutex<AttachedCqs>,
    /// The EQ's count of throttle events at the last call of a handler.
    throttles_at_interrupt: Atomic<u64>,
    total: Arc<Atomic<u64>>,
    eq: CompletionEq,
    table: Arc<CqTable>,
}

impl VectorInner {
    /// Makes any CQ the EQ's child, or none if the vector has none.
    fn choose_child(&self, attached: &mut AttachedCqs) {
        let first = attached.cqs.iter().next();
        attached.child = first.map(|(&id, _)| id);
        let queue = first.map_or(core::ptr::null_mut(), |(_, installed)| installed.as_raw());
        // SAFETY: The EQ is valid by the invariant of `CompletionEq`, and mana.ko has made no CQ on
        // it. A table entry lasts for a grace period after its `InstalledCq`, and by the invariant
        // of `AttachedCqs` it is no longer the child by then.
        unsafe { bindings::mana_helper_eq_set_child(self.eq.as_raw(), queue) };
    }
}

impl WorkHandler for VectorInner {
    fn run(&self) -> Option<Msecs> {
        let attached = &mut *self.attached.lock();
        let count = self.eq.throttle_events();
        let new = count.wrapping_sub(core::mem::replace(&mut attached.throttles_at_sweep, count));
        self.total.add(new, Relaxed);

        let cqs = attached.cqs.values();
        let rechecks = cqs.filter_map(|cq| cq.with_handler(|cq| cq.sweep(new != 0)));
        attached.delay = match rechecks.max()? {
            // The device may fold later completions into a throttle event, until mana.ko has rung
            // the EQ's doorbell. This sweep may have come before that.
            _ if new != 0 => SOON_MS,
            Recheck::Soon => SOON_MS,
            Recheck::Later => (2 * attached.delay).min(LATER_MS),
            Recheck::Never => return None,
        };
        Some(attached.delay)
    }
}

/// A completion vector. Clones share it, and the last one releases the EQ.
pub struct CompletionVector(Arc<Work<VectorInner>>);

impl Clone for CompletionVector {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl CompletionVector {
    /// A vector that sweeps on `queue`, and adds its throttle events to `total`.
    pub fn new(
        eq: CompletionEq,
        table: Arc<CqTable>,
        queue: WorkQueue,
        total: Arc<Atomic<u64>>,
    ) -> Result<Self> {
        let attached = AttachedCqs {
            cqs: RBTree::new(),
            child: None,
            throttles_at_sweep: 0,
            delay: SOON_MS,
        };
        let inner = pin_init!(VectorInner {
            attached <- new_mutex!(attached),
            throttles_at_interrupt: Atomic::new(0),
            total,
            eq,
            table,
        });
        let class = (c"mana_rdma CQ sweep", static_lock_class!());
        Arc::pin_init(Work::new(queue, class, inner), GFP_KERNEL).map(Self)
    }

    /// The EQ's name in commands.
    pub fn id(&self) -> EqId {
        self.0.eq.id()
    }

    /// Sends the events of CQ `id` to `handler`, until the result is dropped.
    ///
    /// The errors are those of [`CqTable::install`].
    pub fn attach(&self, id: CqId, handler: Option<KBox<dyn CqHandler>>) -> Result<AttachedCq> {
        let (vector, node) = (self.clone(), RBTreeNodeReservation::new(GFP_KERNEL)?);
        let installed = self
            .0
            .table
            .install(id, VectorCallback { vector, handler })?;
        let attached = &mut *self.0.attached.lock();
        attached.cqs.insert(node.into_node(id, installed));
        if attached.child.is_none() {
            self.0.choose_child(attached);
        }
        Ok(AttachedCq {
            vector: self.clone(),
            id,
        })
    }
}

/// A CQ's place in a vector. Once it is dropped the handler is not running, and will not.
pub struct AttachedCq {
    vector: CompletionVector,
    id: CqId,
}

impl AttachedCq {
    /// The CQ that it is for.
    pub fn id(&self) -> CqId {
        self.id
    }
}

impl Drop for AttachedCq {
    fn drop(&mut self) {
        let inner = &self.vector.0;
        let mut attached = inner.attached.lock();
        let installed = attached.cqs.remove_node(&self.id);
        if attached.child == Some(self.id) {
            inner.choose_child(&mut attached);
            // mana.ko may be about to call the old child, which will be vacant by then.
            attached.child.inspect(|_| inner.run_after(SOON_MS));
        }
        // The table's lock is held across allocations, which a sweep must not wait for.
        drop(attached);
        drop(installed);
    }
}
