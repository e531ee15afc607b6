// SPDX-License-Identifier: GPL-2.0

//! Stopping the kernel's QPs without their consumers, who would wait for completions that will
//! not come.

use super::{engine::Handle, Queues};
use core::mem;
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_condvar, new_mutex, Arc, CondVar, CondVarTimeoutResult, Mutex, MutexGuard},
    time::msecs_to_jiffies,
};
use mana_hw::id::QueueGroup;
use rdma::qp::State;

/// How long removal waits for consumers to destroy one more of their failed QPs. Some never do,
/// such as an NVMe target whose host says nothing.
const PATIENCE_MS: u32 = 500;

struct Brake {
    handle: Handle,
    queues: Arc<Queues>,
}

impl Brake {
    fn pull(&self) {
        // The error is logged, and the flush is needed most when firmware is dead.
        let _ = self.queues.gdma.call(&self.handle.move_to(State::Error));
        self.queues.fail();
    }
}

#[derive(Default)]
struct Lists {
    gsi: Option<Brake>,
    running: RBTree<QueueGroup, Brake>,
    pulled: RBTree<QueueGroup, Brake>,
    is_removing: bool,
}

impl Lists {
    fn admit(&self) -> Result {
        (!self.is_removing).then_some(()).ok_or(ENETDOWN)
    }
}

/// The kernel QPs of an adapter.
#[pin_data]
pub(crate) struct Brakes {
    /// Holding this keeps each QP in it from being destroyed.
    #[pin]
    lists: Mutex<Lists>,
    #[pin]
    pulled_one_gone: CondVar,
}

impl Brakes {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let brakes = pin_init!(Self {
            lists <- new_mutex!(Lists::default()),
            pulled_one_gone <- new_condvar!(),
        });
        Arc::pin_init(brakes, GFP_KERNEL)
    }

    /// Refuses a consumer's new work once removal has begun.
    ///
    /// The NVMe host must fail at the first step of a reconnect. If rdma_cm's removal meets it at a
    /// later one, each waits for the other for ever. The error is one after which the NFS client
    /// tries again, where `ENODEV` would fail its I/O.
    pub(crate) fn admit(&self) -> Result {
        self.lists.lock().admit()
    }

    pub(super) fn add(&self, handle: Handle, queues: Arc<Queues>, is_gsi: bool) -> Result {
        let (name, brake) = (queues.name(), Brake { handle, queues });
        let mut lists = self.lists.lock();
        lists.admit()?;
        if is_gsi {
            lists.gsi = Some(brake);
        } else {
            lists
                .running
                .try_create_and_insert(name, brake, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Undoes [`Self::add`], if that was done. No command about the QP follows.
    pub(super) fn remove(&self, queues: &Queues) {
        let (mut lists, name) = (self.lists.lock(), queues.name());
        lists.gsi.take_if(|gsi| gsi.queues.name() == name);
        lists.running.remove(&name);
        if lists.pulled.remove(&name).is_some() {
            self.pulled_one_gone.notify_all();
        }
    }

    /// Fails the GSI QP, and so all that is or will be posted to it. Its owner never drains it.
    pub(crate) fn stop_gsi(&self) {
        let mut lists = self.lists.lock();
        if let Some(gsi) = lists.gsi.take() {
            gsi.pull();
        }
    }

    /// Fails every QP ahead of a removal, and gives consumers a moment to act on that.
    ///
    /// An NVMe host that hears of the removal first ignores failed completions, lets its commands
    /// time out and deletes its disks. One that has let go of its QPs keeps them, and reconnects.
    pub(crate) fn stop_all(&self) {
        let mut lists = self.lists.lock();
        lists.is_removing = true;
        lists.pulled = mem::take(&mut lists.running);
        lists.pulled.values().for_each(Brake::pull);
        // The NFS client keeps its QP until the peer has answered its disconnect request.
        self.await_consumers(lists);
        // If the device has stopped, others are now waiting for that request to leave.
        self.stop_gsi();
        self.await_consumers(self.lists.lock());
    }

    /// Returns when consumers have ceased to destroy failed QPs.
    fn await_consumers(&self, mut lists: MutexGuard<'_, Lists>) {
        // A consumer has more to undo after its last QP, so that one is followed by a wait too.
        let mut is_busy = !lists.pulled.is_empty();
        while is_busy {
            let patience = msecs_to_jiffies(PATIENCE_MS);
            let end = self
                .pulled_one_gone
                .wait_interruptible_timeout(&mut lists, patience);
            is_busy = matches!(end, CondVarTimeoutResult::Woken { .. });
        }
    }
}
