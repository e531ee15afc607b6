// SPDX-License-Identifier: GPL-2.0

//! The GSI QP (QP1), which carries the MADs of rdma_cm.
//!
//! Any error stops a firmware QP, and one oversized datagram from the network is such an error.
//! ib_mad never recovers from that. So the driver replaces the firmware QP behind the verbs QP, and
//! moves the outstanding work requests to the new one.
//!
//! The driver does not reset the old QP instead, because no source says where a reset leaves the
//! rings of a datagram QP.

use super::{
    control::LiveQp,
    create::DatagramQpArgs,
    datapath::{errno, sges, QpDatapath, Sends},
    qp::KernelQpAttr,
    shadow::KernelHost,
};
use crate::common::nic::qp_caps;
use compat::code::{EADDRNOTAVAIL, ENETDOWN};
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
    command::queue::{ModifyQp, QpCaps},
    limits::Limits,
    queues::{datagram::DatagramQueue, PostError, Sender},
};
use rdma::{
    datapath::wr::Receives,
    verbs::qp::{Capacity, State},
};

/// The QP number of every port's GSI QP. Its queue ids in firmware may differ from that.
pub(super) const QPN: u32 = 1;

/// The minimum time between two restarts. It doubles after each failed restart, up to the maximum.
const MIN_HOLDOFF_MS: Msecs = 100;
const MAX_HOLDOFF_MS: Msecs = 30_000;

/// While firmware does not answer, a send that takes this long shows that the QP has stopped too.
const STALL_MS: Msecs = 1000;

fn ms_since(time: Instant<Monotonic>) -> Msecs {
    time.elapsed().as_millis().try_into().unwrap_or(Msecs::MAX)
}

/// Returns the queue sizes of a GSI QP. They are capped, because ib_mad ignores the device's limits.
pub(super) fn caps(limits: &Limits, asked: Capacity) -> Result<QpCaps> {
    let capacity = Capacity {
        max_send_wr: asked.max_send_wr.min(limits.max_qp_wr),
        max_recv_wr: asked.max_recv_wr.min(limits.max_qp_wr),
        ..asked
    };
    qp_caps(&limits.for_gsi(), &capacity)
}

/// The state for restarting a GSI QP.
pub(super) struct GsiRecovery {
    args: DatagramQpArgs,
    port: u32,
    restarts: Arc<Atomic<u64>>,
    /// The commands that moved the QP to INIT, RTR and RTS.
    transitions: [Option<ModifyQp>; 3],
    /// The failed firmware QP, while firmware refuses to destroy it.
    failed: Option<KBox<dyn AnyFirmwareObject>>,
    last_attempt: Option<Instant<Monotonic>>,
    holdoff: Msecs,
    /// While firmware does not answer: the index of the oldest send, and when it became the oldest.
    oldest_send: Option<(u32, Instant<Monotonic>)>,
    is_shut_down: bool,
}

