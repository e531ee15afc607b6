// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A device context: its QPs, and stopping those that have failed or have lost their device.

use crate::{
    host::Qp,
    qp,
    shim::{self, lock::lock, memory::DoorbellPage, sys, uverbs::Uverbs},
    watchdog::Watchdog,
};
use std::{
    collections::HashMap,
    mem,
    sync::{
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
        Arc, Mutex,
    },
};

/// How long a program waits in vain before the provider asks the kernel for the cause.
pub(crate) const IDLE_MS: u32 = 500;

pub(crate) struct Context {
    pub(crate) uverbs: Uverbs,
    pub(crate) doorbells: DoorbellPage,
    pub(crate) device: sys::ibv_device_attr,
    /// Each QP under the address of its `ibv_qp`, by which asynchronous events name it.
    pub(crate) qps: Mutex<HashMap<usize, Arc<Qp>>>,
    pub(crate) watchdog: Watchdog,
    /// The QPs that have failed, and that may still be running in the device.
    failed: Mutex<Vec<usize>>,
    has_new_failure: AtomicBool,
    /// When all QPs were last checked, in the time of [`shim::now`].
    checked_at: AtomicU32,
}

impl Context {
    pub(crate) fn new(
        uverbs: Uverbs,
        doorbells: DoorbellPage,
        device: sys::ibv_device_attr,
    ) -> Self {
        Self {
            uverbs,
            doorbells,
            device,
            qps: Mutex::default(),
            watchdog: Watchdog::default(),
            failed: Mutex::default(),
            has_new_failure: false.into(),
            checked_at: shim::now().into(),
        }
    }

    fn find(&self, key: usize) -> Option<Arc<Qp>> {
        lock(&self.qps).get(&key).cloned()
    }

    /// Notes a QP for [`Self::stop_failed_qps`]. The caller may hold the engine's locks.
    pub(crate) fn note_failure(&self, key: usize) {
        lock(&self.failed).push(key);
        self.has_new_failure.store(true, Relaxed);
    }

    pub(crate) fn has_new_failure(&self) -> bool {
        self.has_new_failure.load(Relaxed)
    }

    /// Moves the failed QPs to ERR, which flushes them. A QP stays noted if the kernel refuses.
    #[cold]
    pub(crate) fn stop_failed_qps(&self) {
        self.has_new_failure.store(false, Relaxed);
        let mut keys = mem::take(&mut *lock(&self.failed));
        keys.retain(|&key| self.find(key).is_some_and(|qp| qp::stop(&qp).is_err()));
        lock(&self.failed).append(&mut keys);
    }

    /// Follows an asynchronous event that says that a QP has failed.
    pub(crate) fn qp_has_failed(&self, key: usize) {
        // The program may have reset the QP since. Only mana_rdma can tell.
        let qp = self
            .find(key)
            .filter(|qp| qp::has_failed_in_kernel(qp) != Some(false));
        qp.inspect(|qp| qp.report_fault());
        self.stop_failed_qps();
    }

    fn all_qps(&self) -> Vec<Arc<Qp>> {
        lock(&self.qps).values().cloned().collect()
    }

    /// Flushes all QPs if the kernel has taken the device away, or does so within `wait_ms`.
    pub(crate) fn check_removal(&self, wait_ms: i32) {
        if self.uverbs.is_removed(wait_ms) {
            self.all_qps().iter().for_each(|qp| qp.fail());
        }
    }

    /// Flushes the QPs that have stopped without an error CQE, or whose error CQE is in a CQ that
    /// the program does not poll. The program would wait for them for ever.
    pub(crate) fn find_silent_failures(&self) {
        self.check_removal(0);
        // An event that the program never reads stays there. So allow a millisecond for each query.
        let (now, pause_ms) = (shim::now(), lock(&self.qps).len() as u32);
        if now.wrapping_sub(self.checked_at.load(Relaxed)) >= pause_ms.max(100) {
            self.checked_at.store(now, Relaxed);
            let has_event = self.uverbs.has_async_event();
            for qp in self.all_qps() {
                qp.find_unread_errors();
                if has_event {
                    // A query moves a QP with a fatal event to ERR.
                    _ = qp::query(&qp);
                }
            }
        }
        self.stop_failed_qps();
    }
}
