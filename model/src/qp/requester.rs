// SPDX-License-Identifier: GPL-2.0
//! The sending half of a connected QP. RC is go-back-N, with timeouts and RNR waits.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::request::{Expected, Request};
use super::{Kind, Qp, Side, State, cqe, vendor};
use crate::bus::Bus;
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::roce::{Extra, Operation, Packet, Seq};

/// The maximum number of packets in flight, and the number of packets between ACK requests.
const WINDOW: i32 = 128;
const ACK_INTERVAL: u32 = 32;
const RETRY_FOR_EVER: u32 = 7;
/// An emulated peer takes at least this long to post a receive.
const SHORTEST_RNR_WAIT: Duration = Duration::from_millis(2);
const LATE_DOORBELL: Duration = Duration::from_micros(300);

#[derive(Default)]
pub struct Requester {
    pub expected: Expected,
    /// The requests that are not finished, oldest first.
    pub queue: VecDeque<Request>,
    /// The vendor error of the WQE that follows the queued requests.
    pub then_fail: Option<u32>,
    armed: Option<Seq>,
    /// A PSN doorbell that has not taken effect, and when it will.
    late_arm: Option<(Seq, Instant)>,
    pub unacknowledged: Seq,
    /// The next packet to send, and the index of its request.
    next: Seq,
    sending: usize,
    /// The first PSN that has never been sent.
    unsent: Seq,
    deadline: Option<Instant>,
    rnr_wait: bool,
    /// This field and those below are cleared whenever the requester makes progress.
    retries: u32,
    rnr_retries: u32,
    probing: bool,
    rewound: bool,
}

impl Requester {
    pub fn new(psn: Seq) -> Self {
        let expected = Expected { psn, ssn: Seq::new(1), rsn: 1 };
        Self { expected, unacknowledged: psn, next: psn, unsent: psn, ..Self::default() }
    }

    pub fn oldest_ssn(&self) -> Seq {
        self.queue.front().map_or(self.expected.ssn, |request| request.ssn)
    }

    pub fn arm(&mut self, bus: &mut Bus, psn: Seq) {
        if bus.settings.late_psn_doorbell == 1 {
            bus.wake_at(self.late_arm.insert((psn, Instant::now() + LATE_DOORBELL)).1);
        } else {
            (self.armed, self.late_arm) = (Some(psn), None);
        }
    }

    fn rewind(&mut self) {
        (self.next, self.sending, self.deadline) = (self.unacknowledged, 0, None);
        self.rewound = true;
    }
}

/// The wait that the five bits of an RNR NAK stand for.
fn rnr_wait(code: u8) -> Duration {
    let hundredths_of_ms = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * hundredths_of_ms).max(SHORTEST_RNR_WAIT)
}

impl Qp {
    pub(super) fn run_requester(&mut self, bus: &mut Bus) {
        self.report_progress(bus);
        self.fetch_management(bus);
        self.fetch_requests(bus);
        self.run_management(bus);
        while self.state == State::Rts && self.may_send() {
            if let Err(code) = self.send_packet(bus) {
                let requester = &mut self.requester;
                requester.queue.truncate(requester.sending);
                requester.then_fail = Some(code);
            }
        }
        let requester = &mut self.requester;
        match requester.then_fail {
            _ if self.state != State::Rts => {}
            // An error CQE implies that earlier requests succeeded, so it waits for their ACKs.
            Some(code) if requester.queue.is_empty() => self.fail(bus, Side::Send, code),
            _ if requester.next == requester.unacknowledged || self.attributes.timeout == 0 => {}
            _ => {
                let floor = Duration::from_millis(bus.settings.min_ack_timeout_ms.into());
                let timeout = Duration::from_nanos(4096 << self.attributes.timeout).max(floor);
                bus.wake_at(*requester.deadline.get_or_insert_with(|| Instant::now() + timeout));
            }
        }
    }

    fn report_progress(&mut self, bus: &mut Bus) {
        let requester = &mut self.requester;
        let psn = requester.unacknowledged.previous();
        if requester.armed.take_if(|armed| psn.since(*armed) >= 0).is_some() {
            let msn = requester.oldest_ssn().previous();
            let words = [cqe::ACKNOWLEDGED, msn.get(), psn.get()];
            bus.post_cqe(self.setup.send_cq, self.rq.id | 1, false, &words);
        }
    }

