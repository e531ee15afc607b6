// SPDX-License-Identifier: GPL-2.0

//! Polling and arming a CQ's ring.

use crate::{
    cqe::{Cqe, Trailer},
    cursor::{Cursor, Follower},
    id::{CqId, QueueGroup},
    ring::{Doorbells, Memory, Register},
};

/// The size of a CQE, in bytes.
pub const CQE_SIZE: u32 = 64;

/// The offset of a CQE's last 64-bit word. Its high half is the trailer, which holds the work
/// queue's id, the `is_sq` bit and the owner bits.
const TRAILER: u32 = 56;
/// The position of the owner bits in the trailer.
const OWNER_SHIFT: u32 = 29;
/// The owner bits count the device's passes (laps) through the ring, modulo this number.
const LAPS: u32 = 8;

/// The position of the arm bit in the index that a CQ doorbell carries.
const ARM_SHIFT: u32 = 31;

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

/// A view of a CQ's ring that tells whether the ring is empty. It needs no lock.
pub struct RingWatch<F>(F);

impl<F: Follower> RingWatch<F> {
    /// Returns whether the device has written nothing at the consumer index.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        let (trailer, previous_lap) = self.0.read_end();
        trailer >> OWNER_SHIFT == previous_lap
    }
}

/// Why a ring has no CQE to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoCqe {
    /// The device has not written the next CQE.
    Empty,
    /// The device has overwritten an unread CQE. This lasts until
    /// [`CompletionRing::skip_to_producer`].
    Overrun,
}

/// What stands for both the current and the previous lap after an overrun. No owner bits match it.
const OVERRUN: u32 = LAPS;

/// The consumer side of a CQ's ring.
///
/// Indices are free-running: they do not wrap at the end of the ring. They start at the second lap,
/// so that the owner bits of zeroed memory mark every CQE as consumed.
pub struct CompletionRing<C, D> {
    /// Points to the CQE at `head`. Its tag is the owner bits of the previous lap, or [`OVERRUN`].
    cursor: C,
    doorbells: D,
    id: CqId,
    /// log2 of the number of entries.
    order: u32,
    /// The consumer index: the next CQE to read.
    head: u32,
    /// The owner bits that the CQE at `head` gets from the device, or [`OVERRUN`].
    lap: u32,
    /// The index that the driver last wrote to the CQ's doorbell.
    doorbell_index: u32,
}

impl<C: Cursor, D: Doorbells> CompletionRing<C, D> {
    /// Creates an empty ring. The cursor's memory must be zeroed, and must hold at least one CQE.
    pub fn new(mut cursor: C, doorbells: D, id: CqId) -> Self {
        let entries = cursor.memory().size() / CQE_SIZE;
        cursor.seek(0, 0);
        Self {
            cursor,
            doorbells,
            id,
            order: entries.trailing_zeros(),
            head: entries,
            lap: 1,
            doorbell_index: entries - 1,
        }
    }

    /// Returns the ring's capacity in CQEs.
    #[inline]
    pub fn entries(&self) -> u32 {
        1u32.wrapping_shl(self.order)
    }

    /// Returns a view of the same ring.
    pub fn watch(&self) -> RingWatch<C::Follower> {
        RingWatch(self.cursor.follower())
    }

    /// Moves the consumer index, and reports it without arming if the last report is two laps old.
    ///
    /// Doorbells carry the index modulo eight laps, and the device's copy must stay within half of
    /// that range. The cursor steps through less than a lap between two calls, and
    /// [`Self::discard`] adds at most another.
    #[cold]
    #[inline(never)]
    fn move_head(&mut self, distance: u32) {
        self.head = self.head.wrapping_add(distance);
        let mut previous_lap = OVERRUN;
        if self.lap != OVERRUN {
            self.lap = self.head.wrapping_shr(self.order) % LAPS;
            previous_lap = self.lap.wrapping_sub(1) % LAPS;
        }
        let offset = self.head.wrapping_mul(CQE_SIZE);
        self.cursor.seek(offset, previous_lap);
        if self.consumed_since_doorbell() >= 2i32.wrapping_shl(self.order) {
            // Report the index of a consumed CQE. A later arm at `head` then has a new index, which
            // the device requires.
            self.ring_doorbell(self.head.wrapping_sub(1), false);
        }
    }

