// SPDX-License-Identifier: GPL-2.0

//! A program's memory, pinned and mapped for a device.

use crate::{
    bindings,
    device::{core_device, Device},
    verbs::mr::Access,
};
use core::{marker::PhantomData, mem::MaybeUninit, ptr::NonNull};
use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*};

/// Pinned memory, which counts against the program's limit.
///
/// # Invariants
///
/// It owns a valid `ib_umem`, and a reference each to that one's device and to the device that
/// does the DMA. Releasing it needs both, and may come after they were removed.
pub struct Umem(NonNull<bindings::ib_umem>);

// SAFETY: Any thread may release a umem.
unsafe impl Send for Umem {}

// SAFETY: Only methods that take `&mut self` change it.
unsafe impl Sync for Umem {}

impl<P> Device<P> {
    /// Pins `length` bytes of the calling program at `address`. A kernel thread gets `EFAULT`.
    pub fn pin(&self, address: u64, length: u64, access: Access) -> Result<Umem> {
        let (address, length) = (address.try_into()?, length.try_into()?);
        let access = access.0 as c_int;
        // SAFETY: The device is valid, and the result is a new umem or an error.
        unsafe {
            Umem::new(bindings::rdma_helper_umem_get(
                self.as_raw(),
                address,
                length,
                access,
            ))
        }
    }

    /// Pins `length` bytes at `offset` of the calling program's dma-buf `fd`.
    pub fn pin_dmabuf(&self, fd: i32, offset: u64, length: u64, access: Access) -> Result<Umem> {
        let (offset, length) = (offset.try_into()?, length.try_into()?);
        let (device, access) = (self.as_raw(), access.0 as c_int);
        // SAFETY: The device is valid, and the result starts with a new umem or is an error.
        unsafe {
            Umem::new(
                bindings::ib_umem_dmabuf_get_pinned(device, offset, length, fd, access).cast(),
            )
        }
    }
}

impl Umem {
    /// # Safety
    ///
    /// `raw` must be an error pointer, or a umem that the caller owns.
    unsafe fn new(raw: *mut bindings::ib_umem) -> Result<Self> {
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?;
        // SAFETY: The umem is valid, and so are the devices that just made it.
        unsafe {
            let device = raw.as_ref().ibdev;
            bindings::get_device(core_device(device));
            bindings::get_device((*device).dma_device);
        }
        // INVARIANT: The references were just taken.
        Ok(Self(raw))
    }

    /// A way to read the memory from the kernel. A dma-buf gives `EINVAL`.
    pub fn reader(&self) -> Result<Reader> {
        let raw = self.0.as_ptr();
        // SAFETY: The umem is valid by the type invariant, and these fields do not change.
        let (start, length) = unsafe { ((*raw).address % PAGE_SIZE, (*raw).length) };
        let count = start.saturating_add(length).div_ceil(PAGE_SIZE);
        let mut pages = KVVec::from_elem(core::ptr::null_mut(), count, GFP_KERNEL)?;
        // SAFETY: The umem is valid by the type invariant, and `pages` has room for `count`.
        let taken = unsafe { bindings::rdma_helper_umem_get_pages(raw, pages.as_mut_ptr(), count) };
        pages.truncate(taken);
        // INVARIANT: The helper took a reference to each page that is left.
        let reader = Reader { pages, start };
        (taken == count).then_some(reader).ok_or(EINVAL)
    }

    /// Splits the memory into the largest pages that `page_sizes` has a bit for, such that its
    /// first byte has the same offset in its page as `iova`.
    pub fn pages(&mut self, page_sizes: u64, iova: u64) -> Result<Pages<'_>> {
        let raw = self.0.as_ptr();
        // SAFETY: The umem is valid by the type invariant, and ours to change.
        let size = unsafe { bindings::ib_umem_find_best_pgsz(raw, page_sizes as usize, iova) };
        if size == 0 {
            return Err(EINVAL);
        }
        let mut iter = MaybeUninit::uninit();
        // SAFETY: The umem is valid, `size` suits it, and the first call initialises `iter`.
        unsafe {
            bindings::rdma_helper_umem_iter_start(iter.as_mut_ptr(), raw, size);
            Ok(Pages {
                size: size as u64,
                offset: bindings::rdma_helper_umem_offset(raw, size) as u64,
                length: (*raw).length as u64,
                iter: iter.assume_init(),
                _umem: PhantomData,
            })
        }
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: All three are ours by the type invariant.
        unsafe {
            let device = self.0.as_ref().ibdev;
            bindings::ib_umem_release(self.0.as_ptr());
            bindings::put_device((*device).dma_device);
            bindings::put_device(core_device(device));
        }
    }
}

/// Reads the pages of a [`Umem`], which it may outlive. The program and the device may be writing
/// them at the same time.
///
/// # Invariants
///
/// It holds a reference to each of `pages`.
pub struct Reader {
    pages: KVVec<*mut bindings::page>,
    /// Where the memory starts in the first page.
    start: usize,
}

// SAFETY: A reference to a page may be put from any thread.
unsafe impl Send for Reader {}

// SAFETY: A shared reference only copies from the pages.
unsafe impl Sync for Reader {}

impl Reader {
    /// The `T` at `offset`, if it is within one of the pages. Works in any context.
    pub fn read<T: FromBytes>(&self, offset: usize) -> Option<T> {
        let at = self.start.checked_add(offset)?;
        let (within, size) = (at % PAGE_SIZE, size_of::<T>());
        let page = (self.pages.get(at / PAGE_SIZE)).filter(|_| size <= PAGE_SIZE - within)?;
        let mut value = T::new_zeroed();
        // SAFETY: The page is alive by the type invariant, the range is within it, and any `size`
        // bytes make a `T`.
        unsafe { bindings::rdma_helper_read_page((&raw mut value).cast(), *page, within, size) };
        Some(value)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        for &page in &self.pages {
            // SAFETY: The reference is ours by the type invariant.
            unsafe { bindings::rdma_helper_put_page(page) };
        }
    }
}

/// The bus addresses of the pages of a [`Umem`].
///
/// # Invariants
///
/// `iter` walks a umem that lasts for `'a`.
pub struct Pages<'a> {
    /// The size of each page.
    pub size: u64,
    /// Where the memory starts in the first.
    pub offset: u64,
    /// The length of the memory.
    pub length: u64,
    iter: bindings::ib_block_iter,
    _umem: PhantomData<&'a Umem>,
}

impl Iterator for Pages<'_> {
    type Item = u64;

    #[inline]
    fn next(&mut self) -> Option<u64> {
        self.iter.__sg_numblocks = self.iter.__sg_numblocks.checked_sub(1)?;
        // SAFETY: The iterator and its umem are valid by the type invariant.
        let found = unsafe { bindings::__rdma_block_iter_next(&mut self.iter) };
        found.then_some(self.iter.__dma_addr & self.size.wrapping_neg())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.iter.__sg_numblocks, Some(self.iter.__sg_numblocks))
    }
}

impl ExactSizeIterator for Pages<'_> {}