    fn may_send(&self) -> bool {
        let requester = &self.requester;
        let Some(request) = requester.queue.get(requester.sending) else { return false };
        let window = if requester.probing { 1 } else { WINDOW };
        if requester.rnr_wait || requester.next.since(requester.unacknowledged) >= window {
            return false;
        }
        let earlier = requester.queue.range(..requester.sending);
        let reads = || earlier.clone().filter(|it| it.operation == Operation::Read).count() as u32;
        let read_limit = self.attributes.reads_out.max(1);
        !(request.waits_for_fsn.is_some_and(|fsn| fsn.since(self.management.next_to_run()) > 0)
            || (request.waits_for_reads && reads() > 0)
            || (request.operation == Operation::Read && reads() >= read_limit))
    }

    fn send_packet(&mut self, bus: &mut Bus) -> Result<(), u32> {
        let (pd, mtu, requester) = (self.setup.pd, self.mtu(), &mut self.requester);
        let request = &requester.queue[requester.sending];
        let index = requester.next.since(request.psn) as u32;
        let (offset, left) = (index * mtu, request.remote.length - index * mtu);
        let mut packet = Packet::new(request.operation, self.attributes.peer, requester.next);
        packet.address = request.remote.address.wrapping_add(offset.into());
        (packet.key, packet.length) = (request.remote.key, left);
        if request.operation != Operation::Read {
            (packet.first, packet.last) = (index == 0, index + 1 == request.packets);
            let mut whole_list = request.list.iter().filter(|_| packet.first);
            packet.payload = whole_list
                .try_for_each(|sge| bus.keys.check(pd, LOCAL_READ, *sge))
                .and_then(|()| {
                    bus.gather(pd, LOCAL_READ, &request.list, offset.into(), left.min(mtu) as usize)
                })
                .map_err(|denied| denied.code(vendor::GATHER))?;
        }
        let is_repeated = packet.psn.since(requester.unsent) < 0;
        let is_awaited = request.signalled || is_repeated || bus.settings.lazy_acks == 0;
        let fills_window = requester.next.since(requester.unacknowledged) + 1 >= WINDOW;
        packet.ack_request = (packet.last && is_awaited)
            || (fills_window && bus.settings.lazy_acks == 1)
            || requester.probing
            || (index + 1) % ACK_INTERVAL == 0;
        if packet.last {
            (packet.extra, packet.extra_word) = (request.extra, request.extra_word);
            let is_received = request.operation == Operation::Send || request.extra != Extra::None;
            packet.solicited = request.solicited && is_received;
            requester.next = request.psn.plus(request.packets);
            requester.sending += 1;
        } else {
            requester.next = requester.next.plus(1);
        }
        if is_repeated {
            bus.report.counters.retransmits += 1;
        } else {
            requester.unsent = requester.next;
        }
        if self.setup.kind == Kind::Uc {
            (packet.uc, packet.ack_request) = (true, false);
            // rdma-core after 65 takes a CQE of the UD kind for each signalled UC request.
            if let Some(position) = request.reported_at.filter(|_| packet.last) {
                bus.post_cqe(self.setup.send_cq, self.sq.id, true, &[cqe::UD, position]);
            }
            self.progress(packet.psn.plus(1));
        }
        self.transmit(bus, &packet);
        Ok(())
    }

    /// Acknowledges all PSNs before `end`, which lies within or just after the oldest request.
    fn progress(&mut self, end: Seq) {
        let requester = &mut self.requester;
        requester.unacknowledged = end;
        (requester.retries, requester.rnr_retries, requester.deadline) = (0, 0, None);
        (requester.rnr_wait, requester.probing, requester.rewound) = (false, false, false);
        let request = &requester.queue[0];
        if end == request.psn.plus(request.packets) {
            self.sq.released = request.ends.0;
            if let (Some(reads), Some(end)) = (&mut self.reads, request.ends.1) {
                reads.released = end;
            }
            requester.queue.pop_front();
            requester.sending = requester.sending.saturating_sub(1);
        }
        if end.since(requester.next) > 0 {
            requester.next = end;
        }
    }

    /// Acknowledges all PSNs before `end`. Returns false if it stops at a READ that lacks its data.
    fn acknowledge(&mut self, bus: &mut Bus, end: Seq) -> bool {
        while end.since(self.requester.unacknowledged) > 0 {
            let Some(request) = self.requester.queue.front() else { return false };
            if request.operation == Operation::Read {
                if !self.requester.rewound {
                    bus.report.counters.implicit_naks += 1;
                    self.requester.rewind();
                }
                return false;
            }
            let after = request.psn.plus(request.packets);
            self.progress(if end.since(after) < 0 { end } else { after });
        }
        true
    }

