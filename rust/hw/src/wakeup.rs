// SPDX-License-Identifier: GPL-2.0

//! Completion events for a user CQ whose EQ has been throttled.
//!
//! A throttle event names no CQ, and the kernel sees neither the arm doorbells of user space nor
//! its consumer index. So the driver cannot know whether a CQ's event was replaced.
//!
//! A missing event leaves the program asleep. A needless one can do the same: rdma-core then arms
//! past the last entry, and the device's next event is late. The driver therefore watches the
//! ring after a throttle event, and reports each new entry itself. It stops when the device's own
//! events show that the program is armed correctly again.

use crate::completion::Newest;

/// After this long without an event, a program has read all events that were queued for it.
const QUIET_MS: u64 = 100;

/// A program that polls without arming never reads its events, and ib_uverbs keeps each one.
/// After this many with none from the device, the driver raises one per [`SLOW_MS`].
const MAX_UNCONFIRMED: u32 = 1 << 14;
const SLOW_MS: u64 = 1000;

/// What the device's arm state may be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arm {
    /// It is what the program believes.
    Intact,
    /// A throttle event may have used it up.
    MaybeUsed,
    /// The program may have armed twice. The next event can then come from the older arm.
    MaybeDoubled,
    /// The program may not have read the driver's events yet, and will arm for each.
    Unsettled,
}

/// When the driver must look at a CQ again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recheck {
    /// Only after the next throttle event.
    Never,
    /// After a while: the CQ is idle.
    Later,
    /// At the next tick.
    Soon,
}

/// Decides which completion events the driver raises for one user CQ.
pub struct Wakeups {
    arm: Arm,
    /// The ring at the latest event, and the time of that event.
    reported: Newest,
    reported_ms: u64,
    /// Whether an earlier check saw an entry that has had no event.
    is_overdue: bool,
    /// The driver's own events since the device's last.
    unconfirmed: u32,
}

impl Wakeups {
    /// For a CQ that cannot have had an event yet.
    pub fn new(ring: Newest) -> Self {
        Self {
            arm: Arm::Intact,
            reported: ring,
            reported_ms: 0,
            is_overdue: false,
            unconfirmed: 0,
        }
    }

    fn report(&mut self, ring: Newest, now_ms: u64) {
        (self.reported, self.reported_ms, self.is_overdue) = (ring, now_ms, false);
    }

    /// Notes an event from the device, which the caller then passes on.
    pub fn device_event(&mut self, ring: Newest, now_ms: u64) {
        self.report(ring, now_ms);
        self.unconfirmed = 0;
        self.arm = match self.arm {
            Arm::Intact | Arm::MaybeUsed => Arm::Intact,
            Arm::MaybeDoubled => Arm::MaybeUsed,
            Arm::Unsettled => Arm::Unsettled,
        };
    }

    /// Returns whether the caller must raise an event now, and when to check again.
    ///
    /// `throttled` says whether the EQ has had a throttle event since the last check.
    pub fn check(
        &mut self,
        ring: impl FnOnce() -> Newest,
        throttled: bool,
        now_ms: u64,
    ) -> (bool, Recheck) {
        if self.arm == Arm::Intact {
            if !throttled {
                return (false, Recheck::Never);
            }
            self.arm = Arm::MaybeUsed;
        }
        let (ring, quiet_ms) = (ring(), now_ms.saturating_sub(self.reported_ms));
        if ring == self.reported {
            if self.arm == Arm::Unsettled && quiet_ms >= QUIET_MS {
                self.arm = Arm::MaybeDoubled;
            }
            return (false, Recheck::Later);
        }
        if self.unconfirmed >= MAX_UNCONFIRMED && quiet_ms < SLOW_MS {
            return (false, Recheck::Later);
        }
        // Without a throttle event, the device's own event may be on its way.
        if !(throttled || self.is_overdue) {
            self.is_overdue = true;
            return (false, Recheck::Soon);
        }
        self.report(ring, now_ms);
        self.unconfirmed = self.unconfirmed.saturating_add(1);
        self.arm = Arm::Unsettled;
        (true, Recheck::Soon)
    }
}
