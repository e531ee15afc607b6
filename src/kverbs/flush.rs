// SPDX-License-Identifier: GPL-2.0

//! The flush list of a CQ: its QPs that have work requests to flush.
//!
//! The device writes no CQE for the work requests of a QP in the error state. The driver completes
//! them with `IB_WC_WR_FLUSH_ERR` when the consumer polls.
//!
//! What the device completed before the QP failed must come before the flush. So a QP waits until
//! the consumer has polled each CQE that was in the ring after the failure.

use super::datapath::QpDatapath;
use core::mem;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{atomic::Atomic, Arc},
};
use mana_hw::queues::Sides;
use rdma::sync::{new_irq_save_lock, IrqSaveLock, Once};

/// A QP, and which of its work queues complete on this CQ.
pub(super) type CqUser = (Arc<QpDatapath>, Sides);

type QpSet = RBTree<usize, CqUser>;

/// Each QP has one tree node, which moves between the sets. So a QP's failure allocates nothing.
#[derive(Default)]
struct Sets {
    /// The QPs with nothing to flush.
    idle: QpSet,
    /// The QPs that failed after the current batch was closed.
    waiting: QpSet,
    /// The current batch. Its QPs are flushed once the CQEs that preceded it have been polled.
    batch: QpSet,
}

impl Sets {
    fn has_work(&self) -> bool {
        !(self.waiting.is_empty() && self.batch.is_empty())
    }
}

#[pin_data]
pub(super) struct FlushList {
    /// This is the innermost lock, so that a QP can join the list of any CQ from anywhere.
    #[pin]
    sets: IrqSaveLock<Sets>,
    /// Caches [`Sets::has_work`] for the poll path. It changes under the lock.
    has_work: Atomic<bool>,
}

impl FlushList {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            sets <- new_irq_save_lock!(Sets::default()),
            has_work: Atomic::new(false),
        })
    }

    /// Returns whether any QP waits to be flushed.
    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.has_work.read_once()
    }

    /// Allocates the node that `qp` needs for [`Self::schedule`].
    pub(super) fn add(&self, qp: &Arc<QpDatapath>, sides: Sides) -> Result {
        let node = RBTreeNode::new(qp.key(), (qp.clone(), sides), GFP_KERNEL)?;
        self.sets.with(|sets| sets.idle.insert(node));
        Ok(())
    }

    /// Undoes [`Self::add`], if that was done. The caller has a reference of its own to `qp`.
    pub(super) fn remove(&self, qp: &QpDatapath) {
        self.sets.with(|sets| {
            for set in [&mut sets.idle, &mut sets.waiting, &mut sets.batch] {
                set.remove(&qp.key());
            }
            self.has_work.write_once(sets.has_work());
        })
    }

    /// Schedules a flush of `qp`, whose lock the caller holds. Returns whether the QP was idle.
    pub(super) fn schedule(&self, qp: &QpDatapath) -> bool {
        self.sets.with(|sets| {
            let Some(node) = sets.idle.remove_node(&qp.key()) else {
                return false;
            };
            sets.waiting.insert(node);
            self.has_work.write_once(true);
            true
        })
    }

    /// Undoes [`Self::schedule`]. The caller holds the lock of `qp`.
    pub(super) fn cancel(&self, qp: &QpDatapath) {
        let key = qp.key();
        self.sets.with(|sets| {
            let node = sets.batch.remove_node(&key);
            if let Some(node) = node.or_else(|| sets.waiting.remove_node(&key)) {
                sets.idle.insert(node);
                self.has_work.write_once(sets.has_work());
            }
        })
    }

    /// Returns a QP of the current batch, if `is_ready` says that the batch may be flushed.
    ///
    /// If the batch is empty, the waiting QPs become the next one. `is_ready` then gets `true`.
    pub(super) fn next(&self, is_ready: impl FnOnce(bool) -> bool) -> Option<CqUser> {
        self.sets.with(|sets| {
            let is_new_batch = sets.batch.is_empty();
            if is_new_batch {
                mem::swap(&mut sets.waiting, &mut sets.batch);
            }
            let is_ready = is_ready(is_new_batch);
            let first = sets.batch.values().next();
            first.filter(|_| is_ready).cloned()
        })
    }
}
