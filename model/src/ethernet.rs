// SPDX-License-Identifier: GPL-2.0
//! Vports and their queues, as mana.ko and DPDK use them.

use std::collections::BTreeMap;

use crate::bus::Bus;
use crate::bytes::{bit, bits};
use crate::keys::{LOCAL_READ, LOCAL_WRITE};
use crate::net::{self, ETHERNET_HEADER, Layout, Mac};
use crate::report::require;
use crate::wq::{Wq, Wqe, total};

/// The largest frame, without its checksum.
pub const MAX_FRAME: u16 = 9014;
const LARGEST_SEND: u64 = 1 << 19;

const COMPLETION: u32 = 1 << 6;
const RX_OKAY: u32 = 1;
const RX_FENCE: u32 = 3;
const RX_TRUNCATED: u32 = 4;
const TX_OKAY: u32 = 32;
const TX_INVALID_OOB: u32 = 35;

pub struct Vport {
    pub mac: Mac,
    /// The PD and doorbell page of whoever configured the vport last.
    pub owner: Option<(u32, u32)>,
    pub receiving: bool,
    pub rss: bool,
    pub key: [u8; 40],
    pub default_queue: u64,
    pub table: Vec<u64>,
}

pub struct Queue {
    pub port: usize,
    pub wq: Wq,
    pub cq: u32,
    pub pd: u32,
    pub page: u32,
}

pub struct Ethernet {
    pub vports: Vec<Vport>,
    pub queues: BTreeMap<u64, Queue>,
    /// Whether user space owns the vport that was configured last. The next EQs are for that vport.
    pub configured_for_process: bool,
}

/// What a transmit OOB must carry to name its vport.
pub fn vport_offset(port: usize) -> u32 {
    16 + port as u32
}

impl Ethernet {
    pub fn new(first_mac: Mac, ports: u32) -> Self {
        let vport = |port| {
            let mut mac = first_mac;
            mac[3] = mac[3].wrapping_add(port as u8);
            let (key, table) = ([0; 40], Vec::new());
            Vport { mac, owner: None, receiving: false, rss: false, key, default_queue: 0, table }
        };
        Self {
            vports: (0..ports).map(vport).collect(),
            queues: BTreeMap::new(),
            configured_for_process: false,
        }
    }

    pub fn receive(&mut self, bus: &mut Bus, port: usize, frame: &[u8]) {
        let vport = &self.vports[port];
        let hashed = net::rss_hash(&vport.key, frame).filter(|_| vport.rss);
        let handle = match hashed {
            Some((hash, _)) if !vport.table.is_empty() => {
                vport.table[hash as usize % vport.table.len()]
            }
            _ => vport.default_queue,
        };
        let queue = self.queues.get_mut(&handle).filter(|_| vport.receiving && !bus.resetting);
        match queue.map(|queue| queue.receive(bus, frame, hashed.unwrap_or_default())) {
            Some(Ok(true)) => bus.report.counters.ethernet_rx += 1,
            Some(Err(text)) => bus.report.violation(format!("RQ of vport {port}: {text}")),
            _ => bus.report.counters.ethernet_dropped += 1,
        }
    }
}

impl Queue {
    fn receive(&mut self, bus: &mut Bus, frame: &[u8], hash: (u32, u32)) -> Result<bool, String> {
        let Some(wqe) = self.wq.take(&bus.memory)? else { return Ok(false) };
        let fits = frame.len() as u64 <= total(&wqe.list);
        // When a process dies, its MRs and its queues are destroyed in no fixed order.
        let written = fits && bus.scatter(self.pd, LOCAL_WRITE, &wqe.list, 0, frame).is_ok();
        let mut cqe = [0; 15];
        cqe[0] = COMPLETION | if written { RX_OKAY } else { RX_TRUNCATED };
        (cqe[1], cqe[2], cqe[4], cqe[14]) =
            (hash.1 << 16, frame.len() as u32, hash.0, wqe.position);
        bus.post_cqe(self.cq, self.wq.id, false, &cqe);
        Ok(written)
    }

    pub fn fence(&self, bus: &mut Bus) {
        bus.post_cqe(self.cq, self.wq.id, false, &[COMPLETION | RX_FENCE]);
    }

    /// Completes all posted send WQEs, and returns their frames.
    pub fn transmit(&mut self, bus: &mut Bus) -> Result<Vec<Vec<u8>>, String> {
        let mut frames = Vec::new();
        while let Some(wqe) = self.wq.take(&bus.memory)? {
            let status = match self.frames(bus, &wqe) {
                Ok(made) => {
                    frames.extend(made);
                    TX_OKAY
                }
                Err(text) => {
                    bus.report.violation(format!("SQ of vport {}: {text}", self.port));
                    TX_INVALID_OOB
                }
            };
            let suppressed = bit(wqe.oob[0], 7) && status == TX_OKAY;
            if !suppressed {
                bus.post_cqe(self.cq, self.wq.id, true, &[COMPLETION | status, 0, wqe.position]);
            }
        }
        bus.report.counters.ethernet_tx += frames.len() as u64;
        Ok(frames)
    }

    fn frames(&self, bus: &mut Bus, wqe: &Wqe) -> Result<Vec<Vec<u8>>, String> {
        let [flags, offsets, vlan, ..] = wqe.oob;
        let length = total(&wqe.list);
        require!(flags >> 8 == self.cq, "the OOB names CQ {}, not {}", flags >> 8, self.cq);
        require!(offsets >> 24 == vport_offset(self.port), "the OOB names another vport");
        require!((ETHERNET_HEADER as u64..=LARGEST_SEND).contains(&length), "{length} bytes");
        let mut frame = bus
            .gather(self.pd, LOCAL_READ, &wqe.list, 0, length as usize)
            .map_err(|denied| format!("an SGE is denied: {denied:?}"))?;
        let transport = bits(offsets, 0, 10) as usize;
        let mut frames = match wqe.data_unit() {
            0 => offload_checksums(&mut frame, flags, transport).map(|()| vec![frame]),
            size => net::segment(&frame, transport, size as usize),
        }
        .ok_or("the frame lacks the headers that its offloads need")?;
        if bit(vlan, 3) {
            let control = (bits(vlan, 16, 3) << 13) | (bits(vlan, 19, 1) << 12) | (vlan >> 20);
            let tag = ((u32::from(net::VLAN) << 16) | control).to_be_bytes();
            for frame in &mut frames {
                frame.splice(12..12, tag);
            }
        }
        Ok(frames)
    }
}

fn offload_checksums(frame: &mut [u8], flags: u32, tcp: usize) -> Option<()> {
    if bit(flags, 4) {
        Layout::of(frame)?.set_ip_checksum(frame);
    }
    if bit(flags, 5) {
        net::finish_checksum(frame, tcp, 16, 0)?;
    }
    if bit(flags, 6) {
        net::finish_checksum(frame, Layout::of(frame)?.transport, 6, 0)?;
    }
    Some(())
}
