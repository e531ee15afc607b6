// SPDX-License-Identifier: GPL-2.0

//! Ethernet ports and their GIDs. Ports are numbered from 1.

pub(crate) mod notifier;

use crate::{
    bindings, c_enum,
    device::{Device, Provider},
    netdev::NetDevice,
    object::errno,
};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
};

c_enum! {
    /// The maximum payload of a packet.
    pub enum Mtu {
        Bytes256 = IB_MTU_256,
        Bytes512 = IB_MTU_512,
        Bytes1024 = IB_MTU_1024,
        Bytes2048 = IB_MTU_2048,
        Bytes4096 = IB_MTU_4096,
    }
}

impl Mtu {
    /// Returns the largest MTU that fits in a frame of `netdev`, beside the headers of `protocol`.
    pub fn of(netdev: &NetDevice, protocol: Protocol) -> Self {
        // SAFETY: By the invariant of `NetDevice` the device is valid.
        let mtu = unsafe { bindings::rdma_helper_netdev_mtu(netdev.as_raw(), protocol.is_roce()) };
        Self::try_from(mtu).unwrap_or(Self::Bytes256)
    }

    /// Returns the size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }
}

/// A raw packet port has no GID. Its table has one empty entry, without which `ibstat` fails.
const RAW_PACKET_GIDS: c_int = 1;

/// The protocol of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Ethernet frames that user space builds.
    RawPacket,
    /// RoCE v2.
    Roce {
        /// Whether the port has a GSI QP, which rdma_cm needs.
        gsi: bool,
        /// The size of the GID table.
        gids: u16,
        /// The maximum length of a message.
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
    /// An IPv6 address, or an IPv4-mapped one.
    pub bytes: [u8; 16],
    /// Whether packets with this GID use IPv6.
    pub is_v6: bool,
}

impl Gid {
    /// # Safety
    ///
    /// `attr` must be null, or a GID table entry that stays valid during the call.
    pub(crate) unsafe fn from_attr(attr: *const bindings::ib_gid_attr) -> Result<Self> {
        if attr.is_null() {
            return Err(EINVAL);
        }
        // ib_core can change the entry's netdev meanwhile, so no reference to the entry is made.
        // SAFETY: `attr` is valid, and the GID of an entry never changes. Any bytes are a GID.
        let bytes = unsafe { (&raw const (*attr).gid).cast::<[u8; 16]>().read() };
        // SAFETY: `attr` is valid.
        let is_v6 = match unsafe { bindings::rdma_helper_gid_network(attr) } {
            bindings::RDMA_NETWORK_IPV4 => false,
            bindings::RDMA_NETWORK_IPV6 => true,
            _ => return Err(EINVAL),
        };
        Ok(Self { bytes, is_v6 })
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug)]
pub struct GidEntry {
    /// The GID.
    pub gid: Gid,
    /// The port that owns the table.
    pub port: u32,
    /// The index of the entry in the table.
    pub index: u16,
}

impl GidEntry {
    /// Returns the device and the contents of an entry.
    ///
    /// # Safety
    ///
    /// `attr` must be an entry of a device of `P`. Both must stay valid for `'a`.
    unsafe fn from_attr<'a, P>(
        attr: *const bindings::ib_gid_attr,
    ) -> Result<(&'a Device<P>, Self)> {
        // SAFETY: `attr` is a valid entry of a live device of `P`. These fields never change.
        unsafe {
            let (gid, port, index) = (Gid::from_attr(attr)?, (*attr).port_num, (*attr).index);
            Ok((Device::from_raw((*attr).device), Self { gid, port, index }))
        }
    }
}

/// The Ethernet header fields of the netdev that has a GID's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidLink {
    /// The netdev's MAC address.
    pub mac: [u8; 6],
    /// The VLAN id, if the netdev is a VLAN or is on top of one.
    pub vlan: Option<u16>,
}

