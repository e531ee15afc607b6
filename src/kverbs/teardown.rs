// SPDX-License-Identifier: GPL-2.0

//! Stopping all kernel QPs before the device is unregistered.
//!
//! Otherwise a consumer would wait for completions that a removed device never delivers.

use super::host::Qp;
use compat::code::ENETDOWN;
use core::ffi::CStr;
use kernel::{
    auxiliary,
    device::{Bound, Device},
    devres,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{aref::ARef, new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta, Instant, Monotonic, Msecs},
};

/// Consumers can react to their flushed QPs, until no kernel QP was destroyed for this long.
const DISCONNECT_GRACE: Delta = Delta::from_millis(500);

/// While ib_core removes the device, the GSI QPs run until no kernel QP was destroyed for this long.
///
/// The NVMe and SRP targets ignore a flush, and disconnect only then. Without that disconnect
/// request their clients wait for timeouts, after which ib_srp can fail its commands. The limit ends
/// ib_cm's wait for a device that completes no more sends.
const UNREGISTER_GRACE: Delta = Delta::from_secs(5);

/// An NVMe host that is connecting gets this long after its latest QP, before its QPs are stopped.
///
/// It ignores a flush until it is connected, and would wait a minute for its next command.
const CONNECT_GRACE: Delta = Delta::from_secs(3);

/// The kernel crate has no timed wait that ignores signals, so removal polls.
const POLL_INTERVAL: Delta = Delta::from_millis(10);

/// The module that allocates the NVMe host's PD.
///
/// No rule without this name keeps NVMe's disks. Removal has to wait for this PD, which takes up to
/// a minute with no sign of progress. The NVMe target, iSER, SRP and ib_mad free theirs only once
/// ib_core removes the device, so each removal would wait in vain for those. The verbs do not show
/// which kind a PD is.
const NVME_HOST: &CStr = c"nvme_rdma";

/// When removal stops a QP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    First,
    /// The QP carries the disconnect requests of the others. It is a GSI QP.
    Last,
}

/// How far the removal of the device is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Running,
    Stopping,
    /// ib_core removes the device. Only the GSI QPs may still run.
    Unregistering,
}

type List = RBTree<usize, Arc<Qp>>;

#[derive(Default)]
struct Lists {
    gsi: List,
    others: List,
    /// When the latest QP was destroyed, or a grace period began.
    latest_progress: Option<Instant<Monotonic>>,
    /// When the latest QP other than a GSI QP was created.
    latest_create: Option<Instant<Monotonic>>,
    nvme_host_pds: u32,
    stage: Stage,
}

impl Lists {
    fn note_progress(&mut self) {
        self.latest_progress = Some(Instant::now());
    }

    /// Returns how much is left of a `grace` period, which starts again at each destroy.
    fn left_of(&self, grace: Delta) -> Msecs {
        let passed = self.latest_progress.map_or(grace, |time| time.elapsed());
        (grace.as_millis() - passed.as_millis()).max(0) as Msecs
    }

    /// Refuses a new PD or QP once removal has begun.
    ///
    /// The NVMe host must fail at the first step of a reconnect. At a later step it deadlocks with
    /// the removal in rdma_cm. The error is `ENETDOWN`, because the NFS client retries after that.
    /// After `ENODEV` it would fail its I/O.
    fn admit(&self) -> Result {
        (self.stage == Stage::Running).then_some(()).ok_or(ENETDOWN)
    }
}

/// The kernel QPs of an adapter.
#[pin_data]
pub(crate) struct KernelQps {
    #[pin]
    lists: Mutex<Lists>,
}

/// Marks a PD of the NVMe host. Removal waits until the PD is freed.
pub(crate) struct NvmeHostPd(Arc<KernelQps>);

impl Drop for NvmeHostPd {
    fn drop(&mut self) {
        self.0.lists.lock().nvme_host_pds -= 1;
    }
}

