// SPDX-License-Identifier: GPL-2.0

//! Kernel memory that the device reads and writes.

use crate::{bindings, Gdma};
use core::ptr::NonNull;
use kernel::{
    alloc::Flags,
    device::Device,
    dma::Coherent,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        aref::ARef,
        barrier::{dma_mb, Read},
        Arc,
    },
};
use mana_hw::{address::AddressVector, ring::Memory};

type Page = Coherent<[u64; PAGE_SIZE / 8]>;

/// The pages that the clones of a [`DmaMemory`] share.
struct Allocation {
    _pages: KVVec<Page>,
    /// The device for which the pages are mapped.
    device: ARef<Device>,
}

/// Zeroed, coherent memory whose size is a power of two. Clones share it.
///
/// It is made of single pages, so a large ring needs no contiguous memory.
///
/// # Invariants
///
/// `table` is the first of `_pages`, which cover `mask + 1` bytes. That is a power of two, and at
/// least a device page.
#[derive(Clone)]
pub struct DmaMemory {
    table: *const Page,
    mask: u32,
    allocation: Arc<Allocation>,
}

// SAFETY: `table` only points into `_pages`, which is `Send` and `Sync`.
unsafe impl Send for DmaMemory {}

// SAFETY: The memory is only accessed as that of a device is, with volatile operations.
unsafe impl Sync for DmaMemory {}

impl DmaMemory {
    /// Allocates `size` bytes.
    pub fn new(gdma: &Gdma, size: u32) -> Result<Self> {
        if !size.is_power_of_two() || size < mana_hw::PAGE_SIZE {
            return Err(EINVAL);
        }
        let count = (size as usize).div_ceil(PAGE_SIZE);
        let mut pages = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            pages.push(Page::zeroed(gdma.parent(), GFP_KERNEL)?, GFP_KERNEL)?;
        }
        let table = pages.as_ptr();
        let device: &Device = gdma.parent();
        let allocation = Allocation {
            _pages: pages,
            device: device.into(),
        };
        // INVARIANT: The size was checked, and the vector never changes again.
        Ok(Self {
            table,
            mask: size - 1,
            allocation: Arc::new(allocation, GFP_KERNEL)?,
        })
    }

    /// Returns whether the memory's bus addresses are valid for the PCI function of `gdma`.
    pub(crate) fn is_mapped_for(&self, gdma: &Gdma) -> bool {
        let device: &Device = gdma.parent();
        core::ptr::eq(&*self.allocation.device, device)
    }

    #[inline(always)]
    fn page(&self, offset: u32) -> &Page {
        // SAFETY: By the type invariant a masked offset is within the pages.
        unsafe { &*self.table.add((offset & self.mask) as usize / PAGE_SIZE) }
    }

    /// The bus address of the byte at `offset`.
    #[inline]
    pub fn address(&self, offset: u32) -> u64 {
        self.page(offset).dma_address() | ((offset & self.mask) as usize % PAGE_SIZE) as u64
    }

    /// The bus addresses of its device pages.
    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = u64> + '_ {
        (0..self.size() / mana_hw::PAGE_SIZE).map(|page| self.address(page * mana_hw::PAGE_SIZE))
    }

    /// Where the `N` words at `offset` are. An offset that is not a multiple of their size is
    /// rounded down, so they are all in one page.
    #[inline(always)]
    fn words<const N: usize>(&self, offset: u32) -> *mut u64 {
        const { assert!(N.is_power_of_two() && N <= 8) };
        let within = (offset & self.mask) as usize & (PAGE_SIZE - 8 * N);
        self.page(offset)
            .as_mut_ptr()
            .cast::<u64>()
            .wrapping_byte_add(within)
    }
}

impl Memory for DmaMemory {
    #[inline]
    fn size(&self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    fn write<const N: usize>(&self, offset: u32, words: [u64; N]) {
        let to = self.words::<N>(offset);
        for (index, &word) in words.iter().enumerate() {
            // SAFETY: All `N` words are in a page that `self` keeps.
            unsafe { to.add(index).write_volatile(word) };
        }
    }

    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> [u64; N] {
        let from = self.words::<N>(offset);
        // SAFETY: All `N` words are in a page that `self` keeps.
        core::array::from_fn(|index| unsafe { from.add(index).read_volatile() })
    }

    #[inline(always)]
    fn read_barrier(&self) {
        dma_mb(Read);
    }
}

/// Coherent memory for address vectors, which can be had and freed without sleeping.
///
/// # Invariants
///
/// It owns a `dma_pool` whose blocks suit an [`AddressVector`], on the device of `_gdma`.
pub struct AddressVectorPool {
    raw: NonNull<bindings::dma_pool>,
    _gdma: Arc<Gdma>,
}

// SAFETY: A pool may be destroyed from any thread.
unsafe impl Send for AddressVectorPool {}

// SAFETY: A pool does its own locking.
unsafe impl Sync for AddressVectorPool {}

impl AddressVectorPool {
    /// An empty pool.
    pub fn new(gdma: &Arc<Gdma>) -> Result<Arc<Self>> {
        let (name, size) = (
            c"mana_rdma_routes".as_char_ptr(),
            size_of::<AddressVector>(),
        );
        // SAFETY: The device is valid by the invariant of `Gdma`, and the name is a C string.
        let raw = unsafe {
            let device = (*gdma.context()).dev;
            let node = bindings::NUMA_NO_NODE;
            bindings::dma_pool_create_node(name, device, size, AddressVector::ALIGN, 0, node)
        };
        // INVARIANT: The pool was just made so.
        let pool = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            _gdma: gdma.clone(),
        };
        Ok(Arc::new(pool, GFP_KERNEL)?)
    }
}

impl Drop for AddressVectorPool {
    fn drop(&mut self) {
        // SAFETY: The pool is ours, and each of its blocks held a reference to `self`.
        unsafe { bindings::dma_pool_destroy(self.raw.as_ptr()) };
    }
}

/// An address vector where the device can read it.
///
/// # Invariants
///
/// It owns the block of `pool` at `block` and `address`.
pub struct DmaAddressVector {
    pool: Arc<AddressVectorPool>,
    block: NonNull<c_void>,
    address: bindings::dma_addr_t,
}

// SAFETY: A block may be freed from any thread.
unsafe impl Send for DmaAddressVector {}

// SAFETY: A shared reference only gives the bus address.
unsafe impl Sync for DmaAddressVector {}

impl DmaAddressVector {
    /// Copies `vector` into `pool`.
    pub fn new(pool: &Arc<AddressVectorPool>, vector: AddressVector, flags: Flags) -> Result<Self> {
        let mut address = 0;
        let flags = if flags == GFP_KERNEL {
            bindings::GFP_KERNEL
        } else {
            bindings::GFP_ATOMIC
        };
        // SAFETY: The pool is valid by its invariant.
        let block = unsafe { bindings::dma_pool_alloc(pool.raw.as_ptr(), flags, &mut address) };
        let block = NonNull::new(block).ok_or(ENOMEM)?;
        // SAFETY: The block is new, and suits an address vector.
        unsafe { block.cast().write(vector) };
        // INVARIANT: It was just allocated.
        Ok(Self {
            pool: pool.clone(),
            block,
            address,
        })
    }

    /// Its bus address.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DmaAddressVector {
    fn drop(&mut self) {
        // SAFETY: The block is ours by the type invariant.
        unsafe {
            bindings::dma_pool_free(self.pool.raw.as_ptr(), self.block.as_ptr(), self.address)
        };
    }
}
