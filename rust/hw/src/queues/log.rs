// SPDX-License-Identifier: GPL-2.0

//! The record of requests that the device has not completed.

use super::{Completion, Extra, Opcode, PostError, Sink};
use crate::status::VendorError;
use core::ops::DerefMut;

/// An outstanding request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pending {
    pub(super) wr_id: u64,
    /// How CQEs refer to it: by its position in the ring, or by the last PSN up to it.
    pub(super) mark: u64,
    pub(super) length: u32,
    pub(super) opcode: Opcode,
    pub(super) signalled: bool,
    /// Whether it is on the memory-management queue.
    pub(super) managed: bool,
    /// Whether it waits for all that was posted before it.
    pub(super) fenced: bool,
}

impl Pending {
    /// The mark of a request that the device never saw, which no CQE may complete.
    pub(super) const UNSENT: u64 = u64::MAX;
    /// The mark of a GSI send that fails while the QP goes on, less its vendor error.
    const DROPPED: u64 = u64::MAX << 16;

    /// Takes the request out of its ring. It completes with `error` in its turn.
    pub(super) fn drop_with(&mut self, error: VendorError) {
        self.mark = Self::DROPPED | u64::from(error.0);
    }

    fn drop_cause(&self) -> Option<VendorError> {
        let is_dropped = (Self::DROPPED..Self::UNSENT).contains(&self.mark);
        is_dropped.then_some(VendorError(self.mark as u16))
    }

    /// Whether a CQE may complete the request.
    #[inline(always)]
    pub(super) fn is_in_ring(&self) -> bool {
        self.mark < Self::DROPPED
    }

    #[inline(always)]
    pub(super) fn completion(&self, error: Option<VendorError>) -> Completion {
        Completion {
            wr_id: self.wr_id,
            opcode: self.opcode,
            error,
            length: self.length,
            extra: Extra::None,
            source: None,
        }
    }
}

/// The outstanding requests of one side of a QP, oldest first.
pub struct Log<S> {
    storage: S,
    depth: u32,
    /// The index of the next request. Indices run on past the end of the storage.
    pub(super) head: u32,
    /// The index of the oldest.
    pub(super) tail: u32,
    /// The request that made the QP fail, and why.
    culprit: Option<(u32, VendorError)>,
}

impl<S: DerefMut<Target = [Pending]>> Log<S> {
    /// A log for `depth` requests, in the storage of the given length that `allocate` returns.
    pub fn new<E>(depth: u32, allocate: impl FnOnce(usize) -> Result<S, E>) -> Result<Self, E> {
        Ok(Self {
            storage: allocate((depth as usize).next_power_of_two())?,
            depth,
            head: 0,
            tail: 0,
            culprit: None,
        })
    }

    pub(super) fn positions(&self) -> (u32, u32) {
        (self.head, self.tail)
    }

    pub(super) fn reset(&mut self) {
        (self.head, self.tail, self.culprit) = (0, 0, None);
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> usize {
        index as usize & self.storage.len().wrapping_sub(1)
    }

    /// Adds a request, and returns its entry for what is known only later.
    #[inline(always)]
    pub(super) fn push(&mut self, request: Pending) -> Result<&mut Pending, PostError> {
        let slot = self.slot(self.head);
        let entry = match self.storage.get_mut(slot) {
            Some(entry) if self.head.wrapping_sub(self.tail) < self.depth => entry,
            _ => return Err(PostError::Full),
        };
        *entry = request;
        self.head = self.head.wrapping_add(1);
        Ok(entry)
    }

    /// Takes a request that the device will never see.
    pub fn post_flushed(&mut self, wr_id: u64, opcode: Opcode) -> Result<(), PostError> {
        self.push(Pending {
            wr_id,
            mark: Pending::UNSENT,
            opcode,
            ..Pending::default()
        })
        .map(drop)
    }

    /// The request at `index`, which is between the tail and the head.
    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&Pending> {
        self.storage
            .get(self.slot(index))
            .filter(|_| index != self.head)
    }

    #[inline(always)]
    pub(super) fn oldest(&self) -> Option<Pending> {
        self.get(self.tail).copied()
    }

    /// The requests with their indices, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Pending)> {
        let indices = (0..self.depth).map(|step| self.tail.wrapping_add(step));
        indices.map_while(|index| Some((index, self.get(index)?)))
    }

    /// Changes each request that is in the ring, oldest first, until `change` returns `false`.
    pub(super) fn change_each(&mut self, mut change: impl FnMut(&mut Pending) -> bool) {
        let (tail, count) = (self.tail, self.head.wrapping_sub(self.tail));
        for index in (0..count).map(|step| tail.wrapping_add(step)) {
            let slot = self.slot(index);
            let request = self.storage.get_mut(slot).filter(|it| it.is_in_ring());
            if request.is_some_and(|request| !change(request)) {
                return;
            }
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.tail = self.tail.wrapping_add(1);
    }

    /// Ends `oldest`, unless it needs a completion for which there is no room.
    #[inline(always)]
    pub(super) fn retire(
        &mut self,
        oldest: &Pending,
        error: Option<VendorError>,
        sink: &mut impl Sink,
    ) -> bool {
        if oldest.signalled || error.is_some() {
            if !sink.has_room() {
                return false;
            }
            sink.push(oldest.completion(error));
        }
        self.pop();
        true
    }

    /// Names the request whose flush will report `error`. The first blame stands.
    pub(super) fn blame(&mut self, index: u32, error: VendorError) {
        self.culprit.get_or_insert((index, error));
    }

    pub(super) fn blame_oldest(&mut self, error: VendorError) {
        if self.head != self.tail {
            self.blame(self.tail, error);
        }
    }

    /// Fails the dropped requests at the tail, and returns whether there was room for that.
    pub(super) fn retire_dropped(&mut self, sink: &mut impl Sink) -> bool {
        while let Some(oldest) = self.oldest().filter(|it| it.drop_cause().is_some()) {
            if !self.retire(&oldest, oldest.drop_cause(), sink) {
                return false;
            }
        }
        true
    }

    /// Fails all requests, and returns whether there was room for that.
    pub(super) fn flush(&mut self, sink: &mut impl Sink) -> bool {
        while let Some(oldest) = self.oldest() {
            let error = match self.culprit {
                Some((index, error)) if index == self.tail => error,
                _ => VendorError::FLUSHED,
            };
            if !self.retire(&oldest, Some(error), sink) {
                return false;
            }
        }
        true
    }
}
