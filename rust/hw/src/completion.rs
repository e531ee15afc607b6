// SPDX-License-Identifier: GPL-2.0

//! Parsing CQEs, and polling and arming a CQ's ring.

use crate::{
    id::{CqId, Psn, QueueGroup, MASK_24},
    ring::{Doorbells, Memory, Register},
    status::VendorError,
    wqe,
};

/// The size of a CQE, in bytes.
pub const CQE_SIZE: u32 = 64;

/// The offset of a CQE's last 64-bit word. Its high half is the trailer, which holds the work
/// queue's id, the `is_sq` bit and the owner bits.
const TRAILER: u32 = 56;
/// The position of `is_sq` in the trailer.
const IS_SQ_SHIFT: u32 = 24;
/// The position of the owner bits in the trailer.
const OWNER_SHIFT: u32 = 29;
/// The owner bits count the device's passes (laps) through the ring, modulo this number.
const LAPS: u32 = 8;

/// The position of the arm bit in the index that a CQ doorbell carries.
const ARM_SHIFT: u32 = 31;

/// The position of the vendor error code in a CQE's first 32-bit word.
const VENDOR_ERROR_SHIFT: u32 = 8;
/// The vendor error code has 10 bits in an error CQE.
const VENDOR_ERROR_MASK: u32 = 0x3ff;
/// The vendor error code has 9 bits in the CQE of a UD send.
const UD_VENDOR_ERROR_MASK: u32 = 0x1ff;

/// The low two bits of a queue id, which tell the queues of an RC QP apart.
mod queue_type {
    pub(super) const MASK: u32 = 3;
    pub(super) const REQUESTER_SQ: u32 = 0;
    pub(super) const MMQ: u32 = 2;
    pub(super) const REQUESTER_RQ: u32 = 1;
}

/// The parts of a CQE that the driver uses (`struct gdma_cqe` in rdma-core).
#[derive(Clone, Copy, Debug)]
pub struct Cqe {
    words: [u64; 3],
    trailer: u32,
}

/// The part of an RC QP that a CQE comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Requester,
    MemoryManagement,
    Responder,
}

/// What an error CQE says. It fits in a register, so that a poll need not keep its CQE in memory.
#[derive(Clone, Copy)]
pub(crate) struct ErrorCqe {
    pub(crate) error: VendorError,
    pub(crate) is_from_send_queue: bool,
    /// Valid on an RC QP only.
    pub(crate) origin: Origin,
    /// The PSN or FSN that failed.
    pub(crate) number: u32,
}

/// CQE types. The comments give their names in rdma-core's `providers/mana/gdma.h`.
pub(crate) mod cqe_type {
    /// `CQE_TYPE_UD_SEND`: a UD send or receive has completed.
    pub(crate) const DATAGRAM: u8 = 1;
    /// `CQE_TYPE_UD_SEND_IMM`.
    pub(crate) const DATAGRAM_WITH_IMMEDIATE: u8 = 2;
    /// `CQE_TYPE_RC_SEND`: the QP has received a SEND.
    pub(crate) const SEND: u8 = 3;
    /// `CQE_TYPE_RC_SEND_IMM`.
    pub(crate) const SEND_WITH_IMMEDIATE: u8 = 4;
    /// `CQE_TYPE_RC_SEND_INV`.
    pub(crate) const SEND_WITH_INVALIDATE: u8 = 5;
    /// `CQE_TYPE_RC_WRITE_IMM`.
    pub(crate) const WRITE_WITH_IMMEDIATE: u8 = 6;
    /// `CQE_TYPE_ARMED_CMPL`: the peer has responded up to a PSN that the driver armed.
    pub(crate) const ACKNOWLEDGED: u8 = 7;
    /// `CQE_TYPE_LWR`: the MMQ has executed its WQEs up to a sequence number (FSN).
    pub(crate) const MEMORY_MANAGED: u8 = 8;
    /// `CQE_TYPE_ERROR`: the QP has failed, and has stopped all DMA.
    pub(crate) const ERROR: u8 = 34;
}

