// SPDX-License-Identifier: GPL-2.0

//! What the RoCE device and the Ethernet device both use.

pub(crate) mod cq_events;
pub(crate) mod mr;
pub(crate) mod nic;
pub(crate) mod user;
