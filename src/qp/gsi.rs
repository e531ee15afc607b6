// SPDX-License-Identifier: GPL-2.0

//! QP1, which carries the messages of rdma_cm.
//!
//! Any error stops a firmware QP, and one oversized datagram from the network is such an error.
//! ib_mad never recovers from that. So the verbs QP outlives its firmware QP: the driver creates
//! a new one, and moves the outstanding requests there. It does not reset the old one, because no
//! source says where a reset leaves the rings of a datagram QP.

use super::{control::LiveQp, kernel_qp::DatagramPlan, queues::errno, Queues};
use crate::{device::Mana, port::Addresses};
use gdma::object::AnyFirmwareObject;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{Instant, Monotonic, Msecs},
};
use mana_hw::{
    command::queue::ModifyQp,
    queues::{PostError, Sender},
};
use rdma::{
    datapath::wr::{Receives, Sends},
    verbs::qp::State,
};

/// The least time between two restarts. It doubles after each that fails, up to the second value.
const HOLDOFF_MS: Msecs = 100;
const LONGEST_HOLDOFF_MS: Msecs = 30_000;

/// While firmware is silent, a send that takes this long shows that the engine has stopped too.
const STALL_MS: Msecs = 1000;

fn ms_since(time: Instant<Monotonic>) -> Msecs {
    time.elapsed().as_millis().try_into().unwrap_or(Msecs::MAX)
}

/// What it takes to restart a GSI QP.
pub(super) struct Gsi {
    plan: DatagramPlan,
    port: u32,
    restarts: Arc<Atomic<u64>>,
    /// The commands that took the QP to INIT, RTR and RTS.
    steps: [Option<ModifyQp>; 3],
    /// The failed firmware QP, while firmware refuses to destroy it.
    failed: Option<KBox<dyn AnyFirmwareObject>>,
    last_attempt: Option<Instant<Monotonic>>,
    holdoff: Msecs,
    /// The oldest outstanding send while firmware is silent, and since when it has been that.
    oldest_send: Option<(u32, Instant<Monotonic>)>,
    is_shut_down: bool,
}

impl Gsi {
    pub(super) fn new(plan: DatagramPlan, port: u32, restarts: Arc<Atomic<u64>>) -> Self {
        Self {
            plan,
            port,
            restarts,
            steps: [None; 3],
            failed: None,
            last_attempt: None,
            holdoff: HOLDOFF_MS,
            oldest_send: None,
            is_shut_down: false,
        }
    }

    /// Keeps `command`, which took the QP to `state`, for later restarts.
    pub(super) fn record(&mut self, state: State, command: ModifyQp) {
        let [init, rtr, rts] = &mut self.steps;
        match state {
            State::Init => *init = Some(command),
            State::ReadyToReceive => *rtr = Some(command),
            State::ReadyToSend => *rts = Some(command),
            _ => {}
        }
    }

    /// Stops the QP for good. All its sends fail from now on.
    pub(super) fn shut_down(&mut self, qp: &mut LiveQp) {
        self.is_shut_down = true;
        qp.queues.work.lock().pause(None);
        if qp.move_to(State::Error).is_err() {
            qp.firmware = None;
        }
        qp.is_stopped = true;
        qp.queues.drop_sends();
    }

    /// Restarts a paused QP, or watches a running one. Returns when to run again.
    pub(super) fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs> {
        if self.is_shut_down {
            return None;
        }
        if !qp.queues.work.lock().is_paused() {
            return self.watch(qp);
        }
        let waited = self.last_attempt.map_or(Msecs::MAX, ms_since);
        if waited < self.holdoff {
            return Some(self.holdoff - waited);
        }
        self.log_restart(qp);
        let result = self.restart(qp);
        self.last_attempt = Some(Instant::now());
        if result.is_err() {
            // Ending a connection waits for its last datagram.
            qp.queues.drop_sends();
            self.holdoff = (2 * self.holdoff).min(LONGEST_HOLDOFF_MS);
            return Some(self.holdoff);
        }
        self.restarts.add(1, Relaxed);
        self.holdoff = HOLDOFF_MS;
        None
    }

    /// Pauses the QP if firmware is silent and a send does not complete.
    ///
    /// A timeout alone proves nothing: after one late reply, mana.ko waits only 1 ms for the next.
    fn watch(&mut self, qp: &LiveQp) -> Option<Msecs> {
        let seen = self.oldest_send.take();
        if !qp.queues.gdma.last_command_timed_out() {
            return None;
        }
        let mut work = qp.queues.work.lock();
        let (posted, oldest) = work.positions().send;
        if posted != oldest {
            let unmoved = seen.filter(|&(index, _)| index == oldest);
            let since = unmoved.map_or_else(Instant::now, |(_, since)| since);
            if ms_since(since) >= STALL_MS && work.pause(None) {
                return Some(0);
            }
            self.oldest_send = Some((oldest, since));
        }
        Some(STALL_MS / 2)
    }

