// SPDX-License-Identifier: GPL-2.0

//! A QP and a CQ in plain memory, with the device's part left to the test.

#![allow(dead_code, reason = "each test file uses a part of it")]

use mana_hw::{
    command::{adapter::Capabilities, queue::QpCaps},
    completion::{CompletionRing, NoCqe},
    cqe::Trailer,
    cursor::{Cursor, Follower},
    id::{CqId, Psn, QueueGroup, QueueId},
    key::MemoryKey,
    limits::Limits,
    queues::{
        self,
        connected::{ConnectedQueue, RequesterRings},
        datagram::DatagramQueue,
        Fifo, Host, PostError, ReceiveQueue, SendFlags, SendQueue, ShadowWqe, Sides, Sink,
        WorkQueues,
    },
    ring::{Doorbells, Memory, Register, WorkRing},
    wqe::{Sge, Sges},
    PAGE_SIZE,
};
use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Deref,
    rc::Rc,
};

pub const MASK: u32 = (1 << 24) - 1;
pub const MTU: u32 = 256;
pub const BOTH: Sides = Sides {
    send: true,
    receive: true,
};

/// Queues as the last word of a CQE names them.
pub const SQ: u32 = (1 << 24) | 8;
pub const MMQ: u32 = SQ | 2;
pub const RQ: u32 = 12;
pub const READ_RQ: u32 = RQ | 1;

