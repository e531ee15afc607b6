// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A QP under any sequence of posts, polls, arms, CQEs, failures and resets.
//!
//! Whatever the device writes, requests end once and in order, the signalled and the failed ones
//! with a completion. Their WQEs stay intact until then, and none succeeds that no CQE vouches for.
//! While the device keeps to the rules, just those succeed that it has carried out, and none waits
//! for a later one. A consumer that sleeps on a CQ gets one event, and misses no completion.

use super::Input;
use crate::rig::{
    flags, limits, sges, Completion, Cq, Ram, Rig, Wr, MASK, MMQ, MTU, READ_RQ, RQ, SQ,
};
use mana_hw::{
    id::Psn,
    key::MemoryKey,
    limits::MAX_MESSAGE,
    qp::request::{Management, Opcode, Operation, PostError, Remote, Transfer},
    ring::Register,
    status::VendorError,
};
use std::collections::VecDeque;

const SEND: usize = 0;
const RECEIVE: usize = 1;
const ERROR: VendorError = VendorError(0x162);

/// A WQE as the device was told of it.
struct Entry {
    ring: Ram,
    position: u32,
    words: Vec<u32>,
}

struct Request {
    id: u64,
    opcode: Opcode,
    signalled: bool,
    /// Its first and its last PSN. An MMQ entry has none, so its first is the next one's.
    psns: (u32, u32),
    fsn: u32,
    /// The size of a receive's buffers.
    room: u32,
    /// None if it was posted to a failed QP.
    entries: Vec<Entry>,
    /// How the device ended it, if it has.
    outcome: Option<Option<VendorError>>,
}

impl Request {
    fn is_managed(&self) -> bool {
        matches!(self.opcode, Opcode::FastReg | Opcode::LocalInvalidate)
    }
}

/// All that starts anew with a reset.
#[derive(Default)]
struct Run {
    /// The outstanding requests of each side, and how many have ended.
    requests: [VecDeque<Request>; 2],
    ended: [u32; 2],
    /// How many of the steps to receiving and to sending the QP has made.
    readiness: u8,
    /// The doorbells of the SQ, the MMQ, the requester RQ and the RQ.
    heads: [u32; 4],
    next_psn: u32,
    last_fsn: u32,
    acknowledged: u32,
    armed: Option<u32>,
    /// The words of each CQE so far.
    written: Vec<[u32; 5]>,
    is_closed: bool,
    has_stopped: bool,
    has_lied: bool,
}

/// The consumer of a CQ.
#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    Awake,
    /// It has armed the CQ while that held completions, and may get an event.
    Armed,
    /// It must get an event before the next completion.
    Asleep,
}

struct Session {
    rig: Rig,
    /// Where receives complete, unless that is with the sends.
    receive_cq: Option<Cq>,
    is_connected: bool,
    depth: u32,
    max_sges: u32,
    next_id: u64,
    consumers: [Consumer; 2],
    run: Run,
}

impl Session {
    fn cq(&mut self, side: usize) -> &mut Cq {
        let own = self.receive_cq.as_mut().filter(|_| side == RECEIVE);
        own.unwrap_or(&mut self.rig.cq)
    }

    fn consumer(&mut self, side: usize) -> &mut Consumer {
        &mut self.consumers[if self.receive_cq.is_some() {
            side
        } else {
            SEND
        }]
    }

    /// The consumer arms a CQ. If it is told to, it polls again.
    fn sleep(&mut self, side: usize, room: usize) {
        self.deliver_events();
        *self.consumer(side) = Consumer::Armed;
        if self.cq(side).engine.arm(true) {
            self.poll(side, room);
        } else {
            *self.consumer(side) = Consumer::Asleep;
        }
    }

    fn deliver_events(&mut self) {
        for side in [SEND, RECEIVE] {
            if self.cq(side).events().completion {
                let before = std::mem::replace(self.consumer(side), Consumer::Awake);
                assert!(before != Consumer::Awake, "an event without an arm");
            }
        }
    }

