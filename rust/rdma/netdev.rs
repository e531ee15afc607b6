// SPDX-License-Identifier: GPL-2.0

//! Ethernet devices.

use crate::bindings;
use kernel::types::Opaque;

/// A `struct net_device`.
///
/// # Invariants
///
/// The device is registered, and its type is Ethernet.
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

impl NetDevice {
    /// Wraps a C pointer.
    ///
    /// # Safety
    ///
    /// `raw` must be an Ethernet device that stays registered for `'a`.
    pub unsafe fn from_raw<'a>(raw: *mut bindings::net_device) -> &'a Self {
        // INVARIANT: `raw` is a registered Ethernet device for `'a`.
        // SAFETY: `Self` is a transparent wrapper of an opaque `net_device`, and `raw` is valid.
        unsafe { &*raw.cast() }
    }

    /// Returns the C pointer.
    pub fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    /// Returns the MAC address.
    pub fn mac(&self) -> [u8; 6] {
        let mut mac = [0; 6];
        // SAFETY: By the type invariant the device is valid, and its address has six bytes.
        unsafe { bindings::rdma_helper_netdev_mac(self.as_raw(), mac.as_mut_ptr()) };
        mac
    }

    /// Returns the EUI-64 GUID of the MAC address.
    pub fn guid(&self) -> [u8; 8] {
        let [a, b, c, d, e, f] = self.mac();
        [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
    }

    /// Returns whether the device is running and has a carrier.
    pub(crate) fn is_up(&self) -> bool {
        // SAFETY: By the type invariant the device is valid.
        unsafe { bindings::rdma_helper_netdev_is_up(self.as_raw()) }
    }

    /// Returns the speed in Mbit/s, or zero if it is not known. Takes the RTNL.
    pub(crate) fn speed(&self) -> u32 {
        // SAFETY: By the type invariant the device is registered.
        unsafe { bindings::rdma_helper_netdev_speed(self.as_raw()) }
    }
}
