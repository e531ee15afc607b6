// SPDX-License-Identifier: GPL-2.0

//! Ethernet ports and their addresses. Ports are numbered from 1.

use crate::{
    bindings, c_enum,
    device::{Device, Provider},
    netdev::NetDevice,
    object::errno,
};
use kernel::{error::from_result, prelude::*};

c_enum! {
    /// The most payload in one packet.
    pub enum Mtu {
        Bytes256 = IB_MTU_256,
        Bytes512 = IB_MTU_512,
        Bytes1024 = IB_MTU_1024,
        Bytes2048 = IB_MTU_2048,
        Bytes4096 = IB_MTU_4096,
    }
}

impl Mtu {
    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }
}

/// What a port carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Frames that user space builds.
    RawPacket,
    /// RoCE v2.
    Roce {
        /// Whether the port has a GSI QP, and so connection management.
        gsi: bool,
        /// The size of its GID table.
        gids: u16,
        /// The longest message.
        max_message: u32,
    },
}

impl Protocol {
    pub(crate) fn is_roce(self) -> bool {
        self != Self::RawPacket
    }
}

/// A RoCE v2 GID.
#[derive(Clone, Copy, Debug)]
pub struct Gid {
    /// An IPv6 address, or an IPv4 one mapped into it.
    pub bytes: [u8; 16],
    /// Whether it is IPv6.
    pub is_v6: bool,
}

impl Gid {
    /// # Safety
    ///
    /// `attr` must be null or valid.
    pub(crate) unsafe fn from_attr(attr: *const bindings::ib_gid_attr) -> Result<Self> {
        // SAFETY: By the caller's promise. Any bytes are a GID.
        let bytes = unsafe { *attr.as_ref().ok_or(EINVAL)?.gid.raw };
        // SAFETY: `attr` is valid, since it is not null.
        let is_v6 = match unsafe { bindings::rdma_helper_gid_network(attr) } {
            bindings::RDMA_NETWORK_IPV4 => false,
            bindings::RDMA_NETWORK_IPV6 => true,
            _ => return Err(EINVAL),
        };
        Ok(Self { bytes, is_v6 })
    }
}

/// What a provider knows about its ports.
pub trait Operations {
    /// What `port` carries, which never changes.
    fn protocol(&self, port: u32) -> Protocol;

    /// The Ethernet device of `port`, from which its state and MTU follow.
    fn netdev(&self, port: u32) -> Option<&NetDevice>;

    /// Starts to answer to `gid`.
    fn add_gid(&self, gid: Gid) -> Result;

