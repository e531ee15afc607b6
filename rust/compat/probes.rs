// SPDX-License-Identifier: GPL-2.0

//! The kernel features that differ between the supported kernels.
//!
//! Kbuild compiles this file once for each `probe`. If that succeeds, the `compat` crate gets the
//! cfg option `has = "NAME"`. The file must also compile with no probe, so that a broken toolchain
//! is an error, and not a kernel without features.

use rdma_bindings as bindings;

#[cfg(probe = "dma_mb")]
use kernel::sync::barrier::dma_mb;

#[cfg(probe = "dma_address")]
fn probe(memory: &kernel::dma::Coherent<u64>) -> kernel::dma::DmaAddress {
    memory.dma_address()
}

#[cfg(probe = "network_errors")]
use kernel::error::code::{EADDRNOTAVAIL, ENETDOWN, EOPNOTSUPP, EPROTO};

#[cfg(probe = "raw_init")]
use pin_init::raw_init;

#[cfg(probe = "single_id_table")]
kernel::auxiliary_device_table!(
    TABLE,
    (),
    [(kernel::auxiliary::DeviceId::new(c"a", c"b"), ())]
);

#[cfg(probe = "uc_qp_abi")]
use bindings::mana_ib_create_uc_qp;

#[cfg(probe = "pd_abi")]
use bindings::{mana_ib_alloc_pd, mana_ib_alloc_ucontext_resp};

#[cfg(probe = "cq_comp_mask")]
const _: usize = core::mem::offset_of!(bindings::mana_ib_create_cq, comp_mask);

#[cfg(probe = "wq_moderation")]
const _: usize = core::mem::offset_of!(bindings::mana_create_wqobj_req, req_cq_moderation);
