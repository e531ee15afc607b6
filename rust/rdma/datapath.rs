// SPDX-License-Identifier: GPL-2.0

//! The data path of kernel consumers: work requests in, work completions out.

pub mod outstanding;
pub mod wc;
pub mod wr;
