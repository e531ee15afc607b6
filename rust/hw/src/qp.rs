// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: from a work request to a WQE, and from a CQE back to the work request.

pub mod classic;
pub mod connected;
pub mod datagram;
pub mod extended;
pub mod format;
mod management;
pub mod receive;
pub mod request;
mod restart;
mod shadow;
mod state;

pub use shadow::ShadowWqe;

use crate::{
    cq::{
        entry::{cqe_type, Cqe},
        poll::Slice,
        Cq,
    },
    host::{Host, Lock, NewId, Sink},
    id::QueueGroup,
    ring::Register,
    wqe::{Sge, Sges},
};
use connected::ConnectedQueue;
use datagram::DatagramQueue;
use receive::ReceiveQueue;
use request::{Opcode, Operation, PostError, SendRequest, Transfer};
use restart::Restart;
use shadow::ShadowQueue;
use state::{Fault, State};

/// A set of a QP's work queues, such as those that complete on a given CQ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sides {
    send: bool,
    receive: bool,
}

impl Sides {
    pub(crate) const NEITHER: Self = Self::new(false, false);
    pub(crate) const BOTH: Self = Self::new(true, true);

    const fn new(send: bool, receive: bool) -> Self {
        Self { send, receive }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self::new(self.send && other.send, self.receive && other.receive)
    }
}

/// The send side of a QP.
pub enum SendQueue<H: Host> {
    /// That of a datagram QP.
    Datagram(DatagramQueue<H>),
    /// That of an RC or UC QP.
    Connected(ConnectedQueue<H>),
}

impl<H: Host> SendQueue<H> {
    fn shadow(&mut self) -> &mut ShadowQueue<H::Fifo> {
        match self {
            Self::Datagram(queue) => &mut queue.shadow,
            Self::Connected(queue) => &mut queue.shadow,
        }
    }
}

/// How far a CQE was processed.
pub(crate) enum Used {
    /// The CQE completes more requests than the slice had room for.
    Partly,
    Fully,
    /// The CQE reported that the QP has stopped.
    ForError,
}

/// All work queues of a [`Qp`]. Its lock protects them.
pub struct WorkQueues<H: Host> {
    state: State,
    /// The sides whose buffers the device is known to have let go of.
    stopped: Sides,
    fault: Fault,
    /// Only a QP that outlives its firmware QP has this.
    restart: Option<Restart>,
    signal_all: bool,
    pub(crate) groups: [QueueGroup; 2],
    doorbells: H::Doorbells,
    send: SendQueue<H>,
    receive: ReceiveQueue<H>,
}

impl<H: Host> WorkQueues<H> {
    /// Creates the queues of a QP in the RESET state.
    pub fn new(
        doorbells: H::Doorbells,
        send: SendQueue<H>,
        receive: ReceiveQueue<H>,
        signal_all: bool,
    ) -> Self {
        let send_id = match &send {
            SendQueue::Datagram(queue) => queue.ring.id,
            SendQueue::Connected(queue) => queue.ring.id,
        };
        Self {
            state: State::Reset,
            stopped: Sides::NEITHER,
            fault: Fault::default(),
            restart: None,
            signal_all,
            groups: QueueGroup::of_qp(send_id, receive.wqes.ring.id),
            doorbells,
            send,
            receive,
        }
    }

