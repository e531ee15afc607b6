// SPDX-License-Identifier: GPL-2.0
//! Memory keys, and every access to memory that goes through one.

use std::collections::HashMap;
use std::ops::Range;

use crate::bus::Bus;
use crate::ids::Ids;
use crate::memory::Region;
use crate::wq::Sge;

pub const LOCAL_READ: u32 = 1 << 0;
pub const LOCAL_WRITE: u32 = 1 << 1;
pub const REMOTE_READ: u32 = 1 << 2;
pub const REMOTE_WRITE: u32 = 1 << 3;

/// With `separate_rkeys`, the bit that an MR's rkey has and its lkey lacks.
pub const RKEY_BIT: u32 = 1 << 31;

/// The entry that a key names.
pub fn index(key: u32) -> u32 {
    (key & !RKEY_BIT) >> 8
}

pub enum Backing {
    /// Any bus address.
    Physical,
    Pages {
        start: u64,
        region: Region,
    },
    Device {
        handle: u64,
        offset: u64,
        length: u64,
    },
    /// A window, or a fast MR that is not registered.
    Nothing,
}

pub struct Entry {
    pub tag: u8,
    pub pd: u32,
    pub rights: u32,
    pub backing: Backing,
    /// The maximum number of pages, if this is a fast MR.
    pub fast_pages: Option<u32>,
    /// [`RKEY_BIT`] if remote access needs it, and else 0.
    pub rkey_bit: u32,
}

/// Why an access was not made.
#[derive(Clone, Copy, Debug)]
pub enum Denied {
    Key,
    Rights,
    Range,
    Bus,
}

pub struct Keys {
    pub entries: HashMap<u32, Entry>,
    pub device_memory: HashMap<u64, Vec<u8>>,
    indices: Ids,
    last_tag: u8,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            entries: HashMap::new(),
            device_memory: HashMap::new(),
            indices: Ids::new(1..1 << 23),
            last_tag: 0,
        }
    }
}

impl Keys {
    pub fn add(&mut self, pd: u32, rights: u32, backing: Backing, reuse: bool) -> Option<u32> {
        let index = self.indices.take(reuse)?;
        self.last_tag = self.last_tag.wrapping_add(1);
        let entry =
            Entry { tag: self.last_tag, pd, rights, backing, fast_pages: None, rkey_bit: 0 };
        self.entries.insert(index, entry);
        Some((index << 8) | u32::from(self.last_tag))
    }

    pub fn remove(&mut self, key: u32) {
        self.entries.remove(&(key >> 8));
        self.indices.free(key >> 8);
    }

    pub fn check(&self, pd: u32, right: u32, sge: Sge) -> Result<(), Denied> {
        if sge.length == 0 {
            return Ok(());
        }
        let entry = self.entries.get(&index(sge.key)).ok_or(Denied::Key)?;
        let is_remote = right & (REMOTE_READ | REMOTE_WRITE) != 0;
        let (start, length) = match &entry.backing {
            _ if sge.key & RKEY_BIT != u32::from(is_remote) * entry.rkey_bit => {
                return Err(Denied::Key);
            }
            _ if entry.tag != sge.key as u8 || entry.pd != pd => return Err(Denied::Key),
            Backing::Nothing => return Err(Denied::Key),
            _ if entry.rights & right == 0 => return Err(Denied::Rights),
            Backing::Physical => (0, u64::MAX),
            Backing::Pages { start, region } => (*start, region.length),
            Backing::Device { length, .. } => (0, *length),
        };
        match sge.address.checked_sub(start).and_then(|at| at.checked_add(sge.length.into())) {
            Some(end) if end <= length => Ok(()),
            _ => Err(Denied::Range),
        }
    }
}

/// Returns the parts of an SGE list that cover `length` bytes from offset `skip`. Each comes with
/// its range within those bytes.
fn parts(list: &[Sge], mut skip: u64, length: usize) -> impl Iterator<Item = (Sge, Range<usize>)> {
    let mut done = 0;
    list.iter().filter_map(move |sge| {
        let skipped = skip.min(sge.length.into());
        skip -= skipped;
        let count = (length - done).min((u64::from(sge.length) - skipped) as usize);
        done += count;
        let address = sge.address.wrapping_add(skipped);
        let part = Sge { address, key: sge.key, length: count as u32 };
        (count > 0).then_some((part, done - count..done))
    })
}

impl Bus {
    fn bus_result(&mut self, result: Result<(), String>) -> Result<(), Denied> {
        result.map_err(|text| {
            self.report.violation(text);
            Denied::Bus
        })
    }

    pub fn gather(
        &mut self,
        pd: u32,
        right: u32,
        list: &[Sge],
        skip: u64,
        length: usize,
    ) -> Result<Vec<u8>, Denied> {
        let mut data = vec![0; length];
        for (sge, place) in parts(list, skip, length) {
            self.keys.check(pd, right, sge)?;
            let part = &mut data[place];
            let result = match &self.keys.entries[&index(sge.key)].backing {
                Backing::Pages { start, region } => {
                    region.read(&self.memory, sge.address - start, part)
                }
                Backing::Device { handle, offset, .. } => {
                    let at = (offset + sge.address) as usize;
                    part.copy_from_slice(&self.keys.device_memory[handle][at..][..part.len()]);
                    Ok(())
                }
                _ => self.memory.read(sge.address, part),
            };
            self.bus_result(result)?;
        }
        Ok(data)
    }

    pub fn scatter(
        &mut self,
        pd: u32,
        right: u32,
        list: &[Sge],
        skip: u64,
        data: &[u8],
    ) -> Result<(), Denied> {
        for (sge, place) in parts(list, skip, data.len()) {
            self.keys.check(pd, right, sge)?;
            let part = &data[place];
            let result = match &self.keys.entries[&index(sge.key)].backing {
                Backing::Pages { start, region } => {
                    region.write(&self.memory, sge.address - start, part)
                }
                Backing::Device { handle, offset, .. } => {
                    let memory = self.keys.device_memory.get_mut(handle).ok_or(Denied::Key)?;
                    crate::bytes::put(memory, (offset + sge.address) as usize, part);
                    Ok(())
                }
                _ => self.memory.write(sge.address, part),
            };
            self.bus_result(result)?;
        }
        Ok(())
    }
}
