// SPDX-License-Identifier: GPL-2.0

//! The verbs objects. Each module has the trait that a provider implements for one kind of object.

pub mod access;
pub mod ah;
pub mod cq;
pub mod dm;
pub mod mr;
pub mod mw;
pub mod pd;
pub mod qp;
pub mod wq;