    /// Posts one send of a list.
    #[inline(always)]
    pub fn post_send<'r>(
        &'r mut self,
        id: NewId<'r, H>,
        request: impl SendRequest,
    ) -> Result<(), PostError> {
        let flags = || request.flags().or_signalled(self.signal_all);
        let doorbells = &self.doorbells;
        match (&mut self.send, self.state) {
            (SendQueue::Connected(queue), State::Sending) => match request.operation()? {
                // Storage sends these three for each I/O. Each arm gets its own copy of `post`, in
                // which most of the WQE is constant.
                Operation::Transfer(it @ Transfer::Send) => {
                    queue.post(doorbells, id, flags(), it, request.sges()?)
                }
                Operation::Transfer(it @ Transfer::SendWithInvalidate(_)) => {
                    queue.post(doorbells, id, flags(), it, request.sges()?)
                }
                Operation::Transfer(it @ Transfer::Write(_)) => {
                    queue.post(doorbells, id, flags(), it, request.sges()?)
                }
                Operation::Transfer(it) => queue.post(doorbells, id, flags(), it, request.sges()?),
                Operation::Manage(it) => queue.manage(id, flags(), it),
            },
            (SendQueue::Datagram(queue), State::Sending | State::Paused) => {
                queue.post(id, flags(), request.destination()?, request.sges()?)
            }
            // The opcode of a failed completion is undefined. It is not checked either, because
            // `ib_drain_sq` posts an RDMA WRITE even to a datagram QP.
            (send, State::Failed) => send.shadow().post_flushed(id, Opcode::Send),
            (_, State::Down) => Err(PostError::Down),
            _ => Err(PostError::Invalid),
        }
    }

    /// Checks a send of a connected QP as [`Self::post_send`] would, but not the QP's state or room.
    pub fn check_send(&self, transfer: Transfer, sges: impl Sges) -> Result<(), PostError> {
        match &self.send {
            SendQueue::Connected(queue) => queue.check(transfer, sges).map(drop),
            SendQueue::Datagram(_) => Err(PostError::Invalid),
        }
    }

    /// Returns how many sends have not been retired.
    pub fn outstanding_sends(&mut self) -> u32 {
        let (head, tail) = self.send.shadow().positions();
        head.wrapping_sub(tail)
    }

    /// Posts one receive of a list.
    ///
    /// `spare` becomes its last SGE. It takes the excess of a message, which the completion omits.
    #[inline(always)]
    pub fn post_receive<'r>(
        &'r mut self,
        id: NewId<'r, H>,
        sges: impl Sges,
        spare: Option<Sge>,
    ) -> Result<(), PostError> {
        match self.state {
            State::Reset | State::Closing => Err(PostError::Invalid),
            State::Failed => self.receive.shadow.post_flushed(id, Opcode::Receive),
            _ => self.receive.post(&self.doorbells, id, sges, spare),
        }
    }

    #[inline(always)]
    fn ring_send_doorbells(&mut self) {
        match &mut self.send {
            SendQueue::Datagram(it) => {
                _ = it.ring.ring_doorbell(&self.doorbells, Register::Send, 0)
            }
            SendQueue::Connected(queue) => queue.ring_doorbell(&self.doorbells),
        }
    }

    /// Follows a CQE that stays unread while its CQ is armed for the next one.
    ///
    /// An RC QP gets no further send CQE before its next PSN doorbell. So that cannot wait for a poll.
    pub(crate) fn arm_past(&mut self, cqe: &Cqe) {
        if let (SendQueue::Connected(queue), cqe_type::ACKNOWLEDGED, State::Sending) =
            (&mut self.send, cqe.kind(), self.state)
        {
            queue.arm_early(cqe, &self.doorbells);
        }
    }

    /// Turns a CQE into work completions. `sides` complete on its CQ, and `slice` has room.
    ///
    /// A CQE that matches no outstanding request completes nothing.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        cqe: &Cqe,
        sides: &Sides,
        slice: &mut Slice<'_, impl Sink<H::Fifo>>,
    ) -> Used {
        match (&mut self.send, cqe.kind()) {
            (_, cqe_type::ERROR) => {
                self.record_error(cqe.words[0], cqe.words[1], cqe.trailer);
                return Used::ForError;
            }
            (SendQueue::Connected(queue), cqe_type::ACKNOWLEDGED | cqe_type::MEMORY_MANAGED) => {
                let is_sending = self.state == State::Sending;
                if sides.send && !queue.complete(cqe, is_sending, &self.doorbells, slice) {
                    return Used::Partly;
                }
            }
            (SendQueue::Connected(queue), cqe_type::DATAGRAM)
                if !queue.is_reliable() && cqe.is_from_send_queue() && sides.send =>
            {
                if !queue.complete_unreliable(cqe, slice) {
                    return Used::Partly;
                }
                if cqe.datagram_error().is_some() {
                    self.state = State::Failed;
                    return Used::ForError;
                }
            }
            (SendQueue::Connected(_), _) if sides.receive => {
                self.receive.complete_message(cqe, slice)
            }
            (SendQueue::Datagram(queue), kind) if cqe.is_from_send_queue() => {
                if sides.send && kind == cqe_type::DATAGRAM {
                    if !queue.complete(cqe, slice) {
                        return Used::Partly;
                    }
                    if cqe.datagram_error().is_some() && self.pause(cqe.datagram_error()) {
                        return Used::ForError;
                    }
                }
            }
            (SendQueue::Datagram(_), _) if sides.receive => {
                self.receive.complete_datagram(cqe, slice)
            }
            _ => {}
        }
        Used::Fully
    }
}

/// A queue pair.
pub struct Qp<H: Host> {
    pub(crate) queues: H::Lock<WorkQueues<H>>,
    send_cq: H::Shared<Cq<H>>,
    receive_cq: H::Shared<Cq<H>>,
    /// The host's own part.
    pub owner: H::Owner,
}

impl<H: Host> Qp<H> {
    /// Creates a QP on a send CQ and a receive CQ. It gets no CQE before [`Self::join_cqs`].
    pub fn new(
        queues: H::Lock<WorkQueues<H>>,
        [send_cq, receive_cq]: [H::Shared<Cq<H>>; 2],
        owner: H::Owner,
    ) -> Self {
        Self {
            queues,
            send_cq,
            receive_cq,
            owner,
        }
    }

    /// Lets `list` call [`WorkQueues::post_send`], and rings each doorbell once for all its sends.
    pub fn post_sends<R>(&self, list: impl FnOnce(&mut WorkQueues<H>) -> R) -> R {
        self.post(list, |queues| queues.ring_send_doorbells())
    }

    /// Lets `list` call [`WorkQueues::post_receive`], and rings the doorbell for all its receives.
    #[inline]
    pub fn post_receives<R>(&self, list: impl FnOnce(&mut WorkQueues<H>) -> R) -> R {
        self.post(list, |queues| {
            queues.receive.wqes.ring_doorbell(&queues.doorbells)
        })
    }

    #[inline]
    fn post<R>(
        &self,
        list: impl FnOnce(&mut WorkQueues<H>) -> R,
        ring: impl FnOnce(&mut WorkQueues<H>),
    ) -> R {
        let (result, state) = self.queues.with(|queues| {
            let result = list(queues);
            if matches!(queues.state, State::Receiving | State::Sending) {
                ring(queues);
            }
            (result, queues.state)
        });
        if state == State::Failed {
            self.schedule_flush();
        }
        result
    }
}
