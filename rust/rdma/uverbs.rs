// SPDX-License-Identifier: GPL-2.0

//! What a provider needs to serve user space: user contexts, `ib_udata` and pinned user memory.

pub mod context;
pub mod udata;
pub mod umem;
