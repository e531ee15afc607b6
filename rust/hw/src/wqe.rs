// SPDX-License-Identifier: GPL-2.0

//! Building work queue entries (WQEs).
//!
//! A WQE has an 8-byte GDMA header, then out-of-band (OOB) data for the transport, then the SGEs.

use crate::{
    key::MemoryKey,
    ring::{join, Memory, WorkRing},
};

/// The alignment of a WQE's offset and size, in bytes (`GDMA_WQE_BU_SIZE`).
pub const UNIT: u32 = 32;
/// The most SGEs that fit in a send WQE.
pub const MAX_SEND_SGES: u32 = 30;
/// The most SGEs that fit in a receive WQE.
pub const MAX_RECEIVE_SGES: u32 = 15;
pub(crate) const MAX_SEND_SIZE: u32 = 512;
pub(crate) const MAX_RECEIVE_SIZE: u32 = 256;

const SGE_SIZE: u32 = 16;
const RECEIVE_SGES_AT: u32 = 16;
const DATAGRAM_SGES_AT: u32 = 32;
const EXTENDED_SGES_AT: u32 = 48;

/// Fields of the GDMA header's second 32-bit word. `docs/hardware.md` has the layout.
pub(crate) mod header {
    pub(super) const SMALL_OOB: u32 = 2 << 8;
    pub(super) const LARGE_OOB: u32 = 6 << 8;
    pub(super) const EXTENDED_OOB: u32 = 7 << 8;
    pub(crate) const OOB_IN_SGL: u32 = 1 << 11;
    pub(crate) const CHECK_RSN: u32 = 1 << 12;
    pub(crate) const FENCE: u32 = 1 << 13;
    pub(crate) const EXTENDED_FENCE: u32 = 1 << 14;
    pub(crate) const MTU_SHIFT: u32 = 16;
    pub(crate) const CHECK_SN: u32 = 1 << 30;
}

/// Fields of a send WQE's first OOB word. The WQE type is in the five bits below them.
pub(crate) mod oob {
    pub(crate) const FENCE: u32 = 1 << 5;
    pub(crate) const SIGNALLED: u32 = 1 << 6;
    pub(crate) const SOLICITED: u32 = 1 << 7;
    pub(crate) const SEQUENCE_SHIFT: u32 = 8;
}

/// The WQE types of an RC QP (`enum WQE_OPCODE_TYPES` in mana_ib). A UD send has type 0.
pub(crate) mod wqe_type {
    pub(crate) const RC_SEND: u32 = 2;
    pub(crate) const RC_SEND_IMM: u32 = 3;
    pub(crate) const RC_SEND_INV: u32 = 4;
    pub(crate) const WRITE: u32 = 5;
    pub(crate) const WRITE_IMM: u32 = 6;
    pub(crate) const READ: u32 = 7;
    pub(crate) const REG_MR: u32 = 10;
    pub(crate) const LOCAL_INV: u32 = 12;
}

/// A scatter/gather element, as in `struct ib_sge`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    /// The buffer's address in the MR that `key` names.
    pub address: u64,
    /// The lkey.
    pub key: MemoryKey,
    /// The buffer's length in bytes.
    pub length: u32,
}

impl Sge {
    /// The SGE that replaces an empty list, because the device does not accept a WQE without SGEs.
    const NOTHING: Self = Self {
        address: 1,
        key: MemoryKey(0),
        length: 0,
    };

    #[inline]
    fn words(self) -> [u64; 2] {
        [self.address, join(self.key.0, self.length)]
    }
}

/// A scatter-gather list.
pub trait Sges: ExactSizeIterator<Item = Sge> + Clone {}

impl<T: ExactSizeIterator<Item = Sge> + Clone> Sges for T {}

/// Returns the size in bytes of a receive WQE with `sges` SGEs.
pub fn receive_size(sges: u32) -> u32 {
    (RECEIVE_SGES_AT + SGE_SIZE * sges.max(1)).next_multiple_of(UNIT)
}

/// Returns the size in bytes of a UD send WQE with `sges` SGEs and one for the address vector.
pub fn datagram_size(sges: u32) -> u32 {
    (DATAGRAM_SGES_AT + SGE_SIZE * (sges.max(1) + 1)).next_multiple_of(UNIT)
}

/// Returns the fixed size in bytes of the extended WQEs on a queue that allows `sges` SGEs.
pub fn extended_size(sges: u32) -> u32 {
    (EXTENDED_SGES_AT + SGE_SIZE * sges.max(1)).next_power_of_two()
}

/// Returns the number of SGEs in the WQE for `sges`. The caller has checked the list's length.
#[inline(always)]
fn count(sges: &impl Sges) -> u32 {
    (sges.len() as u32).max(1)
}

#[inline(always)]
fn align(offset: u32) -> u32 {
    offset.wrapping_add(UNIT - 1) & !(UNIT - 1)
}

impl<M: Memory> WorkRing<M> {
    /// Writes `sges` at `offset`, and returns the offset after the last one.
    #[inline(always)]
    fn put_sges(&self, mut offset: u32, mut sges: impl Sges) -> u32 {
        let mut sge = sges.next().unwrap_or(Sge::NOTHING);
        loop {
            self.memory.write(offset, sge.words());
            offset = offset.wrapping_add(SGE_SIZE);
            match sges.next() {
                Some(next) => sge = next,
                None => return offset,
            }
        }
    }

    #[inline(always)]
    pub(crate) fn put_receive(&mut self, flags: u32, oob: [u32; 2], sges: impl Sges) {
        let at = self.head;
        let header = join(0, count(&sges) | header::SMALL_OOB | flags);
        self.memory.write(at, [header, join(oob[0], oob[1])]);
        self.head = align(self.put_sges(at.wrapping_add(RECEIVE_SGES_AT), sges));
    }

    #[inline(always)]
    pub(crate) fn put_datagram(
        &mut self,
        flags: u32,
        oob: [u32; 3],
        address_vector: Sge,
        sges: impl Sges,
    ) {
        let at = self.head;
        let total = count(&sges).wrapping_add(1);
        let header = join(0, total | header::LARGE_OOB | header::OOB_IN_SGL | flags);
        let words = [header, join(oob[0], oob[1]), oob[2].into(), 0];
        self.memory.write(at, words);
        let at = at.wrapping_add(DATAGRAM_SGES_AT);
        self.memory.write(at, address_vector.words());
        self.head = align(self.put_sges(at.wrapping_add(SGE_SIZE), sges));
    }

    /// Writes an extended WQE of `size` bytes. The caller has checked that `sges` fit in it.
    #[inline(always)]
    pub(crate) fn put_extended(&mut self, size: u32, flags: u32, oob: [u32; 8], sges: impl Sges) {
        const GENERATION_1: u32 = 1 << 5;

        let at = self.head;
        let room = size.wrapping_sub(EXTENDED_SGES_AT) / SGE_SIZE;
        let padding = room.wrapping_sub(count(&sges));
        let header = join(padding | GENERATION_1, room | header::EXTENDED_OOB | flags);
        let pair = |index: usize| join(oob[index], oob[index + 1]);
        self.memory.write(at, [header, pair(0), pair(2), pair(4)]);
        self.memory.write(at.wrapping_add(UNIT), [pair(6), 0]);
        self.put_sges(at.wrapping_add(EXTENDED_SGES_AT), sges);
        self.head = at.wrapping_add(size);
    }
}