    fn log_restart(&self, qp: &LiveQp) {
        let (gdma, port) = (&qp.queues.gdma, self.port);
        let cause = qp.queues.work.lock().pause_cause();
        match cause {
            _ if !gdma.may_log() => {}
            Some(error) => dev_warn!(
                gdma.parent(),
                "port {}: restarting the GSI QP after vendor error {:#x}\n",
                port,
                error.0
            ),
            None => dev_warn!(
                gdma.parent(),
                "port {}: restarting the GSI QP after a fatal event, a CQ overrun or a stall\n",
                port
            ),
        }
    }

    fn destroy_failed(&mut self, qp: &mut LiveQp) -> Result {
        // Unlike a destroy, this command can be repeated if firmware does not answer.
        if qp.move_to(State::Error) == Err(ETIMEDOUT) {
            return Err(ETIMEDOUT);
        }
        if let Some(firmware) = qp.firmware.take() {
            self.failed = Some(firmware.object);
        }
        match self.failed.as_mut().map(|object| object.try_release()) {
            // After a timeout the QP may be gone. If it is not, firmware refuses the create.
            None | Some(Ok(()) | Err(ETIMEDOUT)) => self.failed = None,
            Some(refusal) => return refusal,
        }
        qp.queues.unroute();
        qp.queues.discard_completions();
        Ok(())
    }

    fn restart(&mut self, qp: &mut LiveQp) -> Result {
        self.destroy_failed(qp)?;
        let (firmware, mut rings) = self.plan.create()?;
        let (handle, sq_psn) = (
            firmware.engine.handle,
            qp.queues.work.lock().move_to(&mut rings),
        );
        firmware.engine.listing.set_queues(&qp.queues);
        qp.firmware = Some(firmware);
        Queues::route(&qp.queues)?;

        let [init, rtr, rts] = self.steps;
        let rts = rts.map(|command| ModifyQp { sq_psn, ..command });
        for mut command in [init, rtr, rts].into_iter().flatten() {
            command.qp = handle.qp;
            qp.send(&command)?;
        }
        let mut work = qp.queues.work.lock();
        qp.queues.refuses_sends.store(false, Relaxed);
        work.resume();
        Ok(())
    }
}

impl Queues {
    /// Fails the sends of a paused GSI QP, and refuses new ones until it has restarted.
    ///
    /// The receives stay posted, so no buffer that the device writes is given back.
    fn drop_sends(&self) {
        let mut work = self.work.lock();
        self.refuses_sends.store(true, Relaxed);
        work.drop_sends();
        self.join_backlogs();
    }

    /// Posts sends to a GSI QP. One whose source address has gone would stop the firmware QP.
    ///
    /// A refused post ends ib_cm's retransmissions, which an error completion does not.
    #[inline(never)]
    pub(super) fn post_gsi_send(
        &self,
        list: &mut Sends<'_, Mana>,
        addresses: &Addresses,
    ) -> Result {
        let mut work = self.work.lock();
        let Sender::Datagram(queue) = work.sender() else {
            drop(work);
            return self.post_send(list);
        };
        let result = list.try_for_each(|wr| {
            if self.refuses_sends.load(Relaxed) {
                return Err(ENETDOWN);
            }
            if addresses.contains(&wr.destination()?.ah.source) {
                return self.post_datagram(queue, wr);
            }
            if self.gdma.may_log() {
                dev_warn!(
                    self.gdma.parent(),
                    "refusing a datagram of the GSI QP: its source address was deleted\n"
                );
            }
            Err(EADDRNOTAVAIL)
        });
        if !work.is_paused() {
            work.announce_sends();
        }
        result
    }

    /// Posts receives to a GSI QP.
    ///
    /// ib_mad posts 512, whatever the device allows. Those beyond the queue's depth are accepted
    /// and never used. ib_mad replaces each that completes, and frees all when it destroys the QP.
    #[inline(never)]
    pub(super) fn post_gsi_recv(&self, list: &mut Receives<'_, Mana>) -> Result {
        let mut work = self.work.lock();
        let result = list.try_for_each(|id, list| match work.post_receive(id, Self::sges(list)) {
            Err(PostError::Full) => Ok(()),
            result => result.map_err(errno),
        });
        if work.has_failed() {
            self.join_backlogs();
        } else if !work.is_paused() {
            work.announce_receives();
        }
        result
    }
}
