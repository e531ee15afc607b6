// SPDX-License-Identifier: GPL-2.0
//! The receiving half of a connected QP.

use super::{Qp, Side, cqe, management, vendor};
use crate::bus::Bus;
use crate::keys::{Denied, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::roce::{Extra, Operation, Packet, Seq};
use crate::wq::{Sge, Wqe, total};

/// AETH syndromes. The ACK says that it gives no credit count.
const ACK: u8 = 0x1f;
const RNR_NAK: u8 = 0x20;
const SEQUENCE_NAK: u8 = 0x60;
const INVALID_REQUEST_NAK: u8 = 0x61;
const ACCESS_NAK: u8 = 0x62;
const OPERATION_NAK: u8 = 0x63;

/// Bits of a QP's access flags.
const ALLOWS_WRITE: u32 = 1 << 1;
const ALLOWS_READ: u32 = 1 << 2;

enum Message {
    Send(Wqe),
    Write(Sge),
}

#[derive(Default)]
pub struct Responder {
    pub expected: Seq,
    pub msn: Seq,
    /// A NAK has gone out for the expected PSN, so later packets get none.
    refusing: bool,
    message: Option<Message>,
    received: u32,
    /// An error has been reported on the RQ.
    pub failed: bool,
    /// The send side has failed, and requests are still served until the driver changes the state.
    pub outlives_requester: bool,
}

impl Responder {
    pub fn holds_receive(&self) -> bool {
        matches!(self.message, Some(Message::Send(_)))
    }
}

enum Refusal {
    NotReady,
    /// The NAK syndrome for the peer, and the vendor code for the driver.
    Fatal(u8, u32),
}

const INVALID: Refusal = Refusal::Fatal(INVALID_REQUEST_NAK, vendor::INVALID_REQUEST);
const BAD_LENGTH: Refusal = Refusal::Fatal(INVALID_REQUEST_NAK, vendor::PACKET_LENGTH);

fn no_access(denied: Denied) -> Refusal {
    Refusal::Fatal(ACCESS_NAK, denied.code(vendor::REMOTE))
}

impl Qp {
    fn answer(&self, bus: &mut Bus, psn: Seq, syndrome: u8) {
        let mut packet = Packet::new(Operation::Acknowledge, self.attributes.peer, psn);
        (packet.syndrome, packet.msn) = (syndrome, self.responder.msn);
        self.transmit(bus, &packet);
    }

    pub(super) fn receive_request(&mut self, bus: &mut Bus, packet: &Packet) {
        let expected = self.responder.expected;
        let result = match packet.psn.since(expected) {
            0 => self.accept(bus, packet),
            1.. => {
                bus.report.counters.rx_out_of_sequence += 1;
                if !std::mem::replace(&mut self.responder.refusing, true) {
                    self.answer(bus, expected, SEQUENCE_NAK);
                }
                Ok(())
            }
            _ => {
                bus.report.counters.rx_duplicates += 1;
                if packet.operation == Operation::Read {
                    // Ignore an error. The data may have been sent already, and the MR destroyed
                    // since.
                    self.send_read_data(bus, packet).ok();
                } else if packet.ack_request {
                    self.answer(bus, expected.previous(), ACK);
                }
                Ok(())
            }
        };
        match result {
            Ok(()) => {}
            Err(Refusal::NotReady) => {
                bus.report.counters.rnr_naks_sent += 1;
                self.responder.refusing = true;
                self.answer(bus, expected, RNR_NAK | self.attributes.rnr_timer as u8);
            }
            Err(Refusal::Fatal(syndrome, code)) => {
                self.answer(bus, expected, syndrome);
                self.fail(bus, Side::Receive, code);
            }
        }
    }

    /// UC drops a message that has a gap or cannot be carried out, and keeps its receive WQE.
    pub(super) fn receive_unreliable(&mut self, bus: &mut Bus, packet: &Packet) -> bool {
        if packet.first || packet.psn != self.responder.expected {
            self.abandon_message();
        }
        match self.accept(bus, &Packet { ack_request: false, ..packet.clone() }) {
            Ok(()) => return true,
            Err(
                Refusal::Fatal(OPERATION_NAK, code)
                | Refusal::Fatal(_, code @ vendor::MESSAGE_TOO_LONG),
            ) => {
                self.fail(bus, Side::Receive, code);
            }
            Err(_) => self.abandon_message(),
        }
        false
    }

    fn abandon_message(&mut self) {
        self.responder.received = 0;
        if let Some(Message::Send(wqe)) = self.responder.message.take() {
            (self.rq.head, self.rq.released) = (wqe.position, wqe.position);
        }
    }

    fn accept(&mut self, bus: &mut Bus, packet: &Packet) -> Result<(), Refusal> {
        let (length, mtu) = (packet.payload.len() as u32, self.mtu());
        self.responder.refusing = false;
        if packet.first != self.responder.message.is_none() {
            return Err(INVALID);
        }
        if length > mtu || (!packet.last && length < mtu) {
            return Err(BAD_LENGTH);
        }
        match packet.operation {
            Operation::Send => self.accept_send(bus, packet)?,
            Operation::Write => self.accept_write(bus, packet)?,
            Operation::Read => {
                self.responder.msn = self.responder.msn.plus(1);
                self.send_read_data(bus, packet)?;
                self.responder.expected = packet.psn.plus(self.packets(packet.length));
                bus.report.counters.rx_reads += 1;
                return Ok(());
            }
            _ => return Err(INVALID),
        }
        let responder = &mut self.responder;
        responder.expected = packet.psn.plus(1);
        responder.received = responder.received.wrapping_add(length);
        if packet.last {
            (responder.message, responder.received) = (None, 0);
            responder.msn = responder.msn.plus(1);
        }
        if packet.ack_request {
            self.answer(bus, packet.psn, ACK);
        }
        Ok(())
    }

    fn next_receive(&mut self, bus: &mut Bus) -> Result<Wqe, Refusal> {
        let wqe = self.take_receive(bus).map_err(|code| Refusal::Fatal(OPERATION_NAK, code))?;
        wqe.ok_or(Refusal::NotReady)
    }

    fn complete_receive(&self, bus: &mut Bus, kind: u32, packet: &Packet, wqe: &Wqe) {
        let length = self.responder.received.wrapping_add(packet.payload.len() as u32);
        let words = [kind, length, packet.psn.get(), packet.extra_word, wqe.position];
        bus.post_cqe(self.setup.recv_cq, self.rq.id, false, &words);
    }

    fn accept_send(&mut self, bus: &mut Bus, packet: &Packet) -> Result<(), Refusal> {
        if packet.first {
            self.responder.message = Some(Message::Send(self.next_receive(bus)?));
        }
        let Some(Message::Send(wqe)) = &self.responder.message else { return Err(INVALID) };
        let offset = u64::from(self.responder.received);
        if offset + packet.payload.len() as u64 > total(&wqe.list) {
            return Err(Refusal::Fatal(INVALID_REQUEST_NAK, vendor::MESSAGE_TOO_LONG));
        }
        bus.scatter(self.setup.pd, LOCAL_WRITE, &wqe.list, offset, &packet.payload)
            .map_err(|denied| Refusal::Fatal(OPERATION_NAK, denied.code(vendor::SCATTER)))?;
        if packet.last {
            let kind = match packet.extra {
                Extra::None => cqe::SEND,
                Extra::Immediate => cqe::SEND_IMMEDIATE,
                Extra::Invalidate => {
                    management::invalidate(bus, self.setup.pd, packet.extra_word)
                        .map_err(|_| no_access(Denied::Key))?;
                    cqe::SEND_INVALIDATE
                }
            };
            self.complete_receive(bus, kind, packet, wqe);
            bus.report.counters.rx_sends += 1;
        }
        Ok(())
    }

    /// The memory that a RETH names, if the QP and the key allow the access.
    fn target(&self, bus: &Bus, packet: &Packet, flag: u32, right: u32) -> Result<Sge, Refusal> {
        let sge = Sge { address: packet.address, key: packet.key, length: packet.length };
        if self.attributes.access & flag == 0 || packet.length > 1 << 31 {
            return Err(INVALID);
        }
        bus.keys.check(self.setup.pd, right, sge).map_err(no_access)?;
        Ok(sge)
    }

    fn accept_write(&mut self, bus: &mut Bus, packet: &Packet) -> Result<(), Refusal> {
        let target = match self.responder.message {
            None => self.target(bus, packet, ALLOWS_WRITE, REMOTE_WRITE)?,
            Some(Message::Write(target)) => target,
            Some(Message::Send(_)) => return Err(INVALID),
        };
        let (offset, length) = (self.responder.received, packet.payload.len() as u32);
        if offset + length > target.length || (packet.last && offset + length < target.length) {
            return Err(BAD_LENGTH);
        }
        let wqe = (packet.extra == Extra::Immediate).then(|| self.next_receive(bus)).transpose()?;
        bus.scatter(self.setup.pd, REMOTE_WRITE, &[target], offset.into(), &packet.payload)
            .map_err(no_access)?;
        self.responder.message = Some(Message::Write(target));
        if let Some(wqe) = wqe {
            self.complete_receive(bus, cqe::WRITE_IMMEDIATE, packet, &wqe);
        }
        bus.report.counters.rx_writes += u64::from(packet.last);
        Ok(())
    }

    fn send_read_data(&self, bus: &mut Bus, request: &Packet) -> Result<(), Refusal> {
        let source = self.target(bus, request, ALLOWS_READ, REMOTE_READ)?;
        let (packets, mtu) = (self.packets(source.length), self.mtu());
        for index in 0..packets {
            let psn = request.psn.plus(index);
            let mut packet = Packet::new(Operation::ReadResponse, self.attributes.peer, psn);
            let (offset, length) = (index * mtu, mtu.min(source.length - index * mtu));
            (packet.first, packet.last) = (index == 0, index + 1 == packets);
            (packet.syndrome, packet.msn) = (ACK, self.responder.msn);
            packet.payload = bus
                .gather(self.setup.pd, REMOTE_READ, &[source], offset.into(), length as usize)
                .map_err(no_access)?;
            self.transmit(bus, &packet);
        }
        Ok(())
    }
}