impl Cqe {
    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        (self.words[index / 2] >> (index % 2 * 32)) as u32
    }

    /// Returns the key under which a poll looks up the CQE's QP.
    #[inline]
    pub fn group(&self) -> QueueGroup {
        QueueGroup::from_completion(self.trailer)
    }

    #[inline]
    pub(crate) fn kind(&self) -> u8 {
        self.word(0) as u8
    }

    #[inline]
    pub(crate) fn is_from_send_queue(&self) -> bool {
        (self.trailer >> IS_SQ_SHIFT) & 1 != 0
    }

    /// Returns the origin of an RC QP's CQE.
    ///
    /// The `is_sq` bit and the low two bits of the queue id tell the QP's five queues apart.
    #[inline(always)]
    fn connected_origin(&self) -> Origin {
        match (self.is_from_send_queue(), self.trailer & queue_type::MASK) {
            (true, queue_type::REQUESTER_SQ) | (false, queue_type::REQUESTER_RQ) => {
                Origin::Requester
            }
            (true, queue_type::MMQ) => Origin::MemoryManagement,
            _ => Origin::Responder,
        }
    }

    #[inline]
    pub(crate) fn length(&self) -> u32 {
        self.word(1)
    }

    /// Returns the PSN, the FSN or the source QP number, depending on the CQE type.
    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.word(2) & MASK_24
    }

    /// Returns the PSN up to which the peer has acknowledged, or `None` if it sent a NAK or RNR
    /// NAK.
    #[inline]
    pub(crate) fn acknowledged(&self) -> Option<Psn> {
        // The bits of the AETH syndrome that are zero in an ACK.
        const NAK: u32 = 0x60 << 24;
        (self.word(1) & NAK == 0).then_some(Psn(self.number()))
    }

    /// Returns the immediate data, or the rkey that a SEND with invalidate has invalidated.
    #[inline]
    pub(crate) fn immediate(&self) -> u32 {
        self.word(3)
    }

    /// Returns the byte offset of the receive WQE in its queue.
    #[inline]
    pub(crate) fn receive_position(&self) -> u32 {
        self.word(4)
    }

    /// Returns the byte offset of a UD send WQE in its queue.
    #[inline]
    pub(crate) fn datagram_position(&self) -> u32 {
        self.word(1) & !(wqe::UNIT - 1)
    }

    /// Returns the vendor error of a failed UD send.
    #[inline]
    pub(crate) fn datagram_error(&self) -> Option<VendorError> {
        let code = (self.word(0) >> VENDOR_ERROR_SHIFT) & UD_VENDOR_ERROR_MASK;
        (code != 0).then_some(VendorError(code as u16))
    }

    #[inline(always)]
    pub(crate) fn as_error(&self) -> ErrorCqe {
        ErrorCqe {
            error: VendorError(((self.word(0) >> VENDOR_ERROR_SHIFT) & VENDOR_ERROR_MASK) as u16),
            is_from_send_queue: self.is_from_send_queue(),
            origin: self.connected_origin(),
            number: self.number(),
        }
    }
}

