// SPDX-License-Identifier: GPL-2.0

//! The control path of a kernel QP: stopping it in firmware, and handling asynchronous faults.
//!
//! A work completion tells the consumer that it may free the buffer. So the driver flushes a QP
//! only after the device has stopped it.

use super::{datapath::QpDatapath, gsi::GsiRecovery, teardown::KernelQps};
use crate::rnic::qp::RnicQp;
use gdma::object::AnyFirmwareObject;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    time::Msecs,
};
use mana_hw::command::queue::ModifyQp;
use rdma::{event::QpEvents, verbs::qp::State, work::WorkHandler};

/// A kernel QP between its create verb and its destroy verb.
pub(super) struct LiveQp {
    pub(super) datapath: Arc<QpDatapath>,
    /// `None` while a GSI QP restarts, and after a destroy was the only way to stop the QP.
    pub(super) firmware: Option<RnicQp>,
    /// The firmware QP, while firmware has not confirmed its destroy.
    pub(super) undestroyed: Option<KBox<dyn AnyFirmwareObject>>,
    /// Whether the device is known to have stopped the QP since its last reset.
    pub(super) is_stopped: bool,
    pub(super) events: QpEvents,
    pub(super) kernel_qps: Arc<KernelQps>,
}

impl LiveQp {
    pub(super) fn firmware(&self) -> Result<&RnicQp> {
        self.firmware.as_ref().ok_or(EIO)
    }

    pub(super) fn move_to(&self, state: State) -> Result {
        self.send(&self.firmware()?.state_command(state))
    }

    pub(super) fn send(&self, command: &ModifyQp) -> Result {
        self.datapath.gdma.call(command)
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
        self.datapath
            .gdma
            .halt("firmware does not stop a kernel QP");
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
                self.datapath.queues.with(|queues| queues.close());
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
        self.datapath.start_flushing();
        Ok(())
    }
}

pub(super) struct ControlState {
    pub(super) qp: LiveQp,
    pub(super) gsi: Option<KBox<GsiRecovery>>,
}

/// Serialises the firmware commands for one kernel QP. As a work item it handles the QP's faults.
#[pin_data]
pub(super) struct QpControl {
    /// The destroy verb sets this to `None`. That also breaks the reference cycle with the data
    /// path.
    #[pin]
    pub(super) state: Mutex<Option<ControlState>>,
}

impl QpControl {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            state <- new_mutex!(None),
        })
    }

    pub(super) fn stop_for_removal(&self) {
        match &mut *self.state.lock() {
            Some(ControlState { qp, gsi: Some(gsi) }) => gsi.shut_down(qp),
            Some(ControlState { qp, .. }) => {
                // This cannot fail during removal.
                let _ = qp.force_error();
                // Each request that has not been polled is flushed, even if it has succeeded. Once
                // ib_srp has been refused a new QP, a successful send corrupts its free list.
                qp.datapath.discard_cqes();
            }
            None => {}
        }
    }
}

impl WorkHandler for QpControl {
    fn run(&self) -> Option<Msecs> {
        let mut state = self.state.lock();
        let ControlState { qp, gsi } = (*state).as_mut()?;
        if let Some(gsi) = gsi {
            return gsi.recover(qp);
        }
        let is_fatal = qp.datapath.take_fault_event();
        if is_fatal || qp.datapath.is_flushing() {
            // A refusal is logged. The consumer still gets the event, and its drain tries again.
            let _ = qp.force_error();
        }
        if is_fatal {
            qp.events.fatal();
        }
        None
    }
}
