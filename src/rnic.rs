// SPDX-License-Identifier: GPL-2.0

//! The firmware objects of the RoCE engine (the RNIC), which is behind `mana_N`.

pub(crate) mod adapter;
pub(crate) mod addresses;
pub(crate) mod cq;
pub(crate) mod qp;
pub(crate) mod qp_table;
pub(crate) mod user_qp;
