// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    bindings,
    datapath::wc::Completions,
    device::{Device, Provider},
    event::{CqEvents, EventGate, WithEvents},
    object::{errno, Object},
    restrack::DriverAttrs,
    uverbs::udata::{self, User},
};
use kernel::{error::from_result, prelude::*};

/// What a new completion queue is asked to be.
pub struct Init {
    /// The least number of entries.
    pub entries: u32,
    /// Its completion vector, which is one that the device has.
    pub vector: u32,
    /// Whether it is a program's and has a completion channel. No other program's CQ has events.
    pub has_channel: bool,
    /// The way to its handlers.
    pub events: CqEvents,
}

/// The provider's data for a completion queue.
///
/// The kernel polls and arms only its own queues, in any context, so neither may sleep.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a queue for `user`, or for the kernel.
    fn new(provider: &P, init: Init, user: Option<User<'_, P>>) -> Result<impl PinInit<Self>>;

    /// How many entries it has.
    fn entries(&self) -> u32;

    /// Moves completions to `out`, until it is full or none is left.
    fn poll(&self, out: &mut Completions<'_>) -> Result;

    /// Asks for one event at the next completion, and returns whether any is waiting already.
    fn arm(&self) -> Result<bool>;

    /// Lets events wait for `count` completions, but for no more than `period_us`.
    fn moderate(&self, count: u16, period_us: u16) -> Result;

    /// Adds what an operator may want to know.
    fn describe(&self, detail: &mut DriverAttrs) -> Result;
}

type Cq<P> = Object<bindings::ib_cq, WithEvents<bindings::ib_cq, <P as Provider>::Cq>>;

/// # Safety
///
/// `raw` must be a queue on a device of `P` that lasts for `'a`.
#[inline]
pub(crate) unsafe fn from_raw<'a, P: Provider>(raw: *mut bindings::ib_cq) -> &'a P::Cq {
    // SAFETY: By the caller's promise.
    unsafe { &Cq::<P>::data(raw).data }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = Cq::<P>::SIZE;
    ops.create_cq = Some(create_cq::<P>);
    ops.pre_destroy_cq = Some(pre_destroy_cq::<P>);
    ops.destroy_cq = Some(Cq::<P>::destroy_verb);
    ops.poll_cq = Some(poll_cq::<P>);
    ops.req_notify_cq = Some(req_notify_cq::<P>);
    ops.modify_cq = Some(modify_cq::<P>);
    ops.fill_res_cq_entry = Some(fill_res_cq_entry::<P>);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn create_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    bundle: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: The core passes a new queue on our device, and valid attributes.
    let (device, attr) = unsafe { (Device::<P>::from_raw((*raw).device), &*attr) };
    // SAFETY: The count does not change after set-up.
    let vectors = unsafe { (*device.as_raw()).num_comp_vectors } as u32;
    from_result(|| {
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        // Some consumers in the kernel count vectors on without a bound.
        let vector = attr.comp_vector.checked_rem(vectors).ok_or(EINVAL)?;
        let keeper = EventGate::new()?;
        let init = Init {
            entries: attr.cqe,
            vector,
            // SAFETY: The core set both fields before the call.
            has_channel: unsafe { !(*raw).uobject.is_null() && !(*raw).cq_context.is_null() },
            events: CqEvents(keeper.0.clone()),
        };
        // SAFETY: The core passes the caller's bundle, or null.
        let user = unsafe { User::new(device, udata::of_bundle(bundle)) };
        let data = P::Cq::new(device, init, user)?;
        // SAFETY: It allocated `size_ib_cq` bytes, and calls `destroy_cq` before it frees them.
        // That drops the keeper, and nothing here fails any more.
        unsafe {
            Cq::<P>::init(raw, WithEvents::new(keeper, data));
            (*raw).cqe = from_raw::<P>(raw).entries() as c_int;
            Cq::<P>::data(raw).keeper.open(raw);
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn pre_destroy_cq<P: Provider>(raw: *mut bindings::ib_cq) -> c_int {
    // SAFETY: The core passes a live queue.
    unsafe { Cq::<P>::data(raw) }.keeper.0.close();
    0
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn poll_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    room: c_int,
    array: *mut bindings::ib_wc,
) -> c_int {
    let room = room.max(0);
    // SAFETY: The consumer passes a live queue, and an array of that many entries.
    let (cq, mut out) = unsafe { (from_raw::<P>(raw), Completions::new(array, room as u32)) };
    match cq.poll(&mut out) {
        Ok(()) => room.wrapping_sub(out.room() as c_int),
        Err(error) => error.to_errno(),
    }
}

/// An event for every completion satisfies a consumer that asks for solicited ones only.
///
/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn req_notify_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    flags: bindings::ib_cq_notify_flags,
) -> c_int {
    let report = flags.0 & bindings::ib_cq_notify_flags::IB_CQ_REPORT_MISSED_EVENTS.0 != 0;
    // SAFETY: The consumer passes a live queue.
    let cq = unsafe { from_raw::<P>(raw) };
    from_result(|| Ok((cq.arm()? && report).into()))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn modify_cq<P: Provider>(
    raw: *mut bindings::ib_cq,
    count: u16,
    period_us: u16,
) -> c_int {
    // SAFETY: The core passes a live queue.
    errno(unsafe { from_raw::<P>(raw) }.moderate(count, period_us))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn fill_res_cq_entry<P: Provider>(
    message: *mut bindings::sk_buff,
    raw: *mut bindings::ib_cq,
) -> c_int {
    // SAFETY: The core passes the message that it is building, and holds the queue.
    unsafe { DriverAttrs::fill(message, |detail| from_raw::<P>(raw).describe(detail)) }
}
