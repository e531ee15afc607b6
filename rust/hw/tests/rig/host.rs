// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A host for the queue engine, in plain memory and on one thread.

use mana_hw::{
    host::{Fifo, Host, Lock, Map, Owner, SharedWord, Sink, Timer},
    qp::{
        extended::Extended,
        format::Format,
        request::{self, PostError},
        ShadowWqe,
    },
    ring::{Doorbells, Memory, Register},
};
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    marker::PhantomData,
    ops::Deref,
    rc::Rc,
};

pub struct Plain<F = Extended<Ram>>(PhantomData<F>);

impl<F: Format<Ram>> Host for Plain<F> {
    type Memory = Ram;
    type Doorbells = Bells;
    type Format = F;
    type Fifo = Ids;
    type Shared<T> = Rc<T>;
    type Lock<T> = Held<T>;
    type Word = Word;
    type Map<V> = Tree<V>;
    type Timer = Signal;
    type Owner = Signal;
}

/// A lock that panics where a real one would deadlock.
pub struct Held<T>(pub RefCell<T>);

impl<T> Lock<T> for Held<T> {
    fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        access(&mut self.0.borrow_mut())
    }

    fn with_nested<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        self.with(access)
    }
}

pub struct Word(Cell<u64>);

thread_local! {
    /// While this is set, a relaxed store stays in the store buffer, where no load sees it.
    pub static BUFFERS_STORES: Cell<bool> = const { Cell::new(false) };
}

impl SharedWord for Word {
    fn new(value: u64) -> Self {
        Self(value.into())
    }

    fn load(&self) -> u64 {
        self.0.get()
    }

    fn store(&self, value: u64) {
        if !BUFFERS_STORES.get() {
            self.0.set(value);
        }
    }
}

pub struct Tree<V>(pub BTreeMap<usize, V>);

impl<V> Map<V> for Tree<V> {
    type Room = ();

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

/// A timer that has been started, or a failure that has been reported.
#[derive(Clone, Default)]
pub struct Signal(Rc<Cell<bool>>);

impl Signal {
    pub fn take(&self) -> bool {
        self.0.take()
    }
}

impl Timer for Signal {
    fn start(&self, _: u16) {
        self.0.set(true);
    }
}

impl Owner for Signal {
    fn handle_failure(&self) {
        self.0.set(true);
    }
}

#[derive(Clone)]
pub struct Ram(Rc<RefCell<Vec<u64>>>);

impl Ram {
    pub fn new(size: u32) -> Self {
        Self(Rc::new(RefCell::new(vec![0; size as usize / 8])))
    }

    /// The 32-bit word `index` of the entry at `offset`.
    pub fn word(&self, offset: u32, index: u32) -> u32 {
        let [pair] = self.read(offset.wrapping_add(index / 2 * 8));
        (pair >> (index % 2 * 32)) as u32
    }
}

impl Memory for Ram {
    fn size(&self) -> u32 {
        self.0.borrow().len() as u32 * 8
    }

    fn write<const N: usize>(&self, offset: u32, words: [u64; N]) {
        assert_eq!(offset as usize % (8 * N), 0);
        let first = (offset % self.size()) as usize / 8;
        self.0.borrow_mut()[first..first + N].copy_from_slice(&words);
    }

    fn read<const N: usize>(&self, offset: u32) -> [u64; N] {
        assert_eq!(offset as usize % (8 * N), 0);
        let first = (offset % self.size()) as usize / 8;
        std::array::from_fn(|index| self.0.borrow()[first + index])
    }

    fn read_cqe<T, E>(
        &self,
        offset: u32,
        check: impl FnOnce(u64) -> Result<T, E>,
    ) -> Result<(T, [u64; 3]), E> {
        let [first, second, third, _, _, _, _, last] = self.read(offset);
        Ok((check(last)?, [first, second, third]))
    }

    fn read_barrier(&self) {}
}

#[derive(Clone, Default)]
pub struct Bells(Rc<RefCell<Vec<(Register, u32, u32)>>>);

impl Bells {
    /// The register and both words of each doorbell since the last call.
    pub fn take(&self) -> Vec<(Register, u32, u32)> {
        self.0.take()
    }
}

impl Doorbells for Bells {
    fn write(&self, register: Register, value: u64) {
        self.0
            .borrow_mut()
            .push((register, value as u32, (value >> 32) as u32));
    }
}

/// Work request ids as plain numbers.
pub struct Ids {
    entries: VecDeque<(u64, ShadowWqe)>,
    depth: u32,
    tail: u32,
}

impl Ids {
    pub fn new(depth: u32) -> Self {
        Self {
            entries: VecDeque::new(),
            depth,
            tail: 0,
        }
    }
}

impl Fifo for Ids {
    type NewId<'a> = u64;
    type Id<'a> = u64;

    fn head(&self) -> u32 {
        self.tail.wrapping_add(self.entries.len() as u32)
    }

    fn tail(&self) -> u32 {
        self.tail
    }

    fn push(&mut self, id: u64, wqe: ShadowWqe) -> Result<(), PostError> {
        if self.entries.len() == self.depth as usize {
            return Err(PostError::Full);
        }
        self.entries.push_back((id, wqe));
        Ok(())
    }

    fn get(&self, index: u32) -> Option<&ShadowWqe> {
        let position = index.wrapping_sub(self.tail) as usize;
        self.entries.get(position).map(|(_, wqe)| wqe)
    }

    fn get_mut(&mut self, index: u32) -> Option<&mut ShadowWqe> {
        let position = index.wrapping_sub(self.tail) as usize;
        self.entries.get_mut(position).map(|(_, wqe)| wqe)
    }

    fn pop(&mut self) -> Option<u64> {
        let (id, _) = self.entries.pop_front().expect("a request to remove");
        self.tail = self.tail.wrapping_add(1);
        Some(id)
    }

    fn clear(&mut self) {
        *self = Self::new(self.depth);
    }
}

/// A work completion with its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    rest: request::Completion,
}

impl Deref for Completion {
    type Target = request::Completion;

    fn deref(&self) -> &Self::Target {
        &self.rest
    }
}

/// A consumer's array, and its length.
pub struct Array(pub Vec<Completion>, pub usize);

impl Sink<Ids> for Array {
    fn room(&self) -> u32 {
        (self.1 - self.0.len()) as u32
    }

    fn push(&mut self, wr_id: u64, rest: request::Completion) {
        assert!(self.0.len() < self.1);
        self.0.push(Completion { wr_id, rest });
    }
}
