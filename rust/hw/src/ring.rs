// SPDX-License-Identifier: GPL-2.0

//! The two ways to reach the device, memory and doorbells, and the work ring built on them.

use crate::{
    id::{QueueId, MASK_24},
    wqe::UNIT,
};

/// The bits of a byte position that CQEs are known to carry.
pub(crate) const POSITION_MASK: u32 = MASK_24 * UNIT;

/// Memory that the device reads and writes too. Its size is a power of two.
///
/// Offsets wrap around at the size. `N` is 1, 2, 4 or 8, and an offset is a multiple of `8 * N`,
/// so that no access crosses a page.
pub trait Memory {
    /// The size in bytes.
    fn size(&self) -> u32;

    /// Writes `words` at `offset`.
    fn write<const N: usize>(&self, offset: u32, words: [u64; N]);

    /// Reads the words at `offset`.
    fn read<const N: usize>(&self, offset: u32) -> [u64; N];

    /// Keeps later reads from seeing older data than earlier ones did.
    fn read_barrier(&self);
}

/// The offset of a register in a doorbell page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// Announces entries on a send queue.
    Send = 0,
    /// Announces entries on a receive queue.
    Receive = 0x400,
    /// Asks for a CQE once a PSN is acknowledged.
    Acknowledge = 0x408,
    /// Tells how far a completion queue was read, and may ask for an event.
    Completion = 0x800,
}

/// A page of doorbell registers.
pub trait Doorbells {
    /// Writes a register. The device then sees all earlier writes to [`Memory`].
    fn write(&self, register: Register, value: u64);

    /// Writes a register in the layout that all share.
    #[inline]
    fn ring(&self, register: Register, id: u32, count: u8, position: u32) {
        self.write(register, join(id | (u32::from(count) << 24), position));
    }
}

/// Two consecutive 32-bit words.
#[inline]
pub(crate) fn join(first: u32, second: u32) -> u64 {
    u64::from(first) | (u64::from(second) << 32)
}

/// The producer's end of a send or receive queue. Its user keeps it from overflowing.
pub struct WorkRing<M> {
    pub(crate) memory: M,
    pub(crate) id: QueueId,
    /// The bytes written since the last reset.
    pub(crate) head: u32,
    /// How many of them the device has been told of.
    announced: u32,
}

impl<M> WorkRing<M> {
    /// An empty ring in `memory`.
    pub fn new(memory: M, id: QueueId) -> Self {
        Self {
            memory,
            id,
            head: 0,
            announced: 0,
        }
    }

    pub(crate) fn reset(&mut self) {
        (self.head, self.announced) = (0, 0);
    }

    /// Moves the entries from position `from` on to the start of `new`, which is empty and as
    /// large. The two rings then change places.
    pub(crate) fn move_to(&mut self, new: &mut Self, from: u32)
    where
        M: Memory,
    {
        new.head = self.head.wrapping_sub(from) & POSITION_MASK;
        for offset in (0..new.head).step_by(UNIT as usize) {
            let unit: [u64; 4] = self.memory.read(from.wrapping_add(offset));
            new.memory.write(offset, unit);
        }
        core::mem::swap(self, new);
    }

    /// Rings the doorbell if there are new entries.
    #[inline]
    pub(crate) fn announce(&mut self, doorbells: &impl Doorbells, register: Register, count: u8) {
        if self.announced != self.head {
            self.announced = self.head;
            doorbells.ring(register, self.id.0, count, self.head);
        }
    }
}