impl GsiRecovery {
    pub(super) fn new(attr: &KernelQpAttr<'_>, args: DatagramQpArgs) -> Result<KBox<Self>> {
        let this = Self {
            args,
            port: attr.port,
            restarts: attr.kverbs.gsi_restarts.clone(),
            transitions: [None; 3],
            failed: None,
            last_attempt: None,
            holdoff: MIN_HOLDOFF_MS,
            oldest_send: None,
            is_shut_down: false,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    /// Keeps `command`, which moved the QP to `state`, for later restarts.
    pub(super) fn record(&mut self, state: State, command: ModifyQp) {
        let [init, rtr, rts] = &mut self.transitions;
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
        qp.datapath.queues.with(|queues| queues.pause(None));
        if qp.move_to(State::Error).is_err() {
            qp.firmware = None;
        }
        qp.is_stopped = true;
        fail_sends(&qp.datapath);
    }

    /// Restarts a paused QP, or checks a running one for a stall. Returns when to run again.
    pub(super) fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs> {
        if self.is_shut_down {
            return None;
        }
        if !qp.datapath.queues.with(|queues| queues.is_paused()) {
            return self.check_for_stall(qp);
        }
        let waited = self.last_attempt.map_or(Msecs::MAX, ms_since);
        if waited < self.holdoff {
            return Some(self.holdoff - waited);
        }
        self.log_restart(qp);
        let result = self.restart(qp);
        self.last_attempt = Some(Instant::now());
        if result.is_err() {
            // ib_cm cannot destroy a connection until its last MAD has completed.
            fail_sends(&qp.datapath);
            self.holdoff = (2 * self.holdoff).min(MAX_HOLDOFF_MS);
            return Some(self.holdoff);
        }
        self.restarts.add(1, Relaxed);
        self.holdoff = MIN_HOLDOFF_MS;
        None
    }

    /// Pauses the QP if firmware does not answer and a send does not complete.
    ///
    /// A timeout alone proves nothing. After one late reply, mana.ko waits only 1 ms for the next.
    fn check_for_stall(&mut self, qp: &LiveQp) -> Option<Msecs> {
        let seen = self.oldest_send.take();
        if !qp.datapath.gdma.last_command_timed_out() {
            return None;
        }
        let (posted, oldest) = qp.datapath.queues.with(|queues| queues.positions().send);
        if posted != oldest {
            let unmoved = seen.filter(|&(index, _)| index == oldest);
            let since = unmoved.map_or_else(Instant::now, |(_, since)| since);
            if ms_since(since) >= STALL_MS && qp.datapath.queues.with(|queues| queues.pause(None)) {
                return Some(0);
            }
            self.oldest_send = Some((oldest, since));
        }
        Some(STALL_MS / 2)
    }

    fn log_restart(&self, qp: &LiveQp) {
        let (gdma, port) = (&qp.datapath.gdma, self.port);
        let cause = qp.datapath.queues.with(|queues| queues.pause_cause());
        match cause {
            _ if !gdma.net_ratelimit() => {}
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
            self.failed = Some(firmware.into_object());
        }
        match self.failed.as_mut().map(|object| object.try_release()) {
            // After a timeout the QP may be gone. If it is not, firmware refuses the create.
            None | Some(Ok(()) | Err(ETIMEDOUT)) => self.failed = None,
            Some(refusal) => return refusal,
        }
        qp.datapath.unmap_ids();
        qp.datapath.discard_cqes();
        Ok(())
    }

    fn restart(&mut self, qp: &mut LiveQp) -> Result {
        self.destroy_failed(qp)?;
        let (firmware, mut rings) = self.args.create()?;
        let sq_psn = qp.datapath.queues.with(|queues| queues.move_to(&mut rings));
        let handle = firmware.handle;
        firmware.entry.set_handler(qp.datapath.clone());
        qp.firmware = Some(firmware);
        QpDatapath::map_ids(&qp.datapath)?;

        let [init, rtr, rts] = self.transitions;
        let rts = rts.map(|command| ModifyQp { sq_psn, ..command });
        for mut command in [init, rtr, rts].into_iter().flatten() {
            command.qp = handle;
            qp.send(&command)?;
        }
        qp.datapath.queues.with(|queues| {
            qp.datapath.refuses_sends.store(false, Relaxed);
            queues.resume();
        });
        Ok(())
    }
}

/// Fails the sends of a paused GSI QP, and refuses new ones until the QP has restarted.
///
/// The receives stay posted. So the consumer gets back no buffer that the device may write.
fn fail_sends(qp: &QpDatapath) {
    qp.queues.with(|queues| {
        qp.refuses_sends.store(true, Relaxed);
        queues.drop_sends();
        qp.schedule_flush();
    });
}

/// Posts sends to a GSI QP.
///
/// A send whose source address was deleted would stop the firmware QP, so it is refused. A
/// refused post also ends ib_cm's retransmissions, which an error completion does not.
#[inline(never)]
pub(super) fn post_send(qp: &QpDatapath, list: &mut Sends<'_>) -> Result {
    let posted = qp.queues.with(|queues| {
        let Sender::Datagram(queue) = queues.sender() else {
            return None;
        };
        let result = post_checked(qp, queue, list);
        if !queues.is_paused() {
            queues.ring_send_doorbells();
        }
        Some(result)
    });
    posted.unwrap_or_else(|| qp.post_send(list))
}

fn post_checked(
    qp: &QpDatapath,
    queue: &mut DatagramQueue<KernelHost>,
    list: &mut Sends<'_>,
) -> Result {
    list.try_for_each(queue, |queue, id, wr| {
        if qp.refuses_sends.load(Relaxed) {
            return Err(ENETDOWN);
        }
        if qp.addresses.contains(&wr.destination()?.ah.source) {
            return qp.post_datagram(queue, id, wr);
        }
        if qp.gdma.net_ratelimit() {
            dev_warn!(
                qp.gdma.parent(),
                "refusing a datagram of the GSI QP: its source address was deleted\n"
            );
        }
        Err(EADDRNOTAVAIL)
    })
}

/// Posts receives to a GSI QP.
///
/// ib_mad posts 512 receives, whatever the device allows. Those beyond the queue's depth are
/// accepted and never used. ib_mad replaces each receive that completes, and frees all of them when
/// it destroys the QP.
#[inline(never)]
pub(super) fn post_recv(qp: &QpDatapath, list: &mut Receives<'_>) -> Result {
    qp.queues.with(|queues| {
        let result = list.try_for_each(queues, |queues, id, list| {
            match queues.post_receive(id, sges(list)) {
                Err(PostError::Full) => Ok(()),
                result => result.map_err(errno),
            }
        });
        if queues.has_failed() {
            qp.schedule_flush();
        } else if !queues.is_paused() {
            queues.ring_receive_doorbell();
        }
        result
    })
}
