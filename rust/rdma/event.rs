// SPDX-License-Identifier: GPL-2.0

//! The way from a provider to a consumer's handlers.
//!
//! The handles here may outlive their object, and then do nothing. Their methods work in any
//! context, and run one handler of an object at a time. A handler may poll and post, so the caller
//! must hold no lock that those verbs take.

use crate::bindings;
use core::{mem::ManuallyDrop, ptr::NonNull};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// # Invariants
///
/// The pointer, if any, is to an object whose handlers may be called.
struct Target<C>(Option<NonNull<C>>);

// SAFETY: The handlers of verbs objects may be called on any CPU.
unsafe impl<C> Send for Target<C> {}

/// A pointer to a verbs object that can be taken back.
pub(crate) struct Gate<C>(Arc<SpinLockIrq<Target<C>>>);

impl<C> Clone for Gate<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> Gate<C> {
    /// Waits for a running handler, and lets no other start.
    pub(crate) fn close(&self) {
        self.0.lock().0 = None;
    }

    fn enter(&self, call: impl FnOnce(*mut C)) {
        let target = self.0.lock();
        if let Some(object) = target.0 {
            call(object.as_ptr());
        }
    }
}

/// Owns a [`Gate`], and closes it when it is dropped.
pub(crate) struct EventGate<C>(pub(crate) Gate<C>);

impl<C> EventGate<C> {
    /// A closed gate.
    pub(crate) fn new() -> Result<Self> {
        let target = new_spinlock_irq!(Target(None));
        Ok(Self(Gate(Arc::pin_init(target, GFP_KERNEL)?)))
    }

    /// Lets events reach `object`.
    ///
    /// # Safety
    ///
    /// `object` must stay valid until `self` is dropped. Its create verb must be certain to
    /// succeed: ib_uverbs frees the queued events of an object only when it destroys that.
    pub(crate) unsafe fn open(&self, object: *mut C) {
        // INVARIANT: The object is valid until `drop` closes the gate.
        self.0 .0.lock().0 = NonNull::new(object);
    }
}

impl<C> Drop for EventGate<C> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Reaches the handlers of a completion queue.
#[derive(Clone)]
pub struct CqEvents(pub(crate) Gate<bindings::ib_cq>);

impl CqEvents {
    /// Reports that there is a completion.
    pub fn completion(&self) {
        // SAFETY: The queue is valid by the invariant of `Target`.
        self.0.enter(|cq| unsafe {
            if let Some(handler) = (*cq).comp_handler {
                handler(cq, (*cq).cq_context);
            }
        });
    }

    /// Reports that the queue is broken.
    pub fn error(&self) {
        // SAFETY: The queue is valid by the invariant of `Target`.
        self.0.enter(|cq| unsafe {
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

/// Reaches the event handler of a queue pair.
#[derive(Clone)]
pub struct QpEvents(pub(crate) Gate<bindings::ib_qp>);

impl QpEvents {
    /// Reports that the queue pair has failed.
    pub fn fatal(&self) {
        // SAFETY: The queue pair is valid by the invariant of `Target`.
        self.0.enter(|qp| unsafe {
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

/// The provider's data for an object that has handlers. They are shut off before it is dropped.
#[pin_data]
pub(crate) struct WithEvents<C, T> {
    pub(crate) keeper: EventGate<C>,
    #[pin]
    pub(crate) data: T,
}

impl<C, T> WithEvents<C, T> {
    pub(crate) fn new(keeper: EventGate<C>, data: impl PinInit<T>) -> impl PinInit<Self> {
        pin_init!(Self { keeper, data <- data })
    }
}