impl GidLink {
    /// # Safety
    ///
    /// `attr` must be a GID table entry that stays valid during the call.
    unsafe fn from_attr(attr: *const bindings::ib_gid_attr) -> Result<Self> {
        let (mut vlan, mut mac) = (0, [0; 6]);
        // SAFETY: `attr` is valid, and `mac` has room for an Ethernet address.
        to_result(unsafe { bindings::rdma_read_gid_l2_fields(attr, &mut vlan, mac.as_mut_ptr()) })?;
        let vlan = (vlan != u16::MAX).then_some(vlan);
        Ok(Self { mac, vlan })
    }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.get_port_immutable = Some(get_port_immutable::<P>);
    ops.query_port = Some(query_port::<P>);
    ops.report_port_event = Some(report_port_event);
    ops.get_link_layer = Some(get_link_layer);
    ops.query_pkey = Some(query_pkey);
    if P::HAS_ADD_GID {
        ops.add_gid = Some(add_gid::<P>);
    }
    if P::HAS_DEL_GID {
        ops.del_gid = Some(del_gid::<P>);
    }
}

/// # Safety
///
/// Only ib_core may call this, as `get_port_immutable` of a device that was registered for `P`.
unsafe extern "C" fn get_port_immutable<P: Provider>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_immutable,
) -> c_int {
    // SAFETY: ib_core passes a live device. `out` is zeroed, and nothing else uses it meanwhile.
    let (device, out) = unsafe { (Device::<P>::from_raw(device), &mut *out) };
    out.pkey_tbl_len = 1;
    out.gid_tbl_len = RAW_PACKET_GIDS;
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
/// Only ib_core may call this, as `query_port` of a device that was registered for `P`.
unsafe extern "C" fn query_port<P: Provider>(
    raw: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: ib_core passes a live device. `out` is zeroed, and nothing else uses it meanwhile.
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
        (out.max_mtu, out.active_mtu) = (Mtu::Bytes4096 as u32, Mtu::of(netdev, protocol) as u32);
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
            // The speed stays zero if it is not known.
            // SAFETY: `raw` is a live device that has `port`. The other pointers are references.
            unsafe {
                bindings::ib_get_eth_speed(raw, port, &mut out.active_speed, &mut out.active_width)
            };
        } else {
            out.gid_tbl_len = RAW_PACKET_GIDS;
            // `ib_get_eth_speed` needs an associated netdev, which only RoCE ports have.
            (out.active_width, out.active_speed) = width_and_speed(netdev.speed());
        }
        Ok(0)
    })
}

/// Returns the width and speed of the slowest InfiniBand link that carries `megabits` a second.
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

/// Does nothing. Without this callback, ib_core would report the state of an upper netdev as that
/// of the port.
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
    // SAFETY: `out` is writable.
    unsafe { out.write(bindings::IB_DEFAULT_PKEY_FULL as u16) };
    errno(if index == 0 { Ok(()) } else { Err(EINVAL) })
}

/// # Safety
///
/// Only ib_core may call this, as `add_gid` of a device that was registered for `P`.
unsafe extern "C" fn add_gid<P: Provider>(
    attr: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: ib_core passes an entry of this device's table, and keeps it during the call.
    let (entry, link) = unsafe { (GidEntry::from_attr::<P>(attr), GidLink::from_attr(attr)) };
    errno(entry.and_then(|(device, entry)| device.add_gid(entry, link?)))
}

/// # Safety
///
/// Only ib_core may call this, as `del_gid` of a device that was registered for `P`.
unsafe extern "C" fn del_gid<P: Provider>(
    attr: *const bindings::ib_gid_attr,
    _: *mut *mut c_void,
) -> c_int {
    // SAFETY: ib_core passes an entry of this device's table, and keeps it during the call.
    let entry = unsafe { GidEntry::from_attr::<P>(attr) };
    errno(entry.and_then(|(device, entry)| device.del_gid(entry)))
}
