// SPDX-License-Identifier: GPL-2.0

//! Hardware counters, as sysfs and `rdma statistic` show them.

use crate::{
    bindings,
    device::{Device, Provider},
};
use core::{ptr, slice};
use kernel::{error::from_result, prelude::*};

/// The name of a counter.
#[repr(transparent)]
pub struct Name(bindings::rdma_stat_desc);

// SAFETY: It only points to a static string.
unsafe impl Sync for Name {}

impl Name {
    /// A counter called `name`.
    pub const fn new(name: &'static CStr) -> Self {
        Self(bindings::rdma_stat_desc {
            name: kernel::str::as_char_ptr_in_const_context(name),
            flags: 0,
            priv_: ptr::null(),
        })
    }
}

/// Whose counters are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The device's.
    Device,
    /// Those of any one port.
    Port,
}

/// The counters of a provider.
pub trait Operations {
    /// The counters that exist in `scope`, which never change.
    fn counters(&self, scope: Scope) -> &'static [Name];

    /// Reads them all, in the same order.
    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result;
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops, provider: &P) {
    if !provider.counters(Scope::Device).is_empty() {
        ops.alloc_hw_device_stats = Some(alloc_hw_device_stats::<P>);
        ops.get_hw_stats = Some(get_hw_stats::<P>);
    }
    if !provider.counters(Scope::Port).is_empty() {
        ops.alloc_hw_port_stats = Some(alloc_hw_port_stats::<P>);
        ops.get_hw_stats = Some(get_hw_stats::<P>);
    }
}

/// The core calls the device port 0.
fn scope(port: u32) -> Scope {
    match port {
        0 => Scope::Device,
        _ => Scope::Port,
    }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_hw_device_stats<P: Provider>(
    device: *mut bindings::ib_device,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: By the caller's promise.
    unsafe { alloc_hw_port_stats::<P>(device, 0) }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_hw_port_stats<P: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: The core passes our device.
    let names = unsafe { Device::<P>::from_raw(device) }.counters(scope(port));
    let lifespan = bindings::RDMA_HW_STATS_DEFAULT_LIFESPAN as usize;
    // SAFETY: `Name` is a transparent wrapper, and the names are static.
    unsafe {
        bindings::rdma_alloc_hw_stats_struct(names.as_ptr().cast(), names.len() as c_int, lifespan)
    }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn get_hw_stats<P: Provider>(
    device: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    port: u32,
    _: c_int,
) -> c_int {
    // SAFETY: The core passes our device, and holds the lock of `stats`, which has that many
    // values.
    let (device, values) = unsafe {
        let (first, count) = (&raw mut (*stats).value, (*stats).num_counters as usize);
        (
            Device::<P>::from_raw(device),
            slice::from_raw_parts_mut(first.cast(), count),
        )
    };
    from_result(|| {
        device
            .read_counters(scope(port), values)
            .map(|()| values.len() as c_int)
    })
}
