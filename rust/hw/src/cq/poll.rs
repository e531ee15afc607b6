// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Polling a CQ. Work completions come from the device's ring, and from the flush list.

use super::{
    entry::Cqe,
    ring::{NoCqe, CQE_SIZE},
    Cq, CqState, Route,
};
use crate::{
    host::{Fifo, Host, Lock, Map, Owner, SharedWord, Sink, Timer},
    qp::{request::Completion, Used},
    ring::Memory,
};

/// The most work completions in one slice. ib_core polls for as many at a time.
const SLICE_COMPLETIONS: u32 = 16;

/// The most steps in one slice. A step is a CQE, an unsignalled request or a QP to flush.
const SLICE_STEPS: u32 = 32;

/// The part of a poll that runs under one hold of the CQ's lock.
pub(crate) struct Slice<'a, S> {
    sink: &'a mut S,
    room: u32,
    steps: u32,
}

impl<S> Slice<'_, S> {
    pub(crate) fn has_room(&self) -> bool {
        self.room != 0
    }

    /// Counts a step. Returns `false` if the slice has none left.
    #[inline]
    pub(crate) fn step(&mut self) -> bool {
        let left = self.steps.checked_sub(1);
        left.inspect(|&left| self.steps = left).is_some()
    }

    /// Hands a completion back to the consumer. The slice must have room.
    #[inline(always)]
    pub(crate) fn push<F: Fifo>(&mut self, id: F::Id<'_>, completion: Completion)
    where
        S: Sink<F>,
    {
        self.room = self.room.wrapping_sub(1);
        self.sink.push(id, completion);
    }
}

/// Why a poll has left a QP.
enum Left {
    /// The ring is empty.
    Empty,
    /// The slice has no room or no step left.
    Paused,
    /// The next CQE is not this QP's.
    Other,
    /// The QP has had an error CQE.
    Failed,
}

impl<H: Host> Cq<H> {
    /// Moves work completions to `sink`, until it is full or none is left.
    #[inline]
    pub fn poll(&self, sink: &mut impl Sink<H::Fifo>) {
        if self.has_completions() || self.arm_after_poll.load() != 0 {
            self.poll_locked(sink);
        }
    }

    /// Like [`Self::poll`], for a caller that has checked [`Self::has_completions`].
    #[inline]
    pub fn poll_locked(&self, sink: &mut impl Sink<H::Fifo>) {
        if self.poll_slice(sink) {
            self.poll_more_slices(sink);
        }
    }

    /// Goes on with a long poll. It ends after one lap of the ring, because a faulty device could
    /// keep the ring full of CQEs that complete nothing.
    #[cold]
    fn poll_more_slices(&self, sink: &mut impl Sink<H::Fifo>) {
        let first = self.consumed();
        while self.poll_slice(sink)
            && self.consumed().wrapping_sub(first) < self.ring.size() / CQE_SIZE
        {}
    }

    /// Returns whether the poll needs another slice.
    #[inline(always)]
    fn poll_slice(&self, sink: &mut impl Sink<H::Fifo>) -> bool {
        self.change(
            #[inline(always)]
            |state| {
                let mut slice = Slice {
                    room: sink.room().min(SLICE_COMPLETIONS),
                    steps: SLICE_STEPS,
                    sink,
                };
                let is_done = self.drain(state, &mut slice) || sink.room() == 0;
                if self.arm_after_poll.load() != 0 {
                    self.arm_after_poll.store(0);
                    // The interrupt of a CQE that this arm skips may have found nobody waiting.
                    if self.request_event(state) {
                        self.timer.start(0);
                    }
                }
                !is_done
            },
        )
    }

    /// Returns whether it has taken all that the ring and the flush list have.
    #[inline(always)]
    fn drain(&self, state: &mut CqState<H>, slice: &mut Slice<'_, impl Sink<H::Fifo>>) -> bool {
        while slice.has_room() {
            if state.flush_list.has_work() && !state.flush_list.flush(&state.ring, slice) {
                break;
            }
            let left = match state.ring.peek() {
                Ok(cqe) => self.poll_qp(state, cqe, slice),
                Err(NoCqe::Empty) => Left::Empty,
                Err(NoCqe::Overrun) => self.recover_from_overrun(state),
            };
            match left {
                Left::Empty if !state.flush_list.has_work() => return true,
                Left::Paused => break,
                _ if !slice.step() => break,
                _ => {}
            }
        }
        false
    }

    /// Takes `first` and the CQEs after it, for as long as they belong to one QP.
    #[inline(always)]
    fn poll_qp(
        &self,
        state: &mut CqState<H>,
        first: Cqe,
        slice: &mut Slice<'_, impl Sink<H::Fifo>>,
    ) -> Left {
        let ring = &mut state.ring;
        let Some(Route { qp, sides }) = state.routes.get(first.group().key()) else {
            ring.advance();
            return Left::Other;
        };
        let left = qp.queues.with_nested(
            #[inline(always)]
            |queues| {
                let mut cqe = first;
                loop {
                    match queues.complete(&cqe, sides, slice) {
                        // The CQE stays in the ring, and the next slice reads it again.
                        Used::Partly => return Left::Paused,
                        Used::Fully => ring.advance(),
                        Used::ForError => return Left::Failed,
                    }
                    if !slice.has_room() {
                        return Left::Paused;
                    }
                    cqe = match ring.peek() {
                        Err(NoCqe::Empty) => return Left::Empty,
                        Ok(next) if queues.groups.contains(&next.group()) && slice.step() => next,
                        _ => return Left::Other,
                    };
                }
            },
        );
        if let Left::Failed = left {
            ring.advance();
            if state.flush_list.schedule(qp, ring) {
                self.timer.start_for_flush(ring.is_answered());
            }
            qp.owner.handle_failure();
        }
        left
    }

    /// Fails each QP of an overrun CQ, because any of them may have lost a CQE.
    ///
    /// The CQ itself goes on to serve new QPs. ib_core keeps a pooled CQ for as long as the device.
    #[cold]
    fn recover_from_overrun(&self, state: &mut CqState<H>) -> Left {
        state.ring.skip_to_producer();
        state.routes.for_each(|route| route.qp.report_fault());
        state.is_error_pending = true;
        self.timer.start(0);
        Left::Other
    }
}
