// SPDX-License-Identifier: GPL-2.0

//! The pairing of a C verbs object with the provider's data.

use crate::bindings;
use core::ptr;
use kernel::{error::to_result, prelude::*, types::Opaque};

/// The C object `C` with the provider's `T` behind it.
///
/// The core hands back pointers to `C`, which is at offset 0. The allocation is zeroed and comes
/// from `kmalloc`, whether the core makes it or [`Object::allocate`] does.
#[repr(C)]
pub(crate) struct Object<C, T> {
    raw: Opaque<C>,
    data: T,
}

impl<C, T> Object<C, T> {
    /// How much the core must allocate.
    pub(crate) const SIZE: usize = {
        assert!(align_of::<Self>() <= bindings::ARCH_KMALLOC_MINALIGN);
        size_of::<Self>()
    };

    /// # Safety
    ///
    /// `raw` must start an allocation of [`Self::SIZE`] bytes.
    pub(crate) unsafe fn slot(raw: *mut C) -> *mut T {
        // SAFETY: The field is within the allocation, by the caller's promise.
        unsafe { &raw mut (*raw.cast::<Self>()).data }
    }

    /// Makes the data in place.
    ///
    /// # Safety
    ///
    /// `raw` must start an allocation of [`Self::SIZE`] bytes whose data is not initialised, and
    /// which is not freed before [`Self::destroy`].
    pub(crate) unsafe fn init(raw: *mut C, data: impl PinInit<T>) {
        // SAFETY: The slot is valid and stays where it is until the data is dropped.
        unsafe { pin_init::raw_init(Self::slot(raw), data) }
    }

    /// # Safety
    ///
    /// The data of `raw` must be initialised, and stay so for `'a`.
    #[inline]
    pub(crate) unsafe fn data<'a>(raw: *mut C) -> &'a T {
        // SAFETY: By the caller's promise. Nothing takes a mutable reference before the drop.
        unsafe { &*Self::slot(raw) }
    }

    /// Drops the data.
    ///
    /// # Safety
    ///
    /// The data of `raw` must be initialised, and not be used any more.
    pub(crate) unsafe fn destroy(raw: *mut C) {
        // SAFETY: By the caller's promise.
        unsafe { ptr::drop_in_place(Self::slot(raw)) }
    }

    /// Makes an object of a kind that the core leaves to providers to allocate.
    ///
    /// The memory comes first, so that running out of it undoes nothing on the device.
    pub(crate) fn allocate<I: PinInit<T>>(data: impl FnOnce() -> Result<I>) -> Result<*mut C> {
        let memory = KBox::<Self>::new_uninit(GFP_KERNEL | __GFP_ZERO)?;
        let data = data()?;
        let raw = KBox::into_raw(memory).cast();
        // SAFETY: `raw` is a new allocation for `Self`, which only `free` frees.
        unsafe { Self::init(raw, data) };
        Ok(raw)
    }

    /// Drops the data and frees the object.
    ///
    /// # Safety
    ///
    /// `raw` must come from [`Self::allocate`], and not be used any more.
    pub(crate) unsafe fn free(raw: *mut C) {
        // SAFETY: `allocate` made the pointer from such a box, and initialised it.
        drop(unsafe { KBox::from_raw(raw.cast::<Self>()) });
    }

    /// The destroy verb of an object that the core allocates.
    ///
    /// # Safety
    ///
    /// As for [`Self::destroy`]. `udata` must be null or valid.
    pub(crate) unsafe extern "C" fn destroy_verb(
        raw: *mut C,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: By the caller's promise. After an error the core keeps the object.
        unsafe { errno(no_udata(udata).map(|()| Self::destroy(raw))) }
    }
}

/// Checks that user space passed nothing to a verb that takes nothing, and clears its response.
///
/// # Safety
///
/// `udata` must be null or valid.
pub(crate) unsafe fn no_udata(udata: *mut bindings::ib_udata) -> Result {
    // SAFETY: By the caller's promise.
    to_result(unsafe { bindings::rdma_helper_no_udata_io(udata) })
}

/// The C form of a result.
#[inline]
pub(crate) fn errno(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

/// The C form of a new object or an error.
pub(crate) fn pointer<C>(result: Result<*mut C>) -> *mut C {
    result.unwrap_or_else(Error::to_ptr)
}
