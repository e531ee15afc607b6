// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ring of a CQ: its owner bits, its consumer index and its doorbell.

use super::entry::Cqe;
use crate::{
    id::{CqId, QueueGroup},
    ring::{join, Doorbells, Memory, Register},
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

/// Returns the first index from `low` on for which `holds` is false, or else `end`.
///
/// `holds` must be false for all later indices too. The cost grows with the logarithm of the result's
/// distance from `low`.
fn first_failing(mut low: u32, end: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let (mut high, mut stride) = (end, 1);
    while low < high {
        let probe = low + (stride - 1).min((high - low) / 2);
        if holds(probe) {
            (low, stride) = (probe + 1, stride.saturating_mul(2));
        } else {
            high = probe;
        }
    }
    low
}

#[inline]
fn owner(last_word: u64) -> u32 {
    (last_word >> (32 + OWNER_SHIFT)) as u32
}

#[inline]
fn owner_at(ring: &impl Memory, index: u32) -> u32 {
    let [last_word] = ring.read(index.wrapping_mul(CQE_SIZE) | TRAILER);
    owner(last_word)
}

/// A snapshot of the CQE that the device wrote last.
///
/// Two snapshots of a ring differ if the device wrote a CQE between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CqeSnapshot {
    /// The device's producer index, modulo eight laps.
    producer: u32,
    /// The CQE's contents. They distinguish two producer indices that are eight laps apart.
    words: [u64; 3],
}

impl CqeSnapshot {
    /// Finds the newest CQE in a ring of `entries` CQEs. `read` returns the word at a byte offset.
    ///
    /// The search starts at this earlier snapshot, so its cost does not depend on the ring's size.
    pub fn next(self, entries: u32, read: impl Fn(u32) -> u64) -> Self {
        let word = |slot: u32, offset| read(slot.wrapping_mul(CQE_SIZE) | offset);
        let lap = owner(word(0, TRAILER));
        let is_of_lap = |slot| owner(word(slot, TRAILER)) == lap;
        let before = self.producer.wrapping_sub(1) % entries.max(1);
        let start = if is_of_lap(before) { before } else { 0 };
        let written = first_failing(start + 1, entries, is_of_lap);
        Self {
            producer: lap.wrapping_mul(entries).wrapping_add(written),
            words: [0, 8, 16].map(|offset| word(written - 1, offset)),
        }
    }
}

/// Where the next CQE comes, in a form that other CPUs can use without the CQ's lock.
#[derive(Clone, Copy)]
pub(super) struct Position {
    /// The consumer index: the next CQE to read.
    index: u32,
    /// The owner bits that stand there until the device writes that CQE.
    stale: u32,
}

impl Position {
    /// Returns the position as one word. If `is_busy`, the word stands for a ring that is not empty.
    #[inline]
    pub(super) fn word(self, is_busy: bool) -> u64 {
        join(self.index, self.stale | (u32::from(is_busy) * LAPS))
    }

    /// Returns whether the device has yet to write the CQE at the position `word`.
    #[inline]
    pub(super) fn is_empty(word: u64, ring: &impl Memory) -> bool {
        owner_at(ring, word as u32) == (word >> 32) as u32
    }
}

/// Why a ring has no CQE to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoCqe {
    /// The device has not written the next CQE.
    Empty,
    /// The device has overwritten an unread CQE.
    Overrun,
}

/// The consumer side of a CQ's ring.
///
/// Indices are free-running: they do not wrap at the end of the ring. They start at the second lap,
/// so that the owner bits of zeroed memory mark every CQE as consumed.
pub struct CompletionRing<M, D> {
    pub(super) memory: M,
    doorbells: D,
    id: CqId,
    /// The number of entries, which is a power of two, minus one.
    mask: u32,
    pub(super) head: Position,
    /// The index that the driver last wrote to the CQ's doorbell.
    doorbell_index: u32,
    /// How many CQEs [`Self::discard`] has removed, modulo 2^32.
    discarded: u32,
    /// Where [`Self::next_unread_error`] goes on, unless the consumer index is past that.
    searched: u32,
}

impl<M: Memory + Clone, D: Doorbells> CompletionRing<M, D> {
    /// Creates an empty ring. `memory` must be zeroed, and must hold at least one CQE.
    pub fn new(memory: M, doorbells: D, id: CqId) -> Self {
        let entries = memory.size() / CQE_SIZE;
        Self {
            memory,
            doorbells,
            id,
            mask: entries - 1,
            head: Position {
                index: entries,
                stale: 0,
            },
            doorbell_index: entries - 1,
            discarded: 0,
            searched: entries,
        }
    }

    /// Returns the ring's capacity in CQEs.
    pub fn entries(&self) -> u32 {
        self.mask.wrapping_add(1)
    }

    fn lap(&self, index: u32) -> u32 {
        (index >> self.entries().trailing_zeros()) % LAPS
    }

    fn is_produced(&self, index: u32) -> bool {
        owner_at(&self.memory, index) == self.lap(index)
    }

    /// Moves the consumer index, and reports it without arming if the last report is two laps old.
    ///
    /// Doorbells carry the index modulo eight laps, and the device's copy must stay within half of
    /// that range. Less than a lap is consumed between two calls, and [`Self::discard`] adds at most
    /// another.
    #[cold]
    fn move_head(&mut self, distance: u32) {
        let index = self.head.index.wrapping_add(distance);
        let stale = self.lap(index.wrapping_sub(self.entries()));
        (self.head, self.searched) = (Position { index, stale }, index);
        if self.consumed_since_doorbell() >= self.entries().wrapping_mul(2) as i32 {
            // Report the index of a consumed CQE. A later arm at `head` then has a new index, which
            // the device requires.
            self.ring_doorbell(index.wrapping_sub(1), false);
        }
    }

