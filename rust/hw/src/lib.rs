// SPDX-License-Identifier: GPL-2.0

//! The MANA device's data formats, and the arithmetic on them.
//!
//! This crate covers firmware commands, work queue entries (WQEs), completion queue entries (CQEs),
//! sequence numbers, memory keys and ring sizes. It imports nothing from the kernel, so the same
//! code runs in the module and in tests on the host.
//!
//! `docs/hardware.md` gives the source of each format. The device is little-endian, and so is every
//! machine that has one, so this crate swaps no integers.

// Kbuild adds `no_std` by itself.
#![cfg_attr(not(MODULE), no_std)]
#![forbid(unsafe_code)]

pub mod abi;
pub mod address;
pub mod command;
pub mod completion;
pub mod cqe;
pub mod cursor;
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

/// The size of a device page, in which the device addresses memory and doorbells.
///
/// The kernel's page size may be larger.
pub const PAGE_SIZE: u32 = 4096;
