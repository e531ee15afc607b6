// SPDX-License-Identifier: GPL-2.0

//! The completion events of a user CQ.
//!
//! After a throttle event the driver has to raise events itself. [`mana_hw::wakeup`] decides when.

use gdma::vector::CqHandler;
use kernel::{
    prelude::*,
    sync::Arc,
    time::{Instant, Monotonic},
};
use mana_hw::{
    completion::CqeSnapshot,
    wakeup::{EventRecovery, Recheck},
};
use rdma::{
    event::CqEvents,
    uverbs::umem::{Reader, Umem},
    verbs::cq::InitAttr,
};

/// A user CQ that has a completion channel.
struct ChannelCq {
    events: CqEvents,
    ring: Reader,
    entries: u32,
    created: Instant<Monotonic>,
}

impl ChannelCq {
    fn newest(&self) -> CqeSnapshot {
        CqeSnapshot::find(self.entries, |offset| {
            self.ring.read(offset as usize).unwrap_or_default()
        })
    }

    fn now_ms(&self) -> u64 {
        self.created.elapsed().as_millis().unsigned_abs()
    }
}

/// The completion events of a user CQ. A CQ without a completion channel has none.
pub(crate) struct UserCqEvents(Option<Arc<ChannelCq>>);

impl UserCqEvents {
    /// Prepares the events of the CQ that `attr` describes. Its ring is `umem`.
    pub(crate) fn new(attr: &InitAttr, umem: &Umem) -> Result<Self> {
        if !attr.has_channel {
            return Ok(Self(None));
        }
        let cq = ChannelCq {
            events: attr.events.clone(),
            ring: umem.reader()?,
            entries: attr.entries,
            created: Instant::now(),
        };
        Ok(Self(Some(Arc::new(cq, GFP_KERNEL)?)))
    }

    /// Returns the handler for one firmware CQ on this ring.
    pub(crate) fn handler(&self) -> Result<Option<KBox<dyn CqHandler>>> {
        let Some(cq) = &self.0 else { return Ok(None) };
        let handler = UserCqHandler {
            wakeups: EventRecovery::new(cq.newest()),
            cq: cq.clone(),
        };
        Ok(Some(KBox::new(handler, GFP_KERNEL)?))
    }
}

struct UserCqHandler {
    cq: Arc<ChannelCq>,
    wakeups: EventRecovery,
}

impl CqHandler for UserCqHandler {
    fn interrupt(&mut self) {
        self.wakeups
            .device_event(self.cq.newest(), self.cq.now_ms());
        self.cq.events.completion();
    }

    fn check_lost_event(&mut self, throttled: bool) -> Recheck {
        let cq = &self.cq;
        let (is_due, recheck) = self.wakeups.check(|| cq.newest(), throttled, cq.now_ms());
        if is_due {
            cq.events.completion();
        }
        recheck
    }
}
