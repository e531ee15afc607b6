// SPDX-License-Identifier: GPL-2.0

//! The firmware side of a kernel QP: stopping it, and what follows an asynchronous fault.
//!
//! A completion tells the consumer to free the request's buffer. So the driver flushes a QP only
//! after the device has stopped it.

use super::{engine::EngineQp, gsi::Gsi, KernelQps, Queues};
use gdma::object::AnyFirmwareObject;
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    time::Msecs,
};
use mana_hw::command::queue::ModifyQp;
use rdma::{event::QpEvents, verbs::qp::State, work::WorkHandler};

/// A QP in firmware. Dropping it takes the QP out of the table before firmware can reuse its ids.
pub(super) struct FirmwareQp {
    pub(super) engine: EngineQp,
    pub(super) object: KBox<dyn AnyFirmwareObject>,
}

/// A kernel QP between its create and its destroy verb.
pub(super) struct LiveQp {
    pub(super) queues: Arc<Queues>,
    /// `None` while a GSI QP restarts, and after a destroy was the only way to stop the QP.
    pub(super) firmware: Option<FirmwareQp>,
    /// Whether a command has stopped the QP since its last reset.
    pub(super) is_stopped: bool,
    pub(super) events: QpEvents,
    pub(super) kernel_qps: Arc<KernelQps>,
}

impl LiveQp {
    pub(super) fn engine(&self) -> Result<&EngineQp> {
        Ok(&self.firmware.as_ref().ok_or(EIO)?.engine)
    }

    pub(super) fn move_to(&self, state: State) -> Result {
        self.send(&self.engine()?.handle.move_to(state))
    }

    pub(super) fn send(&self, command: &ModifyQp) -> Result {
        self.queues.gdma.call(command)
    }

    /// Stops the QP in the device, and then flushes it. After an error it may still be running.
    pub(super) fn stop(&mut self) -> Result {
        if !self.is_stopped {
            let moved = self.move_to(State::Error);
            // An error CQE says by itself that the QP has stopped.
            if moved.is_err() && !self.queues.has_failed() {
                self.queues.work.lock().close();
                match (moved, self.move_to(State::Reset)) {
                    (_, Ok(())) => {}
                    // Firmware is dead, and a consumer cannot disconnect without draining.
                    (Err(ETIMEDOUT), Err(ETIMEDOUT)) => self.kernel_qps.suspect_dead_engine(),
                    // The consumer frees its buffers whatever the driver answers.
                    _ if self.kernel_qps.is_removing() => self.firmware = None,
                    _ => return moved,
                }
            }
            self.is_stopped = true;
        }
        self.queues.fail();
        Ok(())
    }
}

/// What the control path keeps for a kernel QP.
pub(super) struct Owned {
    pub(super) qp: LiveQp,
    pub(super) gsi: Option<KBox<Gsi>>,
}

/// Orders the commands about one kernel QP. Its work item handles the QP's faults.
#[pin_data]
pub(crate) struct Control {
    /// The destroy verb empties this, which also ends the cycle of references through `queues`.
    #[pin]
    pub(super) owned: Mutex<Option<Owned>>,
}

impl Control {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            owned <- new_mutex!(None),
        })
    }

    pub(super) fn stop_for_removal(&self) {
        match &mut *self.owned.lock() {
            Some(Owned { qp, gsi: Some(gsi) }) => gsi.shut_down(qp),
            // During removal it cannot fail.
            Some(Owned { qp, .. }) => drop(qp.stop()),
            None => {}
        }
    }
}

impl WorkHandler for Control {
    fn run(&self) -> Option<Msecs> {
        let mut owned = self.owned.lock();
        let Owned { qp, gsi } = (*owned).as_mut()?;
        if let Some(gsi) = gsi {
            return gsi.recover(qp);
        }
        if qp.queues.has_fault() {
            // A refusal is logged. The consumer hears of the fault, and can try again by draining.
            let _ = qp.stop();
            qp.events.fatal();
        }
        None
    }
}
