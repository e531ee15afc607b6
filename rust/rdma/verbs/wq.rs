// SPDX-License-Identifier: GPL-2.0

//! Receive work queues, and the indirection tables that spread frames over them.

use crate::{
    bindings,
    device::Provider,
    object::{errno, no_udata, pointer, Object},
    uverbs::udata::User,
    verbs::cq,
    verbs::pd,
};
use core::{marker::PhantomData, slice};
use kernel::prelude::*;

/// The provider's data for a receive work queue. Only programs have them.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a queue for `max_wr` requests of `max_sge` entries each.
    fn new(user: User<'_, P>, max_wr: u32, max_sge: u32) -> Result<impl PinInit<Self>>;
}

type Wq<P> = Object<bindings::ib_wq, <P as Provider>::Wq>;

/// An indirection table.
///
/// # Invariants
///
/// Its entries are work queues on a device of `P` that last for `'a`.
pub struct Table<'a, P>(&'a [*mut bindings::ib_wq], PhantomData<P>);

impl<'a, P: Provider> Table<'a, P> {
    /// # Safety
    ///
    /// `raw` must be a table on a device of `P` that lasts for `'a`.
    pub(crate) unsafe fn new(raw: &'a bindings::ib_rwq_ind_table) -> Self {
        // SAFETY: A table has that many entries, and holds each of its queues.
        let entries = unsafe { slice::from_raw_parts(raw.ind_tbl, 1 << raw.log_ind_tbl_size) };
        Self(entries, PhantomData)
    }

    /// Each entry's work queue, with the completion queue of that one.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&'a P::Wq, &'a P::Cq)> + '_ {
        self.0.iter().map(|&wq| {
            // SAFETY: By the type invariant. A work queue holds its completion queue.
            unsafe { (Wq::<P>::data(wq), cq::from_raw::<P>((*wq).cq)) }
        })
    }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.create_wq = Some(create_wq::<P>);
    ops.destroy_wq = Some(destroy_wq::<P>);
    ops.size_ib_rwq_ind_table = size_of::<bindings::ib_rwq_ind_table>();
    ops.create_rwq_ind_table = Some(create_rwq_ind_table);
    ops.destroy_rwq_ind_table = Some(destroy_rwq_ind_table);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn create_wq<P: Provider>(
    pd: *mut bindings::ib_pd,
    attr: *mut bindings::ib_wq_init_attr,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_wq {
    // SAFETY: The core passes a live domain, valid attributes, and the caller's udata or null.
    let (user, attr) = unsafe { (User::new(pd::from_raw::<P>(pd).0, udata), &*attr) };
    match user {
        Some(user) if attr.wq_type == bindings::IB_WQT_RQ && attr.create_flags == 0 => {
            pointer(Wq::<P>::allocate(|| {
                P::Wq::new(user, attr.max_wr, attr.max_sge)
            }))
        }
        _ => EOPNOTSUPP.to_ptr(),
    }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn destroy_wq<P: Provider>(
    raw: *mut bindings::ib_wq,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes null or valid udata, and is done with the queue unless this fails.
    errno(unsafe { no_udata(udata).map(|()| Wq::<P>::free(raw)) })
}

/// # Safety
///
/// `udata` must be null or valid.
unsafe extern "C" fn create_rwq_ind_table(
    _: *mut bindings::ib_rwq_ind_table,
    _: *mut bindings::ib_rwq_ind_table_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the caller's promise.
    errno(unsafe { no_udata(udata) })
}

extern "C" fn destroy_rwq_ind_table(_: *mut bindings::ib_rwq_ind_table) -> c_int {
    0
}
