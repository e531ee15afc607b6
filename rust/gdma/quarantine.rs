// SPDX-License-Identifier: GPL-2.0

//! The quarantine: memory that the device may still access by DMA.
//!
//! Memory comes here when firmware does not confirm a destroy, or does not answer a create. It is
//! freed only when the device is known to have stopped DMA.
//!
//! The usual cause is a reset of the PCI function, which finishes only after the auxiliary devices
//! are removed. So a device that is removed passes its quarantine to the module.

use crate::{
    function::{Functions, FUNCTIONS},
    halt::{HaltWatcher, WATCH_MS},
    Gdma,
};
use core::{mem, ptr};
use kernel::{
    devres::Devres,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Full, Relaxed, Release},
        global_lock,
    },
    time::{delay::fsleep, Delta},
};

/// The quarantined memory of one device. Dropping this leaks the memory, unless `may_free` is set.
pub(crate) struct Quarantine {
    held: KVVec<KBox<dyn Send>>,
    /// The number of quarantined objects, including those leaked because `held` could not grow.
    count: usize,
    may_free: AtomicFlag,
}

impl Default for Quarantine {
    fn default() -> Self {
        Self {
            held: KVVec::new(),
            count: 0,
            may_free: AtomicFlag::new(false),
        }
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        if self.count == 0 {
            return;
        }
        if *self.may_free.get_mut() {
            pr_info!("released {} objects from quarantine\n", self.held.len());
        } else {
            pr_warn!("{} objects stay in quarantine for good\n", self.count);
            mem::forget(mem::take(&mut self.held));
        }
    }
}

/// The quarantine of an auxiliary device that has been removed.
///
/// It is a devres resource of the PCI device. So it is freed when mana.ko unbinds from the PCI
/// function, which stops all DMA.
struct Leftover {
    quarantine: Devres<Quarantine>,
    /// Whether mana.ko was about to tear the function down and set it up again.
    ///
    /// Such a reset also stops all DMA, so the next probe may free the quarantine.
    ends_with_reset: bool,
}

global_lock! {
    // SAFETY: `ModuleState::new` initialises the lock exactly once. All users have a `ModuleState`
    // or a `Gdma`, and `Gdma::new` fails until `OPEN` is set.
    unsafe(uninit) static LEFTOVERS: Mutex<KVec<Leftover>> = KVec::new();
}

/// Whether the [`ModuleState`] exists. It is set after the global locks are initialised.
static OPEN: AtomicFlag = AtomicFlag::new(false);

/// The state that outlives a device: its quarantine, and the record of its PCI function.
///
/// A module must create this before it probes any device.
pub struct ModuleState(());

impl ModuleState {
    /// Initialises the module's state.
    ///
    /// # Errors
    ///
    /// `EBUSY` if this function has been called before, and `ENOMEM` if an allocation fails.
    pub fn new() -> Result<Self> {
        static TAKEN: AtomicFlag = AtomicFlag::new(false);
        if TAKEN.xchg(true, Full) {
            return Err(EBUSY);
        }
        // SAFETY: Only the first caller gets past `TAKEN`, so each lock is initialised once.
        // Nothing uses the locks before `OPEN` is set.
        unsafe {
            LEFTOVERS.init();
            FUNCTIONS.init();
        }
        FUNCTIONS.lock().watcher = Some(HaltWatcher::new()?);
        OPEN.store(true, Release);
        Ok(Self(()))
    }

    pub(crate) fn exists() -> bool {
        OPEN.load(Acquire)
    }
}

impl Drop for ModuleState {
    fn drop(&mut self) {
        OPEN.store(false, Relaxed);
        // Nothing else would let a halted function do DMA again after its reset.
        while FUNCTIONS.lock().has_halted() {
            fsleep(Delta::from_millis(WATCH_MS.into()));
        }
        let functions = mem::replace(&mut *FUNCTIONS.lock(), Functions::NONE);
        // The watcher must not drop the last reference to itself.
        functions
            .watcher
            .as_ref()
            .inspect(|watcher| watcher.disable());
        for leftover in mem::take(&mut *LEFTOVERS.lock()) {
            let quarantine = &leftover.quarantine;
            quarantine.try_access_with(|quarantine| quarantine.may_free.store(false, Relaxed));
        }
    }
}

impl Gdma {
    pub(crate) fn quarantine<M: Send + 'static>(&self, memory: M) {
        let mut quarantine = self.quarantine.lock();
        if quarantine.count == 0 {
            dev_warn!(
                self.parent(),
                "firmware may still have an object; keeping such memory in quarantine until the device stops\n"
            );
        }
        quarantine.count += 1;
        let room = quarantine.held.reserve(1, GFP_KERNEL);
        match room.and_then(|()| KBox::<M>::new_uninit(GFP_KERNEL)) {
            Ok(place) => {
                let boxed: KBox<dyn Send> = place.write(memory);
                mem::forget(quarantine.held.push_within_capacity(boxed));
            }
            Err(_) => mem::forget(memory),
        }
    }

    /// Passes the quarantine to the module, because this device is being removed.
    pub(crate) fn leave_quarantine(&self) -> Result {
        let quarantine = mem::take(&mut *self.quarantine.lock());
        if quarantine.count == 0 || !ModuleState::exists() {
            return Ok(());
        }
        let mut leftovers = LEFTOVERS.lock();
        leftovers.reserve(1, GFP_KERNEL)?;
        let quarantine = Devres::new(self.parent(), quarantine)?;
        quarantine
            .access(self.parent())?
            .may_free
            .store(true, Relaxed);
        let leftover = Leftover {
            quarantine,
            ends_with_reset: self.is_going_down(),
        };
        mem::forget(leftovers.push_within_capacity(leftover));
        Ok(())
    }

    /// Frees the quarantines of this PCI function's earlier devices, if it has been reset since.
    pub(crate) fn release_leftovers(&self) {
        if self.is_going_down() {
            return;
        }
        let parent: &kernel::device::Device = self.parent();
        LEFTOVERS.lock().retain(|leftover| {
            let was_reset =
                leftover.ends_with_reset && ptr::eq(leftover.quarantine.device(), parent);
            !was_reset && leftover.quarantine.try_access().is_some()
        });
    }
}
