// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues.
//!
//! No firmware command resizes a ring or moves a QP. So a CQ grows by a further ring, which is one
//! more CQ to the kernel. Each work queue stays on the ring that it got first.

use crate::{
    context::{Context, IDLE_MS},
    host::{Completions, FlushEvents, QpMap, Ring},
    shim::{
        self,
        lock::{lock, SpinLock},
        memory::Pages,
        sys,
        uverbs::{CqCreator, KernelCq},
        Errno, Result,
    },
};
use mana_hw::{
    cq::{
        ring::{CompletionRing, CQE_SIZE},
        CqState,
    },
    limits::{ring_size, MAX_RDMA_CQE},
};
use std::{
    iter,
    mem::MaybeUninit,
    sync::{
        atomic::{
            AtomicBool, AtomicU32,
            Ordering::{AcqRel, Relaxed},
        },
        Arc, Mutex, OnceLock,
    },
};

/// A new ring has room for at least this many work queues beside its completions. See [`Load::peak`].
const SPARE_QUEUES: u32 = 32;

/// One empty poll in so many reads the clock.
const POLLS_PER_TICK: u32 = 16;

/// A ring, and the later ones. Polls walk this list without a lock.
struct Link {
    ring: Arc<Ring>,
    next: OnceLock<Box<Link>>,
}

/// What can put CQEs in a ring.
#[derive(Clone, Copy, Default)]
struct Load {
    queues: u64,
    /// The sum of their depths.
    requests: u64,
}

impl Load {
    fn with(self, depth: u32) -> Self {
        Self {
            queues: self.queues + 1,
            requests: self.requests + u64::from(depth),
        }
    }

    /// Returns the most CQEs, if the program leaves at most `entries` completions unpolled.
    ///
    /// Each work queue may also have one CQE that completes nothing: the acknowledgement of an
    /// unsignalled send, or the error of an empty queue.
    fn peak(self, entries: u32) -> u64 {
        self.requests.min(entries.into()) + self.queues
    }
}

struct RingUse {
    ring: Arc<Ring>,
    kernel: KernelCq,
    capacity: u32,
    load: Load,
}

struct Control {
    creator: CqCreator,
    /// The rings, from the smallest to the largest.
    rings: Vec<RingUse>,
    /// The most entries that the program has been promised.
    entries: u32,
}

pub(crate) struct Cq {
    first: Link,
    context: Arc<Context>,
    empty_polls: AtomicU32,
    /// When a poll last looked for progress, and how many CQEs had been consumed then.
    idle_since: AtomicU32,
    idle_consumed: AtomicU32,
    /// Which ring a poll starts with, so that none starves.
    turn: AtomicU32,
    is_armed: Arc<AtomicBool>,
    control: Mutex<Control>,
}

/// Returns the capacity of the smallest ring that holds `entries` CQEs.
fn capacity_for(entries: u32) -> u32 {
    ring_size(entries * CQE_SIZE) / CQE_SIZE
}

fn checked(entries: u32) -> Result<u32> {
    let is_valid = (1..=MAX_RDMA_CQE).contains(&entries);
    is_valid.then_some(entries).ok_or(Errno::INVAL)
}

impl Control {
    fn add_ring(
        &mut self,
        context: &Context,
        is_armed: &Arc<AtomicBool>,
        capacity: u32,
    ) -> Result<Link> {
        let memory = Pages::new(checked(capacity)? * CQE_SIZE)?;
        let (kernel, id) = self.creator.create(&memory, capacity)?;
        let ring = CompletionRing::new(memory, context.doorbells, id);
        let state = CqState::new(ring, QpMap::default(), QpMap::default());
        let is_armed = is_armed.clone();
        let ring = Arc::new(Ring::new(
            SpinLock::new(state),
            FlushEvents { kernel, is_armed },
        ));
        self.rings.push(RingUse {
            ring: ring.clone(),
            kernel,
            capacity,
            load: Load::default(),
        });
        let next = OnceLock::new();
        Ok(Link { ring, next })
    }

    /// Adds a ring for `entries` completions. It has spare room, unless the kernel refuses that.
    fn add_ring_for(
        &mut self,
        context: &Context,
        is_armed: &Arc<AtomicBool>,
        entries: u32,
    ) -> Result<Link> {
        let roomy = capacity_for(entries + SPARE_QUEUES);
        self.add_ring(context, is_armed, roomy)
            .or_else(|error| match capacity_for(entries) {
                tight if tight < roomy => self.add_ring(context, is_armed, tight),
                _ => Err(error),
            })
    }

    fn largest(&self) -> u32 {
        self.rings.last().map_or(0, |ring| ring.capacity)
    }
}

impl Cq {
    pub(crate) fn new(context: Arc<Context>, creator: CqCreator, entries: u32) -> Result<Self> {
        let mut control = Control {
            creator,
            rings: Vec::new(),
            entries: checked(entries)?,
        };
        let is_armed = Arc::default();
        Ok(Self {
            first: control.add_ring_for(&context, &is_armed, entries)?,
            context,
            empty_polls: 0.into(),
            idle_since: shim::now().into(),
            idle_consumed: 0.into(),
            turn: 0.into(),
            is_armed,
            control: control.into(),
        })
    }

    fn links(&self) -> impl Iterator<Item = &Link> + Clone {
        iter::successors(Some(&self.first), |link| Some(link.next.get()?))
    }

    /// The caller holds the lock of `control`.
    fn append(&self, link: Link) {
        let ring = link.ring.clone();
        self.links()
            .last()
            .unwrap_or(&self.first)
            .next
            .get_or_init(|| link.into());
        // An arm that has missed the new ring must hold for it too. One too many does no harm.
        if self.is_armed.fetch_or(false, AcqRel) {
            ring.arm_device();
        }
    }

