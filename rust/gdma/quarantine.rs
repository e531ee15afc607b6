// SPDX-License-Identifier: GPL-2.0

//! Memory that the device may still be using, because firmware did not confirm a destroy or
//! did not answer a create.
//!
//! It is freed only when the device is known to have stopped. A reset is the usual cause, and
//! ends after the auxiliary devices are gone, so what they leave behind stays with the module.

use crate::{replies::FUNCTIONS, Gdma};
use core::{mem, ptr};
use kernel::{
    devres::Devres,
    prelude::*,
    sync::{
        atomic::{Acquire, AtomicFlag, Full, Relaxed, Release},
        global_lock,
    },
};

/// The memory of some objects. Dropping it leaks them, unless `may_free` is set.
pub(crate) struct Quarantine {
    held: KVVec<KBox<dyn Send>>,
    /// How many objects' memory came here, including any for which `held` had no room.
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

/// The quarantine of an auxiliary device that is gone. It is freed when mana.ko lets go of the PCI
/// function, which ends its DMA.
struct Leftover {
    quarantine: Devres<Quarantine>,
    /// Whether mana.ko was about to tear the function down and set it up again, which ends its
    /// DMA too.
    ends_with_reset: bool,
}

global_lock! {
    // SAFETY: `ModuleState::new` initialises it once, and `OPEN` keeps all else away until then.
    unsafe(uninit) static LEFTOVERS: Mutex<KVec<Leftover>> = KVec::new();
}

static OPEN: AtomicFlag = AtomicFlag::new(false);

/// Keeps what outlasts a device: its quarantine, and the record of its late replies. A module
/// makes it before it drives any.
pub struct ModuleState(());

impl ModuleState {
    /// There is only ever one.
    pub fn new() -> Result<Self> {
        static TAKEN: AtomicFlag = AtomicFlag::new(false);
        if TAKEN.xchg(true, Full) {
            return Err(EBUSY);
        }
        // SAFETY: `TAKEN` lets only one call get here.
        unsafe {
            LEFTOVERS.init();
            FUNCTIONS.init();
        }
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
        FUNCTIONS.lock().clear();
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

    /// Hands the quarantine to the module, since the device is going.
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

    /// Frees what earlier devices of this function left, if it has been reset since.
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
