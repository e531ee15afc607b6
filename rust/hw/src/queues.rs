// SPDX-License-Identifier: GPL-2.0

//! The work queues of a kernel QP: requests go in, and completions come out in posting order.

pub mod connected;
pub mod datagram;
mod gsi;
mod receive;
mod shadow;

pub use receive::ReceiveQueue;
pub use shadow::{Fifo, ShadowQueue, ShadowWqe};

use crate::{
    completion::{kind, CompletionRing, Cqe, Origin},
    id::{Psn, QueueGroup},
    ring::{Doorbells, Memory},
    status::VendorError,
    wqe::{oob, Sges},
};
use connected::ConnectedQueue;
use datagram::DatagramQueue;

/// What the queues need from their surroundings.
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

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The queue holds as many requests as it was made for.
    Full,
    /// The queue cannot take this request, or none in its present state.
    Invalid,
}

/// What a completed request did, numbered as in the verbs.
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

/// The options of a send.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Wait for earlier requests to finish.
    pub fence: bool,
    /// Complete even on success.
    pub signalled: bool,
    /// Ask the receiver for an event.
    pub solicited: bool,
}

impl SendFlags {
    #[inline(always)]
    fn oob(self) -> u32 {
        (u32::from(self.signalled) * oob::SIGNALLED) | (u32::from(self.solicited) * oob::SOLICITED)
    }
}

/// The word that came with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// There was none.
    None,
    /// Immediate data, in host order.
    Immediate(u32),
    /// The key that the sender invalidated.
    Invalidated(u32),
}

/// The outcome of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// What it did.
    pub opcode: Opcode,
    /// Why it failed, if it did.
    pub error: Option<VendorError>,
    /// The length of the message.
    pub length: u32,
    /// What came with a received message.
    pub extra: Extra,
    /// The QP that sent a received datagram.
    pub source: Option<u32>,
}

/// Takes completions.
pub trait Sink<F: Fifo> {
    /// Whether it takes one more.
    fn has_room(&self) -> bool;

