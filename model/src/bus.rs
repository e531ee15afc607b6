// SPDX-License-Identifier: GPL-2.0
//! What all parts of the device share: memory, keys, completion and event queues, and the link.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::net::Ipv6Addr;
use std::time::Instant;

use crate::bytes::{put, words};
use crate::keys::Keys;
use crate::memory::{Memory, Region};
use crate::report::{Report, require};
use crate::settings::Settings;

pub mod event {
    pub const COMPLETION: u8 = 3;
    pub const THROTTLE: u8 = 4;
    pub const TEST: u8 = 64;
    pub const INIT_EQ: u8 = 129;
    pub const INIT_DATA: u8 = 130;
    pub const INIT_DONE: u8 = 131;
    pub const RECONFIGURE: u8 = 133;
    pub const SERVICE: u8 = 134;
    pub const RESET_REQUEST: u8 = 135;
    pub const QP_FATAL: u8 = 176;
}

/// The doorbell pages of the command channel and of the two devices. All others are for user space.
pub const CHANNEL_PAGE: u32 = 0;
pub const ETHERNET_PAGE: u32 = 1;
pub const RDMA_PAGE: u32 = 2;

pub const CQE_SIZE: u64 = 64;
pub const EQE_SIZE: u64 = 16;

/// A ring that the device writes. The top three bits of each entry (the owner bits) count the laps.
pub struct Ring {
    pub region: Region,
    pub entries: u64,
    /// The next index. It starts one lap in, so that zeroed memory holds no entry.
    pub produced: u64,
}

impl Ring {
    pub fn new(region: Region, entry_size: u64) -> Self {
        let entries = region.length / entry_size;
        Self { region, entries, produced: entries }
    }

    fn push(&mut self, memory: &Memory, data: &[u8], info: u32) -> Result<(), String> {
        let at = self.produced % self.entries * (data.len() as u64 + 4);
        let owner = (self.produced / self.entries % 8) as u32;
        self.produced += 1;
        self.region.write(memory, at, data)?;
        self.region.write(memory, at + data.len() as u64, &(info | (owner << 29)).to_le_bytes())
    }

    /// How far the index in a doorbell is behind the device: negative if it is ahead.
    fn lag(&self, index: u32) -> Result<i64, String> {
        let span = 8 * self.entries as i64;
        require!(i64::from(index) < span, "index {index} is not below 8 x {}", self.entries);
        Ok((self.produced as i64 - i64::from(index) + span / 2).rem_euclid(span) - span / 2)
    }
}

pub struct Eq {
    pub ring: Ring,
    pub vector: u32,
    pub page: u32,
    /// Whether the EQ is the RDMA driver's: on its own device, or on a vport that user space holds.
    pub rdma: bool,
    /// With no more free entries than this, throttle events replace completion events.
    pub throttle_limit: u64,
    armed: bool,
    consumed: u64,
    /// Events for which the ring has no room yet.
    backlog: VecDeque<(u8, [u8; 12])>,
}

impl Eq {
    pub fn new(region: Region, vector: u32, page: u32, rdma: bool) -> Self {
        let ring = Ring::new(region, EQE_SIZE);
        let consumed = ring.produced;
        let (armed, throttle_limit, backlog) = (true, 0, VecDeque::new());
        Self { ring, vector, page, rdma, throttle_limit, armed, consumed, backlog }
    }

    pub fn unread(&self) -> u64 {
        self.ring.produced - self.consumed
    }

    fn is_nearly_full(&self) -> bool {
        self.throttle_limit > 0 && self.unread() + self.throttle_limit >= self.ring.entries
    }
}

pub struct Cq {
    pub ring: Ring,
    pub eq: u32,
    pub page: u32,
    /// Made by CREATE_CQ, and not as part of the channel or of an Ethernet queue.
    pub rdma: bool,
    /// The index of the CQE that raises the next completion event.
    pub armed_at: Option<u64>,
    last_index: Option<u32>,
}

impl Cq {
    pub fn new(region: Region, eq: u32, page: u32, rdma: bool) -> Self {
        let ring = Ring::new(region, CQE_SIZE);
        Self { ring, eq, page, rdma, armed_at: None, last_index: None }
    }
}

#[derive(Default)]
pub struct Bus {
    pub settings: Settings,
    pub report: Report,
    pub memory: Memory,
    pub keys: Keys,
    pub vectors: HashMap<u32, File>,
    pub eqs: BTreeMap<u32, Eq>,
    pub cqs: BTreeMap<u32, Cq>,
    /// The adapter's IP addresses.
    pub gids: Vec<Ipv6Addr>,
    /// RoCE frames on their way out.
    pub outbox: VecDeque<Vec<u8>>,
    /// When the earliest timer is due.
    pub wake: Option<Instant>,
    /// The device has asked for a reset, and the driver is freeing queues without waiting for it.
    pub resetting: bool,
}

