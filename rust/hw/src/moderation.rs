// SPDX-License-Identifier: GPL-2.0

//! When to hold back the arm doorbell, so that one interrupt serves several completions.
//!
//! Software cannot see completions gather, so a hold always lasts the whole period, and costs a
//! timer interrupt and some latency even if none came. Holds that gather too little are
//! therefore tried less and less often.

/// A hold has paid if this many completions were waiting after it.
const WORTHWHILE: u32 = 2;

/// The shortest hold. An interrupt takes a few microseconds itself, so a shorter one would only
/// trade the device's interrupt for the timer's.
const MIN_PERIOD_US: u16 = 8;

/// The most arms to let through between two holds that do not pay.
const MAX_PAUSE: u8 = 32;

/// The moderation state of one completion queue. The default is off.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moderation {
    period_us: u16,
    /// Whether the previous arm was held.
    held: bool,
    /// The completions polled since.
    gathered: u32,
    /// The arms to let through after the next hold that does not pay.
    pause: u8,
    /// The arms still to let through.
    passes: u8,
}

impl Moderation {
    /// Asks for an event after `count` completions or `period_us`, whichever is first.
    pub fn new(count: u16, period_us: u16) -> Self {
        Self {
            period_us: if count > 1 { period_us } else { 0 },
            ..Self::default()
        }
    }

    /// Notes that a poll gave `completions`.
    #[inline]
    pub fn polled(&mut self, completions: u32) {
        self.gathered = self.gathered.wrapping_add(completions);
    }

    /// Decides about one arm: for how many microseconds to hold it back, if at all.
    pub fn hold(&mut self) -> Option<u16> {
        if self.period_us == 0 {
            return None;
        }
        if core::mem::take(&mut self.gathered) >= WORTHWHILE && self.held {
            self.pause = 0;
        } else if self.held {
            self.passes = self.pause;
            self.pause = (self.pause * 2).clamp(1, MAX_PAUSE);
        }
        self.held = self.passes == 0;
        self.passes = self.passes.saturating_sub(1);
        self.held.then_some(self.period_us.max(MIN_PERIOD_US))
    }
}
