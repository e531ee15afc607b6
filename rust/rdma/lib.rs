// SPDX-License-Identifier: GPL-2.0

//! A safe API for RDMA providers.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! A provider implements [`device::Provider`] and keeps a [`device::Registration`]. For each kind
//! of verbs object it names a type that implements that module's `Operations`. A constructor makes
//! the value when the object is created, and its `Drop` is the destroy verb, which cannot fail.
//!
//! Methods may sleep unless they say otherwise.
//!
//! # What is left to the provider
//!
//! The types keep a provider from touching a C object that is gone, and from calling a consumer's
//! handler after the destroy verb. Like any driver of a device that does DMA, one without `unsafe`
//! can still do harm in these ways:
//!
//! - **Completions.** A consumer follows the id and the queue pair of a completion as pointers.
//!   Each request completes at most once, under the id that it was posted with, and none after its
//!   queue pair is dropped. The length of a receive is within its buffer. Checking that here would
//!   double the provider's own bookkeeping for every request.
//! - **DMA.** A [`umem::Umem`] unpins its pages when it is dropped, so it must be kept for as long
//!   as the device can reach them.
//! - **Context.** A method that says that it must not sleep is called under spinlocks, or from
//!   interrupts.
//! - **Leaks.** A [`device::Registration`] that is forgotten outlives its parent's binding and the
//!   module.

pub mod ah;
pub mod alarm;
pub mod context;
pub mod counters;
pub mod cq;
pub mod detail;
pub mod device;
pub mod event;
pub mod mr;
pub mod net;
mod object;
pub mod pd;
pub mod port;
pub mod qp;
pub mod udata;
pub mod umem;
pub mod wc;
pub mod wq;
pub mod wr;

use rdma_bindings as bindings;

/// Declares an enum whose variants stand for C constants, and the way back from those.
macro_rules! c_enum {
    (
        $(#[$meta:meta])*
        pub enum $name:ident { $($(#[$attribute:meta])* $variant:ident = $constant:ident),* $(,)? }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name {
            $(
                #[doc = concat!("`", stringify!($constant), "`")]
                $(#[$attribute])*
                $variant = $crate::bindings::$constant as u32,
            )*
        }

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            fn try_from(value: u32) -> kernel::error::Result<Self> {
                match value {
                    $(_ if value == Self::$variant as u32 => Ok(Self::$variant),)*
                    _ => Err(kernel::error::code::EINVAL),
                }
            }
        }
    };
}
use c_enum;