/// Returns the first index below `count` for which `holds` is false, or else `count`.
///
/// This is a binary search, so `holds` must be false for all later indices too.
fn prefix_length(count: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low + (high - low) / 2;
        if holds(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// A snapshot of the CQE that the device wrote last.
///
/// Two snapshots of a ring differ if the device wrote a CQE between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqeSnapshot {
    /// The device's producer index, modulo eight laps.
    producer: u32,
    /// The CQE's contents. They distinguish two producer indices that are eight laps apart.
    words: [u64; 3],
}

impl CqeSnapshot {
    /// Finds the newest CQE in a ring of `entries` CQEs, by a binary search on the owner bits.
    ///
    /// `read` returns the CQE at a byte offset.
    pub fn find(entries: u32, read: impl Fn(u32) -> [u64; 8]) -> Self {
        let entry = |slot: u32| read(slot.wrapping_mul(CQE_SIZE));
        let owner = |slot| (entry(slot)[7] >> (32 + OWNER_SHIFT)) as u32;
        let lap = owner(0);
        let written = prefix_length(entries, |slot| owner(slot) == lap);
        let [first, second, third, ..] = entry(written.saturating_sub(1));
        Self {
            producer: lap.wrapping_mul(entries).wrapping_add(written),
            words: [first, second, third],
        }
    }
}

/// Returns the trailer at the consumer index, and how many laps its owner bits are ahead of that.
#[inline(always)]
fn next_trailer(memory: &impl Memory) -> (u32, u32) {
    let ([word], lap) = memory.read_bookmark::<{ TRAILER as usize / 8 }, 1>();
    let trailer = (word >> 32) as u32;
    (trailer, (trailer >> OWNER_SHIFT).wrapping_sub(lap) % LAPS)
}

/// A view of a CQ's ring that tells whether the ring is empty. It needs no lock.
pub struct RingWatch<M>(M);

impl<M: Memory> RingWatch<M> {
    /// Returns whether the device has written nothing at the consumer index.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        next_trailer(&self.0).1 == LAPS - 1
    }
}

/// The consumer side of a CQ's ring.
///
/// Indices are free-running: they do not wrap at the end of the ring. They start at the second lap,
/// so that the owner bits of zeroed memory mark every CQE as consumed.
pub struct CompletionRing<M> {
    memory: M,
    id: CqId,
    /// log2 of the number of entries.
    order: u32,
    /// How far the consumer index may run ahead of `doorbell_index`: three laps.
    max_unreported: i32,
    /// The consumer index: the next CQE to read. The memory's bookmark follows it, with the lap as
    /// its tag.
    head: u32,
    /// The index that the driver last wrote to the CQ's doorbell.
    doorbell_index: u32,
    overrun: bool,
}

impl<M: Memory> CompletionRing<M> {
    /// Creates an empty ring. `memory` must be zeroed, and must hold at least one CQE.
    pub fn new(memory: M, id: CqId) -> Self {
        let entries = memory.size() / CQE_SIZE;
        memory.set_bookmark(0, 1);
        Self {
            memory,
            id,
            order: entries.trailing_zeros(),
            max_unreported: (entries * (LAPS / 2 - 1)) as i32,
            head: entries,
            doorbell_index: entries - 1,
            overrun: false,
        }
    }

    /// Returns the ring's capacity in CQEs.
    #[inline]
    pub fn entries(&self) -> u32 {
        1u32.wrapping_shl(self.order)
    }

    /// Returns a view of the same ring.
    pub fn watch(&self) -> RingWatch<M>
    where
        M: Clone,
    {
        RingWatch(self.memory.clone())
    }

    #[inline(always)]
    fn move_head(&mut self, distance: u32) {
        self.head = self.head.wrapping_add(distance);
        let lap = self.head.wrapping_shr(self.order) % LAPS;
        self.memory
            .set_bookmark(self.head.wrapping_mul(CQE_SIZE), lap);
    }

