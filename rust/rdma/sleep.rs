// SPDX-License-Identifier: GPL-2.0

//! System suspend and hibernation, before tasks are frozen and after they are thawed.

use crate::bindings;
use kernel::{error::to_result, prelude::*, types::Opaque};

/// Returns whether the caller is a kernel thread that is frozen while the system sleeps.
pub fn is_freezable_thread() -> bool {
    // SAFETY: The helper only reads the flags of `current`.
    unsafe { bindings::rdma_helper_is_freezable_thread() }
}

/// The callbacks of a [`SleepNotifier`]. They may sleep.
pub trait SleepHandler: Send + Sync + 'static {
    /// Runs before any task is frozen.
    fn prepare(&self) {}

    /// Runs after all tasks are thawed, also if the system did not sleep after all.
    fn finish(&self) {}
}

/// A PM notifier.
///
/// # Invariants
///
/// `block` is registered with the PM notifier chain.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub struct SleepNotifier<T: SleepHandler> {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    handler: T,
}

// SAFETY: Any thread may unregister a notifier, and `T` is `Send`.
unsafe impl<T: SleepHandler> Send for SleepNotifier<T> {}

// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: SleepHandler> Sync for SleepNotifier<T> {}

impl<T: SleepHandler> SleepNotifier<T> {
    /// Calls `handler` around each system sleep, until the result is dropped.
    pub fn new(handler: T) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            handler,
            // The chain may call the block at once, so this field is initialised last.
            block <- Opaque::try_ffi_init(|block: *mut bindings::notifier_block| {
                // SAFETY: `block` is writable and pinned, and `drop` unregisters it.
                to_result(unsafe {
                    block.write(bindings::notifier_block {
                        notifier_call: Some(Self::notify),
                        ..Default::default()
                    });
                    bindings::rdma_helper_register_pm_notifier(block)
                })
            }),
        })
    }

    /// # Safety
    ///
    /// Only the PM notifier chain may call this, with the `block` of a `Self`.
    unsafe extern "C" fn notify(
        block: *mut bindings::notifier_block,
        event: c_ulong,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: `block` is at offset 0 of a `Self`. `handler` was initialised before the block
        // was registered, and is dropped after it is unregistered.
        let handler = unsafe { &(*block.cast::<Self>()).handler };
        match event as u32 {
            bindings::PM_HIBERNATION_PREPARE | bindings::PM_SUSPEND_PREPARE => handler.prepare(),
            bindings::PM_POST_HIBERNATION | bindings::PM_POST_SUSPEND => handler.finish(),
            _ => {}
        }
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<T: SleepHandler> PinnedDrop for SleepNotifier<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant the block is registered.
        unsafe { bindings::rdma_helper_unregister_pm_notifier(self.block.get()) };
    }
}
