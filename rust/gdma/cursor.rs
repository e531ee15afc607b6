// SPDX-License-Identifier: GPL-2.0

//! A pointer to one entry of a CQ's ring.

use crate::memory::DmaMemory;
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use mana_hw::cursor::{Cursor, Follower};
use rdma::sync::Once;

/// The number of 64-bit words in an entry.
const WORDS: usize = 8;

/// The bits that are zero in an entry's address.
const TAG: usize = 8 * WORDS - 1;

/// # Invariants
///
/// Without its [`TAG`] bits, `tagged` points to an entry in one page of `memory`.
struct Shared {
    tagged: Atomic<*mut u64>,
    memory: DmaMemory,
}

// SAFETY: `tagged` points into `memory`, which is `Send`.
unsafe impl Send for Shared {}

// SAFETY: `tagged` is atomic, and `memory` is `Sync`.
unsafe impl Sync for Shared {}

/// A [`Cursor`] in [`DmaMemory`].
///
/// # Invariants
///
/// - `entry` points to an entry in one page of `shared.memory`.
/// - `tag` has only [`TAG`] bits.
pub struct DmaCursor {
    entry: *mut u64,
    tag: u32,
    shared: Arc<Shared>,
}

// SAFETY: `entry` points into `shared`, which is `Send` and `Sync`.
unsafe impl Send for DmaCursor {}

/// # Safety
///
/// `entry` must point to an entry of a live [`DmaMemory`].
#[inline(always)]
unsafe fn read_end(entry: *mut u64) -> u32 {
    // SAFETY: By the safety requirement, `entry` points to `2 * WORDS` aligned 32-bit words.
    unsafe { entry.cast::<u32>().add(2 * WORDS - 1).read_volatile() }
}

impl DmaCursor {
    /// Creates a cursor at the first entry of `memory`.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if the allocation fails.
    pub fn new(memory: DmaMemory) -> Result<Self> {
        // INVARIANT: `words` returns an aligned entry in one page of `memory`.
        let entry = memory.words::<WORDS>(0);
        let tagged = Atomic::new(entry);
        Ok(Self {
            entry,
            tag: 0,
            shared: Arc::new(Shared { tagged, memory }, GFP_KERNEL)?,
        })
    }

    #[inline(always)]
    fn publish(&self) {
        // INVARIANT: By the invariants of `Self`, the sum differs from `entry` only in `TAG` bits.
        let tagged = self.entry.wrapping_byte_add(self.tag as usize);
        self.shared.tagged.write_once(tagged);
    }
}

impl Cursor for DmaCursor {
    type Memory = DmaMemory;
    type Follower = DmaFollower;

    #[inline(always)]
    fn memory(&self) -> &DmaMemory {
        &self.shared.memory
    }

    fn follower(&self) -> DmaFollower {
        DmaFollower(self.shared.clone())
    }

    #[inline]
    fn seek(&mut self, offset: u32, tag: u32) {
        // INVARIANT: `words` returns an aligned entry in one page of the memory.
        (self.entry, self.tag) = (self.memory().words::<WORDS>(offset), tag & TAG as u32);
        self.publish();
    }

    #[inline(always)]
    fn step(&mut self) -> bool {
        let next = self.entry.wrapping_add(WORDS);
        if next.addr() % mana_hw::PAGE_SIZE as usize == 0 {
            return false;
        }
        // INVARIANT: `next` is in the same device page. Coherent memory is aligned to a kernel page,
        // so each device page lies in one page of the memory.
        self.entry = next;
        self.publish();
        true
    }

    #[inline(always)]
    fn tag(&self) -> u32 {
        self.tag
    }

    #[inline(always)]
    fn read_start(&self) -> [u64; 3] {
        // SAFETY: By the type invariant `entry` points to `WORDS` words, and `index` is below that.
        core::array::from_fn(|index| unsafe { self.entry.add(index).read_volatile() })
    }

    #[inline(always)]
    fn read_end(&self) -> u32 {
        // SAFETY: By the type invariant, `entry` points to an entry of memory that `self` owns.
        unsafe { read_end(self.entry) }
    }
}

/// The [`Follower`] of a [`DmaCursor`].
pub struct DmaFollower(Arc<Shared>);

impl Follower for DmaFollower {
    #[inline(always)]
    fn read_end(&self) -> (u32, u32) {
        let tagged = self.0.tagged.read_once();
        // SAFETY: By the invariant of `Shared`, this is an entry of memory that `self` owns.
        let end = unsafe { read_end(tagged.map_addr(|address| address & !TAG)) };
        (end, (tagged.addr() & TAG) as u32)
    }
}