/// Runs `case` with each of a fixed range of seeds, and names the one that fails.
pub fn for_seeds(count: u64, case: impl Fn(&mut fastrand::Rng)) {
    for seed in 0..count {
        println!("seed {seed}");
        case(&mut fastrand::Rng::with_seed(seed));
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

    fn read_barrier(&self) {}
}

/// An offset in a ring, and a tag.
#[derive(Clone)]
pub struct RamCursor(Ram, Rc<Cell<(u32, u32)>>);

impl Cursor for RamCursor {
    type Memory = Ram;
    type Follower = Self;

    fn memory(&self) -> &Ram {
        &self.0
    }

    fn follower(&self) -> Self {
        self.clone()
    }

    fn seek(&mut self, offset: u32, tag: u32) {
        assert!(offset % 64 == 0 && tag < 64);
        self.1.set((offset % self.0.size(), tag));
    }

    fn step(&mut self) -> bool {
        let (offset, tag) = self.1.get();
        let has_next = (offset + 64) % self.0.size().min(PAGE_SIZE) != 0;
        if has_next {
            self.1.set((offset + 64, tag));
        }
        has_next
    }

    fn tag(&self) -> u32 {
        self.1.get().1
    }

    fn read_start(&self) -> [u64; 3] {
        let [first, second, third, _] = self.0.read(self.1.get().0);
        [first, second, third]
    }

    fn read_end(&self) -> u32 {
        self.0.word(self.1.get().0, 15)
    }
}

impl Follower for RamCursor {
    fn read_end(&self) -> (u32, u32) {
        (Cursor::read_end(self), self.tag())
    }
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

pub enum Plain {}

impl Host for Plain {
    type Memory = Ram;
    type Doorbells = Bells;
    type Fifo = Ids;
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
    rest: queues::Completion,
}

impl Deref for Completion {
    type Target = queues::Completion;

    fn deref(&self) -> &Self::Target {
        &self.rest
    }
}

/// A consumer's array, its length, and the steps so far.
struct Array(Vec<Completion>, usize, u32);

impl Sink<Ids> for Array {
    fn has_room(&self) -> bool {
        self.0.len() < self.1
    }

    /// Pauses often, so that every test also resumes.
    fn step(&mut self) -> bool {
        self.2 += 1;
        self.2 % 3 != 0
    }

    fn push(&mut self, wr_id: u64, rest: queues::Completion) {
        assert!(self.has_room());
        self.0.push(Completion { wr_id, rest });
    }
}

pub struct Cq {
    pub ring: CompletionRing<RamCursor, Bells>,
    pub bells: Bells,
    pub memory: Ram,
    /// The index of the next entry that the device writes.
    pub produced: u32,
}

impl Cq {
    pub fn new(entries: u32) -> Self {
        let (memory, bells) = (Ram::new(entries * 64), Bells::default());
        let cursor = RamCursor(memory.clone(), Rc::default());
        Self {
            ring: CompletionRing::new(cursor, bells.clone(), CqId(5)),
            bells,
            memory,
            produced: entries,
        }
    }

    /// Returns the queue group of the next CQE.
    pub fn next_group(&mut self) -> Result<QueueGroup, NoCqe> {
        self.ring.peek().map(Trailer::group)
    }

    pub fn produce(&mut self, queue: u32, words: [u32; 5]) {
        let owner = self.produced / self.ring.entries() % 8;
        let pair = |low: u32, high: u32| u64::from(low) | (u64::from(high) << 32);
        let [a, b, c, d, e] = words;
        let trailer = pair(0, queue | (owner << 29));
        let entry = [pair(a, b), pair(c, d), e.into(), 0, 0, 0, 0, trailer];
        self.memory.write(self.produced.wrapping_mul(64), entry);
        self.produced = self.produced.wrapping_add(1);
    }

    /// One poll for `sides` of a QP, with room for `room` completions.
    pub fn poll(
        &mut self,
        work: &mut WorkQueues<Plain>,
        sides: Sides,
        room: usize,
    ) -> Vec<Completion> {
        let mut out = Array(Vec::new(), room, 0);
        while out.has_room() {
            match self.ring.peek() {
                Ok(trailer) => _ = work.poll(&mut self.ring, trailer, &sides, &mut out),
                Err(_) if work.flush(sides, &mut out) => break,
                Err(_) => {}
            }
        }
        out.0
    }
}

pub fn limits() -> Limits {
    let capabilities = Capabilities {
        requester_sq_bytes: 1 << 24,
        requester_rq_bytes: 1 << 24,
        send_sges: 30,
        receive_sges: 15,
        features: 1 << 8,
        ..Capabilities::default()
    };
    Limits::rdma(&capabilities, false)
}

pub fn flags(signalled: bool, fence: bool) -> SendFlags {
    SendFlags {
        signalled,
        fence,
        solicited: false,
    }
}

/// `count` SGEs of `length` bytes each, whose addresses tell them apart.
pub fn sges(tag: u64, count: u32, length: u32) -> impl Sges {
    (0..count).map(move |index| Sge {
        address: (tag << 8) | u64::from(index),
        key: MemoryKey(0x77),
        length,
    })
}

pub struct Rig {
    pub work: WorkQueues<Plain>,
    pub cq: Cq,
    pub bells: Bells,
    pub sq: Ram,
    pub mmq: Ram,
    pub read_rq: Ram,
    pub rq: Ram,
}

impl Rig {
    /// An RC or a UD QP that is ready to send from `psn` on.
    pub fn new(connected: bool, depth: u32, max_sges: u32, psn: u32) -> Self {
        let limits = limits();
        let receive_sges = max_sges.min(limits.max_recv_sge);
        let depths = QpCaps {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: max_sges,
            max_recv_sge: receive_sges,
        };
        let [mut sq, _, mmq, read_rq, rq] = limits.connected_rings(&depths).unwrap().map(Ram::new);
        let ring = |memory: &Ram, id| WorkRing::new(memory.clone(), QueueId(id & MASK));
        let send = if connected {
            let rings = RequesterRings {
                send: ring(&sq, SQ),
                management: ring(&mmq, MMQ),
                read: ring(&read_rq, READ_RQ),
            };
            SendQueue::Connected(ConnectedQueue::new(
                rings,
                Ids::new(depth),
                max_sges,
                &limits,
            ))
        } else {
            sq = Ram::new(limits.datagram_rings(&depths).unwrap()[0]);
            let key = MemoryKey(0x55);
            SendQueue::Datagram(DatagramQueue::new(
                ring(&sq, SQ),
                Ids::new(depth),
                max_sges,
                key,
                false,
            ))
        };
        let receive = ReceiveQueue::new(ring(&rq, RQ), Ids::new(depth), receive_sges, connected);
        let bells = Bells::default();
        let mut work = WorkQueues::new(bells.clone(), send, receive);
        work.start_receiving();
        work.start_sending(Psn(psn), MTU);
        Self {
            work,
            cq: Cq::new(1024),
            bells,
            sq,
            mmq,
            read_rq,
            rq,
        }
    }

    /// One poll with room for `room` completions.
    pub fn poll(&mut self, room: usize) -> Vec<Completion> {
        self.cq.poll(&mut self.work, BOTH, room)
    }

    /// Polls `room` at a time until nothing comes.
    pub fn drain(&mut self, room: usize) -> Vec<Completion> {
        std::iter::repeat_with(|| self.poll(room))
            .take_while(|batch| !batch.is_empty())
            .flatten()
            .collect()
    }
}
