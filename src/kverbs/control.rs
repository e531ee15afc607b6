// SPDX-License-Identifier: GPL-2.0

//! The control path of a kernel QP: stopping it in firmware, and handling asynchronous faults.
//!
//! A work completion tells the consumer that it may free the buffer. So the driver flushes a QP
//! only after the device has stopped it.

use super::{datapath::QpDatapath, gsi::GsiRecovery, teardown::KernelQps};
use crate::rnic::qp::RnicQp;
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
    /// Whether a command has stopped the QP since its last reset.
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

    /// Stops the QP in the device, and then flushes it. After an error the QP may still be running.
    pub(super) fn force_error(&mut self) -> Result {
        if !self.is_stopped {
            let moved = self.move_to(State::Error);
            // If the QP is flushing already, an error CQE has shown that it has stopped.
            if moved.is_err() && !self.datapath.is_flushing() {
                self.datapath.queues.with(|queues| queues.close());
                match (moved, self.move_to(State::Reset)) {
                    (_, Ok(())) => {}
                    // Firmware is dead. The flush must come, or the consumer cannot disconnect.
                    (Err(ETIMEDOUT), Err(ETIMEDOUT)) => self.kernel_qps.check_gsi_progress(),
                    // The consumer is about to free its buffers, so the QP is destroyed instead.
                    _ if self.kernel_qps.is_removing() => self.firmware = None,
                    _ => return moved,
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
        if qp.datapath.has_fault() {
            // A refusal is logged. The consumer still gets the event, and its drain tries again.
            let _ = qp.force_error();
            qp.events.fatal();
        }
        None
    }
}