    pub(super) fn receive_response(&mut self, bus: &mut Bus, packet: &Packet) {
        let Requester { unacknowledged, unsent, .. } = self.requester;
        if packet.psn.since(unacknowledged) < 0 || packet.psn.since(unsent) >= 0 {
            return;
        }
        let is_ack = packet.operation == Operation::Acknowledge && packet.syndrome >> 5 == 0;
        if !self.acknowledge(bus, packet.psn.plus(is_ack.into())) || is_ack {
            return;
        }
        let is_retried =
            packet.operation == Operation::Acknowledge && (0x20..=0x60).contains(&packet.syndrome);
        // rdma-core does not ring the PSN doorbell again after such a CQE, so the QP stays armed.
        if is_retried && self.requester.armed.is_some() && bus.settings.nak_cqes == 1 {
            let words = [cqe::ACKNOWLEDGED, u32::from(packet.syndrome) << 24, packet.psn.get()];
            bus.post_cqe(self.setup.send_cq, self.rq.id | 1, false, &words);
        }
        match packet.syndrome {
            _ if packet.operation == Operation::ReadResponse => self.receive_read_data(bus, packet),
            0x20..=0x3f => self.wait_for_receiver(bus, rnr_wait(packet.syndrome & 31)),
            0x60 => {
                bus.report.counters.sequence_naks += 1;
                self.retry(bus);
            }
            0x61..=0x63 => {
                self.fail(bus, Side::Response, vendor::NAK + u32::from(packet.syndrome & 3))
            }
            _ => bus.report.counters.rx_malformed += 1,
        }
    }

    fn receive_read_data(&mut self, bus: &mut Bus, packet: &Packet) {
        let front = self.requester.queue.front();
        let Some(read) = front.filter(|request| request.operation == Operation::Read) else {
            bus.report.counters.rx_malformed += 1;
            return;
        };
        let offset = packet.psn.since(read.psn) as u32 * self.mtu();
        if packet.payload.len() as u32 != self.mtu().min(read.remote.length - offset) {
            return self.fail(bus, Side::Response, vendor::RESPONSE_LENGTH);
        }
        match bus.scatter(self.setup.pd, LOCAL_WRITE, &read.list, offset.into(), &packet.payload) {
            Ok(()) => self.progress(packet.psn.plus(1)),
            Err(denied) => self.fail(bus, Side::Response, denied.code(vendor::SCATTER)),
        }
    }

    fn wait_for_receiver(&mut self, bus: &mut Bus, wait: Duration) {
        let (requester, limit) = (&mut self.requester, self.attributes.rnr_retries);
        bus.report.counters.rnr_naks_received += 1;
        if limit != RETRY_FOR_EVER {
            if requester.rnr_retries >= limit {
                return self.fail(bus, Side::Response, vendor::RNR_RETRIES);
            }
            requester.rnr_retries += 1;
        }
        requester.rewind();
        (requester.rnr_wait, requester.probing, requester.retries) = (true, true, 0);
        bus.wake_at(*requester.deadline.insert(Instant::now() + wait));
    }

    fn retry(&mut self, bus: &mut Bus) {
        if self.requester.retries >= self.attributes.retries {
            return self.fail(bus, Side::Response, vendor::RETRIES);
        }
        self.requester.retries += 1;
        self.requester.rnr_wait = false;
        self.requester.rewind();
    }

    pub fn expire(&mut self, bus: &mut Bus, now: Instant) {
        if let Some((psn, _)) = self.requester.late_arm.take_if(|(_, due)| *due <= now) {
            self.requester.armed = Some(psn);
            self.advance(bus);
        }
        self.requester.late_arm.inspect(|(_, due)| bus.wake_at(*due));
        match self.requester.deadline.filter(|_| self.state == State::Rts) {
            None => return,
            Some(deadline) if deadline > now => return bus.wake_at(deadline),
            Some(_) if self.requester.rnr_wait => {
                (self.requester.rnr_wait, self.requester.deadline) = (false, None);
            }
            Some(_) => {
                bus.report.counters.timeouts += 1;
                self.retry(bus);
            }
        }
        self.advance(bus);
    }
}
