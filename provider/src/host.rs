// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A program as the host of the queue engine: its atomics, tables and `wr_id`s.

use crate::{
    qp::QpOwner,
    shim::{
        lock::SpinLock,
        memory::{DoorbellPage, Pages, RollbackBlock},
        sys,
        uverbs::KernelCq,
        Errno, Result,
    },
};
use mana_hw::{
    host::{Fifo, Host, Map, SharedWord, Sink, Timer},
    qp::{
        classic::Classic,
        request::{Completion, Extra, PostError},
        ShadowWqe,
    },
};
use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
    mem::MaybeUninit,
    sync::{
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        Arc,
    },
};

/// One ring of a CQ.
pub(crate) type Ring = mana_hw::cq::Cq<Program>;
pub(crate) type Qp = mana_hw::qp::Qp<Program>;

pub(crate) enum Program {}

impl Host for Program {
    type Memory = Pages;
    type Doorbells = DoorbellPage;
    type Format = Classic<Pages, RollbackBlock>;
    type Fifo = WrFifo;
    type Shared<T> = Arc<T>;
    type Lock<T> = SpinLock<T>;
    type Word = Word;
    type Map<V> = QpMap<V>;
    type Timer = FlushEvents;
    type Owner = QpOwner;
}

pub(crate) struct Word(AtomicU64);

impl SharedWord for Word {
    fn new(value: u64) -> Self {
        Self(value.into())
    }

    fn load(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn store(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

/// Hashes a queue id or an address. No peer chooses those, so a multiplication will do.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.write_usize(byte.into());
        }
    }

    fn write_usize(&mut self, key: usize) {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        self.0 = (self.0 ^ key as u64).wrapping_mul(GOLDEN_RATIO);
    }

    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// A program may allocate under a lock, so this table needs no room in advance.
pub(crate) struct QpMap<V>(HashMap<usize, V, BuildHasherDefault<KeyHasher>>);

impl<V> Default for QpMap<V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<V> Map<V> for QpMap<V> {
    type Room = ();

    #[inline]
    fn get(&self, key: usize) -> Option<&V> {
        self.0.get(&key)
    }

    fn get_mut(&mut self, key: usize) -> Option<&mut V> {
        self.0.get_mut(&key)
    }

    fn insert(&mut self, key: usize, value: V, (): ()) {
        self.0.insert(key, value);
    }

    fn remove(&mut self, key: usize) {
        self.0.remove(&key);
    }

    fn for_each(&self, visit: impl Fn(&V)) {
        self.0.values().for_each(visit);
    }
}

/// Has the kernel raise the completion event for a flush, for which the device writes no CQE.
pub(crate) struct FlushEvents {
    pub(crate) kernel: KernelCq,
    /// Whether the program has armed the CQ since the last such event.
    pub(crate) is_armed: Arc<AtomicBool>,
}

impl Timer for FlushEvents {
    /// A program's CQ is never moderated, so no caller needs the delay.
    fn start(&self, _: u16) {
        if self.is_armed.swap(false, Relaxed) {
            self.kernel.raise_event();
        }
    }

    fn start_for_flush(&self, has_event: bool) {
        if !has_event {
            self.start(0);
        }
    }
}

/// The `wr_id` of each outstanding work request of a work queue.
pub(crate) struct WrFifo {
    /// Their number is a power of two.
    entries: Vec<(u64, ShadowWqe)>,
    depth: u32,
    head: u32,
    tail: u32,
    pub(crate) qp_number: u32,
}

impl WrFifo {
    pub(crate) fn new(depth: u32) -> Result<Self> {
        let length = depth.next_power_of_two() as usize;
        let mut entries = reserved(length)?;
        entries.resize(length, Default::default());
        Ok(Self {
            entries,
            depth,
            head: 0,
            tail: 0,
            qp_number: 0,
        })
    }

    fn slot(&self, index: u32) -> usize {
        index as usize & (self.entries.len() - 1)
    }

    fn has(&self, index: u32) -> bool {
        index.wrapping_sub(self.tail) < self.head.wrapping_sub(self.tail)
    }
}

/// Returns an empty vector with room for `capacity` items, or `ENOMEM`.
pub(crate) fn reserved<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(capacity).or(Err(Errno::NOMEM))?;
    Ok(items)
}

impl Fifo for WrFifo {
    type NewId<'r> = u64;
    /// The `wr_id`, and the number of the QP.
    type Id<'a> = (u64, u32);

    fn head(&self) -> u32 {
        self.head
    }

    fn tail(&self) -> u32 {
        self.tail
    }

    #[inline]
    fn push(&mut self, id: u64, wqe: ShadowWqe) -> Result<(), PostError> {
        if self.head.wrapping_sub(self.tail) == self.depth {
            return Err(PostError::Full);
        }
        let slot = self.slot(self.head);
        self.entries[slot] = (id, wqe);
        self.head = self.head.wrapping_add(1);
        Ok(())
    }

    #[inline]
    fn get(&self, index: u32) -> Option<&ShadowWqe> {
        self.has(index).then(|| &self.entries[self.slot(index)].1)
    }

    fn get_mut(&mut self, index: u32) -> Option<&mut ShadowWqe> {
        let slot = self.slot(index);
        self.has(index).then(|| &mut self.entries[slot].1)
    }

    #[inline]
    fn pop(&mut self) -> Option<(u64, u32)> {
        let id = (self.has(self.tail)).then(|| self.entries[self.slot(self.tail)].0)?;
        self.tail = self.tail.wrapping_add(1);
        Some((id, self.qp_number))
    }

    fn clear(&mut self) {
        (self.head, self.tail) = (0, 0);
    }
}

/// The array that a program polls into. Its length fits an `int`.
pub(crate) struct Completions<'a> {
    pub(crate) array: &'a mut [MaybeUninit<sys::ibv_wc>],
    pub(crate) filled: u32,
}

impl Sink<WrFifo> for Completions<'_> {
    fn room(&self) -> u32 {
        self.array.len() as u32 - self.filled
    }

    #[inline]
    fn push(&mut self, (wr_id, qp_num): (u64, u32), completion: Completion) {
        let (wc_flags, imm_data) = match completion.extra {
            Extra::None => (0, 0),
            Extra::Immediate(data) => (sys::IBV_WC_WITH_IMM, data.to_be()),
            Extra::Invalidated(key) => (sys::IBV_WC_WITH_INV, key),
        };
        self.array[self.filled as usize].write(sys::ibv_wc {
            wr_id,
            status: completion.error.map_or(0, |error| error.status() as u32),
            opcode: completion.opcode as u32,
            vendor_err: completion.error.map_or(0, |error| error.0.into()),
            byte_len: completion.length,
            __bindgen_anon_1: sys::ibv_wc__bindgen_ty_1 { imm_data },
            qp_num,
            wc_flags,
            ..Default::default()
        });
        self.filled += 1;
    }
}
