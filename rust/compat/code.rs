// SPDX-License-Identifier: GPL-2.0

//! The error codes that `kernel::error::code` lacks in older kernels.

#[cfg(has = "network_errors")]
pub use kernel::error::code::{EADDRNOTAVAIL, ENETDOWN, EOPNOTSUPP, EPROTO};

#[cfg(not(has = "network_errors"))]
macro_rules! declare {
    ($($name:ident)*) => {$(
        #[doc = concat!("`", stringify!($name), "`")]
        // SAFETY: An `Error` has only one field, which is a negative errno in a `NonZeroI32`. The
        // kernel has no constructor that a constant can use.
        pub const $name: kernel::error::Error =
            unsafe { core::mem::transmute(-(rdma_bindings::$name as i32)) };
    )*};
}

#[cfg(not(has = "network_errors"))]
declare!(EADDRNOTAVAIL ENETDOWN EOPNOTSUPP EPROTO);
