// SPDX-License-Identifier: GPL-2.0

//! The provider's private part of a request from user space.

use crate::{
    bindings,
    device::{Device, Provider},
    object::Object,
};
use core::marker::PhantomData;
use kernel::{error::to_result, prelude::*};
use zerocopy::Immutable;

/// A request from user space, and the place for the response.
///
/// A verb that gets one must read the request and must respond, with `()` where it has none.
///
/// # Invariants
///
/// `raw` is the `driver_udata` of an attribute bundle that lasts for `'a`.
pub struct Udata<'a> {
    raw: *mut bindings::ib_udata,
    _lifetime: PhantomData<&'a ()>,
}

impl Udata<'_> {
    /// # Safety
    ///
    /// `raw` must be the `driver_udata` of a bundle that outlives the result.
    pub(crate) unsafe fn new(raw: *mut bindings::ib_udata) -> Self {
        // INVARIANT: By the caller's promise.
        Self {
            raw,
            _lifetime: PhantomData,
        }
    }

    /// Whether the request has no bytes.
    pub fn is_empty(&self) -> bool {
        // SAFETY: `raw` is valid by the type invariant.
        unsafe { (*self.raw).inlen == 0 }
    }

    /// Reads a request of at least `minimum` bytes.
    ///
    /// What an older program leaves out reads as zero. What a newer one adds must be zero, or the
    /// result is `EOPNOTSUPP`.
    pub fn read<T: FromBytes>(&self, minimum: usize) -> Result<T> {
        let mut request = T::new_zeroed();
        let (to, size) = ((&raw mut request).cast(), size_of::<T>());
        // SAFETY: `raw` is valid by the type invariant, and any `size` bytes make a `T`.
        to_result(unsafe { bindings::_ib_copy_validate_udata_in(self.raw, to, size, minimum) })?;
        Ok(request)
    }

    /// Writes as much of `response` as the program has room for, and clears the rest of its room.
    pub fn respond<T: IntoBytes + Immutable>(&self, response: &T) -> Result {
        let bytes = response.as_bytes();
        // SAFETY: `raw` is valid by the type invariant, and `bytes` is readable.
        to_result(unsafe {
            bindings::_ib_respond_udata(self.raw, bytes.as_ptr().cast(), bytes.len())
        })
    }
}

/// The program that calls a verb.
pub struct User<'a, P: Provider> {
    /// Its context on the device.
    pub context: &'a P::Context,
    /// What it sent.
    pub udata: Udata<'a>,
    /// The device, through which its memory is pinned.
    pub device: &'a Device<P>,
}

impl<'a, P: Provider> User<'a, P> {
    /// The caller of a verb, or `None` if that is the kernel.
    ///
    /// # Safety
    ///
    /// `udata` must be null, or the `driver_udata` of a bundle that lasts for `'a` and belongs to
    /// a context on `device`.
    pub(crate) unsafe fn new(
        device: &'a Device<P>,
        udata: *mut bindings::ib_udata,
    ) -> Option<Self> {
        (!udata.is_null()).then(|| Self {
            // SAFETY: By the caller's promise. A context outlives the verbs that are called on it.
            context: unsafe { Object::data(header(udata).context) },
            // SAFETY: By the caller's promise.
            udata: unsafe { Udata::new(udata) },
            device,
        })
    }
}

type BundleHeader = bindings::uverbs_attr_bundle__bindgen_ty_1_uverbs_attr_bundle_hdr;

static_assert!(core::mem::offset_of!(BundleHeader, driver_udata) == 0);

/// The `driver_udata` of a bundle, or null for none.
pub(crate) fn of_bundle(bundle: *mut bindings::uverbs_attr_bundle) -> *mut bindings::ib_udata {
    bundle.cast()
}

/// # Safety
///
/// `udata` must be the `driver_udata` of a bundle that lasts for `'a`.
unsafe fn header<'a>(udata: *mut bindings::ib_udata) -> &'a BundleHeader {
    // SAFETY: A bundle starts with its header, and that with `driver_udata`.
    unsafe { &*udata.cast() }
}

/// Whether a program waits for the result of this verb. None does when the core cleans up after a
/// program that has gone or a device that is going.
///
/// # Safety
///
/// `udata` must be null, or the `driver_udata` of a live bundle.
pub(crate) unsafe fn is_from_live_program(udata: *mut bindings::ib_udata) -> bool {
    !udata.is_null() && {
        // SAFETY: By the caller's promise.
        let header = unsafe { header(udata) };
        // An ioctl has a method, and a write has a core request.
        !header.method_elm.is_null() || header.ucore.inlen != 0
    }
}
