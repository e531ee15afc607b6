// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The libibverbs provider for the RoCE device of a MANA NIC, on mana_rdma and on mana_ib.
//!
//! It is the second host of the queue engine in `mana_hw`. [`shim`] speaks libibverbs' private
//! interface, and has all the `unsafe` code. A panic aborts, so none unwinds into C.

#![deny(unsafe_code, unsafe_op_in_unsafe_fn)]
#![warn(clippy::undocumented_unsafe_blocks)]

mod attributes;
mod context;
mod cq;
mod host;
mod post;
mod qp;
#[allow(unsafe_code)]
mod shim;
mod watchdog;
