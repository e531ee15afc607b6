// SPDX-License-Identifier: GPL-2.0

//! Traits for a position in a CQ's ring. They spare a poll the arithmetic of an offset.

use crate::ring::Memory;

/// Points to one of the 64-byte entries of a [`Memory`], and carries a tag below 64.
pub trait Cursor {
    /// The memory of the ring.
    type Memory: Memory;
    /// The view of the cursor that other CPUs get.
    type Follower: Follower;

    /// Returns the memory of the ring.
    fn memory(&self) -> &Self::Memory;

    /// Returns a view that moves with the cursor.
    fn follower(&self) -> Self::Follower;

    /// Moves to the entry at `offset`, and sets the tag.
    fn seek(&mut self, offset: u32, tag: u32);

    /// Moves to the next entry. At the end of a page or of the ring, it stays and returns `false`.
    fn step(&mut self) -> bool;

    /// Returns the tag.
    fn tag(&self) -> u32;

    /// Reads the first three words of the entry.
    fn read_start(&self) -> [u64; 3];

    /// Reads the last 32 bits of the entry.
    fn read_end(&self) -> u32;
}

/// Reads at a [`Cursor`] while another CPU may move it.
pub trait Follower {
    /// Reads the last 32 bits of the cursor's entry. Also returns the tag that goes with it.
    fn read_end(&self) -> (u32, u32);
}
