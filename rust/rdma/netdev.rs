// SPDX-License-Identifier: GPL-2.0

//! Network devices, and the association of RoCE ports with them.

use crate::{
    bindings,
    device::{Device, Provider},
    port::{Mtu, Protocol},
    work::{Work, WorkHandler, WorkQueue},
};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        static_lock_class,
    },
    time::Msecs,
    types::Opaque,
};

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

    /// Its speed in Mbit/s, or zero if that is not known. Takes the RTNL.
    pub(crate) fn speed(&self) -> u32 {
        // SAFETY: The device is registered by the type invariant.
        unsafe { bindings::rdma_helper_netdev_speed(self.as_raw()) }
    }

    /// The largest MTU of the verbs that fits in a frame, beside the headers of `protocol`.
    pub fn mtu(&self, protocol: Protocol) -> Mtu {
        // SAFETY: The device is valid by the type invariant.
        let mtu = unsafe { bindings::rdma_helper_netdev_mtu(self.as_raw(), protocol.is_roce()) };
        Mtu::try_from(mtu).unwrap_or(Mtu::Bytes256)
    }
}

/// The RoCE ports of a device. Its work item rebuilds their GID tables, which takes the RTNL.
///
/// # Invariants
///
/// The device outlives it.
struct Ports<P>(NonNull<Device<P>>);

// SAFETY: Only the core's own functions and the provider's data are used, and `P` is `Sync`.
unsafe impl<P: Provider> Send for Ports<P> {}

// SAFETY: The core's functions do their own locking, and `P` is `Sync`.
unsafe impl<P: Provider> Sync for Ports<P> {}

impl<P: Provider> Ports<P> {
    fn device(&self) -> &Device<P> {
        // SAFETY: The device outlives `self` by the type invariant.
        unsafe { self.0.as_ref() }
    }

    fn numbers(&self) -> impl Iterator<Item = u32> + '_ {
        // SAFETY: The device is valid, and the count does not change after set-up.
        let count = unsafe { (*self.device().as_raw()).phys_port_cnt };
        (1..=count).filter(|&port| self.device().protocol(port).is_roce())
    }
}

impl<P: Provider> WorkHandler for Ports<P> {
    fn run(&self) -> Option<Msecs> {
        for port in self.numbers() {
            // SAFETY: The device is valid and has this port. The helper checks its registration.
            unsafe { bindings::rdma_helper_rescan_gids(self.device().as_raw(), port) };
        }
        None
    }
}

/// Makes each RoCE port follow its netdevs.
///
/// The port is associated with the device that carries its addresses: the master of the port's own
/// netdev (netvsc or a bond) while there is one, and else that netdev. Port events always follow
/// the port's own netdev, because netvsc keeps its carrier when the VF has none.
///
/// # Invariants
///
/// `block` is registered.
#[repr(C)]
#[pin_data(PinnedDrop)]
pub(crate) struct NetdevNotifier<P: Provider> {
    #[pin]
    block: Opaque<bindings::notifier_block>,
    #[pin]
    ports: Work<Ports<P>>,
    /// The state that each RoCE port had at its latest event.
    was_up: KVec<AtomicFlag>,
}

impl<P: Provider> NetdevNotifier<P> {
    /// # Safety
    ///
    /// `device` must outlive the result.
    pub(crate) unsafe fn new(device: &Device<P>) -> Result<Pin<KBox<Self>>> {
        // INVARIANT: The device outlives the result, by the precondition.
        let ports = Ports(NonNull::from(device));
        let mut was_up = KVec::new();
        for _ in ports.numbers() {
            was_up.push(AtomicFlag::new(false), GFP_KERNEL)?;
        }
        let class = (c"rdma GID rescan", static_lock_class!());
        let follower = try_pin_init!(Self {
            was_up,
            ports <- Work::new(WorkQueue::system(), class, ports),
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
        // SAFETY: `block` is at offset 0, and the other fields were set before it was registered.
        let this = unsafe { &*block.cast::<Self>() };
        // SAFETY: `info` belongs to a netdev event.
        let subject = unsafe { bindings::rdma_helper_netdev_of_event(info) };
        let device = this.ports.device();

        for (port, was_up) in this.ports.numbers().zip(&this.was_up) {
            let Some(own) = device.netdev(port).filter(|own| own.as_raw() == subject) else {
                continue;
            };
            match event as u32 {
                bindings::NETDEV_REGISTER | bindings::NETDEV_CHANGEUPPER => {
                    // SAFETY: Both devices are valid. The notifier chain holds the RTNL, which
                    // keeps the master valid too.
                    let result = unsafe {
                        let top = bindings::rdma_helper_netdev_top(subject);
                        bindings::rdma_helper_set_netdev(device.as_raw(), port, top)
                    };
                    match result {
                        0 => {}
                        1.. => this.ports.run_now(),
                        // Only the first call can fail, and this makes `new` fail with it.
                        // SAFETY: The helper only computes.
                        _ => return unsafe { bindings::rdma_helper_notifier_error(result) },
                    }
                }
                bindings::NETDEV_UP | bindings::NETDEV_CHANGE | bindings::NETDEV_DOWN => {
                    let is_up = own.is_up();
                    if was_up.xchg(is_up, Relaxed) != is_up {
                        // SAFETY: The device is valid. The helper checks its registration.
                        unsafe {
                            bindings::rdma_helper_report_port_state(device.as_raw(), port, is_up)
                        };
                    }
                }
                _ => {}
            }
        }
        bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<P: Provider> PinnedDrop for NetdevNotifier<P> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The block is registered by the type invariant.
        unsafe { bindings::unregister_netdevice_notifier(self.block.get()) };
    }
}
