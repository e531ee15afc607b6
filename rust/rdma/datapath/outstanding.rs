// SPDX-License-Identifier: GPL-2.0

//! The ids of outstanding work requests.
//!
//! ib_core takes the `wr_id` of a work completion for a pointer to an `ib_cqe`, and calls through
//! it. The types here let a provider report an id only if all of these hold:
//!
//! - The consumer posted the work request, and was told that the post succeeded.
//! - The request has had no completion yet.
//! - The completion goes to the CQ of the request's work queue.
//! - The QP has been neither reset nor destroyed since the post.

use crate::{bindings, sync::Once};
use core::marker::PhantomData;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// Identifies the send queue or the receive queue of a QP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct QueueTag(usize);

impl QueueTag {
    #[inline(always)]
    pub(super) fn send(qp: *mut bindings::ib_qp) -> Self {
        Self(qp.addr())
    }

    /// A QP is aligned, so an odd address is no other QP's tag.
    #[inline(always)]
    pub(super) fn receive(qp: *mut bindings::ib_qp) -> Self {
        Self(qp.addr() | 1)
    }
}

/// Ties one work queue of a QP to its CQ.
///
/// # Invariants
///
/// If `cq` is not zero, `qp` is a valid QP and `cq` is the address of this work queue's CQ. Once
/// `cq` is zero, it stays zero.
struct Link {
    qp: *mut bindings::ib_qp,
    cq: Atomic<usize>,
    /// How often the provider has cleared the queue.
    clears: Atomic<u32>,
}

// SAFETY: `qp` is only copied, never dereferenced.
unsafe impl Send for Link {}

// SAFETY: `qp` is only copied, and the other fields are atomic.
unsafe impl Sync for Link {}

impl Link {
    fn revoke(&self) {
        self.cq.store(0, Relaxed);
    }
}

/// The links of a kernel QP's send queue and receive queue. Dropping this value revokes both.
pub(crate) struct QpLinks([Arc<Link>; 2]);

impl QpLinks {
    /// Returns the links, and the permits for the send queue and the receive queue.
    ///
    /// # Safety
    ///
    /// `cqs` must be the send CQ and the receive CQ of `qp`, or null. The links must be dropped
    /// before `qp` is freed.
    pub(crate) unsafe fn new(
        qp: *mut bindings::ib_qp,
        cqs: [*mut bindings::ib_cq; 2],
    ) -> Result<(Self, [QueuePermit; 2])> {
        // INVARIANT: `cq` belongs to `qp`, which is valid until `drop` revokes the link.
        let [send, receive] = cqs.map(|cq| Link {
            qp,
            cq: Atomic::new(cq.addr()),
            clears: Atomic::new(0),
        });
        let (send, receive) = (Arc::new(send, GFP_KERNEL)?, Arc::new(receive, GFP_KERNEL)?);
        let permits = [
            QueuePermit(send.clone(), QueueTag::send(qp)),
            QueuePermit(receive.clone(), QueueTag::receive(qp)),
        ];
        Ok((Self([send, receive]), permits))
    }

    /// Runs the provider's move to RESET, and revokes each queue that it did not clear.
    pub(crate) fn reset_with(&self, reset: impl FnOnce() -> Result) -> Result {
        let before = self.0.each_ref().map(|link| link.clears.load(Relaxed));
        reset()?;
        for (link, clears) in self.0.iter().zip(before) {
            if link.clears.load(Relaxed) == clears {
                link.revoke();
            }
        }
        Ok(())
    }
}

impl Drop for QpLinks {
    fn drop(&mut self) {
        self.0.iter().for_each(|link| link.revoke());
    }
}

/// The right to create the one [`Outstanding`] queue of a QP's send side or receive side.
pub struct QueuePermit(Arc<Link>, QueueTag);

/// The id of a work request that is being posted. [`Outstanding::push`] consumes it.
///
/// A consumer may free a request, its MR and its address handle as soon as the request completes.
/// The provider can use all of them for `'r`. So `push` borrows the queue for the whole of `'r`, and
/// no other CPU can complete the request meanwhile.
pub struct NewWrId<'r> {
    id: u64,
    queue: QueueTag,
    /// Tells the list that it must report the request as posted.
    is_outstanding: &'r mut bool,
    /// Makes the type invariant, so that `'r` cannot be shortened.
    _request: PhantomData<fn(&'r ()) -> &'r ()>,
}

impl<'r> NewWrId<'r> {
    #[inline(always)]
    pub(super) fn new(id: u64, queue: QueueTag, is_outstanding: &'r mut bool) -> Self {
        Self {
            id,
            queue,
            is_outstanding,
            _request: PhantomData,
        }
    }
}

