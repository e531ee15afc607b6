// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The life of a QP: joining its CQs, starting, failing, flushing and resetting.
//!
//! A work completion tells the consumer that it may free the buffer. So a side is flushed only
//! after the device has stopped it. An error CQE proves that for the side that it names, and the
//! host's call of [`Qp::fail`] for both.

use super::{Qp, SendQueue, Sides, WorkQueues};
use crate::{
    cq::{
        entry::{cqe_type, Cqe, Origin},
        poll::Slice,
        Cq, Member, Route,
    },
    host::{Host, Lock, Map, Owner, Room, Sink},
    id::{Psn, QueueGroup},
};
use core::{mem, ptr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Receiving,
    Sending,
    /// The QP waits for a new firmware QP. It takes requests, and rings no doorbell.
    Paused,
    /// Like `Paused`, but the QP has dropped its sends and takes no more.
    Down,
    Reset,
    /// A move to RESET is under way, or firmware has refused it.
    Closing,
    /// The error state.
    Failed,
}

/// A fatal event, a CQ overrun or an unread error CQE since the last reset. The QP may still run.
#[derive(Clone, Copy, Default)]
pub(super) struct Fault {
    /// Whether the QP has had one that no restart will mend.
    pub(super) is_open: bool,
    /// Whether the consumer has yet to hear of it.
    is_event_due: bool,
}

impl<H: Host> WorkQueues<H> {
    /// Takes the parts of an error CQE, so that a poll need not keep each CQE in memory.
    #[cold]
    pub(super) fn record_error(&mut self, first: u64, second: u64, trailer: u32) {
        let words = [first, second, 0];
        let cqe = Cqe { words, trailer };
        if self.pause_for_error(cqe) {
            return;
        }
        self.state = State::Failed;
        match (&mut self.send, cqe.connected_origin()) {
            (SendQueue::Datagram(queue), _) if cqe.is_from_send_queue() => {
                queue.shadow.blame_oldest(cqe.error());
            }
            (SendQueue::Connected(queue), Origin::Requester) => {
                queue.blame_packet(Psn(cqe.number()), cqe.error());
            }
            (SendQueue::Connected(queue), Origin::MemoryManagement) => {
                queue.blame_managed(cqe.number(), cqe.error());
            }
            _ => {
                self.receive.shadow.blame_oldest(cqe.error());
                self.stopped.receive = true;
                return;
            }
        }
        self.stopped.send = true;
    }

    /// Returns the sides on which [`Self::flush`] may have work.
    pub(crate) fn flushable(&mut self) -> Sides {
        let has_dropped_sends = self.send.shadow().has_dropped();
        Sides::new(self.stopped.send || has_dropped_sends, self.stopped.receive)
    }

    /// Flushes those of `sides` that have stopped, or completes the dropped sends of a QP that goes
    /// on. Returns `false` if `slice` ran out of room.
    ///
    /// The CQ must hold no CQEs from before the failure. Their requests would be flushed too.
    pub(crate) fn flush(
        &mut self,
        sides: Sides,
        slice: &mut Slice<'_, impl Sink<H::Fifo>>,
    ) -> bool {
        let stopped = sides.and(self.stopped);
        let sends_done = match &mut self.send {
            SendQueue::Datagram(queue) if stopped.send => queue.shadow.flush(slice),
            SendQueue::Connected(queue) if stopped.send => queue.flush(slice),
            SendQueue::Datagram(queue) if sides.send => queue.shadow.retire_dropped(slice),
            _ => true,
        };
        sends_done && (!stopped.receive || self.receive.shadow.flush(slice))
    }
}

