// SPDX-License-Identifier: GPL-2.0

//! Network devices, and the association of RoCE ports with them.

use crate::{
    bindings,
    device::{Device, Provider},
    port::{Mtu, Protocol},
};
use core::ptr::NonNull;
use kernel::{error::to_result, prelude::*, types::Opaque};

/// An Ethernet device.
///
/// # Invariants
///
/// It is a registered `net_device` of the Ethernet kind.
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

impl NetDevice {
    /// # Safety
    ///
    /// `raw` must be an Ethernet device that stays registered for `'a`.
    pub unsafe fn from_raw<'a>(raw: *mut bindings::net_device) -> &'a Self {
        // SAFETY: `Self` is a transparent wrapper, and the caller's promise is its invariant.
        unsafe { &*raw.cast() }
    }

    /// The C device.
    pub fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    /// Its MAC address.
    pub fn mac(&self) -> [u8; 6] {
        // SAFETY: By the type invariant the device is valid, and its address has six bytes.
        unsafe { *bindings::rdma_helper_netdev_address(self.as_raw()).cast() }
    }

    /// The GUID that follows from its MAC address.
    pub fn guid(&self) -> [u8; 8] {
        let [a, b, c, d, e, f] = self.mac();
        [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
    }

    /// Whether it is running and has a carrier.
    pub(crate) fn is_up(&self) -> bool {
        // SAFETY: The device is valid by the type invariant.
        unsafe { bindings::rdma_helper_netdev_is_up(self.as_raw()) }
    }

    /// The largest MTU of the verbs that fits in a frame, beside the headers of `protocol`.
    pub fn mtu(&self, protocol: Protocol) -> Mtu {
        // SAFETY: The device is valid by the type invariant.
        let mtu = unsafe { bindings::rdma_helper_netdev_mtu(self.as_raw(), protocol.is_roce()) };
        Mtu::try_from(mtu).unwrap_or(Mtu::Bytes256)
    }
}

/// Keeps each RoCE port associated with the device that carries its addresses: the master of the
/// port's own netdev (netvsc or a bond) while there is one, and else that netdev.
///
/// # Invariants
///
/// `block` is registered, and `device` satisfies the invariant of [`Device<P>`].
#[repr(C)]
#[pin_data(PinnedDrop)]
pub(crate) struct Follower<P: Provider> {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    device: NonNull<Device<P>>,
}

impl<P: Provider> Follower<P> {
    /// # Safety
    ///
    /// `device` must outlive the result.
    pub(crate) unsafe fn new(device: &Device<P>) -> Result<Pin<KBox<Self>>> {
        let follower = try_pin_init!(Self {
            device: NonNull::from(device),
            // Registering replays `NETDEV_REGISTER` for every netdev, which makes the first
            // association. So this field must be the last.
            block <- Opaque::try_ffi_init(|block: *mut bindings::notifier_block| {
                // SAFETY: `block` is valid and pinned, and `drop` unregisters it.
                to_result(unsafe {
                    block.write(bindings::notifier_block {
                        notifier_call: Some(Self::notify),
                        ..Default::default()
                    });
                    bindings::register_netdevice_notifier(block)
                })
            }),
        });
        KBox::try_pin_init(follower, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// Only the netdev notifier chain may call it, with the `block` of a `Self`.
    unsafe extern "C" fn notify(
        block: *mut bindings::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: `block` is at offset 0, and `device` was set before it was registered.
        let device = unsafe { (*block.cast::<Self>()).device.as_ref() };
        // SAFETY: `info` belongs to a netdev event.
        let subject = unsafe { bindings::rdma_helper_netdev_of_event(info) };
        // SAFETY: The count does not change after set-up.
        let ports = unsafe { (*device.as_raw()).phys_port_cnt };

        for port in (1..=ports).filter(|&port| device.protocol(port).is_roce()) {
            let Some(own) = device.netdev(port).map(NetDevice::as_raw) else {
                continue;
            };
            // SAFETY: The notifier chain holds the RTNL, which also keeps the result valid.
            let top = unsafe { bindings::rdma_helper_netdev_top(own) };
            match event as u32 {
                bindings::NETDEV_REGISTER | bindings::NETDEV_CHANGEUPPER if subject == own => {
                    // SAFETY: Both devices are valid.
                    let error =
                        unsafe { bindings::ib_device_set_netdev(device.as_raw(), top, port) };
                    if error != 0 {
                        // Only the first call can fail, and this makes `new` fail with it.
                        // SAFETY: It only computes.
                        return unsafe { bindings::rdma_helper_notifier_error(error) };
                    }
                }
                bindings::NETDEV_UP | bindings::NETDEV_CHANGE | bindings::NETDEV_DOWN
                    if subject == top =>
                {
                    // SAFETY: Both devices are valid.
                    unsafe { bindings::rdma_helper_report_bond_state(device.as_raw(), top) };
                }
                _ => {}
            }
        }
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<P: Provider> PinnedDrop for Follower<P> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The block is registered by the type invariant.
        unsafe { bindings::unregister_netdevice_notifier(self.block.get()) };
    }
}
