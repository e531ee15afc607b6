// SPDX-License-Identifier: GPL-2.0

//! A spinlock that disables interrupts, for kernels without `kernel::sync::SpinLockIrq`.
//!
//! Rust code may drop its guards in any order. So the guards do not hold the saved interrupt flag.
//! Each CPU counts its guards instead, and restores the flag when the last is dropped.

use kernel::{
    ffi::c_char,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};
use rdma_bindings as bindings;

/// A spinlock that any context may take.
pub type SpinLockIrq<T> = Lock<T, SpinLockIrqBackend>;

/// The guard of a [`SpinLockIrq`].
pub type SpinLockIrqGuard<'a, T> = Guard<'a, T, SpinLockIrqBackend>;

/// Creates the initialiser of a [`SpinLockIrq`], with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_irq {
    ($inner:expr) => {
        $crate::sync::SpinLockIrq::new(
            $inner,
            kernel::optional_name!(),
            kernel::static_lock_class!(),
        )
    };
}

/// The backend of a [`SpinLockIrq`].
pub struct SpinLockIrqBackend;

// SAFETY: `SpinLockBackend` gives mutual exclusion. The default `relock` calls `lock`.
unsafe impl Backend for SpinLockIrqBackend {
    type State = bindings::spinlock_t;
    type GuardState = ();

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: `lock` is valid for writes, and `name` and `key` stay valid for ever.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) {
        // SAFETY: `lock` is initialised. `unlock` enables interrupts on this CPU again.
        unsafe {
            bindings::compat_helper_irq_disable();
            SpinLockBackend::lock(lock)
        }
    }

    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        // SAFETY: `lock` is initialised. Either `unlock` or this function enables interrupts again.
        unsafe {
            bindings::compat_helper_irq_disable();
            let taken = SpinLockBackend::try_lock(lock);
            if taken.is_none() {
                bindings::compat_helper_irq_enable();
            }
            taken
        }
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, _: &()) {
        // SAFETY: The caller owns `lock`, so it has disabled interrupts on this CPU.
        unsafe {
            SpinLockBackend::unlock(lock, &());
            bindings::compat_helper_irq_enable();
        }
    }

    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: `lock` is initialised.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