impl KernelQps {
    pub(super) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            lists <- new_mutex!(Lists::default()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Lets the kernel module `consumer` have a PD, unless removal has begun.
    pub(crate) fn admit_pd(self: &Arc<Self>, consumer: &CStr) -> Result<Option<NvmeHostPd>> {
        let mut lists = self.lists.lock();
        lists.admit()?;
        Ok((consumer == NVME_HOST).then(|| {
            lists.nvme_host_pds += 1;
            NvmeHostPd(self.clone())
        }))
    }

    pub(super) fn is_removing(&self) -> bool {
        self.lists.lock().stage != Stage::Running
    }

    /// Returns how much longer the GSI QPs may run, once ib_core removes the device.
    pub(super) fn gsi_time_left(&self) -> Option<Msecs> {
        let lists = self.lists.lock();
        (lists.stage == Stage::Unregistering).then(|| lists.left_of(UNREGISTER_GRACE))
    }

    pub(super) fn add(&self, qp: &Arc<Qp>, order: Order) -> Result {
        let node = RBTreeNode::new(qp.key(), qp.clone(), GFP_KERNEL)?;
        let lists = &mut *self.lists.lock();
        lists.admit()?;
        let list = if order == Order::Last {
            &mut lists.gsi
        } else {
            lists.latest_create = Some(Instant::now());
            &mut lists.others
        };
        list.insert(node);
        Ok(())
    }

    /// Undoes [`Self::add`], if that was done. The caller has a reference of its own to `qp`.
    pub(super) fn remove(&self, qp: &Qp) {
        let mut lists = self.lists.lock();
        lists.gsi.remove(&qp.key());
        lists.others.remove(&qp.key());
        lists.note_progress();
    }

    /// Returns the number of GSI QPs. ib_mad destroys its QP if it cannot bring it up.
    pub(crate) fn gsi_count(&self) -> u32 {
        self.lists.lock().gsi.values().count() as u32
    }

    /// Iterates over one list. The lock is released between QPs, so consumers can destroy theirs.
    ///
    /// A cursor of Linux 6.18 needs a mutable list.
    fn each(&self, list: fn(&mut Lists) -> &mut List) -> impl Iterator<Item = Arc<Qp>> + '_ {
        let mut from = 0;
        core::iter::from_fn(move || {
            let lists = &mut *self.lists.lock();
            let qp = list(lists).cursor_lower_bound(&from)?.current().1.clone();
            from = qp.key() + 1;
            Some(qp)
        })
    }

    pub(super) fn gsi(&self) -> impl Iterator<Item = Arc<Qp>> + '_ {
        self.each(|lists| &mut lists.gsi)
    }

    pub(super) fn others(&self) -> impl Iterator<Item = Arc<Qp>> + '_ {
        self.each(|lists| &mut lists.others)
    }

    /// Stops the QPs, and waits until the NVMe host has freed its PD. Returns whether it did so
    /// within `timeout`. A GSI QP that may go on stops itself: see [`Self::gsi_time_left`].
    ///
    /// If nvme_rdma still has its PD when ib_core removes the device, it deletes all its
    /// controllers and their disks. Otherwise it keeps them, and reconnects. It returns its pooled
    /// CQs before it frees the PD, which ib_core relies on.
    pub(crate) fn stop_all(&self, timeout: Delta) -> bool {
        let start = Instant::<Monotonic>::now();
        let in_time = || start.elapsed() < timeout;
        let wait_while = |condition: &dyn Fn(&Lists) -> bool| {
            while condition(&self.lists.lock()) && in_time() {
                fsleep(POLL_INTERVAL);
            }
        };
        self.lists.lock().stage = Stage::Stopping;
        wait_while(&|lists| {
            let is_young = |time: Instant<Monotonic>| time.elapsed() < CONNECT_GRACE;
            lists.nvme_host_pds != 0 && lists.latest_create.is_some_and(is_young)
        });

        // A QP that the deadline leaves out is stopped when its consumer drains or destroys it.
        for qp in self.others().take_while(|_| in_time()) {
            qp.owner.control.stop_if_removing();
        }
        self.lists.lock().note_progress();
        wait_while(&|lists| {
            let is_in_use = !lists.others.is_empty() || lists.nvme_host_pds != 0;
            is_in_use && lists.left_of(DISCONNECT_GRACE) != 0
        });

        if self.lists.lock().nvme_host_pds != 0 {
            // From here on every MAD fails. That ends each connect and disconnect in progress.
            (self.gsi()).for_each(|qp| qp.owner.control.stop_if_removing());
            wait_while(&|lists| lists.nvme_host_pds != 0);
        }
        self.lists.lock().note_progress();
        self.lists.lock().stage = Stage::Unregistering;
        self.gsi().for_each(|qp| qp.owner.control.run_now());
        self.lists.lock().nvme_host_pds == 0
    }
}

/// A devres resource that stops all kernel QPs when the driver is unbound.
pub(crate) struct StopOnUnbind {
    qps: Arc<KernelQps>,
    timeout: Delta,
    device: ARef<Device>,
}

impl StopOnUnbind {
    /// Adds the resource to `owner`. Devres releases in reverse order, so the caller must have
    /// registered the RDMA device already.
    pub(crate) fn register(
        owner: &auxiliary::Device<Bound>,
        qps: Arc<KernelQps>,
        timeout: Delta,
    ) -> Result {
        let owner: &Device<Bound> = owner.as_ref();
        let this = Self {
            qps,
            timeout,
            device: owner.into(),
        };
        devres::register(owner, this, GFP_KERNEL)
    }
}

impl Drop for StopOnUnbind {
    fn drop(&mut self) {
        if !self.qps.stop_all(self.timeout) {
            dev_warn!(
                self.device,
                "the NVMe host has not let go within removal_timeout ({} s), and will delete its controllers\n",
                self.timeout.as_millis() / 1000
            );
        }
    }
}