    fn produce(&mut self, side: usize, queue: u32, words: [u32; 5]) {
        self.run.written.push(words);
        self.cq(side).produce(queue, words);
    }

    /// Takes the doorbells, and returns the WQEs that they announce.
    fn doorbells(&mut self) -> Vec<Entry> {
        let (rig, mut entries) = (&self.rig, Vec::new());
        for (register, id, value) in rig.bells.take() {
            let (index, ring) = match (register, (id & MASK) | (1 << 24)) {
                (Register::Send, SQ) => (0, &rig.sq),
                (Register::Send, MMQ) => (1, &rig.mmq),
                (Register::Receive, _) if id & MASK == READ_RQ => (2, &rig.read_rq),
                (Register::Receive, _) if id & MASK == RQ => (3, &rig.rq),
                (Register::ArmPsn, _) if id & MASK == READ_RQ => {
                    assert!(self.run.armed.replace(value).is_none() || self.run.has_lied);
                    continue;
                }
                _ => panic!("a doorbell for {register:?} {id:#x}"),
            };
            let position = std::mem::replace(&mut self.run.heads[index], value);
            let words = (0..(value - position) / 4).map(|word| ring.word(position, word));
            entries.push(Entry {
                ring: ring.clone(),
                position,
                words: words.collect(),
            });
        }
        entries
    }

    /// Compares the result of a post with what is due, and records the request.
    fn posted(
        &mut self,
        side: usize,
        result: Result<(), PostError>,
        is_valid: bool,
        (opcode, signalled, packets, room): (Opcode, bool, u32, u32),
    ) {
        let (entries, has_failed) = (self.doorbells(), self.rig.qp.has_failed());
        let run = &mut self.run;
        let is_ready = !run.is_closed && run.readiness >= if side == SEND { 2 } else { 1 };
        let due = if !(has_failed || is_ready && is_valid) {
            Err(PostError::Invalid)
        } else if run.requests[side].len() == self.depth as usize {
            Err(PostError::Full)
        } else {
            Ok(())
        };
        assert_eq!(result, due);
        assert_eq!(entries.is_empty(), has_failed || result.is_err());
        if result.is_err() {
            return;
        }
        let request = Request {
            id: self.next_id,
            opcode,
            signalled,
            room,
            fsn: run.last_fsn + 1,
            psns: (
                run.next_psn,
                run.next_psn.wrapping_add(packets).wrapping_sub(1),
            ),
            entries,
            outcome: None,
        };
        run.next_psn = run.next_psn.wrapping_add(packets);
        run.last_fsn += u32::from(request.is_managed());
        run.requests[side].push_back(request);
        self.next_id += 1;
    }

    fn post_send(&mut self, input: &mut Input<'_>) {
        let (id, flags) = (self.next_id, flags(input.flag(), input.flag()));
        let count = input.pick([0, 1, self.max_sges, self.max_sges, self.max_sges + 1]);
        let length = input.pick([0, 1, MTU, MTU + 1, 5000, MAX_MESSAGE, u32::MAX]);
        let (list, total) = (
            sges(id, count, length),
            u64::from(count) * u64::from(length),
        );
        let (key, mut is_valid, mut packets) = (MemoryKey(0xabc), count <= self.max_sges, 0);
        let (opcode, operation) = if !self.is_connected || self.rig.qp.has_failed() {
            (Opcode::Send, crate::rig::SEND)
        } else if input.below(3) == 0 {
            let buffer = sges(id, 1, 64).next().unwrap();
            let (opcode, request) = input.pick([
                (Opcode::FastReg, Management::FastReg(key, buffer)),
                (Opcode::LocalInvalidate, Management::Invalidate(key)),
            ]);
            is_valid = true;
            (opcode, Operation::Manage(request))
        } else {
            let remote = Remote { address: id, key };
            let (opcode, transfer) = input.pick([
                (Opcode::Send, Transfer::Send),
                (Opcode::Send, Transfer::SendWithImmediate(1)),
                (Opcode::Send, Transfer::SendWithInvalidate(key)),
                (Opcode::Write, Transfer::Write(remote)),
                (Opcode::Write, Transfer::WriteWithImmediate(remote, 1)),
                (Opcode::Read, Transfer::Read(remote)),
            ]);
            is_valid &= total <= MAX_MESSAGE.into();
            is_valid &= opcode != Opcode::Read || count <= limits().max_recv_sge;
            packets = (total as u32).div_ceil(MTU).max(1);
            (opcode, Operation::Transfer(transfer))
        };
        let result = self.rig.send(id, Wr(flags, operation, list));
        self.posted(
            SEND,
            result,
            is_valid,
            (opcode, flags.signalled, packets, 0),
        );
    }

