// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    bindings,
    device::{Device, Provider},
    object::{errno, Object},
    uverbs::udata::User,
};
use kernel::prelude::*;

/// The provider's data for a protection domain.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Allocates a domain for `user`, or for the kernel module named `consumer`.
    fn new(
        provider: &P,
        user: Option<User<'_, P>>,
        consumer: Option<&CStr>,
    ) -> Result<impl PinInit<Self>>;
}

type Pd<P> = Object<bindings::ib_pd, <P as Provider>::Pd>;

/// The device and the data of a domain.
///
/// # Safety
///
/// `raw` must be a domain on a device of `P` that lasts for `'a`.
pub(crate) unsafe fn from_raw<'a, P: Provider>(
    raw: *mut bindings::ib_pd,
) -> (&'a Device<P>, &'a P::Pd) {
    // SAFETY: By the caller's promise.
    unsafe { (Device::from_raw((*raw).device), Pd::<P>::data(raw)) }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_pd = Pd::<P>::SIZE;
    ops.alloc_pd = Some(alloc_pd::<P>);
    ops.dealloc_pd = Some(Pd::<P>::destroy_verb);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_pd<P: Provider>(
    raw: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new domain on our device.
    let device = unsafe { Device::<P>::from_raw((*raw).device) };
    // SAFETY: It passes the caller's udata, or null.
    let user = unsafe { User::new(device, udata) };
    // SAFETY: It has set the name to null, or to a C string that outlives the domain.
    let consumer = unsafe {
        let name = (*raw).res.kern_name;
        (!name.is_null()).then(|| CStr::from_char_ptr(name))
    };
    let data = P::Pd::new(device, user, consumer);
    // SAFETY: It allocated `size_ib_pd` bytes, and calls `dealloc_pd` before it frees them.
    errno(data.map(|data| unsafe { Pd::<P>::init(raw, data) }))
}