impl<H: Host> Qp<H> {
    /// Returns the QP's key in a map. Queue ids cannot serve, because a restart changes them.
    pub fn key(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Returns the QP's one or two CQs, each with the sides that complete on it.
    pub(crate) fn cqs(&self) -> impl Iterator<Item = (&Cq<H>, Sides)> {
        let (send, receive) = (&*self.send_cq, &*self.receive_cq);
        let is_shared = ptr::eq(send, receive);
        let both = [
            (send, Sides::new(true, is_shared)),
            (receive, Sides::new(false, true)),
        ];
        both.into_iter().take(if is_shared { 1 } else { 2 })
    }

    fn groups(&self) -> [QueueGroup; 2] {
        self.queues.with(|queues| queues.groups)
    }

    /// Adds the QP to its CQs, which hold references to it until [`Self::leave_cqs`].
    /// [`Self::map_ids`] must follow.
    pub fn join_cqs(this: &H::Shared<Self>, rooms: [Room<H, Member<H>>; 2]) {
        for ((cq, sides), room) in this.cqs().zip(rooms) {
            let qp = this.clone();
            cq.change(|cq| cq.flush_list.add(Route { qp, sides }, room));
        }
    }

    /// Undoes [`Self::join_cqs`] and [`Self::map_ids`], as far as they were done, and removes the
    /// QP's CQEs. A queue id that firmware has given to another QP of the CQ stays with that one.
    ///
    /// The caller has a reference of its own to the QP, so that none is dropped last under a lock.
    pub fn leave_cqs(&self) {
        let groups = self.groups();
        for (cq, _) in self.cqs() {
            cq.change(|cq| {
                for group in groups {
                    if (cq.routes.get(group.key())).is_some_and(|it| ptr::eq(&*it.qp, self)) {
                        cq.routes.remove(group.key());
                        cq.ring.discard([group; 2]);
                    }
                }
                cq.flush_list.remove(self);
            });
        }
    }

    /// Makes the CQs pass on the CQEs that have the QP's current queue ids. No other QP has those.
    pub fn map_ids(this: &H::Shared<Self>, rooms: [Room<H, Route<H>>; 4]) {
        // An earlier QP with these ids may have left CQEs behind, if firmware did not reset it.
        this.discard_cqes();
        let routes = this
            .cqs()
            .flat_map(|cq| this.groups().map(|group| (cq, group)));
        for (((cq, sides), group), room) in routes.zip(rooms) {
            let qp = this.clone();
            cq.change(|cq| cq.routes.insert(group.key(), Route { qp, sides }, room));
        }
    }

    /// Undoes [`Self::map_ids`], before firmware can give the ids to another QP.
    pub fn unmap_ids(&self) {
        for group in self.groups() {
            self.cqs()
                .for_each(|(cq, _)| cq.change(|cq| cq.routes.remove(group.key())));
        }
    }

    /// Removes the QP's CQEs from its CQs.
    pub fn discard_cqes(&self) {
        let groups = self.groups();
        self.cqs()
            .for_each(|(cq, _)| cq.change(|cq| cq.ring.discard(groups)));
    }

    /// Lets polls flush what the device is known to have let go of.
    ///
    /// A poll does this for its own CQ after an error CQE. It holds that CQ's lock, so it leaves
    /// the other CQ to [`Owner::handle_failure`].
    #[cold]
    pub fn schedule_flush(&self) {
        self.cqs().for_each(|(cq, _)| cq.schedule_flush(self));
    }

    /// Allows receives to be posted, and sets the Q_Key of a datagram QP.
    pub fn start_receiving(&self, qkey: u32) {
        self.queues.with(|queues| {
            if queues.state == State::Reset {
                queues.state = State::Receiving;
            }
            if let SendQueue::Datagram(queue) = &mut queues.send {
                queue.qkey = qkey;
            }
        });
    }

    /// Allows sends to be posted. `mtu` is in bytes, and is a power of two.
    pub fn start_sending(&self, psn: Psn, mtu: u32) {
        self.queues.with(|queues| {
            if queues.state == State::Receiving {
                queues.state = State::Sending;
                match &mut queues.send {
                    SendQueue::Datagram(queue) => queue.start(psn, mtu),
                    SendQueue::Connected(queue) => queue.start(&queues.doorbells, psn, mtu),
                }
            }
        });
    }

    /// Handles a fatal event or a CQ overrun.
    pub fn report_fault(&self) {
        self.queues.with(|queues| {
            if queues.state != State::Reset {
                queues.fault = Fault {
                    is_open: !queues.pause(None),
                    is_event_due: true,
                };
                self.owner.handle_failure();
            }
        });
    }

    /// Has the host stop the QP, if the poll of `cqe` would. The caller holds the CQ's lock.
    pub(crate) fn report_unread_error(&self, cqe: &Cqe) {
        self.queues.with_nested(|queues| {
            let is_unreliable =
                matches!(&queues.send, SendQueue::Connected(queue) if !queue.is_reliable());
            let is_running = matches!(queues.state, State::Receiving | State::Sending);
            if is_running && (cqe.kind() == cqe_type::ERROR || is_unreliable) {
                queues.fault.is_open = true;
                self.owner.handle_failure();
            }
        });
    }

    /// Returns whether a fault has come since the last call.
    pub fn take_fault_event(&self) -> bool {
        self.queues
            .with(|queues| mem::take(&mut queues.fault.is_event_due))
    }

    /// Returns whether the QP has had an error or a fault since its last reset.
    pub fn has_failed(&self) -> bool {
        self.queues
            .with(|queues| queues.state == State::Failed || queues.fault.is_open)
    }

    /// Flushes the outstanding work requests, and any that are posted later. The device must have
    /// stopped the QP.
    pub fn fail(&self) {
        self.queues
            .with(|queues| (queues.state, queues.stopped) = (State::Failed, Sides::BOTH));
        self.schedule_flush();
    }

    /// Refuses all further posts, so that no doorbell follows a move to RESET. Returns whether the
    /// QP is in RESET already.
    pub fn close(&self) -> bool {
        self.queues.with(|queues| {
            if !matches!(queues.state, State::Reset | State::Failed) {
                queues.state = State::Closing;
            }
            queues.state == State::Reset
        })
    }

    /// Runs `command`, which resets or destroys the firmware QP, while no doorbell can ring. If the
    /// command fails, the QP goes on as before.
    pub fn close_for<E>(&self, command: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let before = self.queues.with(|queues| queues.state);
        self.close();
        command().inspect_err(|_| {
            self.queues.with(|queues| {
                if queues.state != State::Closing {
                    return;
                }
                queues.state = before;
                // A poll in between has left out its PSN doorbell.
                if let (SendQueue::Connected(queue), State::Sending) = (&mut queues.send, before) {
                    queue.arm(&queues.doorbells);
                }
            })
        })
    }

    /// Drops all work requests and their CQEs. The device must have reset the QP.
    pub fn reset(&self) {
        self.discard_cqes();
        self.queues.with(|queues| {
            (queues.state, queues.stopped) = (State::Reset, Sides::NEITHER);
            queues.fault = Fault::default();
            queues.receive.reset();
            match &mut queues.send {
                SendQueue::Datagram(queue) => queue.reset(),
                SendQueue::Connected(queue) => queue.reset(),
            }
        });
        self.cqs()
            .for_each(|(cq, _)| cq.change(|cq| cq.flush_list.unlink(self.key())));
    }

    /// Returns how many requests were posted and how many retired, modulo 2^32. Sends come first.
    pub fn positions(&self) -> [(u32, u32); 2] {
        self.queues
            .with(|it| [it.send.shadow().positions(), it.receive.shadow.positions()])
    }
}
