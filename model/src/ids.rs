// SPDX-License-Identifier: GPL-2.0
//! Numbers for queues, keys, PDs and doorbell pages.

use std::collections::BTreeSet;
use std::ops::Range;

pub struct Ids {
    range: Range<u32>,
    unused_from: u32,
    freed: BTreeSet<u32>,
}

impl Ids {
    pub fn new(range: Range<u32>) -> Self {
        Self { unused_from: range.start, range, freed: BTreeSet::new() }
    }

    /// Allocates the lowest free number if `reuse` is set. Otherwise prefers one that was never
    /// used.
    pub fn take(&mut self, reuse: bool) -> Option<u32> {
        if (reuse && !self.freed.is_empty()) || self.unused_from == self.range.end {
            return self.freed.pop_first();
        }
        self.unused_from += 1;
        Some(self.unused_from - 1)
    }

    /// Frees a number. A number outside this range is ignored.
    pub fn free(&mut self, id: u32) {
        if self.range.contains(&id) {
            self.freed.insert(id);
        }
    }
}
