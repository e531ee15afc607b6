// SPDX-License-Identifier: GPL-2.0

//! Completion vectors. A vector is one EQ, and the CQs that raise their events on it.
//!
//! When an EQ is nearly full, the device replaces completion events with a throttle event, which
//! names no CQ. mana.ko counts the throttle event, and calls the callbacks of the EQ's `child_cq`
//! entries as if they had a completion. It skips a child that is not in the CQ table. The driver
//! cannot add a dummy CQ to that table, because firmware allocates all of its ids.
//!
//! So one of the vector's real CQs is the EQ's child. If the EQ's throttle count has changed when a
//! callback runs, the call is for a throttle event. The callback then queues a sweep: a work item
//! that checks every CQ of the vector for lost events.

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
use rdma::{
    sync::Once,
    work::{Work, WorkHandler, WorkQueue},
};

/// The delay between sweeps starts at `SOON_MS`, and doubles up to `LATER_MS`.
const SOON_MS: Msecs = 1;
const LATER_MS: Msecs = 32;

/// The event handler of one CQ.
///
/// Both methods run under the same spinlock, with interrupts disabled.
pub trait CqHandler: Send + 'static {
    /// Handles a completion event from the device.
    fn interrupt(&mut self);

    /// Checks whether the CQ has lost an event, and returns when to check again.
    ///
    /// `throttled` says whether the EQ has had a throttle event since the last sweep.
    fn check_lost_event(&mut self, throttled: bool) -> Recheck;
}

/// The CQ table's callback for a CQ on a vector.
///
/// It passes completion events to the [`CqHandler`], and queues a sweep for a throttle event.
pub struct VectorCallback {
    vector: CompletionVector,
    handler: Option<KBox<dyn CqHandler>>,
}

impl VectorCallback {
    fn check_lost_event(&mut self, throttled: bool) -> Recheck {
        let handler = self.handler.as_mut();
        handler.map_or(Recheck::Never, |handler| {
            handler.check_lost_event(throttled)
        })
    }
}

impl CqCallback for VectorCallback {
    fn interrupt(&mut self) {
        let inner = &self.vector.0;
        // mana.ko handles the events of an EQ one at a time, so no other CPU can be updating
        // `throttles_at_interrupt`.
        let count = inner.eq.throttle_events();
        if count == inner.throttles_at_interrupt.read_once() {
            if let Some(handler) = &mut self.handler {
                handler.interrupt();
            }
        } else {
            inner.throttles_at_interrupt.write_once(count);
            inner.run_now();
        }
    }
}

/// The CQs of a vector, and the state of its sweeps.
///
/// # Invariants
///
/// If `child` is `Some`, it is a key of `cqs`, and the EQ's `child_cq[0]` is that CQ's table entry.
/// Otherwise `child_cq[0]` is null.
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
    /// The EQ's count of throttle events when a CQ's callback last ran.
    throttles_at_interrupt: Atomic<u64>,
    total: Arc<Atomic<u64>>,
    eq: CompletionEq,
    table: Arc<CqTable>,
}

impl VectorInner {
    /// Makes the first attached CQ the EQ's child, or clears the child if no CQ is attached.
    fn choose_child(&self, attached: &mut AttachedCqs) {
        let first = attached.cqs.iter().next();
        attached.child = first.map(|(&id, _)| id);
        let queue = first.map_or(core::ptr::null_mut(), |(_, installed)| installed.as_raw());
        // SAFETY: By the invariant of `CompletionEq`, the EQ is valid and mana.ko does not write
        // its `child_cq`. `queue` is null or an entry of `self.table`. The table frees its entries
        // a grace period after the last `InstalledCq` is dropped. By the invariant of
        // `AttachedCqs`, the entry is no longer the child by then.
        unsafe { bindings::compat_helper_eq_set_child(self.eq.as_raw(), queue) };
    }
}

impl WorkHandler for VectorInner {
    fn run(&self) -> Option<Msecs> {
        let attached = &mut *self.attached.lock();
        let count = self.eq.throttle_events();
        let new = count.wrapping_sub(core::mem::replace(&mut attached.throttles_at_sweep, count));
        self.total.add(new, Relaxed);

        let cqs = attached.cqs.values();
        let rechecks = cqs.filter_map(|cq| cq.with_handler(|cq| cq.check_lost_event(new != 0)));
        attached.delay = match rechecks.max()? {
            // Until mana.ko rings the EQ's doorbell, one throttle event may also stand for later
            // completions. This sweep may have run before that doorbell, so sweep again.
            _ if new != 0 => SOON_MS,
            Recheck::Soon => SOON_MS,
            Recheck::Later => (2 * attached.delay).min(LATER_MS),
            Recheck::Never => return None,
        };
        Some(attached.delay)
    }
}

/// A completion vector. Clones refer to the same vector, and dropping the last releases the EQ.
pub struct CompletionVector(Arc<Work<VectorInner>>);

impl Clone for CompletionVector {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl CompletionVector {
    /// Creates a vector for `eq`.
    ///
    /// Its sweeps run on `queue`, and add the number of throttle events to `total`.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if the allocation fails.
    pub fn new(
        eq: CompletionEq,
        table: Arc<CqTable>,
        queue: WorkQueue,
        total: Arc<Atomic<u64>>,
    ) -> Result<Self> {
        // INVARIANT: By the invariant of `CompletionEq`, nothing has set the EQ's `child_cq`.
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

    /// Returns the EQ's id, for use in firmware commands.
    pub fn id(&self) -> EqId {
        self.0.eq.id()
    }

    /// Delivers the events of CQ `id` to `handler`, until the result is dropped.
    ///
    /// # Errors
    ///
    /// The errors of [`CqTable::install`].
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

/// A CQ's registration with a [`CompletionVector`].
///
/// Dropping it waits for a running handler, and the handler is not called again.
pub struct AttachedCq {
    vector: CompletionVector,
    id: CqId,
}

impl AttachedCq {
    /// Returns the CQ's id.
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
            // mana.ko may be about to deliver a throttle event to the old child, whose entry will
            // be vacant by then. Queue a sweep so that the event is not lost.
            attached.child.inspect(|_| inner.run_after(SOON_MS));
        }
        // Unlock first. Dropping `installed` takes the table's mutex, which is held across
        // allocations, and a sweep must not wait for those.
        drop(attached);
        drop(installed);
    }
}
