// SPDX-License-Identifier: GPL-2.0

//! The KUnit suites. They are linked into the test build of the module, and run when it loads.

#![forbid(unsafe_code)]

mod cq_table;
mod mr_key;
