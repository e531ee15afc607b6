// SPDX-License-Identifier: GPL-2.0

//! User contexts: a program's handle on a device.

use crate::{
    bindings,
    device::{Device, Provider},
    object::{errno, Object},
    uverbs::udata::Udata,
};
use kernel::prelude::*;

/// A page of device registers that is safe in a program's hands.
pub struct IoPage(bindings::phys_addr_t);

impl IoPage {
    /// # Safety
    ///
    /// The page at `address` must be device memory through which a program can affect only its
    /// own objects, for as long as the result exists.
    pub unsafe fn new(address: bindings::phys_addr_t) -> Self {
        Self(address)
    }
}

/// The provider's data for a user context.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Opens a context.
    fn new(provider: &P, udata: &Udata<'_>) -> Result<impl PinInit<Self>>;

    /// The page that the program gets, write-combined, when it maps offset 0.
    fn doorbells(&self) -> &IoPage;
}

type Context<P> = Object<bindings::ib_ucontext, <P as Provider>::Context>;

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ucontext = Context::<P>::SIZE;
    ops.alloc_ucontext = Some(alloc_ucontext::<P>);
    ops.dealloc_ucontext = Some(dealloc_ucontext::<P>);
    ops.disassociate_ucontext = Some(disassociate_ucontext);
    ops.mmap = Some(mmap::<P>);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_ucontext<P: Provider>(
    raw: *mut bindings::ib_ucontext,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new context on our device, and the program's udata.
    let (device, udata) = unsafe { (Device::<P>::from_raw((*raw).device), Udata::new(udata)) };
    // SAFETY: The core allocated `size_ib_ucontext` bytes, and calls `dealloc_ucontext` first.
    errno(P::Context::new(device, &udata).map(|data| unsafe { Context::<P>::init(raw, data) }))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn dealloc_ucontext<P: Provider>(raw: *mut bindings::ib_ucontext) {
    // SAFETY: The core is done with the context, and has taken its mappings away.
    unsafe { Context::<P>::destroy(raw) }
}

/// Its presence lets the core remove the device without waiting for programs to close it.
extern "C" fn disassociate_ucontext(_: *mut bindings::ib_ucontext) {}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn mmap<P: Provider>(
    raw: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: The core passes a live context and a new mapping of its file. An `IoPage` is safe
    // to map.
    unsafe { bindings::rdma_helper_mmap_page(raw, vma, Context::<P>::data(raw).doorbells().0) }
}
