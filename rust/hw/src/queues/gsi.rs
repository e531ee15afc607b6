// SPDX-License-Identifier: GPL-2.0

//! The work queues of a GSI QP, which outlive a failed firmware QP.
//!
//! ib_mad never posts its receives again after an error. So an error only pauses the queues, and
//! the outstanding work requests move to the rings of a new firmware QP.

use super::{
    datagram::DatagramQueue, Host, NewId, PostError, SendQueue, ShadowQueue, Sink, State, Used,
    WorkQueues,
};
use crate::{
    cqe::Cqe,
    id::{Psn, QueueGroup, MASK_24},
    ring::{WorkRing, POSITION_MASK},
    status::VendorError,
    wqe::{Sge, Sges},
};

/// Copies the outstanding WQEs from `ring` to the start of `new`, and swaps the two rings.
fn move_requests<H: Host>(
    shadow: &mut ShadowQueue<H::Fifo>,
    ring: &mut WorkRing<H::Memory>,
    new: &mut WorkRing<H::Memory>,
) {
    let mut first = None;
    shadow.change_each(|request| {
        let position = request.mark as u32;
        let from = *first.get_or_insert(position);
        request.mark = (position.wrapping_sub(from) & POSITION_MASK).into();
        true
    });
    ring.move_to(new, first.unwrap_or(ring.head));
}

impl<H: Host> WorkQueues<H> {
    fn gsi_queue(&mut self) -> Option<&mut DatagramQueue<H>> {
        match &mut self.send {
            SendQueue::Datagram(queue) if queue.is_gsi => Some(queue),
            _ => None,
        }
    }

    /// Posts a receive that ends in `overflow`, which takes the excess of an oversized datagram.
    ///
    /// Such a datagram would otherwise stop the firmware QP. Its completion has the length of `sges`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::post_receive`], where `overflow` counts as one SGE.
    pub fn post_receive_with_overflow<'r>(
        &'r mut self,
        id: NewId<'r, H>,
        mut sges: impl Sges,
        overflow: Sge,
    ) -> Result<(), PostError> {
        let length = sges
            .clone()
            .fold(0, |sum, sge| sge.length.wrapping_add(sum));
        let all = (0..sges.len() + 1).map(move |_| sges.next().unwrap_or(overflow));
        self.post_receive_of(id, all, length)
    }

    /// Records that the firmware QP behind a GSI QP has failed, and pauses a QP that is ready to
    /// send. Returns whether the QP is paused now.
    pub fn pause(&mut self, cause: Option<VendorError>) -> bool {
        if (self.state == State::Sending || self.is_paused()) && self.gsi_queue().is_some() {
            self.state = State::Paused(self.pause_cause().or(cause));
            self.needs_new_qp = true;
        }
        self.is_paused()
    }

    /// Returns whether the QP waits for a new firmware QP. The caller then rings no doorbell.
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused(_))
    }

    /// Returns the vendor error that paused the QP, if the device gave one.
    pub fn pause_cause(&self) -> Option<VendorError> {
        match self.state {
            State::Paused(cause) => cause,
            _ => None,
        }
    }

    /// Pauses a GSI QP after an error CQE, and fails the send that caused it. Returns whether the
    /// QP is paused.
    pub(super) fn record_gsi_error(&mut self, error: VendorError, is_send: bool) -> bool {
        let is_paused = self.pause(Some(error));
        if let Some(queue) = self.gsi_queue().filter(|_| is_paused && is_send) {
            queue.shadow.change_each(|oldest| {
                oldest.drop_with(error);
                false
            });
        }
        is_paused
    }

    /// Retires the send that `cqe` names and all earlier ones, starting with the dropped sends.
    #[inline(always)]
    pub(super) fn complete_gsi_send(&mut self, cqe: Cqe, sink: &mut impl Sink<H::Fifo>) -> Used {
        if let Some(queue) = self.gsi_queue() {
            if !(queue.shadow.retire_dropped(sink) && queue.complete(&cqe, sink)) {
                return Used::Partly;
            }
        }
        match cqe.datagram_error() {
            Some(error) if self.pause(Some(error)) => Used::ForError,
            _ => Used::Fully,
        }
    }

    /// Marks the outstanding sends of a paused QP as failed. [`Self::flush`] completes them.
    pub fn drop_sends(&mut self) {
        let is_paused = self.is_paused();
        if let Some(queue) = self.gsi_queue().filter(|_| is_paused) {
            queue.shadow.change_each(|request| {
                request.drop_with(VendorError::DROPPED);
                true
            });
        }
    }

    /// Moves a paused QP to the empty rings of a new firmware QP. The argument gets the old rings.
    /// Returns the PSN of the first datagram in the new send queue.
    pub fn move_to(&mut self, [send, receive]: &mut [WorkRing<H::Memory>; 2]) -> Psn {
        self.needs_new_qp = false;
        self.groups = QueueGroup::of_qp(send.id, receive.id);
        move_requests::<H>(&mut self.receive.shadow, &mut self.receive.ring, receive);
        self.gsi_queue().map_or(Psn(0), |queue| {
            move_requests::<H>(&mut queue.shadow, &mut queue.ring, send);
            let moved = queue
                .shadow
                .iter()
                .filter(|(_, it)| it.is_in_ring())
                .count();
            Psn(queue.psn.wrapping_sub(moved as u32) & MASK_24)
        })
    }

    /// Ends a pause, and rings the doorbells for all outstanding work requests.
    ///
    /// Returns `false`, and stays paused, if the new firmware QP has failed since [`Self::move_to`].
    pub fn resume(&mut self) -> bool {
        let may_resume = self.is_paused() && !self.needs_new_qp;
        if may_resume {
            self.state = State::Sending;
            self.ring_receive_doorbell();
            self.ring_send_doorbells();
        }
        may_resume
    }
}