    /// Takes one. There is room.
    fn push(&mut self, id: F::Id<'_>, completion: Completion);
}

/// Which of a QP's queues complete on a given CQ.
#[derive(Clone, Copy, Debug)]
pub struct Sides {
    /// The send queues do.
    pub send: bool,
    /// The receive queue does.
    pub receive: bool,
}

/// The send side of a QP.
pub enum SendQueue<H: Host> {
    /// Of a UD or GSI QP.
    Datagram(DatagramQueue<H>),
    /// Of an RC QP.
    Connected(ConnectedQueue<H>),
}

/// Where sends go in a QP's present state.
pub enum Sender<'a, H: Host> {
    /// To the device.
    Datagram(&'a mut DatagramQueue<H>),
    /// To the device.
    Connected(&'a mut ConnectedQueue<H>),
    /// Straight to their flush; see [`ShadowQueue::post_flushed`].
    Flushing(&'a mut ShadowQueue<H::Fifo>),
    /// Nowhere yet.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Reset,
    Receiving,
    Sending,
    /// A GSI QP waits for a new firmware QP. It takes requests, and rings no doorbell.
    Paused(Option<VendorError>),
    /// The device is being reset, or refused to be.
    Closing,
    /// The device has stopped, and the driver flushes what is left.
    Failed,
}

/// What became of a CQE.
enum Used {
    /// It completes more requests than there was room for.
    Partly,
    Fully,
    /// It is used up, and reported that the QP has stopped.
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
    /// Sends that were posted, and that were retired.
    pub send: (u32, u32),
    /// Receives that were posted, and that were retired.
    pub receive: (u32, u32),
}

/// All work queues of one QP.
pub struct WorkQueues<H: Host> {
    state: State,
    groups: [QueueGroup; 2],
    doorbells: H::Doorbells,
    send: SendQueue<H>,
    receive: ReceiveQueue<H>,
}

impl<H: Host> WorkQueues<H> {
    /// The queues of a QP in the reset state.
    pub fn new(doorbells: H::Doorbells, send: SendQueue<H>, receive: ReceiveQueue<H>) -> Self {
        let send_id = match &send {
            SendQueue::Datagram(queue) => queue.ring.id,
            SendQueue::Connected(queue) => queue.ring.id,
        };
        Self {
            state: State::Reset,
            groups: QueueGroup::of_qp(send_id, receive.ring.id),
            doorbells,
            send,
            receive,
        }
    }

    /// The names under which the QP's CQEs arrive.
    pub fn groups(&self) -> [QueueGroup; 2] {
        self.groups
    }

    /// Where the queues stand.
    pub fn positions(&self) -> Positions {
        Positions {
            send: match &self.send {
                SendQueue::Datagram(queue) => queue.shadow.positions(),
                SendQueue::Connected(queue) => queue.shadow.positions(),
            },
            receive: self.receive.shadow.positions(),
        }
    }

    /// Forgets all requests, as the device has done.
    pub fn reset(&mut self) {
        self.state = State::Reset;
        self.receive.reset();
        match &mut self.send {
            SendQueue::Datagram(queue) => queue.reset(),
            SendQueue::Connected(queue) => queue.reset(),
        }
    }

    /// Takes no more requests and rings no more doorbells, ahead of a reset.
    pub fn close(&mut self) {
        if !matches!(self.state, State::Reset | State::Failed) {
            self.state = State::Closing;
        }
    }

    /// Whether nothing can have been posted since the last reset.
    pub fn is_reset(&self) -> bool {
        self.state == State::Reset
    }

    /// Starts to take receives.
    pub fn start_receiving(&mut self) {
        if self.state == State::Reset {
            self.state = State::Receiving;
        }
    }

    /// Starts to take sends, in packets of `mtu` bytes, which is a power of two.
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

    /// Notes that the device has stopped. From now on requests complete through [`Self::flush`].
    pub fn fail(&mut self) {
        self.state = State::Failed;
    }

    /// Whether the device has stopped.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.state == State::Failed
    }

    /// Where to post sends. [`Self::ring_send_doorbells`] ends the list.
    #[inline(always)]
    pub fn sender(&mut self) -> Sender<'_, H> {
        match (self.state, &mut self.send) {
            (State::Sending, SendQueue::Datagram(queue)) => Sender::Datagram(queue),
            (State::Sending, SendQueue::Connected(queue)) => Sender::Connected(queue),
            (State::Paused(_), SendQueue::Datagram(queue)) => Sender::Datagram(queue),
            (State::Failed, SendQueue::Datagram(queue)) => Sender::Flushing(&mut queue.shadow),
            (State::Failed, SendQueue::Connected(queue)) => Sender::Flushing(&mut queue.shadow),
            _ => Sender::Closed,
        }
    }

    /// Tells the device of new sends.
    #[inline(always)]
    pub fn ring_send_doorbells(&mut self) {
        match &mut self.send {
            SendQueue::Datagram(queue) => queue.announce(&self.doorbells),
            SendQueue::Connected(queue) => queue.announce(&self.doorbells),
        }
    }

    /// Posts a receive. [`Self::ring_receive_doorbell`] ends the list.
    #[inline(always)]
    pub fn post_receive(&mut self, id: NewId<'_, H>, sges: impl Sges) -> Result<(), PostError> {
        match self.state {
            State::Receiving | State::Sending | State::Paused(_) => {
                self.receive.post(&self.doorbells, id, sges)
            }
            State::Failed => self.receive.shadow.post_flushed(id, Opcode::Receive),
            State::Reset | State::Closing => Err(PostError::Invalid),
        }
    }

    /// Tells the device of new receives.
    #[inline(always)]
    pub fn ring_receive_doorbell(&mut self) {
        self.receive.announce(&self.doorbells);
    }

    /// Turns `first`, the next entry of `ring`, and those after it into completions, for as long
    /// as they are this QP's, `sink` has room and `budget` entries are not used up.
    ///
    /// Returns whether one was an error, after which the QP needs [`Self::flush`] on both sides.
    /// A GSI QP is then paused, and any other has failed.
    /// An entry that fits no outstanding request is dropped.
    #[inline(always)]
    pub fn poll(
        &mut self,
        ring: &mut CompletionRing<H::Memory>,
        first: Cqe,
        sides: Sides,
        budget: &mut u32,
        sink: &mut impl Sink<H::Fifo>,
    ) -> bool {
        let mut cqe = first;
        loop {
            *budget = budget.wrapping_sub(1);
            if cqe.kind() == kind::ERROR {
                ring.advance();
                self.record_error(cqe);
                return true;
            }
            // An entry can complete more requests than there is room for. It then stays in the
            // ring, and the next poll reads it again.
            match self.complete(&cqe, sides, sink) {
                Used::Partly => return false,
                Used::Fully => ring.advance(),
                Used::ForError => {
                    ring.advance();
                    return true;
                }
            }
            if *budget == 0 || !sink.has_room() {
                return false;
            }
            match ring.peek() {
                Some(next) if self.groups.iter().any(|&ours| ours == next.group()) => cqe = next,
                _ => return false,
            }
        }
    }

    #[inline(always)]
    fn complete(&mut self, cqe: &Cqe, sides: Sides, sink: &mut impl Sink<H::Fifo>) -> Used {
        match &mut self.send {
            SendQueue::Datagram(queue) if cqe.is_from_send_queue() => {
                if sides.send && cqe.kind() == kind::DATAGRAM {
                    if queue.is_gsi {
                        return self.complete_gsi_send(*cqe, sink);
                    }
                    return Used::given_room(queue.complete(cqe, sink));
                }
            }
            SendQueue::Datagram(_) if sides.receive => self.receive.complete_datagram(cqe, sink),
            SendQueue::Connected(queue) if sides.send && cqe.kind() == kind::ACKNOWLEDGED => {
                if let Some(psn) = cqe.acknowledged() {
                    queue.acknowledge(psn);
                }
                if !queue.retire(sink) {
                    return Used::Partly;
                }
                if self.state == State::Sending {
                    queue.arm(&self.doorbells);
                }
            }
            SendQueue::Connected(queue) if sides.send && cqe.kind() == kind::MEMORY_MANAGED => {
                queue.confirm_managed(cqe.number());
                return Used::given_room(queue.retire(sink));
            }
            SendQueue::Connected(_) if sides.receive => self.receive.complete_message(cqe, sink),
            _ => {}
        }
        Used::Fully
    }

    #[cold]
    fn record_error(&mut self, cqe: Cqe) {
        let error = cqe.error();
        if self.record_gsi_error(error, cqe.is_from_send_queue()) {
            return;
        }
        match (&mut self.send, cqe.connected_origin()) {
            (SendQueue::Datagram(queue), _) if cqe.is_from_send_queue() => {
                queue.shadow.blame_oldest(error);
            }
            (SendQueue::Connected(queue), Origin::Requester) => {
                queue.blame_packet(Psn(cqe.number()), error);
            }
            (SendQueue::Connected(queue), Origin::MemoryManagement) => {
                queue.blame_managed(cqe.number(), error);
            }
            _ => self.receive.shadow.blame_oldest(error),
        }
        self.fail();
    }

    /// Completes what is left on `sides` of a failed QP, or the dropped sends of a GSI QP. Returns
    /// whether that is all done.
    ///
    /// The CQ must hold no entries from before the failure, or their requests are flushed too.
    pub fn flush(&mut self, sides: Sides, sink: &mut impl Sink<H::Fifo>) -> bool {
        if !self.has_failed() {
            return match &mut self.send {
                SendQueue::Datagram(queue) if sides.send => queue.shadow.retire_dropped(sink),
                _ => true,
            };
        }
        let sends_done = !sides.send
            || match &mut self.send {
                SendQueue::Datagram(queue) => queue.shadow.flush(sink),
                SendQueue::Connected(queue) => queue.flush(sink),
            };
        sends_done && (!sides.receive || self.receive.shadow.flush(sink))
    }
}