    /// Stops answering to `gid`.
    fn remove_gid(&self, gid: Gid) -> Result;
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.get_port_immutable = Some(get_port_immutable::<P>);
    ops.query_port = Some(query_port::<P>);
    ops.report_port_event = Some(report_port_event);
    ops.get_link_layer = Some(get_link_layer);
    ops.query_pkey = Some(query_pkey);
    ops.add_gid = Some(change_gid::<P, true>);
    ops.del_gid = Some(change_gid::<P, false>);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn get_port_immutable<P: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    out.pkey_tbl_len = 1;
    out.core_cap_flags = bindings::RDMA_CORE_PORT_RAW_PACKET;
    if let Protocol::Roce { gsi, gids, .. } = device.protocol(port) {
        out.gid_tbl_len = gids.into();
        (out.core_cap_flags, out.max_mad_size) = if gsi {
            (
                bindings::RDMA_HELPER_ROCE_V2_PORT,
                bindings::IB_MGMT_MAD_SIZE,
            )
        } else {
            (bindings::RDMA_HELPER_ROCE_V2_PORT_WITHOUT_MADS, 0)
        };
    }
    0
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn query_port<P: Provider>(
    raw: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: The core passes our device, and zeroed attributes that are ours to fill.
    let (device, out) = unsafe { (Device::<P>::from_raw(raw), &mut *out) };
    from_result(|| {
        let (netdev, protocol) = (device.netdev(port).ok_or(EINVAL)?, device.protocol(port));
        let (state, physical) = if netdev.is_up() {
            (
                bindings::IB_PORT_ACTIVE,
                bindings::IB_PORT_PHYS_STATE_LINK_UP,
            )
        } else {
            (
                bindings::IB_PORT_DOWN,
                bindings::IB_PORT_PHYS_STATE_DISABLED,
            )
        };
        (out.state, out.phys_state) = (state, physical as u8);
        (out.max_mtu, out.active_mtu) = (Mtu::Bytes4096 as u32, netdev.mtu(protocol) as u32);
        out.pkey_tbl_len = 1;
        if let Protocol::Roce {
            gsi,
            gids,
            max_message,
        } = protocol
        {
            out.gid_tbl_len = gids.into();
            out.set_ip_gids(1);
            out.max_msg_sz = max_message;
            out.port_cap_flags = u32::from(gsi) * bindings::IB_PORT_CM_SUP;
            // SAFETY: All pointers are valid. If the speed is not known it stays zero.
            unsafe {
                bindings::ib_get_eth_speed(raw, port, &mut out.active_speed, &mut out.active_width)
            };
        } else {
            // The core's function needs a netdev that is associated with the port.
            (out.active_width, out.active_speed) = width_and_speed(netdev.speed());
        }
        Ok(0)
    })
}

/// The slowest InfiniBand link that carries `megabits` per second.
fn width_and_speed(megabits: u32) -> (u8, u16) {
    let (width, speed) = match megabits {
        0..=2_500 => (bindings::IB_WIDTH_1X, bindings::IB_SPEED_SDR),
        2_501..=10_000 => (bindings::IB_WIDTH_1X, bindings::IB_SPEED_QDR),
        10_001..=25_000 => (bindings::IB_WIDTH_1X, bindings::IB_SPEED_EDR),
        25_001..=40_000 => (bindings::IB_WIDTH_4X, bindings::IB_SPEED_QDR),
        40_001..=50_000 => (bindings::IB_WIDTH_2X, bindings::IB_SPEED_EDR),
        50_001..=100_000 => (bindings::IB_WIDTH_4X, bindings::IB_SPEED_EDR),
        100_001..=200_000 => (bindings::IB_WIDTH_4X, bindings::IB_SPEED_HDR),
        _ => (bindings::IB_WIDTH_4X, bindings::IB_SPEED_NDR),
    };
    (width as u8, speed as u16)
}

/// Keeps the core from reporting the state of an upper device as that of the port.
extern "C" fn report_port_event(
    _: *mut bindings::ib_device,
    _: *mut bindings::net_device,
    _: c_ulong,
) {
}

extern "C" fn get_link_layer(_: *mut bindings::ib_device, _: u32) -> bindings::rdma_link_layer {
    bindings::rdma_link_layer::IB_LINK_LAYER_ETHERNET
}

/// # Safety
///
/// `out` must be writable.
unsafe extern "C" fn query_pkey(
    _: *mut bindings::ib_device,
    _: u32,
    index: u16,
    out: *mut u16,
) -> c_int {
    // SAFETY: By the caller's promise.
    unsafe { out.write(bindings::IB_DEFAULT_PKEY_FULL as u16) };
    errno(if index == 0 { Ok(()) } else { Err(EINVAL) })
}

/// # Safety
///
/// Only the core may call it, as `add_gid` or `del_gid` on a device of `P`.
unsafe extern "C" fn change_gid<P: Provider, const ADD: bool>(
    attr: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: The core passes a valid entry of our device's table.
    let (device, gid) = unsafe { (Device::<P>::from_raw((*attr).device), Gid::from_attr(attr)) };
    errno(gid.and_then(|gid| {
        if ADD {
            device.add_gid(gid)
        } else {
            device.remove_gid(gid)
        }
    }))
}