    /// Returns how many CQEs have been consumed, modulo 2^32.
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.head.wrapping_sub(self.entries())
    }

    /// Returns whether the CQ has overrun: the device has overwritten an unread CQE.
    ///
    /// [`Self::peek`] then returns nothing until [`Self::skip_to_producer`] is called.
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.overrun
    }

    /// Recovers from an overrun by dropping all unread CQEs.
    ///
    /// The driver may report its consumer index as rarely as once in four laps. The device
    /// therefore cannot detect an overrun, and goes on writing CQEs.
    pub fn skip_to_producer(&mut self, doorbells: &impl Doorbells) {
        let producer =
            CqeSnapshot::find(self.entries(), |offset| self.memory.read(offset)).producer;
        let unread = producer.wrapping_sub(self.head) & (self.entries() * LAPS - 1);
        self.move_head(unread);
        self.overrun = false;
        self.update_consumer_index(doorbells);
    }

    /// Returns the number of unread CQEs.
    pub fn waiting(&self) -> u32 {
        prefix_length(self.entries(), |step| {
            self.is_produced(self.head.wrapping_add(step))
        })
    }

    fn is_produced(&self, index: u32) -> bool {
        let [word] = self.memory.read(index.wrapping_mul(CQE_SIZE) | TRAILER);
        (word >> (32 + OWNER_SHIFT)) as u32 == index.wrapping_shr(self.order) % LAPS
    }

    /// Returns the next CQE without consuming it. [`Self::advance`] consumes it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Cqe> {
        let (trailer, ahead) = next_trailer(&self.memory);
        if ahead == LAPS - 1 {
            return None;
        }
        if ahead != 0 || self.overrun {
            self.overrun = true;
            return None;
        }
        self.memory.read_barrier();
        let (words, _) = self.memory.read_bookmark::<0, 3>();
        Some(Cqe { words, trailer })
    }

    /// Consumes the CQE that [`Self::peek`] returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.move_head(1);
    }

    /// Returns how far the consumer index is past the index in the last doorbell.
    ///
    /// The result is negative if the doorbell's index was ahead.
    #[inline]
    fn consumed_since_doorbell(&self) -> i32 {
        self.head.wrapping_sub(self.doorbell_index) as i32
    }

    #[inline]
    fn ring_doorbell(&mut self, doorbells: &impl Doorbells, index: u32, arm: bool) {
        self.doorbell_index = index;
        let position =
            index & LAPS.wrapping_shl(self.order).wrapping_sub(1) | (u32::from(arm) << ARM_SHIFT);
        doorbells.ring(Register::Completion, self.id.0, 0, position);
    }

    /// Reports the consumer index to the device without arming, if the last report is three laps
    /// old.
    ///
    /// Doorbells carry the index modulo eight laps, and the device's copy must stay within half of
    /// that range. The caller must call this at least once for each lap that it consumes.
    #[inline]
    pub fn update_consumer_index(&mut self, doorbells: &impl Doorbells) {
        if self.consumed_since_doorbell() >= self.max_unreported {
            // Report the index of a consumed CQE. A later arm at `head` then has a new index, which
            // the device requires.
            self.ring_doorbell(doorbells, self.head.wrapping_sub(1), false);
        }
    }

    /// Arms the CQ. The device raises a completion event for the next CQE that has not caused one.
    ///
    /// Returns whether the doorbell skips an unread CQE, which has caused an event already.
    #[inline]
    pub fn arm(&mut self, doorbells: &impl Doorbells) -> bool {
        // The device ignores a doorbell that repeats the previous index. If the CQE at that index
        // has not been written yet, the previous arm is still in effect.
        if self.consumed_since_doorbell() > 0 {
            self.ring_doorbell(doorbells, self.head, true);
        } else if self.is_produced(self.doorbell_index) {
            self.ring_doorbell(doorbells, self.doorbell_index.wrapping_add(1), true);
            return true;
        }
        false
    }

    /// Removes the unread CQEs of one QP, whose queues are `groups`. Other CQEs keep their order.
    pub fn discard(&mut self, doorbells: &impl Doorbells, groups: [QueueGroup; 2]) {
        let waiting = self.waiting();
        self.memory.read_barrier();

        let mut gap = 0u32;
        for index in (0..waiting).rev().map(|step| self.head.wrapping_add(step)) {
            let mut entry: [u64; 8] = self.memory.read(index.wrapping_mul(CQE_SIZE));
            if groups.contains(&QueueGroup::from_completion((entry[7] >> 32) as u32)) {
                gap += 1;
            } else if gap != 0 {
                let to = index.wrapping_add(gap);
                let owner = u64::from(to >> self.order) << (32 + OWNER_SHIFT);
                entry[7] = (entry[7] << LAPS.ilog2() >> LAPS.ilog2()) | owner;
                self.memory.write(to.wrapping_mul(CQE_SIZE), entry);
            }
        }
        self.move_head(gap);
        self.update_consumer_index(doorbells);
    }
}
