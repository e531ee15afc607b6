// SPDX-License-Identifier: GPL-2.0

//! The work queues of a kernel QP. They turn work requests into WQEs, and CQEs into completions.

pub mod connected;
pub mod datagram;
mod gsi;
mod receive;
mod shadow;

pub use receive::ReceiveQueue;
pub use shadow::{Fifo, ShadowQueue, ShadowWqe};

use crate::{
    completion::{CompletionRing, NoCqe},
    cqe::{cqe_type, Cqe, ErrorCqe, Origin, Trailer},
    cursor::Cursor,
    id::{Psn, QueueGroup},
    ring::{Doorbells, Memory},
    status::VendorError,
    wqe::{oob, Sges},
};
use connected::ConnectedQueue;
use datagram::DatagramQueue;

/// The types that the kernel, or a host test, provides to the work queues.
pub trait Host {
    /// The memory of a ring.
    type Memory: Memory;
    /// The doorbell page that the queues were created with.
    type Doorbells: Doorbells;
    /// The storage of a [`ShadowQueue`].
    type Fifo: Fifo;
}

/// The id of a work request that is being posted to the queues of `H`.
pub type NewId<'a, H> = <<H as Host>::Fifo as Fifo>::NewId<'a>;

/// The reason why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The queue is full.
    Full,
    /// The request is invalid, or the QP's state allows no requests.
    Invalid,
}

/// The opcode of a work completion, with the values of `enum ib_wc_opcode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are those of the verbs")]
pub enum Opcode {
    #[default]
    Send = 0,
    Write = 1,
    Read = 2,
    LocalInvalidate = 6,
    FastReg = 10,
    Receive = 128,
    ReceiveWrite = 129,
}

/// The flags of a send.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// `IB_SEND_FENCE`
    pub fence: bool,
    /// `IB_SEND_SIGNALED`
    pub signalled: bool,
    /// `IB_SEND_SOLICITED`
    pub solicited: bool,
}

impl SendFlags {
    #[inline(always)]
    fn oob(self) -> u32 {
        (u32::from(self.signalled) * oob::SIGNALLED) | (u32::from(self.solicited) * oob::SOLICITED)
    }
}

/// The `ex` field of a work completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// The message had neither.
    None,
    /// Immediate data, in host byte order.
    Immediate(u32),
    /// The R_Key that the sender invalidated.
    Invalidated(u32),
}

/// A work completion, without its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The opcode.
    pub opcode: Opcode,
    /// The vendor error of a failed request.
    pub error: Option<VendorError>,
    /// The length of the message.
    pub length: u32,
    /// The immediate data or invalidated key of a received message.
    pub extra: Extra,
    /// The QP that sent a received datagram.
    pub source: Option<u32>,
}

/// The destination of work completions: in the kernel, the consumer's array.
pub trait Sink<F: Fifo> {
    /// Returns whether one more completion fits.
    fn has_room(&self) -> bool;

    /// Counts work that need not end in a completion: a CQE, or an unsignalled request. Returns
    /// `false` if the poll must pause instead, as it does for lack of room.
    fn step(&mut self) -> bool;