impl Bus {
    pub fn wake_at(&mut self, time: Instant) {
        self.wake = Some(self.wake.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn post_event(&mut self, id: u32, kind: u8, data: &[u8]) {
        let Some(eq) = self.eqs.get_mut(&id) else { return };
        if self.resetting && eq.page == RDMA_PAGE {
            return;
        }
        let mut details = [0; 12];
        put(&mut details, 0, data);
        eq.backlog.push_back((kind, details));
        self.deliver_events(id);
    }

    fn deliver_events(&mut self, id: u32) {
        let Some(eq) = self.eqs.get_mut(&id) else { return };
        while eq.unread() < eq.ring.entries {
            let Some((kind, details)) = eq.backlog.pop_front() else { break };
            if let Err(text) = eq.ring.push(&self.memory, &details, kind.into()) {
                self.report.violation(format!("EQ {id}: {text}"));
            }
        }
        if eq.armed && eq.ring.produced > eq.consumed {
            eq.armed = false;
            let counters = &mut self.report.counters;
            *(if eq.rdma { &mut counters.interrupts } else { &mut counters.other_interrupts }) += 1;
            if let Some(mut vector) = self.vectors.get(&eq.vector) {
                vector.write_all(&1u64.to_ne_bytes()).expect("an eventfd takes any small count");
            }
        }
    }

    pub fn eq_doorbell(&mut self, page: u32, id: u32, index: u32, arm: bool) -> Result<(), String> {
        let eq = self.eqs.get_mut(&id).ok_or("there is no such EQ")?;
        require!(eq.page == page, "the EQ belongs to page {}", eq.page);
        let lag = eq.ring.lag(index)?;
        require!((0..=eq.ring.entries as i64).contains(&lag), "index {index} is outside the ring");
        eq.consumed = eq.ring.produced - lag as u64;
        eq.armed |= arm;
        self.report.counters.doorbells_eq += u64::from(eq.rdma);
        self.deliver_events(id);
        Ok(())
    }

    pub fn post_cqe(&mut self, id: u32, queue: u32, is_send: bool, data: &[u32]) {
        let Some(cq) = self.cqs.get_mut(&id) else { return };
        let mut entry = words(data);
        entry.resize(CQE_SIZE as usize - 4, 0);
        if let Err(text) = cq.ring.push(&self.memory, &entry, queue | (u32::from(is_send) << 24)) {
            self.report.violation(format!("CQ {id}: {text}"));
        }
        self.report.counters.cqes += u64::from(cq.rdma);
        self.notify(id);
    }

    fn notify(&mut self, id: u32) {
        let Some(cq) = self.cqs.get_mut(&id) else { return };
        if cq.armed_at.take_if(|index| *index < cq.ring.produced).is_some() {
            let eq = cq.eq;
            self.post_completion_event(eq, id);
        }
    }

    fn post_completion_event(&mut self, id: u32, cq: u32) {
        let Some(eq) = self.eqs.get(&id) else { return };
        if !(eq.is_nearly_full() || (eq.rdma && self.settings.throttle == 1)) {
            return self.post_event(id, event::COMPLETION, &cq.to_le_bytes());
        }
        self.report.counters.throttled += 1;
        // A throttle event that is still in the backlog also covers this completion.
        if eq.backlog.back().is_none_or(|(kind, _)| *kind != event::THROTTLE) {
            self.post_event(id, event::THROTTLE, &[]);
        }
    }

    pub fn cq_doorbell(&mut self, page: u32, id: u32, index: u32, arm: bool) -> Result<(), String> {
        let cq = self.cqs.get_mut(&id).ok_or("there is no such CQ")?;
        require!(cq.page == page, "the CQ belongs to page {}", cq.page);
        let lag = cq.ring.lag(index)?;
        self.report.counters.doorbells_cq += u64::from(cq.rdma);
        // The device treats a doorbell with a repeated index as a duplicate (rdma-core 6dd8578d4).
        // Ethernet may arm at the index of an unarmed doorbell, so an Ethernet CQ records only the
        // index of an arm.
        let repeated = cq.last_index == Some(index);
        cq.last_index = (arm || cq.rdma).then_some(index);
        if !arm {
            return Ok(());
        }
        if repeated {
            self.report.counters.ignored_arms += u64::from(cq.rdma);
            return Ok(());
        }
        // rdma-core advances the index whenever it arms twice, even past the last CQE. A kernel
        // driver must not do that.
        require!(lag >= 0 || page > RDMA_PAGE, "index {index} is past the last entry produced");
        let wanted = cq.ring.produced.saturating_add_signed(-lag);
        cq.armed_at = Some(cq.armed_at.map_or(wanted, |earlier| earlier.min(wanted)));
        self.notify(id);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eq_that_is_nearly_full_is_throttled() {
        let mut bus = Bus::default();
        bus.memory.map(0, vm_memory::MmapRegion::new(0x1000).unwrap(), true);
        bus.eqs.insert(1, Eq { throttle_limit: 8, ..Eq::new(Region::page(0), 0, RDMA_PAGE, true) });
        (0..300).for_each(|cq| bus.post_completion_event(1, cq));
        let mut ring = [0; 0x1000];
        bus.memory.read(0, &mut ring).unwrap();
        let kinds = Vec::from_iter(ring.chunks(EQE_SIZE as usize).map(|entry| entry[12]));
        assert_eq!(kinds, [&[event::COMPLETION; 248][..], &[event::THROTTLE; 8]].concat());
        assert_eq!(bus.eqs[&1].backlog, [(event::THROTTLE, [0; 12])]);
        assert_eq!(bus.report.counters.throttled, 52);
    }
}
