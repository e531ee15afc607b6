// SPDX-License-Identifier: GPL-2.0
//! The mailbox and the command channel that it sets up, with the trace and the command faults.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::bus::{CHANNEL_PAGE, Cq, Eq, event};
use crate::bytes::{Fields, bits, put, words};
use crate::commands::{self, Command, Failure, REPLY_HEADER, REQUEST_HEADER};
use crate::device::Device;
use crate::memory::Region;
use crate::report::require;
use crate::settings::CQ_IDS;
use crate::wq::{Sge, Wq, Wqe};

/// The id of each of the channel's four queues.
pub const QUEUE: u32 = 0;
const KEY: u32 = 0xc0;
const LARGEST_MESSAGE: u32 = 4096;
pub const STATUS_FAILED: u32 = 1;
const STATUS_UNSUPPORTED: u32 = u32::MAX;

pub struct Channel {
    sq: Wq,
    rq: Wq,
    replies: Vec<(Instant, Vec<u8>)>,
    /// A reply that will take the place of the next one.
    overdue: Option<Vec<u8>>,
    /// Whether a fault has fired. The driver may then have to destroy an object that is in use.
    leaky: bool,
    /// Whether a reply was missing, late or wrong. The driver's view of the objects may then be
    /// wrong.
    pub confused: bool,
}

impl Channel {
    /// Ends the effects of faults. Discards a held reply, because mana.ko's poll could receive it.
    pub fn recover(&mut self) {
        self.overdue = None;
        self.confused = false;
    }
}

#[derive(Clone)]
pub enum Effect {
    Refuse(u32),
    Drop,
    Mute,
    Late(Duration),
    Overdue,
    Patch(usize, Vec<u8>),
    Resize(usize),
}

pub struct Fault {
    /// `None` matches every command except mana.ko's poll for statistics.
    pub command: Option<u32>,
    pub countdown: u32,
    /// Whether it also hits every later command.
    pub lasting: bool,
    pub effect: Effect,
}

#[derive(Serialize)]
pub struct Traced {
    name: &'static str,
    /// `None` if a fault dropped the command.
    status: Option<u32>,
    request: String,
    raw: String,
}

#[derive(Default)]
pub struct Trace {
    pub file: Option<File>,
    pub entries: Vec<Traced>,
}

impl Trace {
    fn add(&mut self, command: &Command, request: &[u8], status: Option<u32>) {
        let (name, raw) = (command.name, hex::encode(request));
        let entry = Traced { name, status, request: command.masked(request), raw };
        if let Some(file) = &mut self.file {
            let line = format!("{}\n", serde_json::json!(entry));
            file.write_all(line.as_bytes())
                .unwrap_or_else(|error| crate::die("writing the trace", error));
        }
        self.entries.push(entry);
    }
}

fn buffer(wqe: &Wqe) -> Result<Sge, String> {
    match wqe.list[..] {
        [sge @ Sge { key: KEY, length: ..=LARGEST_MESSAGE, .. }] => Ok(sge),
        _ => Err(format!("a channel WQE has the list {:x?}", wqe.list)),
    }
}

impl Device {
    /// Carries out the request in the mailbox, and returns the new value of its last word.
    pub fn mailbox(&mut self, mailbox: &[u8; 32]) -> u32 {
        const RESPONSE: u32 = 1 << 7;
        const FAILED: u32 = 1 << 8;
        let kind = bits(mailbox.le32(28), 0, 3);
        match kind {
            1 => self.establish_channel(mailbox),
            2 => self.reset(),
            _ => {
                self.bus.report.violation(format!("a mailbox request of type {kind}"));
                return kind | RESPONSE | FAILED;
            }
        }
        kind | RESPONSE
    }

    fn establish_channel(&mut self, mailbox: &[u8; 32]) {
        self.reset();
        let [eq, cq, rq, sq] = [0, 1, 2, 3].map(|i| {
            let high = bits(mailbox.le16(24).into(), 4 * i as u32, 4);
            let frame = (mailbox.le64(6 * i) & 0xffff_ffff_ffff) | (u64::from(high) << 48);
            Region::page(frame << 12)
        });
        let mut cq = Cq::new(cq, QUEUE, CHANNEL_PAGE, false);
        cq.armed_at = Some(cq.ring.produced);
        self.bus.cqs.insert(QUEUE, cq);
        self.bus.eqs.insert(QUEUE, Eq::new(eq, mailbox.le16(26).into(), CHANNEL_PAGE, false));
        let (sq, rq) = (Wq::new(QUEUE, true, sq), Wq::new(QUEUE, false, rq));
        let (replies, overdue, leaky, confused) = Default::default();
        self.channel = Some(Channel { sq, rq, replies, overdue, leaky, confused });

        self.channel_event(event::INIT_EQ, QUEUE | (CHANNEL_PAGE << 16));
        // The CQ, RQ and SQ; the depth; the largest request and reply; the CQ ids; the PD and key.
        let items = [QUEUE, QUEUE, QUEUE, 1, LARGEST_MESSAGE, LARGEST_MESSAGE, CQ_IDS, 0, KEY];
        for (item, value) in (1..).zip(items) {
            self.channel_event(event::INIT_DATA, (item << 24) | value);
        }
        self.channel_event(event::INIT_DONE, 0);
    }

    pub fn channel_event(&mut self, kind: u8, word: u32) {
        if self.bus_master {
            self.bus.post_event(QUEUE, kind, &word.to_le_bytes());
        }
    }

