// SPDX-License-Identifier: GPL-2.0
//! A QP that is connected to itself, with the test as its driver and its wire.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use vm_memory::MmapRegion;

use super::*;
use crate::bus::Cq;
use crate::bytes::{Fields, quads, words};
use crate::keys::{Backing, LOCAL_READ, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::memory::Region;
use crate::wq::Sge;

const MTU: u32 = 256;
/// Two packets before the PSN wraps.
const FIRST_PSN: u32 = 0xff_fffe;
const SOURCE: u64 = 0x1_0000;
const TARGET: u64 = 0x2_0000;
const PAGE_LIST: u64 = 0x8000;
const EMPTY: Sge = Sge { address: 1, key: 0, length: 0 };

/// The pages of the rings.
const SQ: u64 = 0x1000;
const RQ: u64 = 0x2000;
const MMQ: u64 = 0x3000;
const READS: u64 = 0x4000;
const CQ: u64 = 0x5000;

const SEND: u32 = 2;
const WRITE: u32 = 5;
const READ: u32 = 7;
const OOB_FENCE: u32 = 1 << 5;
const CHECK_RSN: u32 = 1 << 12;
const FENCE: u32 = 1 << 13;
const CHECK_SN: u32 = 1 << 30;

struct Rig {
    bus: Bus,
    qp: Qp,
    key: u32,
    psn: Seq,
    ssn: u32,
    rsn: u32,
    polled: u64,
}

fn append(bus: &Bus, ring: u64, wq: &mut Wq, head: &[u32], sge: Sge) {
    let entry = [words(head), quads(&[sge.address]), words(&[sge.key, sge.length])].concat();
    bus.memory.write(ring + u64::from(wq.tail % 4096), &entry).unwrap();
    wq.ring(wq.tail + entry.len() as u32).unwrap();
}

impl Rig {
    fn new() -> Self {
        let mut bus = Bus::default();
        bus.memory.map(0, MmapRegion::new(0x3_0000).unwrap(), true);
        let mut random = fastrand::Rng::with_seed(1);
        bus.memory.write(SOURCE, &[0; 0x4000].map(|_: u8| random.u8(..))).unwrap();
        bus.cqs.insert(1, Cq::new(Region::page(CQ), 0, RDMA_PAGE, true));
        let rights = LOCAL_READ | LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE;
        let key = bus.keys.add(1, rights, Backing::Physical, false).unwrap();
        let setup = Setup {
            kind: Kind::Rc,
            parents: [0; 3],
            pd: 1,
            page: RDMA_PAGE,
            send_cq: 1,
            recv_cq: 1,
            features: bus.settings.features,
            eq: 0,
            error_cqes: true,
            mac: [2; 6],
            fixed_size: Some(64),
        };
        let wq = |id, is_send, page| Wq::new(id, is_send, Region::page(page));
        let (mmq, reads) = (wq(10, true, MMQ), wq(17, false, READS));
        let mut qp = Qp::new(setup, wq(8, true, SQ), wq(16, false, RQ), Some(mmq), Some(reads));
        qp.attributes = Attributes {
            access: 6,
            path: Some(path(Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped())),
            path_mtu: 1,
            timeout: 14,
            retries: 7,
            rnr_retries: 1,
            reads_out: 2,
            peer: 16,
            ..Attributes::default()
        };
        let psn = Seq::new(FIRST_PSN);
        qp.enter(State::Rts, Some(psn), Some(psn));
        Self { bus, qp, key, psn, ssn: 1, rsn: 1, polled: 0 }
    }

    fn sge(&self, address: u64, length: u32) -> Sge {
        Sge { address, key: self.key, length }
    }

    fn receive(&mut self, sge: Sge) {
        append(&self.bus, RQ, &mut self.qp.rq, &[0, 0x201, 0, 0], sge);
    }

    /// `fsn` is 0 for an entry that does not follow an MMQ entry.
    fn post(&mut self, kind: u32, local: Sge, remote: Sge, fsn: u32) {
        let (psn, fenced) = (self.psn.get(), u32::from(fsn > 0));
        let mut head = [1 << 5, 0x701 | (MTU << 16) | (fenced * FENCE), 0, self.ssn].to_vec();
        head[1] |= if kind == READ { CHECK_RSN } else { CHECK_SN };
        head[2] = kind | (fenced * OOB_FENCE) | (psn << 8);
        let rdma = [0, remote.address as u32, remote.key, local.length];
        head.extend(if kind == SEND { [0; 4] } else { rdma });
        head.extend([if kind == READ { self.rsn } else { 0 }, fsn, 0, 0]);
        if kind == READ {
            let reads = self.qp.reads.as_mut().unwrap();
            append(&self.bus, READS, reads, &[0, 0x201 | CHECK_SN, psn, self.ssn], local);
            self.rsn += 1;
        }
        append(&self.bus, SQ, &mut self.qp.sq, &head, if kind == READ { EMPTY } else { local });
        (self.psn, self.ssn) = (self.psn.plus(self.qp.packets(local.length)), self.ssn + 1);
    }

    /// Posts the first MMQ entry: two pages of TARGET, last first, at address 0x100 under tag 0x55.
    fn register(&mut self) -> u32 {
        let index = self.bus.keys.add(1, 0, Backing::Nothing, false).unwrap() >> 8;
        self.bus.keys.entries.get_mut(&index).unwrap().fast_pages = Some(2);
        self.bus.memory.write(PAGE_LIST, &quads(&[TARGET + 0x1001, TARGET + 1])).unwrap();
        self.bus.memory.write(PAGE_LIST + 64, &quads(&[0x02c9 << 48, 0, 0x100, 0x1000])).unwrap();
        let (key, list) = ((index << 8) | 0x55, self.sge(PAGE_LIST, 128));
        let head = [1 << 5, 0xf01, 0x14a, self.ssn, key, 0, 0, 0, 0, self.psn.get(), 0, 0];
        append(&self.bus, MMQ, self.qp.mmq.as_mut().unwrap(), &head, list);
        key
    }

    /// Arms for the last PSN, and runs until no frame and no timer is left.
    fn run(&mut self, mut lose: impl FnMut() -> bool) {
        self.qp.psn_doorbell(&mut self.bus, 17, 1, self.psn.previous().get()).unwrap();
        self.qp.advance(&mut self.bus);
        while !self.bus.outbox.is_empty() || self.bus.wake.take().is_some() {
            if self.bus.outbox.is_empty() {
                self.qp.expire(&mut self.bus, Instant::now() + Duration::from_secs(60));
            }
            while let Some(frame) = self.bus.outbox.pop_front() {
                let (layout, _) = roce::destination(&frame).unwrap();
                let packet = Packet::decode(&frame, &layout).unwrap();
                if !lose() {
                    self.qp.receive(&mut self.bus, &packet, &frame, &layout);
                }
            }
        }
    }

    fn bytes(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.bus.memory.read(address, &mut bytes).unwrap();
        bytes
    }

    /// Words 0 and 2 of each new CQE.
    fn poll(&mut self) -> Vec<(u32, u32)> {
        let produced = self.bus.cqs[&1].ring.produced - 64;
        let new = std::mem::replace(&mut self.polled, produced)..produced;
        new.map(|i| self.bytes(CQ + 64 * i, 12)).map(|cqe| (cqe.le32(0), cqe.le32(8))).collect()
    }
}

fn path(address: std::net::Ipv6Addr) -> Path {
    Path {
        source_mac: [2; 6],
        destination_mac: [2; 6],
        source: address,
        destination: address,
        source_port: 0xc000,
        hop_limit: 64,
        dscp: 0,
        flow_label: 0,
    }
}

fn error(code: u32, psn: u32) -> (u32, u32) {
    (cqe::ERROR | (code << 8), psn)
}

#[test]
fn every_operation_survives_loss_across_the_psn_wrap() {
    let mut retransmits = 0;
    for seed in 0..300 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut done = 0;
        for _ in 0..12 {
            let length = random.u32(..5 * MTU);
            let (from, to) = (rig.sge(SOURCE + done, length), rig.sge(TARGET + done, length));
            match random.choice([SEND, WRITE, READ]).unwrap() {
                READ => rig.post(READ, to, from, 0),
                WRITE => rig.post(WRITE, from, to, 0),
                _ => {
                    rig.receive(to);
                    rig.post(SEND, from, to, 0);
                }
            }
            done += u64::from(length);
        }
        rig.run(|| random.u32(..100) < 10);
        let last = (cqe::ACKNOWLEDGED, rig.psn.previous().get());
        assert_eq!(rig.poll().last(), Some(&last), "seed {seed}");
        assert!(
            rig.bytes(SOURCE, done as usize) == rig.bytes(TARGET, done as usize),
            "seed {seed}"
        );
        assert_eq!((rig.qp.sq.released, rig.qp.rq.head), (rig.qp.sq.tail, rig.qp.rq.tail));
        retransmits += rig.bus.report.counters.retransmits;
    }
    assert!(retransmits > 300);
}

