// SPDX-License-Identifier: GPL-2.0

//! The verbs objects. Each module has the trait that a provider implements for one kind of object.

pub mod ah;
pub mod cq;
pub mod mr;
pub mod pd;
pub mod qp;
pub mod wq;
