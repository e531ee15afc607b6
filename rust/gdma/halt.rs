// SPDX-License-Identifier: GPL-2.0

//! Halting a PCI function: the way to end DMA without firmware's help, and to get a reset.
//!
//! The driver clears Bus Master Enable. mana.ko's next poll for statistics then times out, and
//! mana.ko resets the function. The driver sets the bit again once that reset has torn the command
//! channel down. If no reset comes, the driver has mana.ko probed again. `docs/robustness.md` has
//! the reasons and the cost.

use crate::{
    bindings,
    function::{Function, State, FUNCTIONS},
    raw_device, Gdma,
};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{atomic::Relaxed, Arc},
    time::{Delta, Instant, Monotonic, Msecs},
};
use rdma::work::{Work, WorkHandler, WorkQueue};

/// mana.ko sleeps for ten seconds between the teardown and the set-up of a reset.
pub(crate) const WATCH_MS: Msecs = 100;

/// mana.ko's poll has stopped if it starts no reset for this long. A command that was in flight can
/// delay the poll by 30 s. An older mana.ko never starts a reset by itself.
const RESET_PATIENCE: Delta = Delta::from_secs(45 * bindings::COMPAT_HELPER_MANA_RESETS as i64);

/// The state of a halted function.
pub(crate) struct Halt {
    since: Instant<Monotonic>,
    had_carrier: bool,
}

impl Function {
    /// Ends a halt if the function has been torn down. Returns whether its reset is overdue.
    pub(crate) fn check_halt(&self) -> bool {
        if !self.is_halted.load(Relaxed) {
            return false;
        }
        let mut state = self.state.lock();
        let Some(halt) = &state.halt else {
            return false;
        };
        // SAFETY: `self.device` is a PCI device, by the invariant of `Gdma`.
        match unsafe {
            bindings::mana_helper_resume_dma(raw_device(&self.device), halt.had_carrier)
        } {
            bindings::MANA_HELPER_HALT_ENDED => {
                state.halt = None;
                self.is_halted.store(false, Relaxed);
                false
            }
            bindings::MANA_HELPER_AWAITS_RESET => halt.since.elapsed() > RESET_PATIENCE,
            _ => false,
        }
    }

    /// Unbinds mana.ko from the function and binds it again. No lock may be held.
    fn reprobe(&self) {
        dev_err!(self.device, "mana.ko starts no reset: probing it again\n");
        // SAFETY: `self.device` is a reference to a valid device. mana.ko logs a failed probe.
        unsafe { bindings::device_reprobe(raw_device(&self.device)) };
    }
}

/// The module's work item that sees each halted function through its reset.
pub(crate) struct HaltWatcher;

impl HaltWatcher {
    pub(crate) fn new() -> Result<Arc<Work<Self>>> {
        let class = (c"mana_rdma halt", static_lock_class!());
        Arc::pin_init(Work::new(WorkQueue::system(), class, Self), GFP_KERNEL)
    }
}

impl WorkHandler for HaltWatcher {
    fn run(&self) -> Option<Msecs> {
        // A record that moves meanwhile is checked in the next run.
        for function in (0..).map_while(|index| FUNCTIONS.lock().get(index)) {
            if function.check_halt() {
                function.reprobe();
            }
        }
        let mut functions = FUNCTIONS.lock();
        functions.forget_unneeded();
        functions.has_halted().then_some(WATCH_MS)
    }
}

impl Gdma {
    /// Ends all DMA of the PCI function, Ethernet's too, and has mana.ko reset the function.
    ///
    /// When this returns, the device cannot reach memory through any object that exists now. Each
    /// later command fails with `ETIMEDOUT`. `cause` goes to the log.
    pub fn halt(&self, cause: &str) {
        self.halt_locked(&mut self.function.state.lock(), cause);
    }

    #[cold]
    pub(crate) fn halt_locked(&self, state: &mut State, cause: &str) {
        if state.halt.is_some() {
            return;
        }
        dev_err!(
            self.parent(),
            "{}: stopping all DMA until the PCI function is reset\n",
            cause
        );
        // SAFETY: By the type invariant, the context and its netdevs are valid, and its `dev` is a
        // PCI device.
        let had_carrier = unsafe { bindings::mana_helper_stop_dma(self.context()) };
        self.stop_waiting();
        state.halt = Some(Halt {
            since: Instant::now(),
            had_carrier,
        });
        self.function.is_halted.store(true, Relaxed);
        self.function.watcher.run_after(WATCH_MS);
    }

    /// Returns whether the function is [halted](Self::halt).
    pub fn is_halted(&self) -> bool {
        self.function.is_halted.load(Relaxed)
    }

    /// Has the function reset, if an object that the driver has lost track of may be in the way.
    ///
    /// If that does not help, there is no second reset until [`Self::confirm_health`].
    pub fn reset_to_recover(&self, cause: &str) {
        let state = &mut *self.function.state.lock();
        if state.channel.may_have_orphans() && !state.has_tried_reset && !self.is_going_down() {
            state.has_tried_reset = true;
            self.halt_locked(state, cause);
        }
    }

    /// Records that the device has come up whole.
    pub fn confirm_health(&self) {
        self.function.state.lock().has_tried_reset = false;
    }
}
