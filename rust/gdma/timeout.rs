// SPDX-License-Identifier: GPL-2.0

//! How long mana.ko waits for a reply, and what follows a timeout.
//!
//! After one timeout mana.ko waits only 1 ms for each reply, for good. Firmware that is merely
//! slower than that would look dead. So the driver asks firmware whether it is still there. If it
//! answers, the driver restores the wait. If not, the driver [halts](crate::halt) the function.

use crate::{function::State, Gdma};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    time::{delay::fsleep, Delta, Msecs},
};

/// The values of `hwc_timeout` during a reset, and after a timeout.
const RESETTING_MS: Msecs = 0;
const GIVEN_UP_MS: Msecs = 1;

/// mana.ko's initial `hwc_timeout`, for a channel that has timed out before the driver was bound.
const DEFAULT_MS: Msecs = 30_000;

/// Firmware is dead if it answers none of so many queries, each within so long.
const QUERIES: u32 = 3;
const QUERY_MS: Msecs = 2000;

/// mana.ko discards a stray reply that arrives while no command waits.
const QUERY_PAUSE: Delta = Delta::from_millis(100);

/// The time that all commands of a teardown of the PCI function may take, and that the last may
/// overrun it by. Hyper-V waits 60 s for a function that it ejects.
const TEARDOWN_MS: Msecs = 30_000;
const OVERRUN_MS: Msecs = 5000;

/// The waits of one command channel.
#[derive(Default)]
pub(crate) struct Waits {
    /// The latest `hwc_timeout` that mana.ko or the host has chosen.
    usual: Option<Msecs>,
    /// How long commands have taken since mana.ko began to tear the function down.
    teardown_us: i64,
}

impl Gdma {
    /// Returns mana.ko's `hwc_timeout`.
    fn timeout(&self) -> &Atomic<Msecs> {
        // SAFETY: By the type invariant, the command channel is valid while `self` lives. mana.ko
        // accesses the field with single, aligned loads and stores.
        unsafe { Atomic::from_ptr(&raw mut (*self.channel()).hwc_timeout) }
    }

    /// Changes the wait, unless mana.ko or the host has done so since it was `old`.
    fn change_timeout(&self, old: Msecs, new: Msecs) {
        let _ = self.timeout().cmpxchg(old, new, Relaxed);
    }

    /// Returns whether mana.ko has stopped waiting for replies because it will reset the function.
    pub(crate) fn is_resetting(&self) -> bool {
        self.timeout().load(Relaxed) == RESETTING_MS
    }

    /// Returns whether a command has timed out, be it the driver's or mana.ko's own.
    pub(crate) fn has_given_up(&self) -> bool {
        self.timeout().load(Relaxed) <= GIVEN_UP_MS
    }

    /// Makes mana.ko give up at once on each later command.
    pub(crate) fn stop_waiting(&self) {
        let timeout = self.timeout().load(Relaxed);
        self.change_timeout(timeout, timeout.min(GIVEN_UP_MS));
    }

    /// Prepares the channel for a command. `ETIMEDOUT` if the function is halted.
    pub(crate) fn admit(&self, state: &mut State) -> Result {
        let timeout = self.timeout().load(Relaxed);
        if timeout <= GIVEN_UP_MS {
            self.recover_from_timeout(state);
        } else if self.is_going_down() {
            let spent = (state.channel.waits.teardown_us / 1000).try_into();
            match TEARDOWN_MS.checked_sub(spent.unwrap_or(Msecs::MAX)) {
                Some(left) => self.change_timeout(timeout, timeout.min(left + OVERRUN_MS)),
                None => self.halt_locked(state, "firmware is too slow for the removal"),
            }
        } else {
            state.channel.waits.usual = Some(timeout);
        }
        state.halt.is_none().then_some(()).ok_or(ETIMEDOUT)
    }

    /// Records that a command has taken `time`.
    pub(crate) fn count_wait(&self, waits: &mut Waits, time: Delta) {
        if self.is_going_down() {
            waits.teardown_us = waits.teardown_us.saturating_add(time.as_micros_ceil());
        }
    }

    /// Restores mana.ko's wait if firmware answers again, and else halts the function.
    ///
    /// A channel that is about to end is not worth the time.
    #[cold]
    pub(crate) fn recover_from_timeout(&self, state: &mut State) {
        state.channel.replies.note_timeout();
        for _ in 0..QUERIES {
            if self.is_going_down() {
                return;
            }
            let timeout = self.timeout().load(Relaxed);
            if timeout == RESETTING_MS {
                return;
            }
            self.change_timeout(timeout, QUERY_MS);
            if self.is_answering(&mut state.channel.replies) {
                let usual = state.channel.waits.usual.unwrap_or(DEFAULT_MS);
                self.change_timeout(QUERY_MS, usual);
                return;
            }
            fsleep(QUERY_PAUSE);
        }
        self.halt_locked(state, "firmware does not answer");
    }
}
