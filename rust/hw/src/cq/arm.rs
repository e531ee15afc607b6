// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Arming a CQ, and deciding when its consumer gets an event.
//!
//! The CQ's timer takes the place of the device's interrupt for flushes, and while moderation
//! delays the arm doorbell.

use super::{moderation::Moderation, Cq, CqState};
use crate::host::{Host, Lock, Map, SharedWord, Timer};
use core::mem;

impl<H: Host> Cq<H> {
    /// Requests a completion event. Returns whether the consumer must poll again.
    ///
    /// A consumer that asks to `report_missed` completions polls them at once. An arm doorbell
    /// before that poll would raise an interrupt for nothing.
    #[inline]
    pub fn arm(&self, report_missed: bool) -> bool {
        if report_missed && self.has_completions() {
            self.arm_after_poll.store(1);
            return true;
        }
        self.state.with(|state| self.request_event(state))
    }

    /// Returns whether the CQ holds a CQE that will raise no event.
    ///
    /// The doorbell has the consumer index, so a CQE that comes just before it still raises one.
    #[inline(always)]
    pub(super) fn request_event(&self, state: &mut CqState<H>) -> bool {
        state.arms = state.arms.wrapping_add(1);
        self.arms.store(state.arms);
        if state.flush_list.has_work() {
            self.timer.start(0);
        } else if !state.is_arm_delayed {
            let Some(period_us) = state.moderation.hold(state.ring.consumed()) else {
                return state.ring.arm();
            };
            state.is_arm_delayed = true;
            self.timer.start(period_us);
        }
        false
    }

    /// Requests a completion event for a program, which gets the device's events without a
    /// [`Notifier`].
    pub fn arm_device(&self) {
        self.state.with(|state| {
            if let Some(cqe) = state.ring.arm().then(|| state.ring.skipped()) {
                if let Some(route) = state.routes.get(cqe.group().key()) {
                    route.qp.queues.with_nested(|queues| queues.arm_past(&cqe));
                }
            }
            if state.flush_list.has_work() {
                self.timer.start_for_flush(state.ring.is_answered());
            }
        });
    }

    /// Delays each event until there are `count` completions, or for at most `period_us`.
    pub fn moderate(&self, count: u16, period_us: u16) {
        self.state.with(|state| {
            state.moderation = Moderation::new(count, period_us);
            if state.is_arm_delayed {
                self.timer.start(0);
            }
        });
    }
}

/// The events that are due to a CQ's consumer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// The CQ has overrun.
    pub error: bool,
    /// The completion event.
    pub completion: bool,
}

/// Gives a consumer at most one completion event for each arm.
///
/// The host keeps it under the lock that serialises the CQ's events. So an interrupt that the
/// consumer waits for needs neither the CQ's lock nor an atomic exchange.
#[derive(Default)]
pub struct Notifier {
    /// How often the CQ had been armed at the latest event.
    answered: u64,
}

impl Notifier {
    /// Follows a completion event from the device. Returns whether the consumer waits for one.
    #[inline]
    pub fn interrupt(&mut self, cq: &Cq<impl Host>) -> bool {
        self.answer(cq.arms.load()) || self.answer_under_lock(cq)
    }

    /// An arm that rings no doorbell has no barrier, so its count may not have reached this CPU.
    /// Under the lock, either the count is there, or the arm comes later and finds the CQE.
    #[cold]
    fn answer_under_lock(&mut self, cq: &Cq<impl Host>) -> bool {
        cq.state.with(|state| self.answer(state.arms))
    }

    fn answer(&mut self, arms: u64) -> bool {
        mem::replace(&mut self.answered, arms) != arms
    }

    /// Follows the expiry of the timer, or else a throttle event that may have replaced an interrupt.
    ///
    /// An armed CQ gets its event if it has completions. Otherwise its arm doorbell rings, unless
    /// moderation still delays that.
    pub fn check(&mut self, cq: &Cq<impl Host>, has_expired: bool) -> Events {
        cq.state.with(|state| {
            state.is_arm_delayed &= !has_expired;
            if state.is_arm_delayed {
                return Events::default();
            }
            let has_completions = cq.has_completions();
            if !has_completions && state.arms != self.answered {
                state.ring.arm();
            }
            Events {
                error: mem::take(&mut state.is_error_pending),
                completion: has_completions && self.answer(state.arms),
            }
        })
    }
}
