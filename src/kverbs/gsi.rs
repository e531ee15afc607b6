// SPDX-License-Identifier: GPL-2.0

//! The GSI QP (QP1), which carries the MADs of rdma_cm.
//!
//! Any error stops a firmware QP, and ib_mad never recovers from that. So the driver replaces the
//! firmware QP behind the verbs QP, and moves the outstanding work requests to the new one.
//!
//! The driver does not reset the old QP instead, because no source says where a reset leaves the
//! rings of a datagram QP.

use super::{
    ah::Ah,
    control::{LiveQp, Recovery},
    create::DatagramQpArgs,
    post::{errno, sges, Sends},
    qp::{map_ids, KernelQp, KernelQpAttr},
    sleep,
    teardown::Order,
};
use crate::{
    nic::{qp_caps, Nic},
    rnic::addresses::Addresses,
};
use compat::code::EPROTO;
use core::mem;
use gdma::memory::DmaMemory;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{Instant, Monotonic, Msecs},
};
use mana_hw::{command::queue::ModifyQp, qp::request::PostError, status::VendorError, wqe::Sge};
use rdma::{
    datapath::wr::Receives,
    verbs::qp::{Attributes, Capacity, KernelAttr, Modify, State},
};

/// The QP number of every port's GSI QP. Its queue ids in firmware may differ from that.
const QPN: u32 = 1;

/// The Q_Key of every GSI QP. Its top bit is set, so in a send it selects the QP's own Q_Key.
const QKEY: u32 = 0x8001_0000;

/// The minimum time between two restarts. It doubles after each failed restart, up to the maximum.
const MIN_HOLDOFF_MS: Msecs = 100;
const MAX_HOLDOFF_MS: Msecs = 30_000;

/// The largest MTU, so that no datagram is too long for a receive that ends in so many bytes.
const OVERFLOW_SIZE: u32 = 4096;

fn ms_since(time: Instant<Monotonic>) -> Msecs {
    time.elapsed().as_millis().try_into().unwrap_or(Msecs::MAX)
}

/// The GSI QP of a port.
pub(crate) struct GsiQp {
    // Fields drop in order. The device may write to `overflow` until the QP is gone.
    pub(crate) base: KernelQp,
    /// Where receives put the excess of an oversized datagram, which would stop the firmware QP.
    overflow: Option<DmaMemory>,
    /// The source addresses from which the QP may send.
    addresses: Arc<Addresses>,
}

impl GsiQp {
    pub(crate) fn new(attr: &KernelQpAttr<'_>, kernel: KernelAttr) -> Result<Self> {
        let (nic, asked, limits) = (attr.nic, attr.capacity, attr.nic.limits.for_gsi());
        let has_overflow = asked.max_recv_sge < limits.max_recv_sge;
        // ib_mad ignores the device's limits.
        let capacity = Capacity {
            max_send_wr: asked.max_send_wr.min(limits.max_qp_wr),
            max_recv_wr: asked.max_recv_wr.min(limits.max_qp_wr),
            max_recv_sge: asked.max_recv_sge + u32::from(has_overflow),
            ..asked
        };
        let mut args = DatagramQpArgs::new(attr, &limits, qp_caps(&limits, &capacity)?)?;
        if nic.has_gsi_per_port() {
            args.port_mac = Some(nic.netdev(attr.port).ok_or(EINVAL)?.mac());
        }
        let overflow = has_overflow
            .then(|| DmaMemory::new(&nic.gdma, OVERFLOW_SIZE))
            .transpose()?;
        let mut new = args.create_queues(attr, kernel, Some(QPN))?;
        new.queues.allow_restarts();
        let recovery = GsiRecovery {
            args,
            port: attr.port,
            restarts: attr.kverbs.gsi_restarts.clone(),
            transitions: [None; 3],
            may_have_orphan: false,
            last_attempt: None,
            holdoff: MIN_HOLDOFF_MS,
            is_shut_down: false,
        };
        Ok(Self {
            base: KernelQp::start(attr, new, KBox::new(recovery, GFP_KERNEL)?, Order::Last)?,
            overflow,
            addresses: attr.adapter.addresses.clone(),
        })
    }

    /// Does what [`KernelQp::modify`] does.
    pub(crate) fn modify(
        &self,
        nic: &Nic,
        request: &Modify,
        [current, new]: [&Attributes; 2],
    ) -> Result {
        // ib_mad asks for this after a send error. The driver restarts the QP by itself.
        if [current.state, new.state] == [State::ReadyToSend; 2] {
            return Ok(());
        }
        let new = Attributes { qkey: QKEY, ..*new };
        self.base.modify(nic, request, [current, &new])
    }

    /// Posts sends, each with the GSI's Q_Key.
    ///
    /// A send whose source address was deleted would stop the firmware QP, so it is refused. A
    /// refused post also ends ib_cm's retransmissions, which an error completion does not.
    #[inline(never)]
    pub(crate) fn post_send(&self, list: &mut Sends<'_>) -> Result {
        self.base.post_send(list, |ah: &Ah, _| {
            if self.addresses.contains(&ah.source) {
                return Ok(QKEY);
            }
            let gdma = &self.base.qp.owner.name.gdma;
            if gdma.net_ratelimit() {
                dev_warn!(
                    gdma.parent(),
                    "refusing a datagram of the GSI QP: its source address was deleted\n"
                );
            }
            Err(PostError::NoSource)
        })
    }

