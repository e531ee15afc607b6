// SPDX-License-Identifier: GPL-2.0

//! The consumer's end of a completion queue.

use crate::{
    id::{CqId, Psn, QueueGroup, MASK_24},
    ring::{Doorbells, Memory, Register},
    status::VendorError,
    wqe,
};

/// The size of an entry.
pub const CQE_SIZE: u32 = 64;

/// The offset of the word whose high half holds the queue and the owner bits.
const TRAILER: u32 = 56;
const OWNER_SHIFT: u32 = 29;
/// The owner bits count laps of the ring, modulo this.
const LAPS: u32 = 8;

/// The meaningful words of an entry.
#[derive(Clone, Copy, Debug)]
pub struct Cqe {
    words: [u64; 3],
    trailer: u32,
}

/// Which of a QP's queues an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Requester,
    MemoryManagement,
    Responder,
}

/// Entry types.
pub(crate) mod kind {
    pub(crate) const DATAGRAM: u8 = 1;
    pub(crate) const DATAGRAM_WITH_IMMEDIATE: u8 = 2;
    pub(crate) const SEND: u8 = 3;
    pub(crate) const SEND_WITH_IMMEDIATE: u8 = 4;
    pub(crate) const SEND_WITH_INVALIDATE: u8 = 5;
    pub(crate) const WRITE_WITH_IMMEDIATE: u8 = 6;
    pub(crate) const ACKNOWLEDGED: u8 = 7;
    pub(crate) const MEMORY_MANAGED: u8 = 8;
    pub(crate) const ERROR: u8 = 34;
}

impl Cqe {
    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        (self.words[index / 2] >> (index % 2 * 32)) as u32
    }

    /// The queues that the entry is about.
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
        (self.trailer >> 24) & 1 != 0
    }

    /// For an RC QP, the low bits of the id tell its five queues apart.
    pub(crate) fn connected_origin(&self) -> Origin {
        match (self.is_from_send_queue(), self.trailer & 3) {
            (true, 0) | (false, 1) => Origin::Requester,
            (true, 2) => Origin::MemoryManagement,
            _ => Origin::Responder,
        }
    }

    #[inline]
    pub(crate) fn length(&self) -> u32 {
        self.word(1)
    }

    /// A PSN, an FSN, or the QP that sent a datagram.
    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.word(2) & MASK_24
    }

    /// The PSN up to which all is acknowledged, unless the peer's answer was negative.
    #[inline]
    pub(crate) fn acknowledged(&self) -> Option<Psn> {
        const NAK: u32 = 0x60 << 24;
        (self.word(1) & NAK == 0).then_some(Psn(self.number()))
    }

    /// Immediate data, or the key that was invalidated.
    #[inline]
    pub(crate) fn immediate(&self) -> u32 {
        self.word(3)
    }

    /// The position of the receive WQE, in bytes.
    #[inline]
    pub(crate) fn receive_position(&self) -> u32 {
        self.word(4)
    }

    /// The position of a datagram's send WQE, in bytes.
    #[inline]
    pub(crate) fn datagram_position(&self) -> u32 {
        self.word(1) & !(wqe::UNIT - 1)
    }

    /// Why a datagram was not sent. The field is one bit narrower than in an error entry.
    #[inline]
    pub(crate) fn datagram_error(&self) -> Option<VendorError> {
        let code = (self.word(0) >> 8) & 0x1ff;
        (code != 0).then_some(VendorError(code as u16))
    }

    pub(crate) fn error(&self) -> VendorError {
        VendorError(((self.word(0) >> 8) & 0x3ff) as u16)
    }
}

/// How many of the numbers below `count` satisfy `holds`, which is true of a prefix of them.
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

/// The entry that the device wrote last. Two of these differ if it wrote any between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Newest {
    /// The device's producer index, modulo eight laps.
    producer: u32,
    /// The entry itself tells two positions apart that are eight laps from each other.
    words: [u64; 3],
}

