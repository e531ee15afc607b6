// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Error CQEs that nobody polls.
//!
//! The flush of a QP starts with the poll of its error CQE. But a QP may have two CQs, and its
//! consumer may wait for only one. ib_srp polls its send CQ only when it sends again, and counts on
//! its flushed receives to learn that the target has gone. So the host looks for such CQEs.

use super::Cq;
use crate::{
    host::{Host, Map, SharedWord},
    qp::{Qp, Sides},
};

impl<H: Host> Qp<H> {
    /// Returns those of the QP's two CQs that give the consumer no event.
    fn unwatched_cqs(&self) -> impl Iterator<Item = &Cq<H>> {
        self.cqs()
            .filter(|(cq, sides)| *sides != Sides::BOTH && cq.arms.load() == 0)
            .map(|(cq, _)| cq)
    }

    /// Returns whether the host must call [`Self::find_unread_errors`] from time to time.
    pub fn can_fail_unnoticed(&self) -> bool {
        self.unwatched_cqs().next().is_some() && !self.has_failed()
    }

    /// Reports each QP that has an error CQE in an unwatched CQ of this QP to its owner.
    ///
    /// The CQE stays in the ring, so its request still completes with the device's status.
    pub fn find_unread_errors(&self) {
        for cq in self.unwatched_cqs() {
            cq.change(|state| {
                while let Some(cqe) = state.ring.next_unread_error() {
                    if let Some(route) = state.routes.get(cqe.group().key()) {
                        route.qp.report_unread_error(&cqe);
                    }
                }
            });
        }
    }
}
