// SPDX-License-Identifier: GPL-2.0

//! The GSI QP (QP1), which carries the MADs of rdma_cm.
//!
//! Any error stops a firmware QP, and ib_mad never recovers from that. So the driver replaces the
//! firmware QP behind the verbs QP, and moves the outstanding work requests to the new one.
//!
//! The driver does not reset the old QP instead, because no source says where a reset leaves the
//! rings of a datagram QP.

use super::{
    control::LiveQp,
    create::DatagramQpArgs,
    datapath::{errno, sges, QpDatapath, Sends},
    qp::KernelQpAttr,
    shadow::KernelHost,
    sleep,
};
use crate::common::nic::qp_caps;
use compat::code::{EADDRNOTAVAIL, ENETDOWN, EPROTO};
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
    wqe::Sge,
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

/// The largest MTU, so that no datagram is too long for a receive that ends in so many bytes.
pub(super) const OVERFLOW_SIZE: u32 = 4096;

fn ms_since(time: Instant<Monotonic>) -> Msecs {
    time.elapsed().as_millis().try_into().unwrap_or(Msecs::MAX)
}

/// Returns the queue sizes of a GSI QP. They are capped, because ib_mad ignores the device's limits.
///
/// A receive gets one more SGE for the overflow buffer, if firmware allows that.
pub(super) fn caps(limits: &Limits, asked: Capacity) -> Result<QpCaps> {
    let capacity = Capacity {
        max_send_wr: asked.max_send_wr.min(limits.max_qp_wr),
        max_recv_wr: asked.max_recv_wr.min(limits.max_qp_wr),
        max_recv_sge: asked.max_recv_sge + u32::from(asked.max_recv_sge < limits.max_recv_sge),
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
    /// Whether firmware may have a GSI QP for this port that the driver cannot destroy.
    may_have_orphan: bool,
    last_attempt: Option<Instant<Monotonic>>,
    holdoff: Msecs,
    is_shut_down: bool,
}

impl GsiRecovery {
    pub(super) fn new(attr: &KernelQpAttr<'_>, args: DatagramQpArgs) -> Result<KBox<Self>> {
        let this = Self {
            args,
            port: attr.port,
            restarts: attr.kverbs.gsi_restarts.clone(),
            transitions: [None; 3],
            may_have_orphan: false,
            last_attempt: None,
            holdoff: MIN_HOLDOFF_MS,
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
        qp.is_stopped |= qp.move_to(State::Error).is_ok();
        qp.stop_for_good();
        fail_sends(&qp.datapath);
    }

    /// Restarts a QP that has failed. Returns when to run again.
    pub(super) fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs> {
        if self.is_shut_down {
            return None;
        }
        if sleep::bars_connections() {
            if qp.datapath.queues.with(|queues| queues.pause(None)) && !qp.is_stopped {
                qp.is_stopped = qp.move_to(State::Error).is_ok();
                fail_sends(&qp.datapath);
            }
            return Some(MIN_HOLDOFF_MS);
        }
        if !qp.datapath.pause_after_fault() {
            return None;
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
                "port {}: restarting the GSI QP after a fatal event, a CQ overrun or system sleep\n",
                port
            ),
        }
    }

    fn destroy_failed(&mut self, qp: &mut LiveQp) -> Result {
        match qp.move_to(State::Error) {
            // Unlike a destroy, this command can be repeated if firmware does not answer.
            Err(ETIMEDOUT) => return Err(ETIMEDOUT),
            moved => qp.is_stopped |= moved.is_ok(),
        }
        match qp.destroy() {
            // The QP may be gone. If it is not, firmware refuses the create.
            Err(ETIMEDOUT) if qp.is_stopped => {
                (qp.undestroyed, self.may_have_orphan) = (None, true)
            }
            Err(ETIMEDOUT) => {
                qp.halt();
                return Err(ETIMEDOUT);
            }
            destroyed => destroyed?,
        }
        qp.datapath.unmap_ids();
        qp.datapath.discard_cqes();
        Ok(())
    }

    fn restart(&mut self, qp: &mut LiveQp) -> Result {
        self.destroy_failed(qp)?;
        let (firmware, mut rings) = self.args.create().inspect_err(|&error| match error {
            ETIMEDOUT => self.may_have_orphan = true,
            EPROTO if self.may_have_orphan => {
                let cause = "firmware refuses a new GSI QP";
                qp.datapath.gdma.reset_to_recover(cause);
            }
            _ => {}
        })?;
        self.may_have_orphan = false;
        let sq_psn = qp.datapath.queues.with(|queues| queues.move_to(&mut rings));
        let handle = firmware.handle;
        firmware.entry.set_handler(qp.datapath.clone());
        if firmware.entry.had_fatal_event() {
            qp.datapath.report_fault();
        }
        (qp.firmware, qp.is_stopped) = (Some(firmware), false);
        QpDatapath::map_ids(&qp.datapath)?;

        let [init, rtr, rts] = self.transitions;
        let rts = rts.map(|command| ModifyQp { sq_psn, ..command });
        for mut command in [init, rtr, rts].into_iter().flatten() {
            command.qp = handle;
            qp.send(&command)?;
        }
        qp.datapath.queues.with(|queues| {
            // The new QP may have failed too, while the commands above were under way.
            queues.resume().then_some(()).ok_or(EIO)?;
            qp.datapath.refuses_sends.store(false, Relaxed);
            Ok(())
        })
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
    let overflow = qp.overflow.as_ref().map(|memory| Sge {
        address: memory.address(0),
        key: qp.dma_key,
        length: OVERFLOW_SIZE,
    });
    qp.queues.with(|queues| {
        let result = list.try_for_each(queues, |queues, id, list| {
            let posted = match overflow {
                Some(overflow) => queues.post_receive_with_overflow(id, sges(list), overflow),
                None => queues.post_receive(id, sges(list)),
            };
            match posted {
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
