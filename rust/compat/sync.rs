// SPDX-License-Identifier: GPL-2.0

//! Barriers that older kernels lack.

/// Orders earlier reads of DMA memory before later ones.
#[inline(always)]
pub fn dma_rmb() {
    #[cfg(has = "dma_mb")]
    kernel::sync::barrier::dma_mb(kernel::sync::barrier::Read);
    #[cfg(not(has = "dma_mb"))]
    // SAFETY: A barrier has no preconditions.
    unsafe {
        rdma_bindings::compat_helper_dma_rmb();
    }
}
