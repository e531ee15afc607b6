// SPDX-License-Identifier: GPL-2.0
//! UD and GSI QPs.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::{Kind, Qp, Side, State, cqe, vendor};
use crate::bus::Bus;
use crate::bytes::{Fields, bit, bits, is_zero};
use crate::device::{GSI_QKEY, GSI_QPN};
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::net::Mac;
use crate::report::require;
use crate::roce::{Extra, Operation, Packet, Path};
use crate::wq::{Wqe, total};

const ADDRESS_VECTOR: usize = 48;
const GRH: usize = 40;

/// Reads `struct mana_ib_av`.
fn path(av: &[u8], source_mac: Mac) -> Result<Path, String> {
    let word = av.le32(40);
    require!(word & 0x7c0f_ff00 == 0 && av.le32(44) == 0, "reserved bits are set in the AV");
    let address = |at| match bit(word, 31) {
        true => Ipv6Addr::from(av.reversed::<16>(at)),
        false => Ipv4Addr::from(av.reversed::<4>(at + 12)).to_ipv6_mapped(),
    };
    require!(
        bit(word, 31) || (is_zero(&av[..10]) && av[10..12] == [0xff; 2] && is_zero(&av[24..36])),
        "the IPv4 addresses in the AV have the wrong prefixes"
    );
    Ok(Path {
        source_mac,
        destination_mac: av.reversed(16),
        source: address(24),
        destination: address(0),
        source_port: av.le16(22),
        hop_limit: word as u8,
        dscp: bits(word, 20, 6) as u8,
        flow_label: 0,
    })
}

fn check(wqe: &Wqe) -> Result<(), String> {
    const SEND_WITH_IMMEDIATE: u32 = 1;
    let immediate = if wqe.kind() == SEND_WITH_IMMEDIATE { u32::MAX } else { 0 };
    require!(wqe.kind() <= SEND_WITH_IMMEDIATE, "there is no type {}", wqe.kind());
    require!(wqe.oob_size == 24 && !wqe.extended(), "an extended WQE, or the wrong OOB size");
    wqe.check_reserved([0xff_ffff, u32::MAX, immediate, 0, 0, 0, 0])?;
    require!(
        wqe.oob_in_list() && wqe.list[0].length as usize == ADDRESS_VECTOR,
        "the first SGE is not an address vector"
    );
    let mtu = wqe.data_unit();
    require!(mtu.is_power_of_two() && (256..=4096).contains(&mtu), "an MTU of {mtu}");
    Ok(())
}

impl Qp {
    pub(super) fn send_datagrams(&mut self, bus: &mut Bus) {
        while self.state == State::Rts {
            let result = match self.sq.take(&bus.memory) {
                Ok(None) => return,
                Ok(Some(wqe)) => self.send_datagram(bus, &wqe),
                Err(text) => Err(self.malformed(bus, &text)),
            };
            if let Err(code) = result {
                self.fail(bus, Side::Send, code);
            }
        }
    }

    fn malformed(&self, bus: &mut Bus, text: &str) -> u32 {
        self.violation(bus, "SQ", text);
        vendor::MALFORMED_SEND
    }

    fn qkey(&self) -> u32 {
        if self.setup.kind == Kind::Gsi { GSI_QKEY } else { self.attributes.qkey }
    }

    fn send_datagram(&self, bus: &mut Bus, wqe: &Wqe) -> Result<(), u32> {
        check(wqe).map_err(|text| self.malformed(bus, &text))?;
        // The address vector takes one SGE, in addition to the two for data.
        if wqe.list.len() > 3 && bus.settings.two_ud_sges == 1 {
            return Err(vendor::MALFORMED_SEND);
        }
        let length = total(&wqe.list) as usize;
        if length - ADDRESS_VECTOR > wqe.data_unit() as usize {
            return Err(vendor::SEND_LENGTH);
        }
        let mut av = bus
            .gather(self.setup.pd, LOCAL_READ, &wqe.list, 0, length)
            .map_err(|denied| denied.code(vendor::GATHER))?;
        let mut packet = Packet::new(Operation::Datagram, wqe.oob[1], wqe.psn());
        packet.payload = av.split_off(ADDRESS_VECTOR);
        packet.solicited = wqe.solicited();
        // A controlled Q_Key, with its top bit set, stands for the QP's own.
        packet.key = if bit(wqe.oob[2], 31) { self.qkey() } else { wqe.oob[2] };
        packet.source_qpn = if self.setup.kind == Kind::Gsi { GSI_QPN } else { self.rq.id };
        if wqe.kind() != 0 {
            (packet.extra, packet.extra_word) = (Extra::Immediate, wqe.oob[3]);
        }
        let path = path(&av, self.setup.mac).map_err(|text| self.malformed(bus, &text))?;
        if !bus.gids.contains(&path.source) {
            bus.report.counters.unknown_sources += 1;
            return Err(vendor::UNKNOWN_SOURCE);
        }
        bus.outbox.push_back(packet.encode(&path));
        if wqe.signalled() || bus.settings.unsignalled_ud_cqes == 1 {
            bus.post_cqe(self.setup.send_cq, self.sq.id, true, &[cqe::UD, wqe.position]);
        }
        Ok(())
    }

    /// The buffer starts with 40 bytes that end in the packet's IP header.
    pub(super) fn receive_datagram(&mut self, bus: &mut Bus, packet: &Packet, ip: &[u8]) -> bool {
        if packet.key != self.qkey() || ip.len() > GRH {
            return false;
        }
        let data = [&[0; GRH][ip.len()..], ip, &packet.payload].concat();
        let result = match self.take_receive(bus) {
            Ok(None) => return false,
            Ok(Some(wqe)) if data.len() as u64 > total(&wqe.list) => Err(vendor::MESSAGE_TOO_LONG),
            Ok(Some(wqe)) => bus
                .scatter(self.setup.pd, LOCAL_WRITE, &wqe.list, 0, &data)
                .map(|()| wqe.position)
                .map_err(|denied| denied.code(vendor::SCATTER)),
            Err(code) => Err(code),
        };
        match result {
            Ok(position) => {
                let kind = if packet.extra == Extra::None { cqe::UD } else { cqe::UD_IMMEDIATE };
                let words =
                    [kind, data.len() as u32, packet.source_qpn, packet.extra_word, position];
                bus.post_cqe(self.setup.recv_cq, self.rq.id, false, &words);
                bus.report.counters.rx_sends += 1;
            }
            Err(code) => self.fail(bus, Side::Receive, code),
        }
        true
    }
}
