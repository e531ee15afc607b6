// SPDX-License-Identifier: GPL-2.0

//! Stopping the kernel's QPs ahead of a removal, so that no consumer waits for a completion that
//! will not come.

use super::Queues;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta, Instant, Monotonic},
};

/// The GSI QPs stay up for disconnect requests, until no kernel QP has gone for this long.
const DISCONNECT_GRACE: Delta = Delta::from_millis(500);

/// The kernel crate has no timed wait that a signal leaves alone, so removal polls.
const POLL_INTERVAL: Delta = Delta::from_millis(10);

/// The module that allocates the NVMe host's PD.
const NVME_HOST: &CStr = c"nvme_rdma";

type List = RBTree<usize, Arc<Queues>>;

#[derive(Default)]
struct Lists {
    gsi: List,
    others: List,
    /// How many QPs have been destroyed, modulo 2^32.
    destroyed: u32,
    nvme_host_pds: u32,
    is_removing: bool,
}

impl Lists {
    /// Refuses a consumer's new work once removal has begun.
    ///
    /// The NVMe host must fail at the first step of a reconnect. If rdma_cm's removal meets it at a
    /// later one, each waits for the other for ever. The error is one after which the NFS client
    /// tries again, where `ENODEV` would fail its I/O.
    fn admit(&self) -> Result {
        (!self.is_removing).then_some(()).ok_or(ENETDOWN)
    }
}

/// The kernel QPs of an adapter.
#[pin_data]
pub(crate) struct KernelQps {
    #[pin]
    lists: Mutex<Lists>,
}

/// Makes removal wait, for as long as the NVMe host has its PD.
pub(crate) struct NvmeHostPd(Arc<KernelQps>);

impl Drop for NvmeHostPd {
    fn drop(&mut self) {
        self.0.lists.lock().nvme_host_pds -= 1;
    }
}

impl KernelQps {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            lists <- new_mutex!(Lists::default()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Lets the kernel module `consumer` have a PD, unless removal has begun.
    pub(crate) fn admit_pd(
        self: &Arc<Self>,
        consumer: Option<&CStr>,
    ) -> Result<Option<NvmeHostPd>> {
        let mut lists = self.lists.lock();
        lists.admit()?;
        Ok((consumer == Some(NVME_HOST)).then(|| {
            lists.nvme_host_pds += 1;
            NvmeHostPd(self.clone())
        }))
    }

    pub(super) fn is_removing(&self) -> bool {
        self.lists.lock().is_removing
    }

    pub(super) fn add(&self, qp: &Arc<Queues>, is_gsi: bool) -> Result {
        let node = RBTreeNode::new(qp.key(), qp.clone(), GFP_KERNEL)?;
        let lists = &mut *self.lists.lock();
        lists.admit()?;
        let list = if is_gsi {
            &mut lists.gsi
        } else {
            &mut lists.others
        };
        list.insert(node);
        Ok(())
    }

    /// Undoes [`Self::add`], if that was done. The caller has a reference of its own to `qp`.
    pub(super) fn remove(&self, qp: &Queues) {
        let mut lists = self.lists.lock();
        lists.gsi.remove(&qp.key());
        lists.others.remove(&qp.key());
        lists.destroyed = lists.destroyed.wrapping_add(1);
    }

    /// Has each GSI QP watch its sends, after a command that firmware did not answer.
    pub(crate) fn suspect_dead_engine(&self) {
        for qp in self.lists.lock().gsi.values() {
            qp.control.run_now();
        }
    }

    /// The QPs of one list. The lock is free between them, so that consumers can destroy theirs.
    fn each(&self, list: fn(&Lists) -> &List) -> impl Iterator<Item = Arc<Queues>> + '_ {
        let mut from = 0;
        core::iter::from_fn(move || {
            let lists = self.lists.lock();
            let qp = list(&lists).cursor_lower_bound(&from)?.current().1.clone();
            from = qp.key() + 1;
            Some(qp)
        })
    }

    /// Stops every QP, and waits until the NVMe host has let go of the device. Returns whether it
    /// did so within `timeout`.
    ///
    /// nvme_rdma deletes all its controllers and their disks if it still has its PD when ib_core
    /// tells it of the removal. Without the PD it keeps them, and reconnects. It also puts its
    /// pooled CQs back before it frees the PD, which ib_core counts on.
    pub(crate) fn stop_all(&self, timeout: Delta) -> bool {
        let start = Instant::<Monotonic>::now();
        let in_time = || start.elapsed() < timeout;
        let wait_while = |condition: &mut dyn FnMut(&Lists) -> bool| {
            while condition(&self.lists.lock()) && in_time() {
                fsleep(POLL_INTERVAL);
            }
        };
        self.lists.lock().is_removing = true;

        // A QP that is left out is stopped when its consumer drains or destroys it.
        let others = self.each(|lists| &lists.others);
        for qp in others.take_while(|_| in_time()) {
            qp.control.stop_for_removal();
        }
        let mut latest = (self.lists.lock().destroyed, Instant::<Monotonic>::now());
        wait_while(&mut |lists| {
            if lists.destroyed != latest.0 {
                latest = (lists.destroyed, Instant::now());
            }
            !lists.others.is_empty() && latest.1.elapsed() < DISCONNECT_GRACE
        });

        // From here on every CM message fails, which ends each connect and disconnect under way.
        for qp in self.each(|lists| &lists.gsi) {
            qp.control.stop_for_removal();
        }
        wait_while(&mut |lists| lists.nvme_host_pds != 0);
        self.lists.lock().nvme_host_pds == 0
    }
}
