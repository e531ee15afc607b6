// SPDX-License-Identifier: GPL-2.0

//! The lookup of a QP by its queue ids, for fatal events.

use gdma::eq::FatalHandler;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::Arc,
};
use mana_hw::id::{QueueGroup, QueueId};
use rdma::{
    event::QpEvents,
    sync::{new_irq_save_lock, IrqSaveLock},
};

/// Takes the fatal events of a kernel QP, which the driver must stop before it tells the consumer.
pub(crate) trait FaultHandler: Send + Sync {
    /// Handles a fault after which the QP may still be running. It must not sleep.
    fn fault(&self);
}

struct Target {
    events: QpEvents,
    /// Only a kernel QP has one.
    handler: Option<Arc<dyn FaultHandler>>,
    had_fatal_event: bool,
}

/// The QPs of an adapter.
#[pin_data]
pub(crate) struct QpTable {
    /// An event names a QP's receive queue. Its send queues are listed, with `None`, only so that
    /// the driver notices if firmware gives their ids out twice.
    #[pin]
    entries: IrqSaveLock<RBTree<QueueGroup, Option<Target>>>,
}

impl QpTable {
    pub(super) fn new() -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            entries <- new_irq_save_lock!(RBTree::new()),
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// Adds a QP under its send and its receive queue group. `EEXIST` if either is taken.
    pub(super) fn insert(
        self: &Arc<Self>,
        groups: [QueueGroup; 2],
        events: QpEvents,
    ) -> Result<QpTableEntry> {
        let target = Target {
            events,
            handler: None,
            had_fatal_event: false,
        };
        let send = RBTreeNode::new(groups[0], None, GFP_KERNEL)?;
        let receive = RBTreeNode::new(groups[1], Some(target), GFP_KERNEL)?;
        self.entries.with(|entries| {
            if groups.iter().any(|group| entries.get(group).is_some()) {
                return Err(EEXIST);
            }
            entries.insert(send);
            entries.insert(receive);
            Ok(())
        })?;
        Ok(QpTableEntry {
            table: self.clone(),
            groups,
        })
    }
}

impl FatalHandler for QpTable {
    fn qp_failed(&self, qp: QueueId) {
        let events = self.entries.with(|entries| {
            let entry = entries.get_mut(&QueueGroup::of_receive(qp))?;
            let target = entry.as_mut().filter(|_| qp.is_valid())?;
            if let Some(handler) = &target.handler {
                handler.fault();
                return None;
            }
            target.had_fatal_event = true;
            Some(target.events.clone())
        });
        events.inspect(QpEvents::fatal);
    }
}

/// A QP's entry in the [`QpTable`]. Dropping it removes the entry.
pub(crate) struct QpTableEntry {
    table: Arc<QpTable>,
    groups: [QueueGroup; 2],
}

impl QpTableEntry {
    fn with_target<T>(&self, access: impl FnOnce(&mut Target) -> T) -> Option<T> {
        self.table
            .entries
            .with(|entries| Some(access(entries.get_mut(&self.groups[1])?.as_mut()?)))
    }

    pub(crate) fn had_fatal_event(&self) -> bool {
        self.with_target(|target| target.had_fatal_event) == Some(true)
    }

    pub(super) fn clear_fatal_event(&self) {
        self.with_target(|target| target.had_fatal_event = false);
    }

    /// Sends fatal events to `handler`, and no longer straight to the consumer.
    pub(crate) fn set_handler(&self, handler: Arc<dyn FaultHandler>) {
        self.with_target(|target| target.handler = Some(handler));
    }
}

impl Drop for QpTableEntry {
    fn drop(&mut self) {
        let removed = self
            .table
            .entries
            .with(|entries| self.groups.map(|group| entries.remove_node(&group)));
        // The entry may hold the last reference to its handler, whose drop sleeps.
        drop(removed);
    }
}
