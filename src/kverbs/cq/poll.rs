// SPDX-License-Identifier: GPL-2.0

//! Polling a kernel CQ.
//!
//! Work completions come from the device's ring, and from the [flush list](crate::kverbs::flush).

use super::{notify::request, CqDatapath, CqState};
use crate::kverbs::wc::Slice;
use kernel::time::Delta;
use mana_hw::queues::Polled;
use rdma::{datapath::wc::Completions, sync::Once};

impl CqState {
    /// Takes CQEs for as long as they belong to one QP. `slice` must have room.
    #[inline(always)]
    fn poll_next_qp(&mut self, slice: &mut Slice<'_, '_>) -> Polled {
        let trailer = match self.ring.peek() {
            Ok(trailer) => trailer,
            Err(reason) => return reason.into(),
        };
        let Some((qp, sides)) = self.qps.get(trailer.group()) else {
            self.ring.advance();
            return Polled::OtherQp;
        };
        qp.poll(&mut self.ring, trailer, sides, slice)
    }

    /// Returns whether the CQEs that precede the flush list's current batch have been polled.
    fn may_flush(&mut self, is_new_batch: bool) -> bool {
        if is_new_batch {
            self.flush_after = self.ring.consumed().wrapping_add(self.ring.waiting());
        }
        let is_ahead = self.flush_after.wrapping_sub(self.ring.consumed()) as i32 > 0;
        !is_ahead || self.ring.peek().is_err()
    }
}

impl CqDatapath {
    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut Completions<'_>) {
        if !self.0.has_completions() && self.0.request.read_once() != request::AFTER_POLL {
            return;
        }
        if self.poll_slice(out, |_| true) {
            self.poll_more_slices(out);
        }
    }

    /// Goes on with a long poll, for at most one lap. Interrupts come on between two slices.
    ///
    /// A faulty device could keep the ring full of CQEs that complete nothing.
    #[cold]
    fn poll_more_slices(&self, out: &mut Completions<'_>) {
        let mut first = None;
        while self.poll_slice(out, |CqState { ring, .. }| {
            let first = *first.get_or_insert(ring.consumed());
            ring.consumed().wrapping_sub(first) < ring.entries()
        }) {}
    }

    /// Returns whether the poll needs another slice, and `may_go_on` allows it.
    #[inline(always)]
    fn poll_slice(
        &self,
        out: &mut Completions<'_>,
        may_go_on: impl FnOnce(&CqState) -> bool,
    ) -> bool {
        self.0.state.with(
            #[inline(always)]
            |state| {
                let is_unfinished = !self.drain(state, &mut Slice::new(out)) && out.room() != 0;
                if self.0.request.read_once() == request::AFTER_POLL {
                    self.request_event(state);
                }
                is_unfinished && may_go_on(state)
            },
        )
    }

    /// Returns whether it has taken all that the ring and the flush list have.
    ///
    /// Most polls find the CQEs of one QP and nothing else. Outside the loop over QPs, that work
    /// keeps its values in registers.
    #[inline(always)]
    fn drain(&self, state: &mut CqState, slice: &mut Slice<'_, '_>) -> bool {
        if slice.has_room() && !self.0.flush_list.has_work() {
            match state.poll_next_qp(slice) {
                Polled::Empty => return true,
                Polled::Paused => return false,
                _ => {}
            }
        }
        slice.lend(|slice| self.drain_rest(state, slice))
    }

    #[inline(never)]
    fn drain_rest(&self, state: &mut CqState, slice: &mut Slice<'_, '_>) -> bool {
        while slice.has_room() {
            if self.0.flush_list.has_work() && !self.flush(state, slice) {
                break;
            }
            match state.poll_next_qp(slice) {
                Polled::Overrun => self.recover_from_overrun(state),
                Polled::Empty if !self.0.flush_list.has_work() => return true,
                Polled::Paused => break,
                _ => {}
            }
            if !slice.step() {
                break;
            }
        }
        false
    }

    /// Flushes the QPs whose earlier CQEs have all been polled. Returns whether `slice` has room left.
    #[cold]
    fn flush(&self, state: &mut CqState, slice: &mut Slice<'_, '_>) -> bool {
        while let Some((qp, sides)) = self.0.flush_list.next(|is_new| state.may_flush(is_new)) {
            if !(qp.flush(self, sides, slice) && slice.has_room() && slice.step()) {
                return false;
            }
        }
        true
    }

    /// Fails each QP of an overrun CQ, because any of them may have lost a CQE.
    ///
    /// The CQ itself goes on to serve new QPs. ib_core keeps a pooled CQ for as long as the device.
    #[cold]
    fn recover_from_overrun(&self, state: &mut CqState) {
        state.ring.skip_to_producer();
        state.qps.for_each(|(qp, _)| qp.report_fault());
        state.is_error_pending = true;
        self.0.start(Delta::ZERO);
    }
}
