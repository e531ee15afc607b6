// SPDX-License-Identifier: GPL-2.0

//! What the KUnit suites need of C: mana.ko's side of the CQ table, and the rotation of keys.
//!
//! Only the test build has it.

use crate::{
    bindings,
    cq_table::{context, cq_part, CqCallback, CqTable},
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        rcu, Arc,
    },
    types::Opaque,
};
use mana_hw::{id::CqId, key::MemoryKey};

/// The key after `key`, as a consumer computes it.
pub fn next_key(key: MemoryKey) -> MemoryKey {
    // SAFETY: It only computes.
    MemoryKey(unsafe { bindings::rdma_helper_inc_rkey(key.0) })
}

/// How many slots the table has.
pub const SLOTS: usize = 8;

/// Who mana.ko would give an event to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// Nobody: it would warn.
    Nobody,
    /// The Ethernet driver.
    Ethernet,
    /// An entry of a [`CqTable`], vacant or not.
    Driver,
}

/// A PCI function with nothing but a CQ table, and an Ethernet CQ to put in it.
pub struct Function {
    slots: [Atomic<*mut bindings::gdma_queue>; SLOTS],
    ethernet: Opaque<bindings::gdma_queue>,
}

// SAFETY: The slots are atomic, and the queue is never changed.
unsafe impl Send for Function {}

// SAFETY: Likewise.
unsafe impl Sync for Function {}

impl Function {
    /// One with an empty table.
    pub fn new() -> Result<Arc<Self>> {
        let function = Self {
            slots: core::array::from_fn(|_| Atomic::new(ptr::null_mut())),
            ethernet: Opaque::zeroed(),
        };
        Ok(Arc::new(function, GFP_KERNEL)?)
    }

    /// A device's share of the table.
    pub fn table<H: CqCallback>(self: &Arc<Self>) -> Result<Arc<CqTable<H>>> {
        // SAFETY: `self` keeps the slots, and the only queue that it puts in them.
        unsafe { CqTable::from_raw(self.slots.as_ptr().cast_mut().cast(), SLOTS, self.clone()) }
    }

    /// Ethernet takes the slot of `id` without looking, or clears it.
    pub fn set_ethernet(&self, id: CqId, present: bool) {
        let queue = if present {
            self.ethernet.get()
        } else {
            ptr::null_mut()
        };
        self.slots[id.0 as usize].store(queue, Release);
    }

    /// Handles a completion event for `id`.
    pub fn event(&self, id: CqId) -> Recipient {
        let _rcu = rcu::read_lock();
        let queue = self.slots[id.0 as usize].load(Acquire);
        if queue == self.ethernet.get() {
            return Recipient::Ethernet;
        }
        // SAFETY: Any other queue is a table's entry, which lasts for the RCU section.
        unsafe {
            if queue.is_null() || (*queue).type_ != bindings::GDMA_CQ || (*queue).id != id.0 {
                return Recipient::Nobody;
            }
            if let Some(callback) = (*cq_part(queue)).callback {
                callback(context(queue).load(Relaxed), queue);
            }
        }
        Recipient::Driver
    }
}