#[test]
fn uc_drops_a_message_with_a_gap_and_reuses_its_buffer() {
    let mut rig = Rig::new();
    rig.qp.setup.kind = Kind::Uc;
    rig.receive(rig.sge(TARGET, 3 * MTU));
    rig.post(SEND, rig.sge(SOURCE, 3 * MTU), EMPTY, 0);
    rig.post(SEND, rig.sge(SOURCE + 8, 3 * MTU), EMPTY, 0);
    let mut packets = 0..;
    rig.run(|| packets.next() == Some(1));
    assert_eq!(rig.poll(), [(cqe::SEND, rig.psn.previous().get())]);
    assert_eq!(rig.bytes(TARGET, 768), rig.bytes(SOURCE + 8, 768));
    assert_eq!(rig.bus.report.counters.retransmits, 0);
}

#[test]
fn a_silent_peer_uses_up_the_retries() {
    let mut rig = Rig::new();
    rig.post(WRITE, rig.sge(SOURCE, 8), rig.sge(TARGET, 8), 0);
    rig.run(|| true);
    assert_eq!(rig.poll(), [error(vendor::RETRIES, FIRST_PSN)]);
    assert_eq!(rig.bus.report.counters.retransmits, 7);
}

#[test]
fn a_peer_without_receives_uses_up_the_rnr_retries() {
    let mut rig = Rig::new();
    rig.post(SEND, rig.sge(SOURCE, 8), EMPTY, 0);
    rig.run(|| false);
    assert_eq!(rig.poll(), [error(vendor::RNR_RETRIES, FIRST_PSN)]);
    assert_eq!(rig.bus.report.counters.rnr_naks_sent, 2);
}

