// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the queue engine needs from its host: the kernel, the libibverbs provider or a test.
//!
//! A host gives memory, doorbells, locks and a way to hand back a completion. It decides nothing
//! about the order of completions, about flushing, or about when to ring a doorbell.

use crate::{
    qp::{
        format::Format,
        request::{Completion, PostError},
        ShadowWqe,
    },
    ring::{Doorbells, Memory},
};
use core::ops::Deref;

/// The types that a host gives to [`Cq`](crate::cq::Cq) and [`Qp`](crate::qp::Qp).
pub trait Host: Sized {
    /// The memory of a ring. Clones share it.
    type Memory: Memory + Clone;
    /// The doorbell page that the queues were created with.
    type Doorbells: Doorbells;
    /// The WQE format of connected QPs.
    type Format: Format<Self::Memory>;
    /// The outstanding work requests of a work queue.
    type Fifo: Fifo;
    /// A counted reference.
    type Shared<T>: Clone + Deref<Target = T>;
    /// The lock of a CQ or a QP. A CQ's comes first.
    type Lock<T>: Lock<T>;
    /// A word that is read without a lock.
    type Word: SharedWord;
    /// The tables in which a CQ keeps its QPs.
    type Map<V>: Map<V>;
    /// The timer of a CQ.
    type Timer: Timer;
    /// The host's own part of a QP.
    type Owner: Owner;
}

/// A lock that every context of the host may take.
pub trait Lock<T> {
    /// Calls `access` with the lock held.
    fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R;

    /// Like [`Self::with`], for a caller that holds another such lock.
    fn with_nested<R>(&self, access: impl FnOnce(&mut T) -> R) -> R;
}

/// A word with relaxed atomic loads and stores.
pub trait SharedWord {
    /// Creates a word.
    fn new(value: u64) -> Self;

    /// Returns the value.
    fn load(&self) -> u64;

    /// Sets the value.
    fn store(&self, value: u64);
}

/// A map that works under a [`Lock`], and so allocates nothing.
pub trait Map<V> {
    /// The memory for one entry, which the host allocates beforehand.
    type Room;

    /// Returns the value of `key`.
    fn get(&self, key: usize) -> Option<&V>;

    /// Returns the value of `key`.
    fn get_mut(&mut self, key: usize) -> Option<&mut V>;

    /// Adds `key`, or replaces its value.
    fn insert(&mut self, key: usize, value: V, room: Self::Room);

    /// Removes `key`, if the map has it.
    fn remove(&mut self, key: usize);

    /// Calls `visit` on each value.
    fn for_each(&self, visit: impl Fn(&V));
}

/// The memory for one entry of a map of `H`.
pub type Room<H, V> = <<H as Host>::Map<V> as Map<V>>::Room;

/// A one-shot timer, whose expiry calls [`Notifier::check`](crate::cq::Notifier::check).
pub trait Timer {
    /// Makes the timer expire after `delay_us`. This replaces any earlier expiry time.
    fn start(&self, delay_us: u16);

    /// Starts the timer for a flush. `has_event` says whether a CQE has answered the latest arm.
    fn start_for_flush(&self, _has_event: bool) {
        self.start(0);
    }
}

/// The part of a QP that can send firmware commands.
pub trait Owner {
    /// Reports that the QP has failed. The caller holds locks, so the host acts later.
    ///
    /// It then stops the QP in firmware and calls [`Qp::fail`](crate::qp::Qp::fail), or restarts it.
    fn handle_failure(&self);
}

/// A bounded FIFO of work request ids, each with a [`ShadowWqe`].
///
/// The ids are opaque, so the engine can neither forge nor repeat one. Entries have indices, which
/// count from the latest [`Fifo::clear`] and wrap at 2^32.
pub trait Fifo {
    /// The id of a work request that is being posted, and that the poster can read for `'r`.
    type NewId<'r>
    where
        Self: 'r;
    /// The id of a work request that has left the FIFO. A [`Sink`] consumes it.
    type Id<'a>
    where
        Self: 'a;

    /// The index that the next entry gets.
    fn head(&self) -> u32;

    /// The index of the oldest entry.
    fn tail(&self) -> u32;

    /// Appends an entry.
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] if the FIFO has no room.
    fn push<'r>(&'r mut self, id: Self::NewId<'r>, wqe: ShadowWqe) -> Result<(), PostError>;

    /// The entry at `index`, if there is one.
    fn get(&self, index: u32) -> Option<&ShadowWqe>;

    /// The entry at `index`, if there is one.
    fn get_mut(&mut self, index: u32) -> Option<&mut ShadowWqe>;

    /// Removes the oldest entry and returns its id.
    fn pop(&mut self) -> Option<Self::Id<'_>>;

    /// Removes all entries.
    fn clear(&mut self);
}

/// The id of a work request that is being posted to a QP of `H`.
pub type NewId<'a, H> = <<H as Host>::Fifo as Fifo>::NewId<'a>;

/// The array that a consumer polls into.
pub trait Sink<F: Fifo> {
    /// Returns how many more completions fit.
    fn room(&self) -> u32;

    /// Adds a completion. The caller has checked that it fits.
    fn push(&mut self, id: F::Id<'_>, completion: Completion);
}
