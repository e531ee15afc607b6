// SPDX-License-Identifier: GPL-2.0
//! A faulty device: spurious CQEs and events, generated from a seed.

use fastrand::Rng;

use crate::bus::{Bus, event};
use crate::device::Device;
use crate::qp::{Kind, Qp};
use crate::report::require;

/// Returns a word that is often a small PSN, length or WQE offset. Only those pass the driver's
/// first check.
fn word(random: &mut Rng) -> u32 {
    match random.u32(..8) {
        0 => random.u32(..),
        1 => u32::MAX - random.u32(..4),
        2 => 0xff_ffff - random.u32(..4),
        3..6 => random.u32(..8) * 32,
        _ => random.u32(..24),
    }
}

fn post_cqe(bus: &mut Bus, random: &mut Rng, qp: &Qp, other: &Qp) {
    let kind = match random.u32(..100) {
        0 => 34 | (random.u32(..) << 8),
        1..10 => random.u32(..),
        _ => random.u32(1..=8),
    };
    let named = if random.u32(..8) == 0 { other } else { qp };
    let queue = random.choice(Vec::from_iter(named.queues())).expect("a QP has queues");
    let id = match random.u32(..10) {
        0 => random.u32(..1 << 24),
        1 => queue.id ^ random.u32(..4),
        _ => queue.id,
    };
    let is_send = queue.is_send ^ (random.u32(..10) == 0);
    let cq = if random.bool() { qp.setup.send_cq } else { qp.setup.recv_cq };
    let data = Vec::from_iter([kind].into_iter().chain((1..15).map(|_| word(random))));
    bus.post_cqe(cq, id, is_send, &data);
}

/// mana.ko itself warns of an event for a CQ that it does not know, and acts on types 64 to 135.
fn post_event(bus: &mut Bus, random: &mut Rng, qp: &Qp) {
    let eqs = Vec::from_iter(bus.eqs.iter().filter(|(_, eq)| eq.rdma).map(|(&id, _)| id));
    let (kind, id) = match random.u32(..20) {
        0 => (event::QP_FATAL, qp.rq.id),
        1..4 => (event::QP_FATAL, qp.sq.id | (1 << 23)),
        4..8 => (event::QP_FATAL, random.u32(1 << 23..)),
        8..12 => (random.u8(136..), random.u32(1 << 23..)),
        _ => (event::COMPLETION, qp.setup.recv_cq),
    };
    bus.post_event(random.choice(eqs).expect("an adapter has EQs"), kind, &id.to_le_bytes());
}

impl Device {
    /// Writes `count` CQEs and events, about the kernel's RC and UD QPs or about none.
    pub fn make_noise(&mut self, seed: u32, count: u32) -> Result<(), String> {
        let qps = self.objects.qps.values();
        let qps = Vec::from_iter(qps.filter(|qp| qp.in_kernel() && qp.setup.kind != Kind::Gsi));
        require!(!qps.is_empty(), "the kernel has no RC or UD QP");
        let random = &mut Rng::with_seed(seed.into());
        for _ in 0..count {
            let [qp, other] = [(); 2].map(|()| qps[random.usize(..qps.len())]);
            match random.u32(..10) {
                0 => post_event(&mut self.bus, random, qp),
                _ => post_cqe(&mut self.bus, random, qp, other),
            }
        }
        Ok(())
    }
}
