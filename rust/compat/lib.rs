// SPDX-License-Identifier: GPL-2.0

//! One interface to the kernel APIs that differ between the supported kernels.
//!
//! `probes.rs` tests the kernel for each feature. No code depends on a version number, because
//! distributions backport. Where the kernel has a feature, this crate only passes it on.

pub mod code;
pub mod sync;

use core::borrow::Borrow;
use kernel::{
    dma::{Coherent, DmaAddress},
    transmute::{AsBytes, FromBytes},
};

/// Returns the bus address of `memory`.
#[inline(always)]
pub fn dma_address<T: AsBytes + FromBytes>(memory: &Coherent<T>) -> DmaAddress {
    #[cfg(has = "dma_address")]
    return memory.dma_address();
    #[cfg(not(has = "dma_address"))]
    return memory.dma_handle();
}

#[cfg(has = "raw_init")]
pub use pin_init::raw_init;

/// Runs `init` on `slot`.
///
/// # Safety
///
/// `slot` must be valid for writes. The value must not move until it is dropped.
#[cfg(not(has = "raw_init"))]
#[inline(always)]
pub unsafe fn raw_init<T>(slot: *mut T, init: impl pin_init::PinInit<T>) {
    // SAFETY: `slot` is valid for writes and is pinned, and the initialiser cannot fail.
    let Ok(()) = unsafe { init.__pinned_init(slot) };
}

/// Returns the result of a module parameter's `value()`, which older kernels give as a reference.
pub fn parameter<T: Copy>(value: impl Borrow<T>) -> T {
    *value.borrow()
}

/// Converts a limit for `struct ib_device_attr`, whose fields are signed in older kernels.
pub fn device_limit<T: TryFrom<u32> + Default>(limit: u32) -> T {
    T::try_from(limit.min(i32::MAX as u32)).unwrap_or_default()
}

#[cfg(has = "single_id_table")]
pub use kernel::auxiliary_device_table;

/// Declares the id table of an auxiliary driver, and the module's aliases for it.
#[cfg(not(has = "single_id_table"))]
#[macro_export]
macro_rules! auxiliary_device_table {
    ($name:ident, $info:ty, $ids:expr) => {
        kernel::auxiliary_device_table!($name, MODULE_TABLE, $info, $ids);
    };
}

/// Defines a macro that expands to its items only if the kernel has `$feature`.
macro_rules! conditional {
    ($d:tt $($name:ident = $feature:literal;)*) => {$(
        #[doc = concat!("Keeps its items if the probe `", $feature, "` has succeeded.")]
        #[cfg(has = $feature)]
        #[macro_export]
        macro_rules! $name { ($d($d item:tt)*) => { $d($d item)* }; }

        #[doc = concat!("Drops its items, because the probe `", $feature, "` has failed.")]
        #[cfg(not(has = $feature))]
        #[macro_export]
        macro_rules! $name { ($d($d item:tt)*) => {}; }
    )*};
}

conditional! { $
    with_uc_qp_abi = "uc_qp_abi";
    with_pd_abi = "pd_abi";
    with_cq_comp_mask = "cq_comp_mask";
    with_wq_moderation = "wq_moderation";
}