    /// Returns how many CQEs have been consumed, modulo 2^32.
    pub(super) fn consumed(&self) -> u32 {
        self.head.index.wrapping_sub(self.entries())
    }

    /// Like [`Self::consumed`], but without the CQEs that were discarded.
    pub(super) fn polled(&self) -> u32 {
        self.consumed().wrapping_sub(self.discarded)
    }

    /// Recovers from an overrun by dropping all unread CQEs.
    ///
    /// The driver may report its consumer index as rarely as once in four laps. The device
    /// therefore cannot detect an overrun, and goes on writing CQEs.
    pub fn skip_to_producer(&mut self) {
        let read = |offset| self.memory.read::<1>(offset)[0];
        let producer = CqeSnapshot::default().next(self.entries(), read).producer;
        let distance = producer.wrapping_sub(self.head.index) & (self.entries() * LAPS - 1);
        // One entry with wrong owner bits makes the producer seem to stand at that very entry.
        self.move_head(distance.max(1));
    }

    /// Returns the number of unread CQEs.
    pub fn waiting(&self) -> u32 {
        first_failing(0, self.entries(), |step| {
            self.is_produced(self.head.index.wrapping_add(step))
        })
    }

    /// Returns the next CQE without consuming it. [`Self::advance`] consumes it.
    #[inline]
    pub fn peek(&self) -> Result<Cqe, NoCqe> {
        let check = |last_word| match owner(last_word).wrapping_sub(self.head.stale) % LAPS {
            0 => Err(NoCqe::Empty),
            1 => Ok((last_word >> 32) as u32),
            _ => Err(NoCqe::Overrun),
        };
        let (trailer, words) = self
            .memory
            .read_cqe(self.head.index.wrapping_mul(CQE_SIZE), check)?;
        Ok(Cqe { words, trailer })
    }

    /// Consumes the CQE that [`Self::peek`] returned.
    #[inline]
    pub fn advance(&mut self) {
        self.head.index = self.head.index.wrapping_add(1);
        if self.head.index & self.mask == 0 {
            self.move_head(0);
        }
    }

    /// Returns how far the consumer index is past the index in the last doorbell.
    ///
    /// The result is negative if the doorbell's index was ahead.
    fn consumed_since_doorbell(&self) -> i32 {
        self.head.index.wrapping_sub(self.doorbell_index) as i32
    }

    /// Returns whether the consumer index is past the index in the last doorbell.
    #[inline]
    fn has_advanced(&self) -> bool {
        self.consumed_since_doorbell() > 0
    }

    #[inline]
    fn ring_doorbell(&mut self, index: u32, arm: bool) {
        self.doorbell_index = index;
        let position = index & self.entries().wrapping_mul(LAPS).wrapping_sub(1)
            | (u32::from(arm) << ARM_SHIFT);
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
        if self.has_advanced() {
            self.ring_doorbell(self.head.index, true);
        } else if self.is_produced(self.doorbell_index) {
            self.ring_doorbell(self.doorbell_index.wrapping_add(1), true);
            return true;
        }
        false
    }

    /// Returns the CQE that [`Self::arm`] has just skipped.
    pub(super) fn skipped(&self) -> Cqe {
        self.read(self.doorbell_index.wrapping_sub(1))
    }

    /// Returns the next unread CQE that reports an error, and does not consume it.
    ///
    /// The search goes on where it has ended, so it takes time only for new CQEs.
    pub(super) fn next_unread_error(&mut self) -> Option<Cqe> {
        let head = self.head.index;
        let first = (self.searched.wrapping_sub(head) as i32).max(0) as u32;
        for index in (first..self.entries()).map(|step| head.wrapping_add(step)) {
            let cqe = self.is_produced(index).then(|| self.read(index))?;
            self.searched = index.wrapping_add(1);
            if cqe.is_error() {
                return Some(cqe);
            }
        }
        None
    }

    /// Reads a CQE that the device has written.
    fn read(&self, index: u32) -> Cqe {
        self.memory.read_barrier();
        let [a, b, c, _, _, _, _, last_word] = self.memory.read(index.wrapping_mul(CQE_SIZE));
        Cqe {
            words: [a, b, c],
            trailer: (last_word >> 32) as u32,
        }
    }

    /// Returns whether the device has written the CQE that the latest arm asked for, or there is no arm.
    pub(super) fn is_answered(&self) -> bool {
        self.has_advanced() || self.is_produced(self.doorbell_index)
    }

    /// Removes the unread CQEs of one QP, whose queues are `groups`. Other CQEs keep their order.
    pub fn discard(&mut self, groups: [QueueGroup; 2]) {
        let waiting = self.waiting();
        self.memory.read_barrier();

        let mut gap = 0u32;
        for index in (0..waiting)
            .rev()
            .map(|step| self.head.index.wrapping_add(step))
        {
            let mut entry: [u64; 8] = self.memory.read(index.wrapping_mul(CQE_SIZE));
            if groups.contains(&QueueGroup::from_completion((entry[7] >> 32) as u32)) {
                gap += 1;
            } else if gap != 0 {
                let to = index.wrapping_add(gap);
                let owner = u64::from(self.lap(to)) << (32 + OWNER_SHIFT);
                entry[7] = (entry[7] << LAPS.ilog2() >> LAPS.ilog2()) | owner;
                self.memory.write(to.wrapping_mul(CQE_SIZE), entry);
            }
        }
        self.discarded = self.discarded.wrapping_add(gap);
        self.move_head(gap);
    }
}