#[test]
fn a_bad_local_key_fails_after_earlier_requests_are_done() {
    let mut rig = Rig::new();
    rig.post(WRITE, rig.sge(SOURCE, 8), rig.sge(TARGET, 8), 0);
    rig.post(WRITE, Sge { key: rig.key ^ 1, ..rig.sge(SOURCE, 8) }, rig.sge(TARGET, 8), 0);
    rig.run(|| false);
    assert_eq!(rig.poll(), [error(vendor::GATHER[0], FIRST_PSN + 1)]);
    assert_eq!(rig.bytes(TARGET, 8), rig.bytes(SOURCE, 8));
    assert_eq!(rig.bus.report.counters.violations, 0);
}

#[test]
fn a_fast_mr_maps_its_pages_under_its_new_tag_alone() {
    let mut rig = Rig::new();
    let key = rig.register();
    rig.post(WRITE, rig.sge(SOURCE, 16), Sge { address: 0xff8, key, length: 16 }, 2);
    rig.run(|| false);
    assert_eq!(rig.poll(), [(cqe::MANAGEMENT, 1), (cqe::ACKNOWLEDGED, FIRST_PSN)]);
    assert_eq!(
        [rig.bytes(TARGET + 0x1ff8, 8), rig.bytes(TARGET, 8)].concat(),
        rig.bytes(SOURCE, 16)
    );
    rig.post(WRITE, rig.sge(SOURCE, 16), Sge { address: 0xff8, key: key - 1, length: 16 }, 0);
    rig.run(|| false);
    assert_eq!(rig.poll(), [error(vendor::REMOTE[0], FIRST_PSN + 1)]);
}

#[test]
fn a_wrong_sequence_number_or_fence_is_a_violation() {
    type Slip = fn(&mut Rig) -> u32;
    let slips: [(&str, Slip); 6] = [
        ("PSN", |rig| (rig.psn = rig.psn.plus(1), 0).1),
        ("SSN", |rig| (rig.ssn += 1, 0).1),
        ("RSN", |rig| (rig.rsn += 1, 0).1),
        ("FSN", |rig| (rig.register(), 1).1),
        ("has no fence", |rig| (rig.register(), 0).1),
        ("announced no entry", |_| 1),
    ];
    for (complaint, slip) in slips {
        let mut rig = Rig::new();
        let fsn = slip(&mut rig);
        rig.post(READ, rig.sge(TARGET, 8), rig.sge(SOURCE, 8), fsn);
        rig.run(|| false);
        assert!(rig.bus.report.violations[0].contains(complaint), "{complaint}");
        assert_eq!(rig.poll().last(), Some(&error(vendor::MALFORMED_SEND, FIRST_PSN)));
    }
}

#[test]
fn the_icrc_covers_all_but_the_fields_that_routers_change() {
    let v4 = (Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped(), 22, 15);
    for (address, hop_limit, class) in [v4, ("2001:db8::1".parse().unwrap(), 21, 15)] {
        let packet =
            Packet { payload: vec![1, 2, 3], ..Packet::new(Operation::Send, 5, Seq::new(9)) };
        let frame = packet.encode(&path(address));
        let (layout, _) = roce::destination(&frame).unwrap();
        let with_flip = |at: usize| {
            let mut frame = frame.clone();
            frame[at] ^= 0x40;
            Packet::decode(&frame, &layout)
        };
        assert_eq!(with_flip(hop_limit).as_ref(), Some(&packet));
        assert_eq!(with_flip(class).as_ref(), Some(&packet));
        assert_eq!(with_flip(layout.addresses.start), None);
        assert!((frame.len() - 12..frame.len()).all(|at| with_flip(at).is_none()));
    }
}
