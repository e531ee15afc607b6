// SPDX-License-Identifier: GPL-2.0

//! What the driver offers, given what firmware reports, and the ring sizes that follow.

use crate::{
    command::{
        adapter::{Capabilities, Resources},
        queue::QpCaps,
    },
    completion::CQE_SIZE,
    key::MemoryKey,
    wqe, PAGE_SIZE,
};

/// The longest message.
pub const MAX_MESSAGE: u32 = 16 << 20;

/// Firmware reports no limit on the entries of an RDMA CQ. This one makes a ring of 256 MiB.
const MAX_RDMA_CQE: u32 = 1 << 22;

/// The largest ring of an Ethernet work queue.
const MAX_ETHERNET_RING: u32 = 1 << 20;

/// User space reads counts as an `int`.
const MAX_COUNT: u32 = i32::MAX as u32;

/// QP attributes and CM messages hold a number of READs in one byte.
const MAX_READS: u32 = u8::MAX as u32;

/// ib_mad sends a header and a payload.
const GSI_SEND_SGES: u32 = 2;

/// Optional abilities of the firmware.
#[derive(Clone, Copy, Debug)]
pub enum Feature {
    /// A failing QP gets a CQE that says why.
    ErrorCompletions = 4,
    /// There are congestion counters.
    DeviceCounters = 5,
    /// RDMA runs on every Ethernet port, and not just the first.
    MultiplePorts = 6,
    /// An extended WQE carries the message sequence number.
    MsnInWqe = 7,
    /// A fast registration marks its page list as out-of-band data.
    PageListAsOob = 8,
    /// There are extended WQEs.
    ExtendedWqe = 9,
    /// A requester SQ may be a plain power of two.
    PowerOfTwoSq = 14,
    /// Each port can have a GSI QP, and not just the first.
    GsiOnEveryPort = 15,
}

/// The limits of one device, under their names in the verbs.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the fields are those of the verbs")]
pub struct Limits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_mw: u32,
    pub max_pd: u32,
    pub max_qp_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub page_size_cap: u64,
    reported_send_sges: u32,
    features: u64,
}

/// 4 KiB to 2 MiB.
const PAGE_SIZES: u64 = (4 << 20) - PAGE_SIZE as u64;
const LARGE_PAGE_SIZES: u64 = (4 << 20) | (1 << 30) | (2 << 30);

impl Limits {
    /// The limits of the RDMA device. `large_pages` is a capability of the PCI function.
    pub fn rdma(reported: &Capabilities, large_pages: bool) -> Self {
        let sends = reported.requester_sq_bytes / wqe::MAX_SEND_SIZE;
        let receives = reported.requester_rq_bytes / wqe::MAX_RECEIVE_SIZE;
        Self {
            max_qp: reported.queue_pairs.min(MAX_COUNT),
            // Sequence numbers and ring offsets must not lap a queue in their 24 bits.
            max_qp_wr: sends.min(receives).min(1 << 19),
            // An extended header, or the address of a datagram, takes the room of one.
            max_send_sge: (reported.send_sges.min(wqe::MAX_SEND_SGES)).saturating_sub(1),
            max_recv_sge: reported.receive_sges.min(wqe::MAX_RECEIVE_SGES),
            max_cq: reported.completion_queues.min(MAX_COUNT),
            max_cqe: MAX_RDMA_CQE,
            max_mr: reported.memory_regions.min(MemoryKey::MAX_INDEX),
            max_mw: reported.memory_windows.min(MemoryKey::MAX_INDEX),
            max_pd: reported.protection_domains.min(MAX_COUNT),
            max_qp_rd_atom: reported.inbound_reads.min(MAX_READS),
            max_qp_init_rd_atom: reported.outbound_reads.min(MAX_READS),
            page_size_cap: PAGE_SIZES | if large_pages { LARGE_PAGE_SIZES } else { 0 },
            reported_send_sges: reported.send_sges,
            features: reported.features,
        }
    }

