// SPDX-License-Identifier: GPL-2.0

//! The QPs of an adapter, by the names that the device knows them under.

use super::Queues;
use gdma::eq::FatalHandler;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use mana_hw::id::{QueueGroup, QueueId};
use rdma::event::QpEvents;

struct Entry {
    events: QpEvents,
    /// Those of a kernel QP.
    queues: Option<Arc<Queues>>,
    had_fatal_event: bool,
}

#[pin_data]
pub(crate) struct QpTable {
    /// Events name a QP's receive queues. Its send queues are here only to be known as taken.
    #[pin]
    entries: SpinLockIrq<RBTree<QueueGroup, Option<Entry>>>,
}

impl QpTable {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            entries <- new_spinlock_irq!(RBTree::new()),
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// Lists a QP under the names of its send and receive queues. `EEXIST` if either is taken.
    pub(super) fn insert(
        self: &Arc<Self>,
        groups: [QueueGroup; 2],
        events: QpEvents,
    ) -> Result<Listing> {
        let entry = Entry {
            events,
            queues: None,
            had_fatal_event: false,
        };
        let send = RBTreeNode::new(groups[0], None, GFP_KERNEL)?;
        let receive = RBTreeNode::new(groups[1], Some(entry), GFP_KERNEL)?;
        let mut entries = self.entries.lock();
        if groups.iter().any(|group| entries.get(group).is_some()) {
            return Err(EEXIST);
        }
        entries.insert(send);
        entries.insert(receive);
        Ok(Listing {
            table: self.clone(),
            groups,
        })
    }
}

impl FatalHandler for QpTable {
    fn qp_failed(&self, qp: QueueId) {
        let events = match self.entries.lock().get_mut(&QueueGroup::of_receive(qp)) {
            Some(Some(entry)) if qp.is_valid() => {
                if let Some(queues) = &entry.queues {
                    return queues.fault();
                }
                entry.had_fatal_event = true;
                entry.events.clone()
            }
            _ => return,
        };
        events.fatal();
    }
}

/// A QP's place in the table.
pub(super) struct Listing {
    table: Arc<QpTable>,
    groups: [QueueGroup; 2],
}

impl Listing {
    fn with_entry<T>(&self, access: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let mut entries = self.table.entries.lock();
        Some(access(entries.get_mut(&self.groups[1])?.as_mut()?))
    }

    pub(super) fn had_fatal_event(&self) -> bool {
        self.with_entry(|entry| entry.had_fatal_event) == Some(true)
    }

    pub(super) fn forget_fatal_event(&self) {
        self.with_entry(|entry| entry.had_fatal_event = false);
    }

    /// Sends fatal events to the `queues` of a kernel QP, which tell the consumer.
    pub(super) fn set_queues(&self, queues: &Arc<Queues>) {
        self.with_entry(|entry| entry.queues = Some(queues.clone()));
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut entries = self.table.entries.lock();
        let removed = self.groups.map(|group| entries.remove_node(&group));
        // The entry may hold the last reference to the queues, whose memory is freed by sleeping.
        drop(entries);
        drop(removed);
    }
}
