// SPDX-License-Identifier: GPL-2.0

//! Writing work completions, and the limit on what a poll does while it has interrupts off.

use super::{datapath::QpDatapath, shadow::WrFifo};
use mana_hw::{
    queues::{Completion, Extra, Opcode, Sink},
    status::{Status, VendorError},
};
use rdma::datapath::{
    outstanding::WrId,
    wc::{self, Completions},
};

/// The most work completions in one slice. ib_core polls for as many at a time.
const SLICE_COMPLETIONS: u32 = 16;

/// The most steps in one slice. A step is a CQE, an unsignalled request or a QP to flush.
const SLICE_STEPS: u32 = 32;

/// The part of a poll that runs under one hold of the CQ's lock.
pub(super) struct Slice<'a, 'b> {
    out: &'a mut Completions<'b>,
    /// The room in `out` that is left for later slices.
    reserved: u32,
    steps: u32,
}

impl<'a, 'b> Slice<'a, 'b> {
    #[inline(always)]
    pub(super) fn new(out: &'a mut Completions<'b>) -> Self {
        Self {
            reserved: out.room().saturating_sub(SLICE_COMPLETIONS),
            steps: SLICE_STEPS,
            out,
        }
    }

    /// Lets `work` use a copy of the slice. The slice itself can then stay in registers.
    #[inline(always)]
    pub(super) fn lend<R>(&mut self, work: impl FnOnce(&mut Slice<'_, 'b>) -> R) -> R {
        let mut copy = Slice {
            out: self.out,
            ..*self
        };
        let result = work(&mut copy);
        self.steps = copy.steps;
        result
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.out.room() > self.reserved
    }

    /// Counts a step. Returns `false` if the slice has none left.
    #[inline(always)]
    pub(super) fn step(&mut self) -> bool {
        let is_left = self.steps != 0;
        self.steps = self.steps.saturating_sub(1);
        is_left
    }
}

/// Writes a QP's work completions into the consumer's array.
pub(super) struct WcWriter<'s, 'a, 'b> {
    pub(super) qp: &'s QpDatapath,
    pub(super) slice: &'s mut Slice<'a, 'b>,
}

/// Traces a failed work request, and returns its `ib_wc_status`.
#[cold]
fn status(qp: &QpDatapath, error: VendorError) -> wc::Status {
    qp.gdma.trace_error(qp.number, error);
    match error.status() {
        Status::LocalLength => wc::Status::LocalLength,
        Status::LocalQpOperation => wc::Status::LocalQpOperation,
        Status::LocalProtection => wc::Status::LocalProtection,
        Status::Flushed => wc::Status::Flushed,
        Status::LocalAccess => wc::Status::LocalAccess,
        Status::RemoteInvalidRequest => wc::Status::RemoteInvalidRequest,
        Status::RemoteAccess => wc::Status::RemoteAccess,
        Status::RemoteOperation => wc::Status::RemoteOperation,
        Status::RetryExceeded => wc::Status::RetryExceeded,
        Status::RnrRetryExceeded => wc::Status::RnrRetryExceeded,
        Status::Fatal => wc::Status::Fatal,
        Status::General => wc::Status::General,
    }
}

impl Sink<WrFifo> for WcWriter<'_, '_, '_> {
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.slice.has_room()
    }

    #[inline(always)]
    fn step(&mut self) -> bool {
        self.slice.step()
    }

    #[inline(always)]
    fn push(&mut self, id: WrId<'_>, completion: Completion) {
        let opcode = match completion.opcode {
            Opcode::Send => wc::Opcode::Send,
            Opcode::Write => wc::Opcode::Write,
            Opcode::Read => wc::Opcode::Read,
            Opcode::LocalInvalidate => wc::Opcode::LocalInvalidate,
            Opcode::FastReg => wc::Opcode::FastReg,
            Opcode::Receive => wc::Opcode::Receive,
            Opcode::ReceiveWrite => wc::Opcode::ReceiveWrite,
        };
        let Some(mut wc) = self.slice.out.push(id, opcode, completion.length) else {
            return;
        };
        match completion.extra {
            Extra::None => {}
            Extra::Immediate(data) => wc.immediate(data),
            Extra::Invalidated(key) => wc.invalidated(key),
        }
        if let Some(source) = completion.source {
            wc.datagram(source);
        }
        if let Some(error) = completion.error {
            wc.fail(status(self.qp, error), error.0.into());
        }
    }
}
