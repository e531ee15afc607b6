// SPDX-License-Identifier: GPL-2.0

//! Network addresses, which the device takes with their bytes reversed.

use zerocopy_derive::{Immutable, IntoBytes};

const ROCE_V2_PORT: u16 = 4791;

/// An IP address in the form of a GID: IPv6, or IPv4 mapped into it.
#[derive(Clone, Copy, Debug)]
pub struct IpAddress {
    /// In network order.
    pub bytes: [u8; 16],
    /// Whether it is IPv6.
    pub is_v6: bool,
}

impl IpAddress {
    pub(crate) fn family(&self) -> u8 {
        1 + u8::from(self.is_v6)
    }
}

pub(crate) fn reversed<const N: usize>(mut bytes: [u8; N]) -> [u8; N] {
    bytes.reverse();
    bytes
}

/// Where packets go, and how their headers look.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The local address. Its family is the destination's too.
    pub source: IpAddress,
    /// The destination GID.
    pub destination: [u8; 16],
    /// The next hop.
    pub destination_mac: [u8; 6],
    /// The UDP source port, which spreads flows over paths.
    pub source_port: u16,
    /// The IPv6 flow label.
    pub flow_label: u32,
    /// DSCP above two ECN bits, which are the device's to set.
    pub traffic_class: u8,
    /// The time to live.
    pub hop_limit: u8,
}

impl Route {
    fn dscp(&self) -> u8 {
        self.traffic_class >> 2
    }
}

/// The route of a connected QP.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    source: [u8; 16],
    destination: [u8; 16],
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
    families: [u8; 2],
    hop_limit: u8,
    dscp: u8,
    source_port: u16,
    destination_port: u16,
    flow_label: u32,
}

impl Path {
    /// Encodes `route` for the port that has `source_mac`.
    pub fn new(route: &Route, source_mac: [u8; 6]) -> Self {
        Self {
            source: reversed(route.source.bytes),
            destination: reversed(route.destination),
            source_mac: reversed(source_mac),
            destination_mac: reversed(route.destination_mac),
            families: [route.source.family(); 2],
            hop_limit: route.hop_limit,
            dscp: route.dscp(),
            source_port: route.source_port,
            destination_port: ROCE_V2_PORT,
            flow_label: route.flow_label,
        }
    }
}

/// The route of a datagram, which the device reads through the send's first SGE.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct AddressVector {
    destination: [u8; 16],
    destination_mac: [u8; 6],
    source_port: u16,
    source: [u8; 16],
    control: u32,
    reserved: u32,
}

impl AddressVector {
    /// The alignment that it needs in memory.
    pub const ALIGN: usize = 64;

    /// Encodes `route`.
    pub fn new(route: &Route) -> Self {
        // Unlike in a path, an IPv4 address stays in the last four bytes, and only the
        // destination has the mapping prefix.
        let encode = |gid: [u8; 16], prefix: u8| {
            let [.., a, b, c, d] = gid;
            if route.source.is_v6 {
                reversed(gid)
            } else {
                [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, prefix, prefix, d, c, b, a]
            }
        };
        Self {
            destination: encode(route.destination, 0xff),
            destination_mac: reversed(route.destination_mac),
            source_port: route.source_port,
            source: encode(route.source.bytes, 0),
            control: u32::from(route.hop_limit)
                | (u32::from(route.dscp()) << 20)
                | (u32::from(route.source.is_v6) << 31),
            reserved: 0,
        }
    }
}
