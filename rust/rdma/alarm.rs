// SPDX-License-Identifier: GPL-2.0

//! A timer that can be set again and again, under any lock.
//!
//! Each start of the kernel crate's `HrTimer` gives a handle whose drop waits for the callback,
//! which rules out restarting it under a lock that the callback takes.

use crate::bindings;
use core::ops::Deref;
use kernel::{prelude::*, time::Delta, types::Opaque};

/// What an [`Alarm`] wakes.
pub trait Sleeper: Send + Sync + 'static {
    /// Runs in interrupt context when the time is up, and so must not sleep.
    fn wake(&self);
}

/// A `T` with a timer. Dropping it waits for a running [`Sleeper::wake`].
///
/// # Invariants
///
/// `timer` is set up, with `expire` as its function.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub struct Alarm<T: Sleeper> {
    #[pin]
    timer: Opaque<bindings::hrtimer>,
    #[pin]
    sleeper: T,
}

// SAFETY: A timer can be started and cancelled from any thread, and `T` is `Send`.
unsafe impl<T: Sleeper> Send for Alarm<T> {}

// SAFETY: Timers do their own locking, and `T` is `Sync`.
unsafe impl<T: Sleeper> Sync for Alarm<T> {}

impl<T: Sleeper> Alarm<T> {
    /// An alarm that is not set.
    pub fn new(sleeper: impl PinInit<T>) -> impl PinInit<Self> {
        pin_init!(Self {
            sleeper <- sleeper,
            // SAFETY: `timer` is valid and pinned.
            timer <- Opaque::ffi_init(|timer| unsafe {
                let clock = bindings::CLOCK_MONOTONIC as bindings::clockid_t;
                let mode = bindings::hrtimer_mode_HRTIMER_MODE_REL;
                bindings::hrtimer_setup(timer, Some(Self::expire), clock, mode);
            }),
        })
    }

    /// Wakes the sleeper after `delay`, in place of any earlier setting.
    pub fn set(&self, delay: Delta) {
        let mode = bindings::hrtimer_mode_HRTIMER_MODE_REL;
        // SAFETY: The timer is set up by the type invariant, and `drop` cancels it.
        unsafe { bindings::hrtimer_start_range_ns(self.timer.get(), delay.as_nanos(), 0, mode) };
    }

    /// # Safety
    ///
    /// `timer` must be that of a live `Self`.
    unsafe extern "C" fn expire(timer: *mut bindings::hrtimer) -> bindings::hrtimer_restart {
        // SAFETY: The timer is at offset 0, and `drop` waits for this function.
        unsafe { &(*timer.cast::<Self>()).sleeper }.wake();
        bindings::hrtimer_restart::HRTIMER_NORESTART
    }
}

impl<T: Sleeper> Deref for Alarm<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.sleeper
    }
}

#[pinned_drop]
impl<T: Sleeper> PinnedDrop for Alarm<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The timer is set up by the type invariant.
        unsafe { bindings::hrtimer_cancel(self.timer.get()) };
    }
}
