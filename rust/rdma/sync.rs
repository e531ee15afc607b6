// SPDX-License-Identifier: GPL-2.0

//! Locking and shared words for the data path, at the cost that they have in C.
//!
//! Unless the kernel inlines its Rust helpers, each call of `kernel::sync::SpinLockIrq` and of
//! `kernel::sync::atomic` goes through out-of-line C. That is about half of an `ib_poll_cq`.

use crate::bindings;
use core::cell::UnsafeCell;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicType},
        lock::{spinlock::SpinLockBackend, Backend},
        LockClassKey, SpinLock,
    },
};

/// A spinlock that any context may take, with `spin_lock_irqsave()`.
///
/// It has no guard. Guards can be dropped in any order, which would enable interrupts too early.
///
/// # Invariants
///
/// Only the holder of `lock` accesses `data`.
#[pin_data]
pub struct IrqSaveLock<T> {
    #[pin]
    lock: SpinLock<()>,
    data: UnsafeCell<T>,
}

// SAFETY: By the type invariant, one thread at a time has `data`.
unsafe impl<T: Send> Sync for IrqSaveLock<T> {}

/// Creates the initialiser of an [`IrqSaveLock`], with a lock class of its own.
#[macro_export]
macro_rules! new_irq_save_lock {
    ($inner:expr) => {
        $crate::sync::IrqSaveLock::new(
            $inner,
            kernel::optional_name!(),
            kernel::static_lock_class!(),
        )
    };
}
pub use new_irq_save_lock;

impl<T> IrqSaveLock<T> {
    /// Creates an unlocked lock. [`new_irq_save_lock`] supplies the name and the class.
    pub fn new(
        data: T,
        name: &'static CStr,
        class: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            lock <- SpinLock::new((), name, class),
            data: UnsafeCell::new(data),
        })
    }

    /// A lock without data has the layout of its C type, on which `Lock::from_raw` relies too.
    #[inline(always)]
    fn as_raw(&self) -> *mut bindings::spinlock_t {
        (&raw const self.lock).cast_mut().cast()
    }

    /// Calls `access` with the lock held and interrupts off. It must not sleep.
    #[inline(always)]
    pub fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        let lock = self.as_raw();
        // SAFETY: `lock` is an initialised `spinlock_t`. It is held while `access` has the data.
        unsafe {
            let flags = bindings::rdma_helper_lock_irqsave(lock);
            let result = access(&mut *self.data.get());
            bindings::rdma_helper_unlock_irqrestore(lock, flags);
            result
        }
    }

    /// Like [`Self::with`], for a caller that has interrupts off. Any other caller can deadlock.
    #[inline(always)]
    pub fn with_nested<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        let lock = self.as_raw();
        // SAFETY: `lock` is an initialised `spinlock_t`. It is held while `access` has the data.
        unsafe {
            let () = SpinLockBackend::lock(lock);
            let result = access(&mut *self.data.get());
            SpinLockBackend::unlock(lock, &());
            result
        }
    }
}

/// Relaxed loads and stores of an [`Atomic`] that compile to one instruction.
pub trait Once<T> {
    /// `READ_ONCE()`
    fn read_once(&self) -> T;

    /// `WRITE_ONCE()`
    fn write_once(&self, value: T);
}

impl<T: AtomicType> Once<T> for Atomic<T> {
    #[inline(always)]
    fn read_once(&self) -> T {
        // SAFETY: The pointer is valid and aligned. In the kernel's memory model a volatile access
        // of a word is atomic, and may race with the other accesses of an `Atomic`.
        unsafe { self.as_ptr().read_volatile() }
    }

    #[inline(always)]
    fn write_once(&self, value: T) {
        // SAFETY: As in `read_once`.
        unsafe { self.as_ptr().write_volatile(value) }
    }
}
