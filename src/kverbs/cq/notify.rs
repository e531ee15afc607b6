// SPDX-License-Identifier: GPL-2.0

//! The completion events of a kernel CQ: arming, moderation and calling the handler.
//!
//! A timer takes the place of the device's interrupt for flushes, and while moderation delays the
//! arm doorbell.

use super::{CqDatapath, CqInner, CqState};
use core::mem;
use gdma::vector::CqHandler;
use kernel::{sync::atomic::Full, time::Delta};
use mana_hw::{moderation::Moderation, wakeup::Recheck};
use rdma::{sync::Once, timer::TimerHandler};

/// The values of [`CqInner::request`].
pub(super) mod request {
    /// The consumer waits for no event.
    pub(crate) const NONE: u32 = 0;
    /// The device or the timer will raise the event.
    pub(crate) const ARMED: u32 = 1;
    /// The consumer has been told to poll again. That poll arms the CQ.
    pub(crate) const AFTER_POLL: u32 = 2;
}

impl CqInner {
    /// Calls the completion handler, if the consumer waits for that.
    fn notify(&self) {
        // The exchange comes before the handler, which may make the consumer arm again.
        if self.request.xchg(request::NONE, Full) != request::NONE {
            self.events.completion();
        }
    }

    /// Calls the handler of an armed CQ that has completions. Rings the arm doorbell of an empty one.
    ///
    /// It does neither while moderation delays the doorbell, unless the delay `has_expired`.
    fn notify_or_arm(&self, has_expired: bool) {
        let (has_completions, has_error) = self.state.with(|state| {
            state.is_arm_delayed &= !has_expired;
            let has_completions = self.has_completions();
            if state.is_arm_delayed {
                return (false, false);
            }
            if !has_completions && self.request.read_once() != request::NONE {
                state.ring.arm();
            }
            (has_completions, mem::take(&mut state.is_error_pending))
        });
        if has_error {
            self.events.error();
        }
        if has_completions {
            self.notify();
        }
    }
}

impl TimerHandler for CqInner {
    fn expire(&self) {
        self.notify_or_arm(true);
    }
}

impl CqHandler for CqDatapath {
    fn interrupt(&mut self) {
        self.0.notify();
    }

    /// Makes up for a completion event that the device may have replaced with a throttle event.
    fn check_lost_event(&mut self, _throttled: bool) -> Recheck {
        self.0.notify_or_arm(false);
        Recheck::Never
    }
}

impl CqDatapath {
    /// Requests a completion event. Returns whether the consumer must poll again.
    ///
    /// A consumer that asks to `report_missed` completions polls them at once. An arm doorbell
    /// before that poll would raise an interrupt for nothing.
    #[inline(always)]
    pub(crate) fn arm(&self, report_missed: bool) -> bool {
        if report_missed && self.0.has_completions() {
            self.0.request.write_once(request::AFTER_POLL);
            return true;
        }
        self.0.state.with(
            #[inline(always)]
            |state| self.request_event(state),
        )
    }

    /// Returns whether the CQ holds a CQE that will raise no event.
    ///
    /// The doorbell has the consumer index, so a CQE that comes just before it still raises one.
    #[inline(always)]
    pub(super) fn request_event(&self, state: &mut CqState) -> bool {
        self.0.request.write_once(request::ARMED);
        if self.0.flush_list.has_work() {
            self.0.start(Delta::ZERO);
        } else if !state.is_arm_delayed {
            match state.moderation.hold(state.ring.consumed()) {
                Some(period_us) => self.delay_arm(state, period_us),
                None => return state.ring.arm(),
            }
        }
        false
    }

    #[inline(never)]
    fn delay_arm(&self, state: &mut CqState, period_us: u16) {
        state.is_arm_delayed = true;
        self.0.start(Delta::from_micros(period_us.into()));
        // That may have replaced the expiry time of a flush that was just scheduled.
        if self.0.flush_list.has_work() {
            self.0.start(Delta::ZERO);
        }
    }

    pub(crate) fn moderate(&self, count: u16, period_us: u16) {
        self.0.state.with(|state| {
            state.moderation = Moderation::new(count, period_us);
            if state.is_arm_delayed {
                self.0.start(Delta::ZERO);
            }
        });
    }
}
