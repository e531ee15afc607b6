// SPDX-License-Identifier: GPL-2.0

//! The control path of a kernel QP: stopping it in firmware, and handling asynchronous faults.
//!
//! A work completion tells the consumer that it may free the buffer. So the driver flushes a QP
//! only after the device has stopped it.

use super::{
    host::{Qp, QpName},
    teardown::KernelQps,
};
use crate::rnic::{qp::RnicQp, qp_table::FaultHandler};
use gdma::{object::AnyFirmwareObject, Gdma};
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{new_mutex, Arc, Mutex},
    time::Msecs,
};
use mana_hw::{command::queue::ModifyQp, host::Owner, key::MemoryKey};
use rdma::{
    event::QpEvents,
    sleep::is_freezable_thread,
    verbs::qp::State,
    work::{Work, WorkHandler, WorkQueue},
};

/// How often the driver looks for error CQEs in a CQ that its consumer never arms.
const UNREAD_ERRORS_MS: Msecs = 1000;

/// The kernel's own part of an engine's QP.
pub(crate) struct QpOwner {
    pub(super) control: Pin<KBox<Work<QpControl>>>,
    pub(super) name: QpName,
    pub(super) dma_key: MemoryKey,
    /// Whether a kernel thread that system sleep freezes has created the QP.
    pub(super) has_freezable_owner: bool,
}

impl QpOwner {
    pub(super) fn new(workqueue: WorkQueue, name: QpName, dma_key: MemoryKey) -> Result<Self> {
        let class = (c"mana_rdma QP fault", static_lock_class!());
        let control = pin_init!(QpControl {
            state <- new_mutex!(None),
        });
        Ok(Self {
            control: KBox::pin_init(Work::new(workqueue, class, control), GFP_KERNEL)?,
            name,
            dma_key,
            has_freezable_owner: is_freezable_thread(),
        })
    }
}

impl Owner for QpOwner {
    fn handle_failure(&self) {
        self.control.run_now();
    }
}

impl FaultHandler for Qp {
    fn fault(&self) {
        self.report_fault();
    }
}

/// A kernel QP between its create verb and its destroy verb.
pub(super) struct LiveQp {
    pub(super) queues: Arc<Qp>,
    /// `None` while the QP restarts, and after a destroy was the only way to stop the QP.
    pub(super) firmware: Option<RnicQp>,
    /// The firmware QP, while firmware has not confirmed its destroy.
    pub(super) undestroyed: Option<KBox<dyn AnyFirmwareObject>>,
    /// Whether the device is known to have stopped the QP since its last reset.
    pub(super) is_stopped: bool,
    pub(super) events: QpEvents,
    pub(super) kernel_qps: Arc<KernelQps>,
}

impl LiveQp {
    pub(super) fn gdma(&self) -> &Gdma {
        &self.queues.owner.name.gdma
    }

    pub(super) fn firmware(&self) -> Result<&RnicQp> {
        self.firmware.as_ref().ok_or(EIO)
    }

    pub(super) fn move_to(&self, state: State) -> Result {
        self.send(&self.firmware()?.state_command(state))
    }

    pub(super) fn send(&self, command: &ModifyQp) -> Result {
        self.gdma().call(command)
    }

    /// Destroys the firmware QP, if there is one. After a refusal it may be called again.
    pub(super) fn destroy(&mut self) -> Result {
        if let Some(firmware) = self.firmware.take() {
            self.undestroyed = Some(firmware.into_object());
        }
        self.undestroyed
            .iter_mut()
            .try_for_each(|qp| qp.try_release())?;
        self.undestroyed = None;
        Ok(())
    }

    /// Stops the QP without firmware's help, at the price of a reset of the PCI function.
    pub(super) fn halt(&mut self) {
        self.gdma().halt("firmware does not stop a kernel QP");
        self.is_stopped = true;
    }

    /// Stops a QP that will not be used again, because its consumer is about to free its buffers.
    pub(super) fn stop_for_good(&mut self) {
        if !self.is_stopped && self.destroy().is_err() {
            self.halt();
        }
        self.is_stopped = true;
    }

    /// Stops the QP in the device, and then flushes it. After an error the QP may still be running.
    pub(super) fn force_error(&mut self) -> Result {
        if !self.is_stopped {
            if let Err(error) = self.move_to(State::Error) {
                self.queues.close();
                match self.move_to(State::Reset) {
                    Ok(()) => {}
                    // The flush must come, or the consumer cannot disconnect.
                    Err(ETIMEDOUT) => self.halt(),
                    Err(_) if self.kernel_qps.is_removing() => self.stop_for_good(),
                    Err(_) => return Err(error),
                }
            }
            self.is_stopped = true;
        }
        self.queues.fail();
        Ok(())
    }
}

/// What the driver does about a QP that fails.
pub(super) trait Recovery: Send {
    /// Follows a modify verb that has sent `command`, and has left the QP in `state`.
    fn modified(&mut self, qp: &LiveQp, state: State, command: ModifyQp);

    /// Handles a failure, if there is one. Returns when to run again.
    fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs>;

    /// Stops the QP for good, because the device is being removed.
    fn stop_for_removal(&mut self, qp: &mut LiveQp);
}

/// The [`Recovery`] that the verbs prescribe. It stops the QP, and flushes it.
pub(super) struct Flush;

impl Recovery for Flush {
    fn modified(&mut self, qp: &LiveQp, _state: State, _command: ModifyQp) {
        if qp.queues.can_fail_unnoticed() {
            qp.queues.owner.control.run_after(UNREAD_ERRORS_MS);
        }
    }

    fn recover(&mut self, qp: &mut LiveQp) -> Option<Msecs> {
        qp.queues.find_unread_errors();
        let is_fatal = qp.queues.take_fault_event();
        if qp.queues.has_failed() {
            // A refusal is logged. The consumer still gets the event, and its drain tries again.
            let _ = qp.force_error();
        }
        if is_fatal {
            qp.events.fatal();
        }
        qp.queues.can_fail_unnoticed().then_some(UNREAD_ERRORS_MS)
    }

    fn stop_for_removal(&mut self, qp: &mut LiveQp) {
        // This cannot fail during removal.
        let _ = qp.force_error();
        // Each request that has not been polled is flushed, even if it has succeeded. Once ib_srp
        // has been refused a new QP, a successful send corrupts its free list.
        qp.queues.discard_cqes();
    }
}

/// Serialises the firmware commands for one kernel QP. As a work item it handles the QP's faults.
#[pin_data]
pub(super) struct QpControl {
    /// The destroy verb sets this to `None`. That also breaks the reference cycle with the queues.
    #[pin]
    pub(super) state: Mutex<Option<(LiveQp, KBox<dyn Recovery>)>>,
}

impl QpControl {
    pub(super) fn stop_if_removing(&self) {
        if let Some((qp, recovery)) = &mut *self.state.lock() {
            if qp.kernel_qps.is_removing() {
                recovery.stop_for_removal(qp);
            }
        }
    }
}

impl WorkHandler for QpControl {
    fn run(&self) -> Option<Msecs> {
        let mut state = self.state.lock();
        let (qp, recovery) = (*state).as_mut()?;
        // The poll that took an error CQE has done this only for its own CQ.
        qp.queues.schedule_flush();
        recovery.recover(qp)
    }
}
