// SPDX-License-Identifier: GPL-2.0

//! Locks and barriers that older kernels lack.

#[cfg(not(has = "spinlock_irq"))]
mod spinlock_irq;

#[cfg(has = "spinlock_irq")]
pub use kernel::sync::{new_spinlock_irq, SpinLockIrq, SpinLockIrqGuard};
#[cfg(not(has = "spinlock_irq"))]
pub use {
    crate::new_spinlock_irq,
    spinlock_irq::{SpinLockIrq, SpinLockIrqGuard},
};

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
