// SPDX-License-Identifier: GPL-2.0
//! RoCEv2 packets (InfiniBand Architecture Specification, volume 1, chapter 9 and annex A17).

use std::net::Ipv6Addr;

use crate::bytes::{Fields, bit};
use crate::net::{ETHERNET_HEADER, IPV4, IPV6, Layout, Mac, UDP};

pub const UDP_PORT: u16 = 4791;
const UDP_HEADER: usize = 8;
const BTH: usize = 12;
const ICRC: usize = 4;
/// The opcode of a UC packet is that of RC plus this.
const UC: u8 = 0x20;
const DEFAULT_PKEY: u16 = 0xffff;

/// A 24-bit sequence number: a PSN, SSN, FSN or MSN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seq(u32);

impl Seq {
    pub fn new(value: u32) -> Self {
        Self(value & 0xff_ffff)
    }
    pub fn get(self) -> u32 {
        self.0
    }
    pub fn plus(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }
    pub fn previous(self) -> Self {
        self.plus(u32::MAX)
    }
    /// How far this is ahead of `other`: negative if it is behind.
    pub fn since(self, other: Self) -> i32 {
        ((self.0.wrapping_sub(other.0) << 8) as i32) >> 8
    }
}

impl std::fmt::Display for Seq {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Send,
    Write,
    Read,
    ReadResponse,
    Acknowledge,
    Datagram,
    Unsupported,
}

/// The word that the last packet of a message may carry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extra {
    None,
    Immediate,
    Invalidate,
}

/// Each opcode, with its operation, whether it starts and ends a message, and its extra word.
const OPCODES: [(u8, Operation, bool, bool, Extra); 22] = {
    use {Extra::*, Operation::*};
    [
        (0x00, Send, true, false, None),
        (0x01, Send, false, false, None),
        (0x02, Send, false, true, None),
        (0x03, Send, false, true, Immediate),
        (0x04, Send, true, true, None),
        (0x05, Send, true, true, Immediate),
        (0x06, Write, true, false, None),
        (0x07, Write, false, false, None),
        (0x08, Write, false, true, None),
        (0x09, Write, false, true, Immediate),
        (0x0a, Write, true, true, None),
        (0x0b, Write, true, true, Immediate),
        (0x0c, Read, true, true, None),
        (0x0d, ReadResponse, true, false, None),
        (0x0e, ReadResponse, false, false, None),
        (0x0f, ReadResponse, false, true, None),
        (0x10, ReadResponse, true, true, None),
        (0x11, Acknowledge, true, true, None),
        (0x16, Send, false, true, Invalidate),
        (0x17, Send, true, true, Invalidate),
        (0x64, Datagram, true, true, None),
        (0x65, Datagram, true, true, Immediate),
    ]
};

/// The headers below the transport. IPv4 addresses are in their mapped form.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    pub source_mac: Mac,
    pub destination_mac: Mac,
    pub source: Ipv6Addr,
    pub destination: Ipv6Addr,
    pub source_port: u16,
    pub hop_limit: u8,
    pub dscp: u8,
    pub flow_label: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub operation: Operation,
    pub uc: bool,
    pub first: bool,
    pub last: bool,
    pub extra: Extra,
    pub extra_word: u32,
    pub solicited: bool,
    pub ack_request: bool,
    pub qpn: u32,
    pub psn: Seq,
    /// RETH
    pub address: u64,
    pub key: u32,
    pub length: u32,
    /// AETH
    pub syndrome: u8,
    pub msn: Seq,
    /// DETH, whose Q_Key is in `key`
    pub source_qpn: u32,
    pub payload: Vec<u8>,
}

/// The destination address of a frame that is sent to RoCE's UDP port.
pub fn destination(frame: &[u8]) -> Option<(Layout, Ipv6Addr)> {
    let layout = Layout::of(frame).filter(|layout| layout.ip == ETHERNET_HEADER)?;
    let udp = frame[layout.transport..].get(..UDP_HEADER)?;
    let address = address(frame, &layout, 1);
    (layout.protocol == UDP && udp.be16(2) == UDP_PORT).then_some((layout, address))
}

/// The source address of a frame for `index` 0, and its destination for 1.
pub fn address(frame: &[u8], layout: &Layout, index: usize) -> Ipv6Addr {
    let at = layout.addresses.start + index * layout.addresses.len() / 2;
    match layout.ipv6 {
        true => Ipv6Addr::from(frame.array::<16>(at)),
        false => std::net::Ipv4Addr::from(frame.array::<4>(at)).to_ipv6_mapped(),
    }
}

/// Computes the ICRC, from the IP header on. Fields that routers may change count as all ones.
fn icrc(frame: &[u8], layout: &Layout) -> [u8; ICRC] {
    let bth_end = layout.transport + UDP_HEADER + BTH;
    let mut headers = frame[layout.ip..bth_end].to_vec();
    let udp = layout.transport - layout.ip;
    let variant = if layout.ipv6 { [1, 2, 3, 7] } else { [1, 8, 10, 11] };
    for at in variant.into_iter().chain([udp + 6, udp + 7, udp + UDP_HEADER + 4]) {
        headers[at] = 0xff;
    }
    headers[0] |= if layout.ipv6 { 0x0f } else { 0 };
    let mut crc = crc32fast::Hasher::new();
    crc.update(&[0xff; 8]);
    crc.update(&headers);
    crc.update(&frame[bth_end..layout.end - ICRC]);
    crc.finalize().to_le_bytes()
}

