// SPDX-License-Identifier: GPL-2.0

//! A safe API for RDMA providers: drivers of RoCE v2 and raw Ethernet devices below `ib_core`.
//!
//! C header: `include/rdma/ib_verbs.h`. The crate wraps only what `mana_rdma` uses, and knows
//! nothing of its device.
//!
//! # Devices
//!
//! A provider implements [`device::Provider`], [`port::Operations`] and [`counters::Operations`]
//! for its per-device data, and passes that to [`device::Registration::new`] in its probe. Verbs
//! arrive before that returns. Dropping the registration takes the device from all its users
//! without waiting for programs, destroys their objects, and drops the data last.
//!
//! # Objects
//!
//! For each kind of verbs object the provider names a type, whose value lives behind the C struct.
//!
//! | Object | Trait | Who has one |
//! |---|---|---|
//! | User context | [`uverbs::context::Operations`] | Programs |
//! | Protection domain | [`verbs::pd::Operations`] | Both |
//! | Memory region | [`verbs::mr::Operations`] | Both |
//! | Memory window | [`verbs::mr::WindowOperations`] | Programs |
//! | Device memory | [`verbs::mr::DeviceMemoryOperations`] | Programs |
//! | Completion queue | [`verbs::cq::Operations`] | Both |
//! | Queue pair | [`verbs::qp::Operations`] | Both |
//! | Receive work queue | [`verbs::wq::Operations`] | Programs |
//! | Address handle | [`verbs::ah::Operations`] | The kernel |
//!
//! `new` is the create verb. Where it returns an initialiser, it does all that can fail first, so
//! unwinding is dropping its locals. `Drop` is the destroy verb, and cannot fail. A constructor
//! only borrows the device and the other objects that it is given, and clones what it must keep.
//!
//! A verb of a program gets a [`uverbs::udata::User`], which has that program's context, its request, and
//! the way to [pin](device::Device::pin) its memory. A verb of the kernel gets `None`.
//!
//! # The kernel's data path
//!
//! Posting walks the consumer's list with [`datapath::wr::Sends`] or [`datapath::wr::Receives`], and polling fills its
//! array through [`datapath::wc::Completions`]. Neither copies nor allocates. Programs do both without the
//! provider.
//!
//! [`event::CqEvents`] and [`event::QpEvents`] call a consumer's handlers. A verb must not use
//! them, since its caller may hold a lock that the handler takes. An [`timer::Timer`] or a
//! [`work::Work`] can instead. Events are dropped until the object's `new` has succeeded.
//!
//! # Context
//!
//! Methods may sleep unless they say otherwise, and run concurrently, even on one object.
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
//! - **DMA.** A [`uverbs::umem::Umem`] unpins its pages when it is dropped, so it must be kept for as long
//!   as the device can reach them.
//! - **Context.** A method that says that it must not sleep is called under spinlocks, or from
//!   interrupts.
//! - **Leaks.** A [`device::Registration`] that is forgotten outlives its parent's binding and the
//!   module.
//!
//! # Example
//!
//! The lints compile this provider. It is in no module, and has never been loaded.
//!
//! ```ignore
#![doc = include_str!("docs/example.rs")]
//! ```

pub mod counters;
pub mod datapath;
pub mod device;
pub mod event;
pub mod netdev;
mod object;
pub mod port;
pub mod restrack;
pub mod timer;
pub mod uverbs;
pub mod verbs;
pub mod work;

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