    /// The limits of the Ethernet device. Firmware reports few; the rest are mana_ib's.
    pub fn ethernet(reported: &Resources) -> Self {
        let max_qp_wr = MAX_ETHERNET_RING / wqe::MAX_SEND_SIZE;
        Self {
            max_qp: (reported.send_queues.min(reported.receive_queues)).min(MAX_COUNT),
            max_qp_wr,
            max_send_sge: wqe::MAX_SEND_SGES,
            max_recv_sge: wqe::MAX_RECEIVE_SGES,
            max_cq: reported.completion_queues.min(MAX_COUNT),
            max_cqe: max_qp_wr,
            max_mr: reported.memory_regions.min(MemoryKey::MAX_INDEX),
            max_pd: 0x6000,
            page_size_cap: PAGE_SIZES,
            ..Self::default()
        }
    }

    /// Every feature bit that firmware reported, also those that the driver does not know.
    pub fn features(&self) -> u64 {
        self.features
    }

    /// Whether the firmware has `feature`.
    #[inline]
    pub fn has(&self, feature: Feature) -> bool {
        (self.features >> feature as u32) & 1 != 0
    }

    /// Whether the kernel can have RC QPs and fast memory regions.
    pub fn has_kernel_rc(&self) -> bool {
        self.has(Feature::ExtendedWqe) && self.has(Feature::PowerOfTwoSq)
    }

    /// The limits of a GSI QP. As with mana_ib, its two SGEs may be all that firmware reports.
    pub fn for_gsi(&self) -> Self {
        Self {
            max_send_sge: (self.reported_send_sges.min(GSI_SEND_SGES)).max(self.max_send_sge),
            ..*self
        }
    }

    /// The first limit that is too small for ib_mad: its name, its value, and the least that works.
    pub fn gsi_shortfall(&self) -> Option<(&'static str, u32, u32)> {
        let needs = [
            ("max_qp", self.max_qp, 1),
            ("max_cq", self.max_cq, 1),
            ("max_pd", self.max_pd, 1),
            ("max_mr", self.max_mr, 1),
            // No ring is smaller than a page.
            (
                "max_qp_wr",
                self.max_qp_wr,
                PAGE_SIZE / wqe::MAX_RECEIVE_SIZE,
            ),
            ("max_send_sge", self.reported_send_sges, GSI_SEND_SGES),
            ("max_recv_sge", self.max_recv_sge, 1),
        ];
        needs.into_iter().find(|(_, value, least)| value < least)
    }

    /// Whether a QP may be this deep.
    pub fn admit(&self, caps: &QpCaps) -> bool {
        caps.max_send_wr.max(caps.max_recv_wr) <= self.max_qp_wr
            && caps.max_send_sge <= self.max_send_sge
            && caps.max_recv_sge <= self.max_recv_sge
    }

    /// The size of a CQ ring of exactly `entries`, if a CQ may have that many.
    pub fn cq_size(&self, entries: u32) -> Option<u32> {
        (1..=self.max_cqe)
            .contains(&entries)
            .then(|| entries * CQE_SIZE)
    }

    /// The ring sizes of a kernel RC QP in the order of its regions, if it may be this deep.
    pub fn connected_rings(&self, caps: &QpCaps) -> Option<[u32; 5]> {
        self.admit(caps).then(|| {
            let read_sges = caps.max_send_sge.min(self.max_recv_sge);
            [
                caps.max_send_wr * wqe::extended_size(caps.max_send_sge),
                PAGE_SIZE,
                caps.max_send_wr * wqe::extended_size(1),
                caps.max_send_wr * wqe::receive_size(read_sges),
                caps.max_recv_wr * wqe::receive_size(caps.max_recv_sge),
            ]
            .map(ring_size)
        })
    }

    /// The sizes of the SQ and RQ of a kernel datagram QP, if it may be this deep.
    pub fn datagram_rings(&self, caps: &QpCaps) -> Option<[u32; 2]> {
        self.admit(caps).then(|| {
            [
                caps.max_send_wr * wqe::datagram_size(caps.max_send_sge),
                caps.max_recv_wr * wqe::receive_size(caps.max_recv_sge),
            ]
            .map(ring_size)
        })
    }
}

/// The size of a kernel ring that holds `bytes`, which the limits keep far below 2 GiB.
pub fn ring_size(bytes: u32) -> u32 {
    bytes.max(PAGE_SIZE).next_power_of_two()
}