    /// Adds a completion. The caller has checked that it fits.
    fn push(&mut self, id: F::Id<'_>, completion: Completion);
}

/// A set of a QP's work queues, such as those that complete on a given CQ.
#[derive(Clone, Copy, Debug)]
pub struct Sides {
    /// The send side.
    pub send: bool,
    /// The receive queue.
    pub receive: bool,
}

impl Sides {
    const NEITHER: Self = Self {
        send: false,
        receive: false,
    };
}

/// The send side of a QP.
pub enum SendQueue<H: Host> {
    /// That of a UD or GSI QP.
    Datagram(DatagramQueue<H>),
    /// That of an RC QP.
    Connected(ConnectedQueue<H>),
}

/// The destination of sends in a QP's current state.
pub enum Sender<'a, H: Host> {
    /// The send queue of a UD or GSI QP.
    Datagram(&'a mut DatagramQueue<H>),
    /// The send side of an RC QP.
    Connected(&'a mut ConnectedQueue<H>),
    /// The shadow queue of a failed QP. See [`ShadowQueue::post_flushed`].
    Flushing(&'a mut ShadowQueue<H::Fifo>),
    /// None: the QP is not ready to send.
    Closed,
}

/// An explicit tag is cheaper for each post to test than a niche.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum State {
    Receiving,
    Sending,
    /// A GSI QP waits for a new firmware QP. It takes requests, and rings no doorbell.
    Paused(Option<VendorError>),
    Reset,
    /// A move to RESET is under way, or firmware has refused it.
    Closing,
    /// The QP is in the error state. The driver flushes the sides that the device has stopped.
    Failed,
}

/// Why [`WorkQueues::poll`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    /// The ring has no more CQEs.
    Empty,
    /// The ring has overrun.
    Overrun,
    /// The next CQE is another QP's.
    OtherQp,
    /// The sink has no room or no step left.
    Paused,
    /// It has consumed an error CQE. A GSI QP is then paused, and any other QP has failed. The
    /// side that the CQE names needs [`WorkQueues::flush`].
    Error,
}

impl From<NoCqe> for Polled {
    #[inline(always)]
    fn from(reason: NoCqe) -> Self {
        match reason {
            NoCqe::Empty => Self::Empty,
            NoCqe::Overrun => Self::Overrun,
        }
    }
}

/// How far a CQE was processed.
enum Used {
    /// The CQE completes more requests than the sink had room for.
    Partly,
    Fully,
    /// The CQE is consumed, and reported that the QP has stopped.
    ForError,
}

impl Used {
    #[inline(always)]
    fn given_room(had_room: bool) -> Self {
        if had_room {
            Self::Fully
        } else {
            Self::Partly
        }
    }
}

/// The producer and consumer indices of both sides, modulo 2^32.
#[derive(Clone, Copy, Debug)]
pub struct Positions {
    /// The numbers of sends that were posted, and that were retired.
    pub send: (u32, u32),
    /// The numbers of receives that were posted, and that were retired.
    pub receive: (u32, u32),
}

/// All work queues of one QP.
pub struct WorkQueues<H: Host> {
    state: State,
    /// The sides whose buffers the device is known to have let go of.
    stopped: Sides,
    /// Whether the firmware QP of a paused GSI QP's current rings has failed.
    needs_new_qp: bool,
    groups: [QueueGroup; 2],
    doorbells: H::Doorbells,
    send: SendQueue<H>,
    receive: ReceiveQueue<H>,
}

impl<H: Host> WorkQueues<H> {
    /// Creates the queues of a QP in the RESET state.
    pub fn new(doorbells: H::Doorbells, send: SendQueue<H>, receive: ReceiveQueue<H>) -> Self {
        let send_id = match &send {
            SendQueue::Datagram(queue) => queue.ring.id,
            SendQueue::Connected(queue) => queue.ring.id,
        };
        Self {
            state: State::Reset,
            stopped: Sides::NEITHER,
            needs_new_qp: false,
            groups: QueueGroup::of_qp(send_id, receive.ring.id),
            doorbells,
            send,
            receive,
        }
    }

    /// Returns the queue groups that the QP's CQEs name.
    pub fn groups(&self) -> [QueueGroup; 2] {
        self.groups
    }

    /// Returns the indices of the shadow queues.
    pub fn positions(&self) -> Positions {
        Positions {
            send: match &self.send {
                SendQueue::Datagram(queue) => queue.shadow.positions(),
                SendQueue::Connected(queue) => queue.shadow.positions(),
            },
            receive: self.receive.shadow.positions(),
        }
    }

    /// Drops all work requests. The device must have reset the QP.
    pub fn reset(&mut self) {
        self.state = State::Reset;
        self.stopped = Sides::NEITHER;
        self.receive.reset();
        match &mut self.send {
            SendQueue::Datagram(queue) => queue.reset(),
            SendQueue::Connected(queue) => queue.reset(),
        }
    }

    /// Refuses all further posts, so that no doorbell follows a move to RESET.
    pub fn close(&mut self) {
        if !matches!(self.state, State::Reset | State::Failed) {
            self.state = State::Closing;
        }
    }