    fn post_receive(&mut self, input: &mut Input<'_>) {
        let (id, most) = (self.next_id, self.max_sges.min(limits().max_recv_sge));
        let count = input.pick([0, most.min(1), most, most, most + 1]);
        let result = self.rig.receive(id, sges(id, count, 64));
        self.posted(
            RECEIVE,
            result,
            count <= most,
            (Opcode::Receive, true, 0, count * 64),
        );
    }

    /// The device ends the next request of `side`, and returns whether there was one. It may
    /// `report` one that did not ask for that.
    fn carry_out(&mut self, side: usize, error: Option<VendorError>, report: bool) -> bool {
        let run = &mut self.run;
        let next = run.requests[side]
            .iter_mut()
            .find(|it| it.outcome.is_none());
        let Some(request) = next.filter(|it| !run.has_stopped && !it.entries.is_empty()) else {
            return false;
        };
        request.outcome = Some(error);
        let (position, (first, last)) = (request.entries[0].position, request.psns);
        let code = error.map_or(0, |error| u32::from(error.0) << 8);
        let report = report || request.signalled || error.is_some();
        let (queue, number) = match request.is_managed() {
            true => (MMQ, request.fsn),
            false => (READ_RQ, first & MASK),
        };
        let cqe = match (side, self.is_connected, error) {
            (SEND, false, _) => report.then_some((SQ, [1 | code, position, 0, 0, 0])),
            (SEND, true, Some(_)) => Some((queue, [34 | code, 0, number, 0, 0])),
            (SEND, true, None) if queue == MMQ => report.then_some((MMQ, [8, 0, number, 0, 0])),
            (SEND, true, None) => {
                run.acknowledged = last;
                None
            }
            (_, _, Some(_)) => Some((RQ, [34 | code, 0, 0, 0, 0])),
            (_, true, None) => Some((RQ, [3, 0, 0, 0, position])),
            (_, false, None) => Some((RQ, [1, 0, 0, 0, position])),
        };
        if let Some((queue, words)) = cqe {
            run.has_stopped = words[0] as u8 == 34;
            self.produce(side, queue, words);
        }
        true
    }

    /// The device answers the request for an acknowledgement, if that is due.
    fn acknowledge(&mut self) {
        assert!(self.doorbells().is_empty());
        let (psn, runs) = (self.run.acknowledged & MASK, !self.run.has_stopped);
        let is_due = |armed: &mut u32| runs && psn.wrapping_sub(*armed) & MASK < 1 << 23;
        if self.run.armed.take_if(is_due).is_some() {
            self.produce(SEND, READ_RQ, [7, 0, psn, 0, 0]);
        }
    }

    /// The device writes any CQE for the QP, most likely one that almost fits.
    fn lie(&mut self, input: &mut Input<'_>) {
        let run = &mut self.run;
        run.has_lied = true;
        let kind = input.pick([1, 1, 2, 3, 4, 5, 6, 7, 7, 7, 8, 8, 34, 0, 255]);
        let center = input.pick([run.acknowledged, run.next_psn, run.last_fsn]);
        let words = [
            kind | (input.number() << 8),
            input.near(run.heads[0], 32),
            input.near(center, 1),
            input.take(),
            input.near(run.heads[3], 32),
        ];
        let queue = input.pick([SQ, RQ]) | input.below(4);
        self.produce(input.below(2) as usize, queue, words);
    }

