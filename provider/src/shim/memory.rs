// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Rings and doorbells: the memory that a program shares with the device.

use super::{sys, Errno, Result};
use mana_hw::{
    qp::classic::{Rollback, ROLLBACK_HEADER, ROLLBACK_SIZE},
    ring::{Doorbells, Memory, Register},
    PAGE_SIZE,
};
use std::{arch::asm, array, ffi::c_int, ptr, sync::Arc};

/// Orders earlier writes to memory before later writes, as the device sees them.
fn write_barrier() {
    // SAFETY: A barrier changes no register and no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// Orders earlier reads of what the device has written before later reads.
fn read_barrier() {
    // SAFETY: A barrier changes no register and no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

/// Sends a doorbell on its way. Both drivers map the page for write combining, which could hold a
/// doorbell back, merge it with the next one, or let a later one pass it.
fn flush_doorbell() {
    // SAFETY: A barrier changes no register and no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("sfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb st", options(nostack, preserves_flags));
    }
}

/// # Invariants
///
/// The value owns a mapping of `size` bytes at `start`.
pub(super) struct Mapping {
    start: *mut u8,
    size: usize,
}

// SAFETY: Any thread may unmap. The value itself never reads or writes the memory.
unsafe impl Send for Mapping {}
// SAFETY: A shared reference gives only the address.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(size: u32, protection: u32, flags: u32, fd: c_int) -> Result<Self> {
        let size = size as usize;
        // SAFETY: A mapping at no fixed address replaces nothing.
        let start = unsafe {
            sys::mmap(
                ptr::null_mut(),
                size,
                protection as c_int,
                flags as c_int,
                fd,
                0,
            )
        };
        if start.addr() == usize::MAX {
            return Err(Errno::last());
        }
        let start = start.cast();
        Ok(Self { start, size })
    }

    /// Maps the doorbell page of the context whose command file is `fd`.
    pub(super) fn doorbells(fd: c_int) -> Result<Self> {
        Self::new(PAGE_SIZE, sys::PROT_WRITE, sys::MAP_SHARED, fd)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: By the type invariant the mapping is this value's.
        unsafe { sys::munmap(self.start.cast(), self.size) };
    }
}

/// Zeroed, page-aligned memory whose size is a power of two.
///
/// The kernel pins it for the device. `fork` copies pinned pages at once, so the parent keeps them.
///
/// # Invariants
///
/// `start` is that of `_mapping`, which has at least `mask + 1` bytes, and those are at least a page.
#[derive(Clone)]
pub(crate) struct Pages {
    start: *mut u8,
    mask: u32,
    _mapping: Arc<Mapping>,
}

// SAFETY: The memory is outside Rust's objects, like that of a device. No reference points to it,
// and any bytes are valid there.
unsafe impl Send for Pages {}
// SAFETY: As for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    pub(crate) fn new(size: u32) -> Result<Self> {
        Self::with_tail(size, 0)
    }

    fn with_tail(size: u32, tail: u32) -> Result<Self> {
        assert!(size.is_power_of_two() && size >= PAGE_SIZE);
        let (protection, flags) = (
            sys::PROT_READ | sys::PROT_WRITE,
            sys::MAP_PRIVATE | sys::MAP_ANONYMOUS,
        );
        let mapping = Mapping::new(size + tail, protection, flags, -1)?;
        Ok(Self {
            start: mapping.start,
            mask: size - 1,
            _mapping: mapping.into(),
        })
    }

    /// Allocates the SQ of an RC QP, and the rollback block behind it.
    pub(crate) fn with_rollback_block(size: u32) -> Result<(Self, RollbackBlock)> {
        let pages = Self::with_tail(size, ROLLBACK_SIZE)?;
        // SAFETY: The mapping has the block's 16 bytes there, at the start of a page.
        let words = unsafe {
            let words = pages.start.add(size as usize).cast::<u32>();
            words.cast::<[u32; 2]>().write(ROLLBACK_HEADER);
            words
        };
        let _pages = pages.clone();
        Ok((pages, RollbackBlock { words, _pages }))
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub(crate) fn write_bytes(&self, offset: u32, bytes: &[u8]) {
        assert!(offset as usize + bytes.len() <= self.size() as usize);
        // SAFETY: The range is inside the mapping, to which no reference points.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset as usize), bytes.len())
        };
    }

    /// Returns where `N` words at `offset` are. They are aligned, and inside the mapping.
    #[inline]
    fn words<const N: usize>(&self, offset: u32) -> *mut u64 {
        const { assert!(N.is_power_of_two() && N <= 8) };
        let offset = offset & self.mask & !(8 * N as u32 - 1);
        self.start.wrapping_add(offset as usize).cast()
    }
}

impl Memory for Pages {
    fn size(&self) -> u32 {
        self.mask + 1
    }

    #[inline]
    fn write<const N: usize>(&self, offset: u32, words: [u64; N]) {
        // SAFETY: `words` returns room for `N` words. A barrier precedes the device's access.
        unsafe { self.words::<N>(offset).cast::<[u64; N]>().write(words) };
    }

    #[inline]
    fn read<const N: usize>(&self, offset: u32) -> [u64; N] {
        let first = self.words::<N>(offset);
        // SAFETY: `words` returns room for `N` words.
        array::from_fn(|index| unsafe { first.add(index).read_volatile() })
    }

    #[inline]
    fn read_cqe<T, E>(
        &self,
        offset: u32,
        check: impl FnOnce(u64) -> Result<T, E>,
    ) -> Result<(T, [u64; 3]), E> {
        let first = self.words::<8>(offset);
        // SAFETY: `words` returns room for eight words.
        let word = |index: usize| unsafe { first.add(index).read_volatile() };
        let checked = check(word(7))?;
        read_barrier();
        Ok((checked, [word(0), word(1), word(2)]))
    }

    fn read_barrier(&self) {
        read_barrier();
    }
}

/// # Invariants
///
/// `words` points to four words of the mapping of `_pages`.
pub(crate) struct RollbackBlock {
    words: *mut u32,
    _pages: Pages,
}

// SAFETY: As for `Pages`.
unsafe impl Send for RollbackBlock {}

impl Rollback for RollbackBlock {
    fn set_left(&self, position: u32) {
        // SAFETY: By the type invariant the word is mapped.
        unsafe { self.words.add(2).write_volatile(position) };
    }

    fn set_right(&self, position: u32) {
        write_barrier();
        // SAFETY: By the type invariant the word is mapped.
        unsafe { self.words.add(3).write_volatile(position) };
    }
}

/// # Invariants
///
/// The pointer is that of a context's doorbell page, which is mapped whenever a verb runs.
#[derive(Clone, Copy)]
pub(crate) struct DoorbellPage(*mut u8);

// SAFETY: The device takes a doorbell from any thread.
unsafe impl Send for DoorbellPage {}
// SAFETY: A doorbell is a single write, so those of two threads do not mix.
unsafe impl Sync for DoorbellPage {}

impl DoorbellPage {
    /// # Safety
    ///
    /// `mapping` must come from [`Mapping::doorbells`], and last until its context is closed.
    pub(super) unsafe fn new(mapping: &Mapping) -> Self {
        Self(mapping.start)
    }
}

impl Doorbells for DoorbellPage {
    #[inline]
    fn write(&self, register: Register, value: u64) {
        write_barrier();
        // SAFETY: By the type invariant the page is mapped. Each register is an aligned word in it.
        unsafe {
            self.0
                .add(register as usize)
                .cast::<u64>()
                .write_volatile(value)
        };
        flush_doorbell();
    }
}
