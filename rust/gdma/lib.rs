// SPDX-License-Identifier: GPL-2.0

//! A safe face on mana.ko, which owns the PCI function and its command channel (GDMA).
//!
//! C header: `include/net/mana/gdma.h`
//!
//! As with any device, safe code can still tell this one to write to the wrong place.
//! [`object::FirmwareObject`] is what ties memory to the device's use of it.

mod channel;
pub mod command;
pub mod cq_table;
mod device;
pub mod doorbell;
pub mod eq;
#[cfg(MANA_RDMA_KUNIT)]
pub mod fixture;
mod layout;
pub mod memory;
pub mod mr;
pub mod object;
mod quarantine;
pub mod region;
mod replies;
pub mod vector;
pub mod vport;

pub use device::Gdma;
pub use quarantine::ModuleState;

use rdma_bindings as bindings;

const __LOG_PREFIX: &[u8] = b"mana_rdma\0";