    /// Posts receives, each with the overflow buffer as its last SGE.
    ///
    /// ib_mad posts 512 receives, whatever the device allows. Those beyond the queue's depth are
    /// accepted and never used. ib_mad replaces each receive that completes, and frees all of them
    /// when it destroys the QP.
    #[inline(never)]
    pub(crate) fn post_recv(&self, list: &mut Receives<'_>) -> Result {
        let overflow = self.overflow.as_ref().map(|memory| Sge {
            address: memory.address(0),
            key: self.base.qp.owner.dma_key,
            length: OVERFLOW_SIZE,
        });
        self.base.qp.post_receives(|queues| {
            list.try_for_each(queues, |queues, id, list| {
                match queues.post_receive(id, sges(list), overflow) {
                    Err(PostError::Full) => Ok(()),
                    result => result.map_err(errno),
                }
            })
        })
    }
}

impl Drop for GsiQp {
    fn drop(&mut self) {
        // Once the QP is in ERR, a destroy that firmware refuses needs no halt.
        self.base.qp.owner.control.stop_if_removing();
    }
}

/// The state for restarting a GSI QP.
struct GsiRecovery {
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

impl Recovery for GsiRecovery {
    fn modified(&mut self, qp: &LiveQp, state: State, command: ModifyQp) {
        let [init, rtr, rts] = &mut self.transitions;
        match state {
            State::Init => *init = Some(command),
            State::ReadyToReceive => *rtr = Some(command),
            State::ReadyToSend => *rts = Some(command),
            _ => {}
        }
        // A fault, or system sleep, could not pause the QP before it was ready to send.
        qp.queues.owner.control.run_now();
    }

    /// All sends fail from now on.
    fn stop_for_removal(&mut self, qp: &mut LiveQp) {
        if mem::replace(&mut self.is_shut_down, true) {
            return;
        }
        qp.queues.pause();
        qp.is_stopped |= qp.move_to(State::Error).is_ok();
        qp.stop_for_good();
        qp.queues.drop_sends();
    }

    /// Restarts a QP that has failed, or stops the QP when removal has no more time for it.
    fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs> {
        if self.is_shut_down {
            return None;
        }
        if let Some(left) = qp.kernel_qps.gsi_time_left() {
            if left != 0 && qp.queues.restart_cause().is_none() && !qp.gdma().is_halted() {
                return Some(left);
            }
            self.stop_for_removal(qp);
            return None;
        }
        if sleep::bars_connections() {
            if qp.queues.pause() && !qp.is_stopped {
                qp.is_stopped = qp.move_to(State::Error).is_ok();
                qp.queues.drop_sends();
            }
            return Some(MIN_HOLDOFF_MS);
        }
        let cause = qp.queues.restart_cause()?;
        let waited = self.last_attempt.map_or(Msecs::MAX, ms_since);
        if waited < self.holdoff {
            return Some(self.holdoff - waited);
        }
        self.log_restart(qp, cause);
        let result = self.restart(qp);
        self.last_attempt = Some(Instant::now());
        if result.is_err() {
            // ib_cm cannot destroy a connection until its last MAD has completed.
            qp.queues.drop_sends();
            self.holdoff = (2 * self.holdoff).min(MAX_HOLDOFF_MS);
            return Some(self.holdoff);
        }
        self.restarts.add(1, Relaxed);
        self.holdoff = MIN_HOLDOFF_MS;
        None
    }
}

impl GsiRecovery {
    fn log_restart(&self, qp: &LiveQp, cause: Option<VendorError>) {
        let (gdma, port) = (qp.gdma(), self.port);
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
        qp.queues.unmap_ids();
        qp.queues.discard_cqes();
        Ok(())
    }

    fn restart(&mut self, qp: &mut LiveQp) -> Result {
        self.destroy_failed(qp)?;
        let (firmware, mut rings) = self.args.create().inspect_err(|&error| match error {
            ETIMEDOUT => self.may_have_orphan = true,
            EPROTO if self.may_have_orphan => {
                let cause = "firmware refuses a new GSI QP";
                qp.gdma().reset_to_recover(cause);
            }
            _ => {}
        })?;
        self.may_have_orphan = false;
        let sq_psn = qp.queues.move_to(&mut rings);
        let handle = firmware.handle;
        firmware.entry.set_handler(qp.queues.clone());
        if firmware.entry.had_fatal_event() {
            qp.queues.report_fault();
        }
        (qp.firmware, qp.is_stopped) = (Some(firmware), false);
        map_ids(&qp.queues)?;

        let [init, rtr, rts] = self.transitions;
        let rts = rts.map(|command| ModifyQp { sq_psn, ..command });
        for mut command in [init, rtr, rts].into_iter().flatten() {
            command.qp = handle;
            qp.send(&command)?;
        }
        // The new QP may have failed too, while the commands above were under way.
        qp.queues.resume().then_some(()).ok_or(EIO)
    }
}