    /// Whether a CQE has named `request`, or something that was posted after it.
    fn is_vouched_for(&self, side: usize, request: &Request) -> bool {
        let (run, Some(entry)) = (&self.run, request.entries.first()) else {
            return false;
        };
        let within = |number: u32, first: u32, end: u32| {
            number.wrapping_sub(first) & MASK < end.wrapping_sub(first) & MASK
        };
        let (psn, unit) = (request.psns.1, entry.position / 32);
        run.written
            .iter()
            .any(|words| match (side, words[0] as u8) {
                (RECEIVE, 1..=6) => within(words[4] / 32, unit, unit + 1),
                (SEND, 1) if !self.is_connected => within(words[1] / 32, unit, run.heads[0] / 32),
                (SEND, 7) if request.is_managed() => within(words[2], request.psns.0, run.next_psn),
                (SEND, 7) => self.is_connected && within(words[2], psn, run.next_psn),
                (SEND, 8) => {
                    request.is_managed() && within(words[2], request.fsn, run.last_fsn + 1)
                }
                // An error vouches for much of what came before its culprit.
                (SEND, 34) => self.is_connected,
                _ => false,
            })
    }

    /// Checks that the oldest request of `side` may end with `completion`, or with none.
    fn end(&mut self, side: usize, completion: Option<&Completion>) {
        let request = self.run.requests[side].pop_front().expect("one too many");
        self.run.ended[side] += 1;
        for entry in &request.entries {
            let now = (0..).map(|word| entry.ring.word(entry.position, word));
            assert!(now.take(entry.words.len()).eq(entry.words.iter().copied()));
        }
        let error = completion.and_then(|completion| completion.error);
        assert_eq!(completion.is_some(), request.signalled || error.is_some());
        assert!(error.is_some() || self.is_vouched_for(side, &request));
        if let Some(completion) = completion {
            assert_eq!(completion.wr_id, request.id);
            assert!(completion.opcode == request.opcode || side == RECEIVE);
            assert!(completion.opcode != Opcode::Receive || completion.length <= request.room);
        }
        if !self.run.has_lied && request.outcome != Some(error) {
            // What the device had done but not yet reported is flushed too.
            assert_eq!(error, Some(VendorError::FLUSHED));
            assert!(self.run.has_stopped && request.outcome != Some(Some(ERROR)));
        }
    }

    /// Polls the CQ of `side` once, and returns whether that changed anything.
    fn poll(&mut self, side: usize, room: usize) -> bool {
        self.deliver_events();
        let shared = self.receive_cq.is_none();
        let (polled, before) = (side, (self.cq(side).engine.consumed(), self.run.ended));
        let completions = self.cq(side).poll(room);
        assert!(
            completions.is_empty() || *self.consumer(side) != Consumer::Asleep,
            "a lost event"
        );

        for completion in &completions {
            let side = usize::from(matches!(
                completion.opcode,
                Opcode::Receive | Opcode::ReceiveWrite
            ));
            assert!(shared || side == polled);
            let is_earlier = |oldest: &Request| oldest.id < completion.wr_id;
            while self.run.requests[side].front().is_some_and(is_earlier) {
                self.end(side, None);
            }
            self.end(side, Some(completion));
        }
        for (side, (posted, retired)) in self.rig.qp.positions().into_iter().enumerate() {
            (self.run.ended[side]..retired).for_each(|_| self.end(side, None));
            assert_eq!(posted - retired, self.run.requests[side].len() as u32);
        }
        self.acknowledge();
        before != (self.cq(side).engine.consumed(), self.run.ended)
    }

    fn drain(&mut self, room: usize) {
        while self.poll(SEND, room) | self.poll(RECEIVE, room) {}
        if !(self.run.has_lied || self.run.has_stopped || self.run.is_closed) {
            let mut left = self.run.requests.iter().flatten();
            let is_lost = |request: &Request| request.signalled && request.outcome.is_some();
            assert!(!left.any(is_lost), "a lost completion");
        }
    }

