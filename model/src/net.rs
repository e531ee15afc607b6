// SPDX-License-Identifier: GPL-2.0
//! Ethernet, IP, TCP and UDP headers: checksums, segmentation and the RSS hash.

use std::ops::Range;

use crate::bytes::{Fields, put};

pub type Mac = [u8; 6];

pub const ETHERNET_HEADER: usize = 14;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const VLAN: u16 = 0x8100;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// Where the parts of an IP packet lie in its frame.
pub struct Layout {
    pub ipv6: bool,
    pub ip: usize,
    /// The source address, then the destination.
    pub addresses: Range<usize>,
    /// 0 for a fragment.
    pub protocol: u8,
    pub transport: usize,
    /// The end of the packet by its own header.
    pub end: usize,
}

impl Layout {
    pub fn of(frame: &[u8]) -> Option<Self> {
        let tagged = frame.get(12..14)?.be16(0) == VLAN;
        let ip = ETHERNET_HEADER + if tagged { 4 } else { 0 };
        let header = frame.get(ip..ip + 20)?;
        let layout = match frame.be16(ip - 2) {
            IPV4 if header[0] & 15 >= 5 => Self {
                ipv6: false,
                ip,
                addresses: ip + 12..ip + 20,
                protocol: if header.be16(6) & 0x3fff == 0 { header[9] } else { 0 },
                transport: ip + 4 * usize::from(header[0] & 15),
                end: ip + usize::from(header.be16(2)),
            },
            IPV6 => Self {
                ipv6: true,
                ip,
                addresses: ip + 8..ip + 40,
                protocol: header[6],
                transport: ip + 40,
                end: ip + 40 + usize::from(header.be16(4)),
            },
            _ => return None,
        };
        (layout.transport <= frame.len()).then_some(layout)
    }

    pub fn set_ip_checksum(&self, frame: &mut [u8]) {
        if !self.ipv6 {
            put(frame, self.ip + 10, &[0, 0]);
            let sum = checksum(0, &frame[self.ip..self.transport]);
            put(frame, self.ip + 10, &sum.to_be_bytes());
        }
    }
}

fn checksum(start: u64, bytes: &[u8]) -> u16 {
    let pair = |pair: &[u8]| (u64::from(pair[0]) << 8) | u64::from(*pair.get(1).unwrap_or(&0));
    let mut sum = start + bytes.chunks(2).map(pair).sum::<u64>();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

/// Finishes a checksum whose field holds the sum of the pseudo-header, less `missing`.
pub fn finish_checksum(frame: &mut [u8], start: usize, field: usize, missing: u64) -> Option<()> {
    frame.get(start + field + 1)?;
    let sum = checksum(missing, &frame[start..]);
    put(frame, start + field, &(if sum == 0 { 0xffff } else { sum }).to_be_bytes());
    Some(())
}

/// Cuts a large TCP send, whose header starts at `tcp`, into frames of `size` bytes of data.
pub fn segment(frame: &[u8], tcp: usize, size: usize) -> Option<Vec<Vec<u8>>> {
    const FIN_PSH: u8 = 0x09;
    const CWR: u8 = 0x80;
    let layout = Layout::of(frame).filter(|layout| layout.transport <= tcp)?;
    let header_size = 4 * usize::from(frame.get(tcp + 12)? >> 4).max(5);
    let (headers, data) = frame.split_at_checked(tcp + header_size)?;
    let mut frames = Vec::new();
    for (number, chunk) in data.chunks(size).enumerate() {
        let mut part = [headers, chunk].concat();
        let length = (part.len() - layout.ip) as u16;
        if layout.ipv6 {
            put(&mut part, layout.ip + 4, &(length - 40).to_be_bytes());
        } else {
            let id = frame.be16(layout.ip + 4).wrapping_add(number as u16);
            put(&mut part, layout.ip + 2, &[length.to_be_bytes(), id.to_be_bytes()].concat());
        }
        let sequence = frame.be32(tcp + 4).wrapping_add((number * size) as u32);
        put(&mut part, tcp + 4, &sequence.to_be_bytes());
        if number > 0 {
            part[tcp + 13] &= !CWR;
        }
        if (number + 1) * size < data.len() {
            part[tcp + 13] &= !FIN_PSH;
        }
        layout.set_ip_checksum(&mut part);
        finish_checksum(&mut part, tcp, 16, (header_size + chunk.len()) as u64)?;
        frames.push(part);
    }
    Some(frames)
}

fn toeplitz(key: &[u8; 40], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (i, byte) in input.iter().enumerate() {
        let window = (u64::from(key.be32(i)) << 8) | u64::from(key[i + 4]);
        for bit in (0..8).filter(|bit| byte & (0x80 >> bit) != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}

/// The RSS hash of a frame, and the NDIS bit that names what was hashed.
pub fn rss_hash(key: &[u8; 40], frame: &[u8]) -> Option<(u32, u32)> {
    let layout = Layout::of(frame)?;
    let (kind, ports) = match (layout.protocol, frame[layout.transport..].get(..4)) {
        (TCP, Some(ports)) => (2, ports),
        (UDP, Some(ports)) => (4, ports),
        _ => (1, &[][..]),
    };
    let hash = toeplitz(key, &[&frame[layout.addresses], ports].concat());
    Some((hash, if layout.ipv6 { kind << 3 } else { kind }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first case of Microsoft's "Verifying the RSS hash calculation".
    #[test]
    fn toeplitz_gives_the_published_hashes() {
        let key =
            "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa";
        let key = hex::decode(key).unwrap().array(0);
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(toeplitz(&key, &input[..8]), 0x323e_8fc2);
        assert_eq!(toeplitz(&key, &input), 0x51cc_c178);
    }
}
