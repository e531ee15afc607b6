// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queues: from a CQE to a work completion, and from an arm to an event.

mod arm;
pub(crate) mod entry;
mod flush;
pub mod moderation;
pub(crate) mod poll;
pub mod ring;
mod unread;
pub mod wakeup;

pub use arm::{Events, Notifier};
pub use flush::Member;

use crate::{
    host::{Host, Lock, SharedWord, Timer},
    qp::{Qp, Sides},
};
use flush::FlushList;
use moderation::Moderation;
use ring::{CompletionRing, Position};

/// A QP, and which of its work queues complete on a CQ.
pub struct Route<H: Host> {
    pub(crate) qp: H::Shared<Qp<H>>,
    pub(crate) sides: Sides,
}

/// The part of a [`Cq`] that its lock protects.
pub struct CqState<H: Host> {
    pub(crate) ring: CompletionRing<H::Memory, H::Doorbells>,
    /// The QPs, each under its send and its receive queue group.
    pub(crate) routes: H::Map<Route<H>>,
    pub(crate) flush_list: FlushList<H>,
    moderation: Moderation,
    /// How often the CQ has been armed.
    arms: u64,
    /// Whether moderation delays the arm doorbell. The timer runs meanwhile.
    is_arm_delayed: bool,
    /// Whether the consumer has yet to hear of an overrun.
    is_error_pending: bool,
}

impl<H: Host> CqState<H> {
    /// Creates the state of a CQ without QPs. A poll looks up each CQE in `routes`.
    pub fn new(
        ring: CompletionRing<H::Memory, H::Doorbells>,
        routes: H::Map<Route<H>>,
        members: H::Map<Member<H>>,
    ) -> Self {
        Self {
            ring,
            routes,
            flush_list: FlushList::new(members),
            moderation: Moderation::default(),
            arms: 0,
            is_arm_delayed: false,
            is_error_pending: false,
        }
    }

    /// Returns what tells whether a poll would find anything.
    fn summary(&self) -> u64 {
        self.ring.head.word(self.flush_list.has_work())
    }
}

/// A completion queue.
pub struct Cq<H: Host> {
    state: H::Lock<CqState<H>>,
    ring: H::Memory,
    /// A copy of [`CqState::summary`], so that an empty poll takes no lock.
    summary: H::Word,
    /// A copy of [`CqState::arms`], so that an interrupt takes no lock.
    arms: H::Word,
    /// Not zero if the consumer has been told to poll again. That poll arms the CQ.
    arm_after_poll: H::Word,
    timer: H::Timer,
}

impl<H: Host> Cq<H> {
    /// Creates a CQ that is not armed.
    pub fn new(state: H::Lock<CqState<H>>, timer: H::Timer) -> Self {
        let (ring, summary) = state.with(|state| (state.ring.memory.clone(), state.summary()));
        Self {
            state,
            ring,
            summary: H::Word::new(summary),
            arms: H::Word::new(0),
            arm_after_poll: H::Word::new(0),
            timer,
        }
    }

    /// Returns how many CQEs have been consumed, modulo 2^32.
    pub fn consumed(&self) -> u32 {
        self.state.with(|state| state.ring.consumed())
    }

    /// Returns whether a poll may find completions. It takes no lock.
    #[inline]
    pub fn has_completions(&self) -> bool {
        !Position::is_empty(self.summary.load(), &self.ring)
    }

    /// Calls `change` under the lock, and brings the summary up to date.
    #[inline(always)]
    pub(crate) fn change<R>(&self, change: impl FnOnce(&mut CqState<H>) -> R) -> R {
        self.state.with(
            #[inline(always)]
            |state| {
                let result = change(state);
                self.summary.store(state.summary());
                result
            },
        )
    }

    /// Makes a later poll flush `qp`. The device raises no event for that, so the timer does.
    pub(crate) fn schedule_flush(&self, qp: &Qp<H>) {
        self.change(|state| {
            if state.flush_list.schedule(qp, &state.ring) {
                self.timer.start_for_flush(state.ring.is_answered());
            }
        });
    }
}