    /// Returns whether the QP is in RESET, and so has no work requests.
    pub fn is_reset(&self) -> bool {
        self.state == State::Reset
    }

    /// Allows receives to be posted.
    pub fn start_receiving(&mut self) {
        if self.state == State::Reset {
            self.state = State::Receiving;
        }
    }

    /// Allows sends to be posted. `mtu` is in bytes, and is a power of two.
    pub fn start_sending(&mut self, psn: Psn, mtu: u32) {
        if self.state == State::Receiving {
            self.state = State::Sending;
            match &mut self.send {
                SendQueue::Datagram(queue) => queue.start(psn, mtu),
                SendQueue::Connected(queue) => queue.start(&self.doorbells, psn, mtu),
            }
        }
    }

    /// Sets the Q_Key of a datagram QP.
    pub fn set_qkey(&mut self, qkey: u32) {
        if let SendQueue::Datagram(queue) = &mut self.send {
            queue.qkey = qkey;
        }
    }

    /// Records that the device has stopped the whole QP. [`Self::flush`] then completes all requests.
    pub fn fail(&mut self) {
        self.state = State::Failed;
        (self.stopped.send, self.stopped.receive) = (true, true);
    }

    /// Returns whether the QP is in the error state.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.state == State::Failed
    }

    /// Returns whether the device is known to have stopped both sides.
    pub fn has_stopped(&self) -> bool {
        self.stopped.send && self.stopped.receive
    }

