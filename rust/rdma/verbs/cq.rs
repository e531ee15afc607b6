// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    datapath::wc::Completions,
    device::{Device, Provider},
    event::{CqEvents, EventGate},
    object::{errno, Object},
    restrack::DriverAttrs,
    uverbs::udata::User,
};
use compat::code::EOPNOTSUPP;
use kernel::{
    error::{from_result, VTABLE_DEFAULT_ERROR},
    prelude::*,
};

/// The attributes of a new completion queue.
pub struct InitAttr {
    /// The minimum number of entries.
    pub entries: u32,
    /// The completion vector. It is below the device's number of vectors.
    pub vector: u32,
    /// Whether this is a user CQ with a completion channel. Other user CQs need no events.
    pub has_channel: bool,
    /// Delivers the CQ's events.
    pub events: CqEvents,
}

/// The completions for which a consumer wants an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    /// `IB_CQ_SOLICITED`: solicited receives, and errors.
    Solicited,
    /// `IB_CQ_NEXT_COMP`: any completion.
    Next,
}

/// The provider's data for a completion queue.
#[vtable]
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a CQ for `user`, or for a kernel consumer if that is `None`.
    ///
    /// # Errors
    ///
    /// An error goes to the caller of the verb.
    fn new(provider: &P, attr: InitAttr, user: Option<User<'_, P>>) -> Result<impl PinInit<Self>>;

    /// Returns the number of entries that the CQ holds.
    fn entries(&self) -> u32;

    /// Moves work completions to `out`, until it is full or none is left. It must not sleep.
    ///
    /// # Errors
    ///
    /// An error goes to the consumer, which then ignores the completions in `out`.
    fn poll(&self, out: &mut Completions<'_>) -> Result;

    /// Requests one completion event. It must not sleep.
    ///
    /// With `report_missed`, it returns whether the CQ may hold completions already. The consumer
    /// must poll again if so.
    ///
    /// # Errors
    ///
    /// An error goes to the consumer.
    fn req_notify(&self, notify: Notify, report_missed: bool) -> Result<bool>;

    /// Delays each event until there are `count` completions, or for at most `period_us`.
    ///
    /// # Errors
    ///
    /// An error goes to the caller of the verb.
    fn moderate(&self, _count: u16, _period_us: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Adds the CQ's driver attributes for resource tracking.
    ///
    /// # Errors
    ///
    /// The errors of [`DriverAttrs::put`].
    fn describe(&self, _attrs: &mut DriverAttrs) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

#[pin_data]
struct CqData<T> {
    // Fields drop in order, so events end before the provider's data does.
    gate: EventGate<bindings::ib_cq>,
    #[pin]
    provider: T,
}

type Cq<P> = Object<bindings::ib_cq, CqData<<P as Provider>::Cq>>;

/// Returns the provider's data for a CQ.
///
/// # Safety
///
/// `raw` must be a CQ on a device of `P`, and stay live for `'a`.
#[inline]
pub(crate) unsafe fn from_raw<'a, P: Provider>(raw: *mut bindings::ib_cq) -> &'a P::Cq {
    // SAFETY: Each CQ on a device of `P` is a `Cq<P>`, and this one is live for `'a`.
    unsafe { &Cq::<P>::data(raw).provider }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = Cq::<P>::SIZE;
    ops.create_cq = Some(create_cq::<P>);
    ops.pre_destroy_cq = Some(pre_destroy_cq::<P>);
    ops.destroy_cq = Some(Cq::<P>::destroy_verb);
    ops.poll_cq = Some(poll_cq::<P>);
    ops.req_notify_cq = Some(req_notify_cq::<P>);
    if P::Cq::HAS_MODERATE {
        ops.modify_cq = Some(modify_cq::<P>);
    }
    if P::Cq::HAS_DESCRIBE {
        ops.fill_res_cq_entry = Some(fill_res_cq_entry::<P>);
    }
}

/// # Safety
///
/// Only ib_core may call this, as `create_cq` of a device that was registered for `P`.
unsafe extern "C" fn create_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    bundle: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: ib_core passes a new CQ on a live device, and a fully initialised `attr`.
    let (device, attr) = unsafe { (Device::<P>::from_raw((*raw).device), attr.read()) };
    // SAFETY: The device is valid, and its number of vectors does not change after set-up.
    let vectors = unsafe { (*device.as_raw()).num_comp_vectors } as u32;
    from_result(|| {
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        // Some kernel consumers count their vectors up without a bound.
        let vector = attr.comp_vector.checked_rem(vectors).ok_or(EINVAL)?;
        // SAFETY: `bundle` is null or belongs to this verb, and so does its `udata`.
        let user = unsafe { User::new(device, bindings::rdma_helper_bundle_udata(bundle)) };
        let gate = EventGate::new()?;
        let attr = InitAttr {
            entries: attr.cqe,
            vector,
            // uverbs uses the completion channel as the CQ's context.
            // SAFETY: `raw` is valid, and ib_core set the field before the call.
            has_channel: user.is_some() && unsafe { !(*raw).cq_context.is_null() },
            events: CqEvents(gate.target()),
        };
        if user.is_some() {
            // SAFETY: uverbs sets the completion handler before it calls this verb.
            unsafe { gate.allow_completions() };
        }
        let provider = P::Cq::new(device, attr, user)?;
        // SAFETY: ib_core allocated `size_ib_cq` bytes. It calls `destroy_cq`, which drops the
        // gate, before it frees them. The verb cannot fail from here on.
        unsafe {
            Cq::<P>::init(raw, pin_init!(CqData { gate, provider <- provider }));
            (*raw).cqe = from_raw::<P>(raw).entries() as c_int;
            Cq::<P>::data(raw).gate.open(raw);
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only ib_core may call this, as `pre_destroy_cq` of a device that was registered for `P`.
unsafe extern "C" fn pre_destroy_cq<P: Provider>(raw: *mut bindings::ib_cq) -> c_int {
    // SAFETY: ib_core passes a live CQ.
    unsafe { Cq::<P>::data(raw) }.gate.close();
    0
}

/// # Safety
///
/// Only `ib_poll_cq` may call this, on a device that was registered for `P`.
unsafe extern "C" fn poll_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    room: c_int,
    array: *mut bindings::ib_wc,
) -> c_int {
    let room = room.max(0);
    // SAFETY: The caller of `ib_poll_cq` passes a live CQ, and an array of `room` entries.
    let (cq, mut out) = unsafe {
        (
            from_raw::<P>(raw),
            Completions::new(raw, array, room as u32),
        )
    };
    match cq.poll(&mut out) {
        Ok(()) => room.wrapping_sub(out.room() as c_int),
        Err(error) => error.to_errno(),
    }
}

/// # Safety
///
/// Only `ib_req_notify_cq` may call this, on a device that was registered for `P`.
unsafe extern "C" fn req_notify_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    use bindings::ib_cq_notify_flags as Flags;
    let notify = if flags.0 & Flags::IB_CQ_SOLICITED_MASK.0 == Flags::IB_CQ_SOLICITED.0 {
        Notify::Solicited
    } else {
        Notify::Next
    };
    let report_missed = flags.0 & Flags::IB_CQ_REPORT_MISSED_EVENTS.0 != 0;
    // SAFETY: The caller of `ib_req_notify_cq` passes a live CQ.
    let cq = unsafe { Cq::<P>::data(raw) };
    // SAFETY: A consumer arms a CQ only when it is ready for the event.
    unsafe { cq.gate.allow_completions() };
    from_result(|| Ok((cq.provider.req_notify(notify, report_missed)? && report_missed).into()))
}

/// # Safety
///
/// Only ib_core may call this, as `modify_cq` of a device that was registered for `P`.
unsafe extern "C" fn modify_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    count: u16,
    period_us: u16,
) -> c_int {
    // SAFETY: ib_core passes a live CQ.
    errno(unsafe { from_raw::<P>(raw) }.moderate(count, period_us))
}

/// # Safety
///
/// Only ib_core may call this, as `fill_res_cq_entry` of a device that was registered for `P`.
unsafe extern "C" fn fill_res_cq_entry<P: Provider>(
    message: *mut bindings::sk_buff,
    raw: *mut bindings::ib_cq,
) -> c_int {
    // SAFETY: ib_core passes the message that it is building, and holds a reference to the CQ.
    unsafe { DriverAttrs::fill(message, |attrs| from_raw::<P>(raw).describe(attrs)) }
}
