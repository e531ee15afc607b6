// SPDX-License-Identifier: GPL-2.0

//! The completion events of a program's CQ. [`mana_hw::wakeup`] decides those that the driver
//! raises after a throttle event.

use gdma::vector::CqHandler;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Instant, Monotonic},
};
use mana_hw::{
    completion::Newest,
    wakeup::{Recheck, Wakeups},
};
use rdma::{
    event::CqEvents,
    uverbs::umem::{Reader, Umem},
    verbs::cq::Init,
};

/// A user CQ that has a completion channel.
pub(crate) struct EventedCq {
    events: CqEvents,
    ring: Reader,
    entries: u32,
    created: Instant<Monotonic>,
}

impl EventedCq {
    /// The CQ that `init` describes, in the ring `umem`. `None` if it has no channel.
    pub(crate) fn new(init: &Init, umem: &Umem) -> Result<Option<Arc<Self>>> {
        let new = || {
            let cq = Self {
                events: init.events.clone(),
                ring: umem.reader()?,
                entries: init.entries,
                created: Instant::now(),
            };
            Ok(Arc::new(cq, GFP_KERNEL)?)
        };
        init.has_channel.then(new).transpose()
    }

    fn newest(&self) -> Newest {
        Newest::find(self.entries, |offset| {
            self.ring.read(offset as usize).unwrap_or_default()
        })
    }

    fn now_ms(&self) -> u64 {
        self.created.elapsed().as_millis().unsigned_abs()
    }
}

/// Raises the events of an [`EventedCq`], for as long as it has one id in firmware.
pub(crate) struct Notifier {
    cq: Arc<EventedCq>,
    wakeups: Wakeups,
}

impl Notifier {
    pub(super) fn new(cq: &Arc<EventedCq>) -> Self {
        Self {
            wakeups: Wakeups::new(cq.newest()),
            cq: cq.clone(),
        }
    }
}

impl CqHandler for Notifier {
    fn interrupt(&mut self) {
        self.wakeups
            .device_event(self.cq.newest(), self.cq.now_ms());
        self.cq.events.completion();
    }

    fn sweep(&mut self, throttled: bool) -> Recheck {
        let cq = &self.cq;
        let (is_due, recheck) = self.wakeups.check(|| cq.newest(), throttled, cq.now_ms());
        if is_due {
            cq.events.completion();
        }
        recheck
    }
}