/// The id of a work request that has left its [`Outstanding`] queue.
///
/// [`Completions::push`](super::wc::Completions::push) consumes it. Dropping it ends the request
/// without a completion, as befits an unsignalled send.
///
/// The id borrows its queue. So it cannot be kept across a reset of the QP.
pub struct WrId<'a> {
    id: u64,
    link: &'a Link,
    _queue: PhantomData<&'a mut ()>,
}

impl WrId<'_> {
    /// Returns the `wr_id` and the QP, if the request may complete on `cq`.
    #[inline(always)]
    pub(super) fn for_cq(self, cq: *mut bindings::ib_cq) -> Option<(u64, *mut bindings::ib_qp)> {
        (self.link.cq.read_once() == cq.addr()).then_some((self.id, self.link.qp))
    }
}

#[derive(Clone)]
struct Entry<T> {
    id: u64,
    data: T,
}

/// The outstanding work requests of one work queue, oldest first, each with the provider's `T`.
///
/// Each entry has an index. Indices count from the latest [`Self::clear`], and wrap at 2^32.
///
/// # Invariants
///
/// - `entries` has `mask + 1` elements. That number is a power of two, and at least `depth`.
/// - `head - tail` is at most `depth`, modulo 2^32.
/// - The entries from `tail` up to `head` hold the ids of requests that were posted to the work
///   queue `tag`, and have not been popped.
pub struct Outstanding<T> {
    entries: KVVec<Entry<T>>,
    mask: u32,
    depth: u32,
    head: u32,
    tail: u32,
    tag: QueueTag,
    link: Arc<Link>,
}

impl<T: Copy + Default> Outstanding<T> {
    /// Creates a queue that holds up to `depth` work requests.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if the queue cannot be allocated.
    pub fn new(permit: QueuePermit, depth: u32) -> Result<Self> {
        let length = depth.checked_next_power_of_two().ok_or(ENOMEM)?;
        let empty = Entry {
            id: 0,
            data: T::default(),
        };
        // INVARIANT: `length` is a power of two that is at least `depth`. The queue is empty.
        Ok(Self {
            entries: KVVec::from_elem(empty, length as usize, GFP_KERNEL)?,
            mask: length - 1,
            depth,
            head: 0,
            tail: 0,
            tag: permit.1,
            link: permit.0,
        })
    }

    /// Returns the index that the next entry gets.
    #[inline(always)]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// Returns the index of the oldest entry.
    #[inline(always)]
    pub fn tail(&self) -> u32 {
        self.tail
    }

    #[inline(always)]
    fn contains(&self, index: u32) -> bool {
        index.wrapping_sub(self.tail) < self.head.wrapping_sub(self.tail)
    }

    #[inline(always)]
    fn entry(&self, index: u32) -> &Entry<T> {
        // SAFETY: By the type invariant `entries` has more than `mask` elements.
        unsafe { self.entries.get_unchecked((index & self.mask) as usize) }
    }

    #[inline(always)]
    fn entry_mut(&mut self, index: u32) -> &mut Entry<T> {
        // SAFETY: By the type invariant `entries` has more than `mask` elements.
        unsafe { self.entries.get_unchecked_mut((index & self.mask) as usize) }
    }

    /// Makes a work request outstanding, and returns its entry.
    ///
    /// The consumer is then told that the request was posted, whatever the provider returns.
    /// The result is `None` if the queue is full, or if the request is for another work queue.
    #[inline(always)]
    pub fn push<'r>(&'r mut self, id: NewWrId<'r>, data: T) -> Option<&'r mut T> {
        let index = self.head;
        if index.wrapping_sub(self.tail) >= self.depth || id.queue != self.tag {
            return None;
        }
        *id.is_outstanding = true;
        // INVARIANT: There was room for one more entry, and the request is for this work queue.
        self.head = index.wrapping_add(1);
        let entry = self.entry_mut(index);
        *entry = Entry { id: id.id, data };
        Some(&mut entry.data)
    }

    /// Returns the entry at `index`, if it is outstanding.
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.contains(index).then(|| &self.entry(index).data)
    }

    /// Returns the entry at `index`, if it is outstanding.
    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.contains(index)
            .then(|| &mut self.entry_mut(index).data)
    }

    /// Removes the oldest work request, and returns its id.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<WrId<'_>> {
        let index = self.tail;
        if index == self.head {
            return None;
        }
        // INVARIANT: The queue was not empty.
        self.tail = index.wrapping_add(1);
        Some(WrId {
            id: self.entry(index).id,
            link: &self.link,
            _queue: PhantomData,
        })
    }

    /// Removes all work requests without completions. A move to RESET must do this.
    pub fn clear(&mut self) {
        // INVARIANT: The queue is empty.
        (self.head, self.tail) = (0, 0);
        self.link.clears.add(1, Relaxed);
    }
}
