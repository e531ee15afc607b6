// SPDX-License-Identifier: GPL-2.0 OR MIT

//! libibverbs' private provider interface. This module has all the `unsafe` code.
//!
//! Its safety rests on the contract of the verbs, which the program and libibverbs keep:
//!
//! - A verb gets valid arguments, and objects that this provider has created and not destroyed.
//! - No verb runs on an object during its destroy verb, or after its context is closed.

mod batch;
mod cq;
mod device;
pub(crate) mod lock;
pub(crate) mod memory;
mod mr;
mod qp;
pub(crate) mod uverbs;
pub(crate) mod wr;

#[allow(
    warnings,
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    unsafe_op_in_unsafe_fn
)]
pub(crate) mod sys {
    include!(env!("BINDINGS"));
}

use std::{cell::UnsafeCell, ffi::c_int, io, mem::MaybeUninit, ptr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errno(u32);

pub(crate) type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl Errno {
    pub(crate) const BUSY: Self = Self(sys::EBUSY);
    pub(crate) const INVAL: Self = Self(sys::EINVAL);
    pub(crate) const NOMEM: Self = Self(sys::ENOMEM);
    pub(crate) const OPNOTSUPP: Self = Self(sys::EOPNOTSUPP);

    fn last() -> Self {
        io::Error::last_os_error().into()
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Self(error.raw_os_error().map_or(sys::EIO, i32::unsigned_abs))
    }
}

/// Converts the result of a call into libibverbs.
fn check(status: c_int) -> Result {
    (status == 0)
        .then_some(())
        .ok_or(Errno(status.unsigned_abs()))
}

/// Converts a result for a verb that returns an errno.
fn status(result: Result) -> c_int {
    result.map_or_else(|Errno(number)| number as c_int, |()| 0)
}

/// Converts a result for a verb that returns an object, or null with `errno` set.
fn pointer<T>(result: Result<*mut T>) -> *mut T {
    result.unwrap_or_else(|Errno(number)| {
        // SAFETY: Each thread has a valid `errno` of its own.
        unsafe { *sys::__errno_location() = number as c_int };
        ptr::null_mut()
    })
}

/// Returns milliseconds modulo 2^32. The coarse clock needs no system call with any clock source.
pub(crate) fn now() -> u32 {
    let mut time = sys::timespec::default();
    // SAFETY: `time` is writable.
    unsafe { sys::clock_gettime(sys::CLOCK_MONOTONIC_COARSE as c_int, &mut time) };
    (time.tv_sec * 1000 + time.tv_nsec / 1_000_000) as u32
}

/// Runs `spawn` with all signals blocked, so that a new thread takes none of the program's.
pub(crate) fn with_signals_blocked<R>(spawn: impl FnOnce() -> R) -> R {
    const SET: c_int = sys::SIG_SETMASK as c_int;
    let [mut all, mut before] = [sys::sigset_t::default(); 2];
    // SAFETY: Both sets are writable.
    unsafe {
        sys::sigfillset(&mut all);
        sys::pthread_sigmask(SET, &all, &mut before);
    }
    let result = spawn();
    // SAFETY: `before` is a valid set.
    unsafe { sys::pthread_sigmask(SET, &before, ptr::null_mut()) };
    result
}

/// A verbs object: libibverbs' struct `C`, followed by the provider's data.
#[repr(C)]
struct Object<C, T> {
    raw: UnsafeCell<C>,
    data: MaybeUninit<T>,
}

impl<C: Default, T> Object<C, T> {
    /// Allocates an object. `make` gets its zeroed struct, which stays in place, and returns its data.
    fn create<P>(make: impl FnOnce(*mut C) -> Result<T>) -> *mut P {
        let object = Box::into_raw(Box::new(Self {
            raw: C::default().into(),
            data: MaybeUninit::uninit(),
        }));
        // SAFETY: `object` is a new allocation, and nothing else has its data or frees it.
        pointer(unsafe {
            match make(object.cast()) {
                Ok(data) => {
                    (&raw mut (*object).data).write(MaybeUninit::new(data));
                    Ok(object.cast())
                }
                Err(error) => {
                    drop(Box::from_raw(object));
                    Err(error)
                }
            }
        })
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::create`], and must not be freed during `'a`.
    unsafe fn data<'a, P>(raw: *mut P) -> &'a T {
        // SAFETY: `create` has initialised the data.
        unsafe { (*raw.cast::<Self>()).data.assume_init_ref() }
    }

    /// Frees the object if `result` says that the kernel has destroyed it.
    ///
    /// # Safety
    ///
    /// `raw` must come from [`Self::create`]. Nothing may use it after a success.
    unsafe fn free_after<P>(raw: *mut P, result: Result) -> c_int {
        if result.is_ok() {
            // SAFETY: `create` has made the box and initialised the data.
            unsafe { Box::from_raw(raw.cast::<Self>()).data.assume_init_drop() };
        }
        status(result)
    }
}