    /// Returns how many CQEs have been consumed, modulo 2^32.
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.head.wrapping_sub(self.entries())
    }

    /// Recovers from an overrun by dropping all unread CQEs.
    ///
    /// The driver may report its consumer index as rarely as once in four laps. The device
    /// therefore cannot detect an overrun, and goes on writing CQEs.
    pub fn skip_to_producer(&mut self) {
        let producer =
            CqeSnapshot::find(self.entries(), |offset| self.cursor.memory().read(offset)).producer;
        let unread = producer.wrapping_sub(self.head) & (self.entries() * LAPS - 1);
        self.lap = 0;
        self.move_head(unread);
    }

    /// Returns the number of unread CQEs.
    pub fn waiting(&self) -> u32 {
        prefix_length(self.entries(), |step| {
            self.is_produced(self.head.wrapping_add(step))
        })
    }

    fn is_produced(&self, index: u32) -> bool {
        let [word] = self
            .cursor
            .memory()
            .read(index.wrapping_mul(CQE_SIZE) | TRAILER);
        (word >> (32 + OWNER_SHIFT)) as u32 == index.wrapping_shr(self.order) % LAPS
    }

    /// Returns the trailer of the next CQE without consuming it. [`Self::advance`] consumes it.
    ///
    /// # Errors
    ///
    /// The reason why there is none.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Trailer, NoCqe> {
        let trailer = self.cursor.read_end();
        match trailer >> OWNER_SHIFT {
            owner if owner == self.lap => Ok(Trailer(trailer)),
            owner if owner == self.cursor.tag() => Err(NoCqe::Empty),
            _ => {
                self.lap = OVERRUN;
                self.move_head(0);
                Err(NoCqe::Overrun)
            }
        }
    }

    /// Reads the CQE whose trailer [`Self::peek`] returned.
    #[inline(always)]
    pub(crate) fn read(&self, Trailer(trailer): Trailer) -> Cqe {
        self.cursor.memory().read_barrier();
        let words = self.cursor.read_start();
        Cqe { words, trailer }
    }

    /// Consumes the CQE that [`Self::peek`] returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.cursor.step() {
            self.head = self.head.wrapping_add(1);
        } else {
            self.move_head(1);
        }
    }

    /// Returns how far the consumer index is past the index in the last doorbell.
    ///
    /// The result is negative if the doorbell's index was ahead.
    #[inline]
    fn consumed_since_doorbell(&self) -> i32 {
        self.head.wrapping_sub(self.doorbell_index) as i32
    }

    #[inline]
    fn ring_doorbell(&mut self, index: u32, arm: bool) {
        self.doorbell_index = index;
        let position =
            index & LAPS.wrapping_shl(self.order).wrapping_sub(1) | (u32::from(arm) << ARM_SHIFT);
        self.doorbells
            .ring(Register::Completion, self.id.0, 0, position);
    }

    /// Arms the CQ. The device raises a completion event for the next CQE that has not caused one.
    ///
    /// Returns whether the doorbell skips an unread CQE, which has caused an event already.
    #[inline]
    pub fn arm(&mut self) -> bool {
        // The device ignores a doorbell that repeats the previous index. If the CQE at that index
        // has not been written yet, the previous arm is still in effect.
        if self.consumed_since_doorbell() > 0 {
            self.ring_doorbell(self.head, true);
        } else if self.is_produced(self.doorbell_index) {
            self.ring_doorbell(self.doorbell_index.wrapping_add(1), true);
            return true;
        }
        false
    }

    /// Removes the unread CQEs of one QP, whose queues are `groups`. Other CQEs keep their order.
    pub fn discard(&mut self, groups: [QueueGroup; 2]) {
        let waiting = self.waiting();
        self.cursor.memory().read_barrier();

        let mut gap = 0u32;
        for index in (0..waiting).rev().map(|step| self.head.wrapping_add(step)) {
            let mut entry: [u64; 8] = self.cursor.memory().read(index.wrapping_mul(CQE_SIZE));
            if groups.contains(&QueueGroup::from_completion((entry[7] >> 32) as u32)) {
                gap += 1;
            } else if gap != 0 {
                let to = index.wrapping_add(gap);
                let owner = u64::from(to >> self.order) << (32 + OWNER_SHIFT);
                entry[7] = (entry[7] << LAPS.ilog2() >> LAPS.ilog2()) | owner;
                self.cursor.memory().write(to.wrapping_mul(CQE_SIZE), entry);
            }
        }
        self.move_head(gap);
    }
}