    pub fn channel_doorbell(&mut self, is_send: bool, id: u32, tail: u32) -> Result<(), String> {
        require!(id == QUEUE, "there is no such queue");
        // During a reset mana.ko does not wait for replies, so each command overwrites the last.
        let Some(channel) = self.channel.as_mut().filter(|_| !self.bus.resetting) else {
            return Ok(());
        };
        let mut requests = Vec::new();
        (if is_send { &mut channel.sq } else { &mut channel.rq }).ring(tail)?;
        while let Some(wqe) = channel.sq.take(&self.bus.memory)? {
            let sge = buffer(&wqe)?;
            require!(sge.length as usize >= REQUEST_HEADER, "a request of {} bytes", sge.length);
            let mut request = vec![0; sge.length as usize];
            self.bus.memory.read(sge.address, &mut request)?;
            self.bus.post_cqe(QUEUE, QUEUE, true, &[]);
            requests.push(request);
        }
        requests.iter().for_each(|request| self.serve(request));
        self.send_replies();
        Ok(())
    }

    fn next_fault(&mut self, code: u32) -> Option<Effect> {
        let matches = |fault: &Fault| match fault.command {
            Some(wanted) => wanted == code,
            None => code != commands::QUERY_STATISTICS,
        };
        for fault in self.faults.iter_mut().filter(|fault| matches(fault)) {
            fault.countdown = fault.countdown.saturating_sub(1);
        }
        let due = self.faults.iter().position(|fault| fault.countdown == 0 && matches(fault))?;
        let effect = self.faults[due].effect.clone();
        if !self.faults[due].lasting {
            self.faults.remove(due);
        }
        let channel = self.channel.as_mut()?;
        channel.leaky = true;
        channel.confused |= !matches!(effect, Effect::Refuse(_));
        self.bus.report.counters.faults_fired += 1;
        Some(effect)
    }

    pub fn judge(&mut self, command: &Command, failure: Failure) -> u32 {
        let channel = self.channel.as_ref().expect("commands come through the channel");
        let report = &mut self.bus.report;
        report.counters.refused += 1;
        let (text, excused) = match failure {
            Failure::Unsupported => return STATUS_UNSUPPORTED,
            Failure::Refused(text) => {
                eprintln!("refused: {}: {text}", command.name);
                return STATUS_FAILED;
            }
            Failure::InUse(text) => (text, channel.leaky),
            Failure::Violation(text) => (text, channel.confused),
        };
        let text = format!("{}: {text}", command.name);
        if excused {
            report.tolerate(text)
        } else {
            report.violation(text)
        }
        STATUS_FAILED
    }

    fn serve(&mut self, request: &[u8]) {
        let code = request.le32(4);
        let command = commands::by_code(code);
        let fault = self.next_fault(code);
        let outcome = match fault {
            Some(Effect::Drop) => None,
            Some(Effect::Refuse(status)) => Some((status, Vec::new())),
            _ => Some(match command.run(self, request) {
                Ok(reply) => (reply.status, reply.body),
                Err(failure) => (self.judge(command, failure), Vec::new()),
            }),
        };
        if code != commands::QUERY_STATISTICS {
            self.bus.report.counters.commands += 1;
            self.trace.add(command, request, outcome.as_ref().map(|(status, _)| *status));
        }
        let Some((status, body)) = outcome else { return };

        let mut reply = [&request[16..REQUEST_HEADER], &words(&[status, 0]), &body].concat();
        put(&mut reply, 10, &request[10..12]);
        // mana.ko checks the echo in the replies to its Ethernet commands, and in no others.
        if !command.is_ethernet() {
            let settings = &self.bus.settings;
            for (at, echoes) in [(4, settings.echo_type), (20, settings.echo_activity)] {
                if echoes == 0 {
                    put(&mut reply, at, &[0; 4]);
                }
            }
        }
        reply.resize(request.le32(28).clamp(REPLY_HEADER as u32, LARGEST_MESSAGE) as usize, 0);
        let Some(channel) = &mut self.channel else { return };
        let mut due = Instant::now();
        match fault {
            Some(Effect::Mute) => return,
            Some(Effect::Overdue) => return channel.overdue = Some(reply),
            Some(Effect::Resize(size)) => reply.resize(size, 0),
            Some(Effect::Late(delay)) => due += delay,
            Some(Effect::Patch(at, bytes)) => {
                reply.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old = new);
            }
            _ => {}
        }
        if let Some(overdue) = channel.overdue.take_if(|_| code != commands::QUERY_STATISTICS) {
            reply = overdue;
        }
        channel.replies.push((due, reply));
    }

    /// Sends the replies that are due, as far as the driver has posted buffers.
    pub fn send_replies(&mut self) {
        if let Err(text) = self.try_send_replies() {
            self.bus.report.violation(text);
        }
    }

    fn try_send_replies(&mut self) -> Result<(), String> {
        let may_reply = self.bus_master && !self.bus.resetting;
        let Some(channel) = self.channel.as_mut().filter(|_| may_reply) else { return Ok(()) };
        let now = Instant::now();
        for (due, _) in channel.replies.iter().filter(|(due, _)| *due > now) {
            self.bus.wake_at(*due);
        }
        while let Some(next) = channel.replies.iter().position(|(due, _)| *due <= now) {
            let Some(wqe) = channel.rq.take(&self.bus.memory)? else { break };
            let ((_, reply), sge) = (channel.replies.remove(next), buffer(&wqe)?);
            require!(reply.len() <= sge.length as usize, "the reply buffer is too small");
            self.bus.memory.write(sge.address, &reply)?;
            let cqe = [0, 0, 0, wqe.position, 0, 0, reply.len() as u32];
            self.bus.post_cqe(QUEUE, QUEUE, false, &cqe);
        }
        Ok(())
    }
}
