// SPDX-License-Identifier: GPL-2.0

//! The QPs of an adapter, by the names that the device knows them under.

use super::{engine::Handle, Queues};
use gdma::eq::FatalHandler;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq},
    time::{delay::fsleep, Delta},
};
use mana_hw::id::{QueueGroup, QueueId};
use rdma::{event::QpEvents, qp::State};

struct Entry {
    events: QpEvents,
    /// Those of a kernel QP.
    queues: Option<Arc<Queues>>,
    had_fatal_event: bool,
}

/// What it takes to stop a kernel QP without its consumer.
struct Brake {
    handle: Handle,
    queues: Arc<Queues>,
}

impl Brake {
    /// Returns whether firmware answered. The flush is needed most when it does not.
    fn pull(&self) -> bool {
        let sent = self.queues.gdma.call(&self.handle.move_to(State::Error));
        self.queues.fail();
        sent != Err(ETIMEDOUT)
    }
}

#[derive(Default)]
struct Brakes {
    gsi: Option<Brake>,
    others: RBTree<QueueGroup, Brake>,
}

#[pin_data]
pub(crate) struct QpTable {
    /// Events name a QP's receive queues. Its send queues are here only to be known as taken.
    #[pin]
    entries: SpinLockIrq<RBTree<QueueGroup, Option<Entry>>>,
    /// Holding this keeps each QP in it from being destroyed.
    #[pin]
    brakes: Mutex<Brakes>,
}

impl QpTable {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            entries <- new_spinlock_irq!(RBTree::new()),
            brakes <- new_mutex!(Brakes::default()),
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

    /// Fails the GSI QP, and so all that is or will be posted to it. Its owner never drains it.
    pub(crate) fn stop_gsi(&self) {
        self.brakes.lock().gsi.as_ref().map(Brake::pull);
    }

    /// Fails the QPs whose consumers would hold up removal for completions that will not come.
    ///
    /// A device that is being serviced may complete no management datagram. The other QPs are left
    /// to end in order, unless firmware is dead or being reset.
    pub(crate) fn prepare_removal(&self) {
        let brakes = self.brakes.lock();
        if brakes.gsi.as_ref().is_none_or(Brake::pull) {
            return;
        }
        for brake in brakes.others.values() {
            brake.pull();
        }
        drop(brakes);
        // The flush must reach consumers first: once the NVMe host has heard of the removal, it
        // ignores failed completions and lets its commands time out.
        fsleep(Delta::from_millis(100));
    }
}

impl FatalHandler for QpTable {
    fn qp_failed(&self, qp: QueueId) {
        let events = match self.entries.lock().get_mut(&QueueGroup::of_receive(qp)) {
            Some(Some(entry)) if qp.is_valid() => {
                entry.had_fatal_event = true;
                // There may be no error CQE, and consumers count on the flush.
                if let Some(queues) = &entry.queues {
                    queues.fail();
                }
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

    /// Lets a fatal event or a removal flush the `queues` of a kernel QP.
    pub(super) fn add_brake(&self, handle: Handle, queues: &Arc<Queues>, is_gsi: bool) -> Result {
        self.with_entry(|entry| entry.queues = Some(queues.clone()));
        let queues = queues.clone();
        let brake = Brake { handle, queues };
        let mut brakes = self.table.brakes.lock();
        if is_gsi {
            brakes.gsi = Some(brake);
        } else {
            let name = self.groups[1];
            brakes
                .others
                .try_create_and_insert(name, brake, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Keeps the table from sending any more commands about a kernel QP.
    pub(super) fn remove_brake(&self) {
        let (mut brakes, name) = (self.table.brakes.lock(), self.groups[1]);
        brakes.gsi.take_if(|gsi| gsi.queues.name() == name);
        brakes.others.remove(&name);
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
