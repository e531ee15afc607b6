// SPDX-License-Identifier: GPL-2.0

//! The MANA device's formats and arithmetic: firmware messages, work and completion queue
//! entries, sequence numbers, keys and sizes.
//!
//! Nothing here knows the kernel, so the same code runs in the module and in tests on the host.
//! `docs/hardware.md` gives the source of each format. The device is little-endian, as is every
//! machine that has one.

// Kbuild adds `no_std` by itself.
#![cfg_attr(not(MODULE), no_std)]
#![forbid(unsafe_code)]

pub mod abi;
pub mod address;
pub mod command;
pub mod completion;
pub mod fast_mr;
pub mod id;
pub mod key;
pub mod limits;
pub mod moderation;
pub mod queues;
pub mod ring;
pub mod status;
pub mod wakeup;
pub mod wqe;

/// The unit in which the device addresses memory and doorbells.
pub const PAGE_SIZE: u32 = 4096;
