// SPDX-License-Identifier: GPL-2.0

//! Calling a consumer's completion handler and event handlers.
//!
//! [`CqEvents`] and [`QpEvents`] deliver events only between the successful end of the create verb
//! and the start of the destroy verb. At other times they do nothing, so they may outlive their
//! object.
//!
//! Their methods work in any context, and run one handler of an object at a time. A handler may
//! poll and post. So the caller must hold no lock that those verbs take.

use crate::{
    bindings,
    sync::{new_irq_save_lock, IrqSaveLock, Once},
};
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
};

/// # Invariants
///
/// The pointer, if any, is to a live verbs object whose handlers may be called.
struct Target<C>(Option<NonNull<C>>);

// SAFETY: ib_core allows the handlers of a verbs object to be called on any CPU.
unsafe impl<C> Send for Target<C> {}

/// A revocable pointer to a verbs object. Its lock is held while a handler runs.
pub(crate) struct EventTarget<C>(Arc<Shared<C>>);

#[pin_data]
struct Shared<C> {
    #[pin]
    target: IrqSaveLock<Target<C>>,
    /// Whether a CQ's completion handler is ready. `ib_alloc_cq` sets the handler up only after the
    /// create verb has returned.
    may_complete: Atomic<bool>,
}

impl<C> Clone for EventTarget<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> EventTarget<C> {
    /// Calls `deliver` with the live object, unless the gate is closed.
    fn with(&self, deliver: impl FnOnce(*mut C)) {
        self.0
            .target
            .with(|target| target.0.map(|object| deliver(object.as_ptr())));
    }
}

/// Decides whether events reach a verbs object. Dropping the gate closes it.
pub(crate) struct EventGate<C>(EventTarget<C>);

impl<C> EventGate<C> {
    /// Creates a closed gate.
    pub(crate) fn new() -> Result<Self> {
        // INVARIANT: There is no pointer.
        let shared = pin_init!(Shared {
            target <- new_irq_save_lock!(Target(None)),
            may_complete: Atomic::new(false),
        });
        Ok(Self(EventTarget(Arc::pin_init(shared, GFP_KERNEL)?)))
    }

    pub(crate) fn target(&self) -> EventTarget<C> {
        self.0.clone()
    }

    /// Lets events reach `object`.
    ///
    /// # Safety
    ///
    /// `object` must stay valid until `self` is dropped. Its create verb must be certain to
    /// succeed, because ib_uverbs frees an object's queued events only in the destroy verb.
    pub(crate) unsafe fn open(&self, object: *mut C) {
        // INVARIANT: The object is valid until `drop` closes the gate.
        self.0
             .0
            .target
            .with(|target| target.0 = NonNull::new(object));
    }

    /// Waits for a running handler, and lets no other start.
    pub(crate) fn close(&self) {
        self.0 .0.target.with(|target| target.0 = None);
    }
}

impl EventGate<bindings::ib_cq> {
    /// Lets completion events reach the CQ.
    ///
    /// # Safety
    ///
    /// The CQ's completion handler must be set up.
    #[inline]
    pub(crate) unsafe fn allow_completions(&self) {
        if !self.0 .0.may_complete.read_once() {
            self.0 .0.may_complete.store(true, Release);
        }
    }
}

impl<C> Drop for EventGate<C> {
    fn drop(&mut self) {
        self.close();
    }
}

/// Delivers the events of a completion queue.
#[derive(Clone)]
pub struct CqEvents(pub(crate) EventTarget<bindings::ib_cq>);

impl CqEvents {
    /// Calls the completion handler. It does nothing for a kernel CQ that has never been armed.
    pub fn completion(&self) {
        if !self.0 .0.may_complete.load(Acquire) {
            return;
        }
        // SAFETY: By the invariant of `Target` the CQ is live, and its handler may be called.
        // `may_complete` shows that the handler is set up.
        self.0.with(|cq| unsafe {
            if let Some(handler) = (*cq).comp_handler {
                handler(cq, (*cq).cq_context);
            }
        });
    }

    /// Raises `IB_EVENT_CQ_ERR`.
    pub fn error(&self) {
        // SAFETY: By the invariant of `Target` the CQ is live, and its handler may be called.
        self.0.with(|cq| unsafe {
            let mut event = bindings::ib_event {
                device: (*cq).device,
                element: bindings::ib_event__bindgen_ty_1 {
                    cq: ManuallyDrop::new(cq),
                },
                event: bindings::IB_EVENT_CQ_ERR,
            };
            if let Some(handler) = (*cq).event_handler {
                handler(&mut event, (*cq).cq_context);
            }
        });
    }
}

/// Delivers the events of a queue pair.
#[derive(Clone)]
pub struct QpEvents(pub(crate) EventTarget<bindings::ib_qp>);

impl QpEvents {
    /// Raises `IB_EVENT_QP_FATAL`.
    pub fn fatal(&self) {
        // SAFETY: By the invariant of `Target` the QP is live, and its handler may be called.
        self.0.with(|qp| unsafe {
            let mut event = bindings::ib_event {
                device: (*qp).device,
                element: bindings::ib_event__bindgen_ty_1 {
                    qp: ManuallyDrop::new(qp),
                },
                event: bindings::IB_EVENT_QP_FATAL,
            };
            if let Some(handler) = (*qp).event_handler {
                handler(&mut event, (*qp).qp_context);
            }
        });
    }
}
