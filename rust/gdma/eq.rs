// SPDX-License-Identifier: GPL-2.0

//! Event queues, which mana.ko reads in its interrupt handlers.

use crate::{bindings, Gdma};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};
use mana_hw::id::{EqId, QueueId};

/// Hears of queue pairs that have failed.
pub trait FatalHandler: Send + Sync + 'static {
    /// Runs in hard interrupt context, with a number that comes unchecked from the device.
    fn qp_failed(&self, qp: QueueId);
}

/// A share in one of the function's interrupts.
///
/// # Invariants
///
/// It holds a reference to the interrupt context at `index`.
struct Interrupt {
    gdma: Arc<Gdma>,
    index: c_int,
    number: c_uint,
}

impl Interrupt {
    fn new(gdma: &Arc<Gdma>, wanted: u32) -> Result<Self> {
        // SAFETY: By the invariant of `Gdma`.
        let usable = unsafe { (*gdma.context()).num_msix_usable };
        let mut index = wanted.checked_rem(usable).ok_or(ENODEV)?.try_into()?;
        // SAFETY: Likewise. The result is valid until the reference is put.
        let number = unsafe {
            (*from_err_ptr(bindings::mana_gd_get_gic(gdma.context(), false, &mut index))?).irq
        };
        // INVARIANT: The reference was just taken.
        Ok(Self {
            gdma: gdma.clone(),
            index,
            number,
        })
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: The reference is ours by the type invariant.
        unsafe { bindings::mana_gd_put_gic(self.gdma.context(), false, self.index) };
    }
}

/// An event queue.
///
/// # Invariants
///
/// It owns `raw`, which is on `interrupt`. The queue's context, if any, is `_handler`.
pub struct EventQueue {
    raw: *mut bindings::gdma_queue,
    interrupt: Interrupt,
    _handler: Option<Arc<dyn FatalHandler>>,
}

// SAFETY: A queue may be destroyed from any thread.
unsafe impl Send for EventQueue {}

// SAFETY: A shared reference only gives the id, which does not change.
unsafe impl Sync for EventQueue {}

impl EventQueue {
    /// A queue for the fatal errors of QPs. It shares the command channel's interrupt.
    pub fn for_errors<H: FatalHandler>(gdma: &Arc<Gdma>, handler: Arc<H>) -> Result<Self> {
        let context = Arc::as_ptr(&handler).cast_mut().cast();
        // SAFETY: `on_event` takes an `H`, and `handler` keeps it.
        unsafe { Self::new(gdma, 0, Some(on_event::<H>), context, Some(handler)) }
    }

    /// # Safety
    ///
    /// `callback` must be safe to call with `context` for as long as `handler` lives.
    unsafe fn new(
        gdma: &Arc<Gdma>,
        interrupt: u32,
        callback: bindings::gdma_eq_callback,
        context: *mut c_void,
        handler: Option<Arc<dyn FatalHandler>>,
    ) -> Result<Self> {
        let interrupt = Interrupt::new(gdma, interrupt)?;
        let mut raw = core::ptr::null_mut();
        // SAFETY: Zeroes are a valid specification, and that of an EQ uses the `eq` member. The
        // device is valid by the invariant of `Gdma`, and on success so is `raw`.
        unsafe {
            let mut spec: bindings::gdma_queue_spec = core::mem::zeroed();
            (spec.type_, spec.queue_size) = (bindings::GDMA_EQ, bindings::MANA_HELPER_EQ_SIZE);
            let eq = &mut spec.__bindgen_anon_1.eq;
            (eq.callback, eq.context) = (callback, context);
            eq.log2_throttle_limit = bindings::LOG2_EQ_THROTTLE as usize;
            eq.msix_index = interrupt.index as u32;
            to_result(bindings::mana_gd_create_mana_eq(
                gdma.raw(),
                &spec,
                &mut raw,
            ))?;
            // The EQ's interrupt handler may already be running, so no reference may be made.
            // CAST: `ManuallyDrop` is a transparent wrapper.
            let eq = (&raw mut (*raw).__bindgen_anon_1.eq)
                .cast::<bindings::gdma_queue__bindgen_ty_1__bindgen_ty_1>();
            (*eq).irq = interrupt.number;
        }
        // INVARIANT: The queue was just made so.
        Ok(Self {
            raw,
            interrupt,
            _handler: handler,
        })
    }

    /// Its name in commands.
    pub fn id(&self) -> EqId {
        // SAFETY: The queue is valid by the type invariant.
        EqId(unsafe { (*self.raw).id })
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        // SAFETY: The queue is ours by the type invariant. This waits for its callback.
        unsafe { bindings::mana_gd_destroy_queue(self.interrupt.gdma.context(), self.raw) };
    }
}

/// The EQ of a completion vector. Its events go through the [`crate::cq_table`].
///
/// # Invariants
///
/// `_owner` keeps the EQ at `raw`. mana.ko has made no CQ on it, and no other `CompletionEq` has it.
pub struct CompletionEq {
    raw: *mut bindings::gdma_queue,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: The owner is `Send` and `Sync`, and `raw` is not tied to a thread.
unsafe impl Send for CompletionEq {}

// SAFETY: A shared reference only reads the id, and the count of throttle events as mana.ko does.
unsafe impl Sync for CompletionEq {}

impl CompletionEq {
    /// Creates the RDMA device's EQ for completion vector number `vector`.
    pub fn new(gdma: &Arc<Gdma>, vector: u32) -> Result<Self> {
        let (interrupt, context) = (vector.wrapping_add(1), core::ptr::null_mut());
        // SAFETY: There is no callback.
        let eq = unsafe { EventQueue::new(gdma, interrupt, None, context, None) }?;
        // SAFETY: The EQ is new, and `eq` keeps it.
        Ok(unsafe { Self::from_raw(eq.raw, Arc::new(eq, GFP_KERNEL)?) })
    }

    /// # Safety
    ///
    /// The arguments must satisfy the type invariant.
    pub(crate) unsafe fn from_raw(
        raw: *mut bindings::gdma_queue,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { raw, _owner: owner }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::gdma_queue {
        self.raw
    }

    pub(crate) fn id(&self) -> EqId {
        // SAFETY: The EQ is valid by the type invariant.
        EqId(unsafe { (*self.raw).id })
    }

    /// How many throttle events mana.ko has read from the EQ.
    pub(crate) fn throttle_events(&self) -> u64 {
        // SAFETY: The EQ is valid by the type invariant.
        unsafe { bindings::mana_helper_eq_throttles(self.raw) }
    }
}

/// # Safety
///
/// `context` must be an `H`, and `event` must be valid.
unsafe extern "C" fn on_event<H: FatalHandler>(
    context: *mut c_void,
    _: *mut bindings::gdma_queue,
    event: *mut bindings::gdma_event,
) {
    // SAFETY: By the caller's promise.
    let (handler, event) = unsafe { (&*context.cast::<H>(), &*event) };
    if u32::from(event.type_) == bindings::GDMA_EQE_RNIC_QP_FATAL {
        handler.qp_failed(QueueId(event.details[0]));
    }
}