    /// Returns where to post sends. [`Self::ring_send_doorbells`] must follow the last one.
    #[inline(always)]
    pub fn sender(&mut self) -> Sender<'_, H> {
        match &mut self.send {
            SendQueue::Connected(queue) => match self.state {
                State::Sending => Sender::Connected(queue),
                State::Failed => Sender::Flushing(&mut queue.shadow),
                _ => Sender::Closed,
            },
            SendQueue::Datagram(queue) => match self.state {
                State::Sending | State::Paused(_) => Sender::Datagram(queue),
                State::Failed => Sender::Flushing(&mut queue.shadow),
                _ => Sender::Closed,
            },
        }
    }

    /// Rings the doorbell of each send ring that has new WQEs.
    #[inline(always)]
    pub fn ring_send_doorbells(&mut self) {
        match &mut self.send {
            SendQueue::Datagram(queue) => queue.ring_doorbell(&self.doorbells),
            SendQueue::Connected(queue) => queue.ring_doorbell(&self.doorbells),
        }
    }

    /// Posts a receive. [`Self::ring_receive_doorbell`] must follow the last one.
    ///
    /// # Errors
    ///
    /// [`PostError::Invalid`] for too many SGEs or a QP in RESET, and [`PostError::Full`].
    #[inline(always)]
    pub fn post_receive<'r>(
        &'r mut self,
        id: NewId<'r, H>,
        sges: impl Sges,
    ) -> Result<(), PostError> {
        self.post_receive_of(id, sges, u32::MAX)
    }

    /// Posts a receive whose completion reports at most `max_length` bytes.
    #[inline(always)]
    fn post_receive_of<'r>(
        &'r mut self,
        id: NewId<'r, H>,
        sges: impl Sges,
        max_length: u32,
    ) -> Result<(), PostError> {
        if matches!(
            self.state,
            State::Receiving | State::Sending | State::Paused(_)
        ) {
            self.receive.post(&self.doorbells, id, sges, max_length)
        } else if self.has_failed() {
            self.receive.shadow.post_flushed(id, Opcode::Receive)
        } else {
            Err(PostError::Invalid)
        }
    }

    /// Rings the receive queue's doorbell, if it has new WQEs.
    #[inline(always)]
    pub fn ring_receive_doorbell(&mut self) {
        self.receive.ring_doorbell(&self.doorbells);
    }

    /// Turns CQEs into work completions, starting with `first`, the next CQE of `ring`.
    ///
    /// `sink` must have room. A CQE that matches no outstanding request is dropped.
    #[inline(always)]
    pub fn poll(
        &mut self,
        ring: &mut CompletionRing<impl Cursor, impl Doorbells>,
        first: Trailer,
        sides: &Sides,
        sink: &mut impl Sink<H::Fifo>,
    ) -> Polled {
        let mut trailer = first;
        loop {
            // A CQE can complete more requests than there is room for. It then stays in the
            // ring, and the next poll reads it again.
            match self.complete(&ring.read(trailer), sides, sink) {
                Used::Partly => return Polled::Paused,
                Used::Fully => ring.advance(),
                Used::ForError => {
                    ring.advance();
                    return Polled::Error;
                }
            }
            if !sink.has_room() {
                return Polled::Paused;
            }
            match ring.peek() {
                Err(reason) => return reason.into(),
                Ok(_) if !sink.step() => return Polled::Paused,
                Ok(next) if self.groups.contains(&next.group()) => trailer = next,
                Ok(_) => return Polled::OtherQp,
            }
        }
    }

    #[inline(always)]
    fn complete(&mut self, cqe: &Cqe, sides: &Sides, sink: &mut impl Sink<H::Fifo>) -> Used {
        if cqe.kind() == cqe_type::ERROR {
            self.record_error(cqe.as_error());
            return Used::ForError;
        }
        match &mut self.send {
            SendQueue::Datagram(queue) if cqe.is_from_send_queue() => {
                if sides.send && cqe.kind() == cqe_type::DATAGRAM {
                    if queue.is_gsi {
                        return self.complete_gsi_send(*cqe, sink);
                    }
                    return Used::given_room(queue.complete(cqe, sink));
                }
            }
            SendQueue::Datagram(_) if sides.receive => self.receive.complete_datagram(cqe, sink),
            SendQueue::Connected(queue) if sides.send && cqe.kind() == cqe_type::ACKNOWLEDGED => {
                if let Some(psn) = cqe.acknowledged() {
                    queue.acknowledge(psn);
                }
                if !queue.retire(sink) {
                    return Used::Partly;
                }
                if self.state == State::Sending {
                    queue.rearm(&self.doorbells);
                }
            }
            SendQueue::Connected(queue) if sides.send && cqe.kind() == cqe_type::MEMORY_MANAGED => {
                queue.confirm_managed(cqe.number());
                return Used::given_room(queue.retire(sink));
            }
            SendQueue::Connected(_) if sides.receive => self.receive.complete_message(cqe, sink),
            _ => {}
        }
        Used::Fully
    }

    #[cold]
    fn record_error(&mut self, cqe: ErrorCqe) {
        let error = cqe.error;
        if self.record_gsi_error(error, cqe.is_from_send_queue) {
            return;
        }
        self.state = State::Failed;
        match (&mut self.send, cqe.origin) {
            (SendQueue::Datagram(queue), _) if cqe.is_from_send_queue => {
                queue.shadow.blame_oldest(error);
            }
            (SendQueue::Connected(queue), Origin::Requester) => {
                queue.blame_packet(Psn(cqe.number), error);
            }
            (SendQueue::Connected(queue), Origin::MemoryManagement) => {
                queue.blame_managed(cqe.number, error);
            }
            _ => {
                self.receive.shadow.blame_oldest(error);
                self.stopped.receive = true;
                return;
            }
        }
        self.stopped.send = true;
    }

    /// Flushes `sides` of a failed QP, or completes the dropped sends of a GSI QP. Returns whether
    /// nothing is left that may be flushed.
    ///
    /// An error CQE vouches only for the side that it names. The other waits for [`Self::fail`].
    ///
    /// The CQ must hold no CQEs from before the failure. Their requests would be flushed too.
    pub fn flush(&mut self, sides: Sides, sink: &mut impl Sink<H::Fifo>) -> bool {
        if !self.has_failed() {
            return match &mut self.send {
                SendQueue::Datagram(queue) if sides.send => queue.shadow.retire_dropped(sink),
                _ => true,
            };
        }
        let sends_done = !(sides.send && self.stopped.send)
            || match &mut self.send {
                SendQueue::Datagram(queue) => queue.shadow.flush(sink),
                SendQueue::Connected(queue) => queue.flush(sink),
            };
        sends_done && (!(sides.receive && self.stopped.receive) || self.receive.shadow.flush(sink))
    }
}