impl Newest {
    /// Searches a ring of `entries` by its owner bits. `read` gives the entry at a byte offset.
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

/// A ring that the device fills with entries.
///
/// Indices run on past the end of the ring, and start at the second lap so that zeroed memory
/// looks consumed.
pub struct CompletionRing<M> {
    memory: M,
    id: CqId,
    /// log2 of the number of entries.
    order: u32,
    /// The next entry to read.
    head: u32,
    /// The index in the latest doorbell.
    announced: u32,
    overrun: bool,
}

impl<M: Memory> CompletionRing<M> {
    /// An empty ring in zeroed `memory` of at least one entry.
    pub fn new(memory: M, id: CqId) -> Self {
        let entries = memory.size() / CQE_SIZE;
        Self {
            memory,
            id,
            order: entries.trailing_zeros(),
            head: entries,
            announced: entries - 1,
            overrun: false,
        }
    }

    /// How many entries the ring holds.
    #[inline]
    pub fn entries(&self) -> u32 {
        1u32.wrapping_shl(self.order)
    }

    /// How many entries have been read, modulo 2^32.
    pub fn consumed(&self) -> u32 {
        self.head.wrapping_sub(self.entries())
    }

    /// Whether the device has overwritten an unread entry. The ring then stays empty until
    /// [`Self::skip_to_producer`].
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.overrun
    }

    /// Gives up all unread entries, and ends an overrun.
    ///
    /// The device hears of the consumer index only once in four laps. It cannot notice an overrun,
    /// and goes on writing.
    pub fn skip_to_producer(&mut self, doorbells: &impl Doorbells) {
        let producer = Newest::find(self.entries(), |offset| self.memory.read(offset)).producer;
        let unread = producer.wrapping_sub(self.head) & (self.entries() * LAPS - 1);
        (self.head, self.overrun) = (self.head.wrapping_add(unread), false);
        self.keep_pace(doorbells);
    }

    /// How many entries wait to be read.
    pub fn waiting(&self) -> u32 {
        prefix_length(self.entries(), |step| {
            self.is_produced(self.head.wrapping_add(step))
        })
    }

    /// The trailer at `index`, and how many laps its owner bits are ahead of that index.
    #[inline(always)]
    fn trailer(&self, index: u32) -> (u32, u32) {
        let [word] = self.memory.read(index.wrapping_mul(CQE_SIZE) | TRAILER);
        let trailer = (word >> 32) as u32;
        let lap = index.wrapping_shr(self.order);
        (trailer, (trailer >> OWNER_SHIFT).wrapping_sub(lap) % LAPS)
    }

    fn is_produced(&self, index: u32) -> bool {
        self.trailer(index).1 == 0
    }

    /// The next entry, which stays in the ring until [`Self::advance`].
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Cqe> {
        let (trailer, ahead) = self.trailer(self.head);
        if ahead != 0 || self.overrun {
            self.overrun |= ahead != LAPS - 1;
            return None;
        }
        self.memory.read_barrier();
        let [first, second, third, _] = self.memory.read(self.head.wrapping_mul(CQE_SIZE));
        Some(Cqe {
            words: [first, second, third],
            trailer,
        })
    }

    /// Consumes the entry that [`Self::peek`] gave.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
    }

    /// How far the reader has moved past the latest doorbell; negative if that was ahead.
    #[inline]
    fn unannounced(&self) -> i32 {
        self.head.wrapping_sub(self.announced) as i32
    }

    fn announce(&mut self, doorbells: &impl Doorbells, index: u32, arm: bool) {
        self.announced = index;
        let position = index & (self.entries() * LAPS - 1) | (u32::from(arm) << 31);
        doorbells.ring(Register::Completion, self.id.0, 0, position);
    }

    /// Keeps the device's idea of the reader's position within half of its range.
    ///
    /// Call it at least once for each lap that is consumed.
    #[inline]
    pub fn keep_pace(&mut self, doorbells: &impl Doorbells) {
        if self.unannounced() >= (LAPS / 2 - 1).wrapping_shl(self.order) as i32 {
            // An entry that was read already: arming at the head must be a new index.
            self.announce(doorbells, self.head.wrapping_sub(1), false);
        }
    }

    /// Asks for an event at the next entry that has not caused one.
    pub fn arm(&mut self, doorbells: &impl Doorbells) {
        // The device ignores an index that it was just given. If its entry has not come, that
        // request still stands.
        if self.unannounced() > 0 {
            self.announce(doorbells, self.head, true);
        } else if self.is_produced(self.announced) {
            self.announce(doorbells, self.announced.wrapping_add(1), true);
        }
    }

    /// Takes the entries of `groups` out of the ring, and keeps the others in order.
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
        self.head = self.head.wrapping_add(gap);
        self.keep_pace(doorbells);
    }
}