    /// Gives a work queue of `depth` requests a ring that it cannot overrun.
    pub(crate) fn seat(self: &Arc<Self>, depth: u32) -> Result<Seat> {
        let control = &mut *lock(&self.control);
        let fits =
            |ring: &RingUse| ring.load.with(depth).peak(control.entries) <= ring.capacity.into();
        let index = match control.rings.iter().position(fits) {
            Some(index) => index,
            None => {
                match control.add_ring(&self.context, &self.is_armed, 2 * control.largest()) {
                    Ok(link) => self.append(link),
                    Err(Errno::NOMEM) => return Err(Errno::NOMEM),
                    // The device has no larger ring. The largest holds the promised completions.
                    Err(_) => {}
                }
                control.rings.len() - 1
            }
        };
        let ring = &mut control.rings[index];
        ring.load = ring.load.with(depth);
        Ok(Seat {
            ring: ring.ring.clone(),
            kernel: ring.kernel,
            cq: self.clone(),
            index,
            depth,
        })
    }

    /// Lets the CQ hold `entries` completions. `EBUSY` if its QPs could then overrun their rings.
    pub(crate) fn resize(&self, entries: u32) -> Result {
        let control = &mut *lock(&self.control);
        if checked(entries)? <= control.entries {
            return Ok(());
        }
        let overruns = |ring: &RingUse| ring.load.peak(entries) > ring.capacity.into();
        if control.rings.iter().any(overruns) {
            return Err(Errno::BUSY);
        }
        if control.largest() < entries {
            self.append(control.add_ring_for(&self.context, &self.is_armed, entries)?);
        }
        control.entries = entries;
        Ok(())
    }

    /// Destroys the rings in the kernel. `EBUSY` if a QP uses the CQ.
    pub(crate) fn destroy(&self) -> Result {
        let control = &mut *lock(&self.control);
        if control.rings.iter().any(|ring| ring.load.queues != 0) {
            return Err(Errno::BUSY);
        }
        self.is_armed.store(false, Relaxed);
        while let [_, .., newest] = &control.rings[..] {
            control.creator.destroy_further(newest.kernel)?;
            control.rings.pop();
        }
        Ok(())
    }

    pub(crate) fn arm(&self) -> Result {
        self.context.watchdog.start(&self.context)?;
        self.is_armed.swap(true, AcqRel);
        self.links().for_each(|link| link.ring.arm_device());
        Ok(())
    }

    /// Fills the start of `array`, and returns how many completions are there.
    #[inline]
    pub(crate) fn poll(&self, array: &mut [MaybeUninit<sys::ibv_wc>]) -> u32 {
        let mut link = &self.first;
        while !link.ring.has_completions() {
            let Some(next) = link.next.get() else {
                // Two threads may lose a count. That only delays the tick.
                let polls = self.empty_polls.load(Relaxed).wrapping_add(1);
                self.empty_polls.store(polls, Relaxed);
                return if polls % POLLS_PER_TICK == 0 {
                    self.tick(array)
                } else {
                    0
                };
            };
            link = next;
        }
        match self.first.next.get() {
            None => self.poll_ring(&self.first.ring, array),
            Some(_) => self.poll_all_rings(array),
        }
    }

    #[inline(never)]
    fn poll_ring(&self, ring: &Ring, array: &mut [MaybeUninit<sys::ibv_wc>]) -> u32 {
        let mut out = Completions { array, filled: 0 };
        ring.poll_locked(&mut out);
        let Completions { array, filled } = out;
        if self.context.has_new_failure() {
            self.context.stop_failed_qps();
            return filled + self.poll_all_rings(&mut array[filled as usize..]);
        }
        filled
    }

    #[inline(never)]
    fn poll_all_rings(&self, array: &mut [MaybeUninit<sys::ibv_wc>]) -> u32 {
        let busy = self.links().filter(|link| link.ring.has_completions());
        let turn = self.turn.load(Relaxed);
        self.turn.store(turn.wrapping_add(1), Relaxed);
        let first = turn as usize % busy.clone().count().max(1);
        (busy.clone().skip(first).chain(busy.take(first))).fold(0, |filled, link| {
            filled + self.poll_ring(&link.ring, &mut array[filled as usize..])
        })
    }

    /// Ends a wait for completions that the device will never write.
    ///
    /// That takes system calls, so a CQ with traffic leaves it out.
    #[cold]
    fn tick(&self, array: &mut [MaybeUninit<sys::ibv_wc>]) -> u32 {
        if !self.has_been_idle() {
            return 0;
        }
        self.context.find_silent_failures();
        self.poll_all_rings(array)
    }

    fn has_been_idle(&self) -> bool {
        let now = shim::now();
        if now.wrapping_sub(self.idle_since.load(Relaxed)) < IDLE_MS {
            return false;
        }
        self.idle_since.store(now, Relaxed);
        let consumed = (self.links()).fold(0, |sum, link| link.ring.consumed().wrapping_add(sum));
        self.idle_consumed.swap(consumed, Relaxed) == consumed
    }
}

/// The place of one work queue on a ring.
pub(crate) struct Seat {
    pub(crate) ring: Arc<Ring>,
    pub(crate) kernel: KernelCq,
    cq: Arc<Cq>,
    index: usize,
    depth: u32,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let load = &mut lock(&self.cq.control).rings[self.index].load;
        load.queues -= 1;
        load.requests -= u64::from(self.depth);
    }
}