    fn fail(&mut self) {
        self.run.has_stopped = true;
        self.rig.qp.fail();
    }

    /// The driver looks for error CQEs that nobody has polled, and stops a QP that has one.
    fn find_unread_errors(&mut self) {
        let had_failed = self.rig.qp.has_failed();
        self.rig.qp.find_unread_errors();
        if self.rig.qp.has_failed() && !had_failed {
            assert!(self.run.has_stopped || self.run.has_lied);
            self.fail();
        }
    }

    /// The driver starts a reset, which the device may refuse.
    fn close(&mut self) {
        self.rig.qp.close();
        self.run.is_closed |= self.run.readiness != 0;
    }

    fn reset(&mut self) {
        self.rig.qp.reset();
        self.rig.bells.take();
        self.run = Run::default();
    }

    /// Takes the next step from a reset to sending.
    fn start(&mut self, input: &mut Input<'_>) {
        let center = input.pick([0, 1 << 23]);
        let psn = input.near(center, 1) & MASK;
        match self.run.readiness {
            0 => self.rig.qp.start_receiving(0),
            1 if !self.run.is_closed => {
                self.rig.qp.start_sending(Psn(psn), MTU);
                (self.run.next_psn, self.run.acknowledged) = (psn, psn.wrapping_sub(1));
            }
            _ => return,
        }
        self.run.readiness += 1;
    }
}

fn play(bytes: &[u8], is_connected: bool) {
    let input = &mut Input(bytes);
    // The largest of these fill rings of several pages to the last byte.
    let depth = input.pick([1, 2, 3, 8, 13, 16, 33, 64]);
    let max_sges = input.pick([0, 1, 2, 5, 15, 16, 29]);
    let receive_cq = input.flag().then(|| Cq::new(1024));
    let mut session = Session {
        rig: Rig::receiving_on(receive_cq.as_ref(), is_connected, depth, max_sges, 0),
        receive_cq,
        is_connected,
        depth,
        max_sges,
        next_id: 0,
        consumers: [Consumer::Awake; 2],
        run: Run::default(),
    };
    session.reset();
    let may_lie = input.flag();
    // No step adds more than two CQEs, so a drain every so often rules out an overrun.
    for step in 1.. {
        let (action, side) = (input.take::<u8>(), input.below(2) as usize);
        match action {
            _ if input.is_empty() => break,
            _ if step % 256 == 0 => session.drain(16),
            0..3 => (0..depth).for_each(|_| session.post_send(&mut Input(input.0))),
            3..6 => (0..depth).for_each(|_| session.post_receive(&mut Input(input.0))),
            6..70 => session.post_send(input),
            70..100 => session.post_receive(input),
            100..140 if may_lie => session.lie(input),
            100..180 => _ = session.carry_out(side, None, input.flag()),
            180..190 => session.drain(2),
            190..200 => session.sleep(side, input.pick([1, 16])),
            200 => session.cq(side).engine.moderate(input.pick([0, 16]), 8),
            201 if session.rig.qp.owner.take() => session.rig.qp.schedule_flush(),
            202..205 => session.find_unread_errors(),
            201..220 => _ = session.poll(side, input.pick([1, 2, 16])),
            220..249 => session.start(input),
            249 => session.close(),
            250 | 251 => _ = session.carry_out(side, Some(ERROR), true),
            252 => session.fail(),
            253.. => session.reset(),
        }
        session.acknowledge();
    }

    for side in [SEND, RECEIVE] {
        while session.carry_out(side, None, false) {
            session.acknowledge();
        }
    }
    session.drain(3);
    session.fail();
    session.drain(1);
    assert!(session.run.requests.iter().all(VecDeque::is_empty));
}

/// An RC QP, with its receive queue.
pub fn connected(bytes: &[u8]) {
    play(bytes, true);
}

/// A UD QP, with its receive queue.
pub fn datagram(bytes: &[u8]) {
    play(bytes, false);
}