impl Packet {
    /// A message of one packet, without data.
    pub fn new(operation: Operation, qpn: u32, psn: Seq) -> Self {
        Self {
            operation,
            uc: false,
            first: true,
            last: true,
            extra: Extra::None,
            extra_word: 0,
            solicited: false,
            ack_request: false,
            qpn,
            psn,
            address: 0,
            key: 0,
            length: 0,
            syndrome: 0,
            msn: Seq::default(),
            source_qpn: 0,
            payload: Vec::new(),
        }
    }

    fn has_reth(&self) -> bool {
        self.first && matches!(self.operation, Operation::Write | Operation::Read)
    }

    fn has_aeth(&self) -> bool {
        matches!(self.operation, Operation::Acknowledge | Operation::ReadResponse)
            && (self.first || self.last)
    }

    fn transport(&self) -> Vec<u8> {
        let shape = (self.operation, self.first, self.last, self.extra);
        let row = OPCODES.iter().find(|row| (row.1, row.2, row.3, row.4) == shape);
        let opcode = row.expect("the model sends only packets that have an opcode").0;
        let padding = self.payload.len().wrapping_neg() % 4;
        let flags = (u8::from(self.solicited) << 7) | ((padding as u8) << 4);
        let mut words = vec![
            u32::from_be_bytes([opcode + if self.uc { UC } else { 0 }, flags, 0, 0])
                | u32::from(DEFAULT_PKEY),
            self.qpn,
            (u32::from(self.ack_request) << 31) | self.psn.get(),
        ];
        if self.operation == Operation::Datagram {
            words.extend([self.key, self.source_qpn]);
        }
        if self.has_reth() {
            words.extend([(self.address >> 32) as u32, self.address as u32, self.key, self.length]);
        }
        if self.has_aeth() {
            words.push((u32::from(self.syndrome) << 24) | self.msn.get());
        }
        if self.extra != Extra::None {
            words.push(self.extra_word);
        }
        let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        bytes.extend(&self.payload);
        bytes.resize(bytes.len() + padding + ICRC, 0);
        bytes
    }

    pub fn encode(&self, path: &Path) -> Vec<u8> {
        const DONT_FRAGMENT: u8 = 0x40;
        let transport = self.transport();
        let length = (UDP_HEADER + transport.len()) as u16;
        let mut frame = [path.destination_mac, path.source_mac].concat();
        if let (Some(source), Some(destination)) =
            (path.source.to_ipv4_mapped(), path.destination.to_ipv4_mapped())
        {
            frame.extend(IPV4.to_be_bytes());
            frame.extend([0x45, path.dscp << 2]);
            frame.extend((length + 20).to_be_bytes());
            frame.extend([0, 0, DONT_FRAGMENT, 0, path.hop_limit, UDP, 0, 0]);
            frame.extend([source.octets(), destination.octets()].concat());
        } else {
            frame.extend(IPV6.to_be_bytes());
            let class = u32::from(path.dscp) << 22;
            frame.extend(((6 << 28) | class | (path.flow_label & 0xf_ffff)).to_be_bytes());
            frame.extend(length.to_be_bytes());
            frame.extend([UDP, path.hop_limit]);
            frame.extend([path.source.octets(), path.destination.octets()].concat());
        }
        frame.extend([path.source_port, UDP_PORT, length, 0].map(u16::to_be_bytes).concat());
        frame.extend(&transport);
        let layout = Layout::of(&frame).expect("the frame was just given an IP header");
        layout.set_ip_checksum(&mut frame);
        let crc = icrc(&frame, &layout);
        frame[layout.end - ICRC..].copy_from_slice(&crc);
        frame
    }

    /// `None` if the packet is cut short, fails its ICRC, or is of another version or partition.
    pub fn decode(frame: &[u8], layout: &Layout) -> Option<Self> {
        let transport = frame.get(layout.transport + UDP_HEADER..layout.end)?;
        let (bth, rest) = transport.split_at_checked(BTH)?;
        let (mut rest, crc) = rest.split_last_chunk()?;
        if *crc != icrc(frame, layout) || bth[1] & 15 != 0 || bth.be16(2) | 0x8000 != DEFAULT_PKEY {
            return None;
        }
        let psn = Seq::new(bth.be32(8));
        let mut packet = Self::new(Operation::Unsupported, bth.be32(4) & 0xff_ffff, psn);
        packet.uc = (UC..UC + 12).contains(&bth[0]);
        let opcode = bth[0] - if packet.uc { UC } else { 0 };
        if let Some(row) = OPCODES.iter().find(|row| row.0 == opcode) {
            (_, packet.operation, packet.first, packet.last, packet.extra) = *row;
        }
        packet.solicited = bit(bth[1].into(), 7);
        packet.ack_request = bit(bth.be32(8), 31);
        let mut word = || {
            let (word, after) = rest.split_first_chunk()?;
            rest = after;
            Some(u32::from_be_bytes(*word))
        };
        if packet.operation == Operation::Datagram {
            (packet.key, packet.source_qpn) = (word()?, word()? & 0xff_ffff);
        }
        if packet.has_reth() {
            packet.address = (u64::from(word()?) << 32) | u64::from(word()?);
            (packet.key, packet.length) = (word()?, word()?);
        }
        if packet.has_aeth() {
            let aeth = word()?;
            (packet.syndrome, packet.msn) = ((aeth >> 24) as u8, Seq::new(aeth));
        }
        if packet.extra != Extra::None {
            packet.extra_word = word()?;
        }
        packet.payload = rest[..rest.len().checked_sub(usize::from((bth[1] >> 4) & 3))?].to_vec();
        Some(packet)
    }
}
