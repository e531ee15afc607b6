// SPDX-License-Identifier: GPL-2.0
//! Guest memory as the device sees it, and the page lists that describe parts of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

struct Mapping {
    pages: MmapRegion,
    writable: bool,
}

#[derive(Default)]
pub struct Memory {
    mappings: BTreeMap<u64, Mapping>,
}

impl Memory {
    pub fn map(&mut self, address: u64, pages: MmapRegion, writable: bool) {
        self.mappings.insert(address, Mapping { pages, writable });
    }

    pub fn unmap(&mut self, addresses: Range<u64>) {
        let starts: Vec<u64> = self.mappings.range(addresses).map(|(&at, _)| at).collect();
        for start in starts {
            self.mappings.remove(&start);
        }
    }

    /// As much of the `length` bytes at `address` as lies in one mapping.
    fn slice(&self, address: u64, length: usize, write: bool) -> Result<VolatileSlice, String> {
        let missing = || format!("DMA at {address:#x}, which is not mapped for it");
        let (start, mapping) = self.mappings.range(..=address).next_back().ok_or_else(missing)?;
        let offset = (address - start) as usize;
        if offset >= mapping.pages.size() || (write && !mapping.writable) {
            return Err(missing());
        }
        let length = length.min(mapping.pages.size() - offset);
        mapping.pages.get_slice(offset, length).map_err(|_| missing())
    }

    pub fn read(&self, address: u64, data: &mut [u8]) -> Result<(), String> {
        let mut done = 0;
        while done < data.len() {
            let slice = self.slice(address + done as u64, data.len() - done, false)?;
            done += slice.copy_to(&mut data[done..]);
        }
        Ok(())
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), String> {
        let mut done = 0;
        while done < data.len() {
            let slice = self.slice(address + done as u64, data.len() - done, true)?;
            slice.copy_from(&data[done..done + slice.len()]);
            done += slice.len();
        }
        // A poller that sees a later write must see this one too.
        fence(Ordering::Release);
        Ok(())
    }
}

/// A DMA region: `length` bytes, from `offset` in the first of equal pages.
#[derive(Clone, Default)]
pub struct Region {
    pub pages: Vec<u64>,
    pub page_shift: u32,
    pub offset: u64,
    pub length: u64,
}

impl Region {
    pub fn page(address: u64) -> Self {
        Self { pages: vec![address], page_shift: 12, offset: 0, length: 4096 }
    }

    pub fn pages_needed(&self) -> u64 {
        self.offset.saturating_add(self.length).div_ceil(1 << self.page_shift)
    }

    /// Returns whether `addresses` contains the region's first byte in any of its pages.
    pub fn starts_a_page_in(&self, addresses: &Range<u64>) -> bool {
        let offsets = [self.offset].into_iter().chain(std::iter::repeat(0));
        self.pages.iter().zip(offsets).any(|(page, offset)| addresses.contains(&(page + offset)))
    }

    /// Splits an access into bus addresses, each with its range in the caller's buffer.
    fn pieces(&self, at: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            (done < length).then(|| {
                let position = self.offset + at + done as u64;
                let within = position % (1 << self.page_shift);
                let start = done;
                done = length.min(done + ((1 << self.page_shift) - within) as usize);
                (self.pages[(position >> self.page_shift) as usize] + within, start..done)
            })
        })
    }

    pub fn read(&self, memory: &Memory, at: u64, data: &mut [u8]) -> Result<(), String> {
        self.pieces(at, data.len()).try_for_each(|(bus, part)| memory.read(bus, &mut data[part]))
    }

    pub fn write(&self, memory: &Memory, at: u64, data: &[u8]) -> Result<(), String> {
        self.pieces(at, data.len()).try_for_each(|(bus, part)| memory.write(bus, &data[part]))
    }
}
