// SPDX-License-Identifier: GPL-2.0

//! Doorbell pages: the kernel's, and one for each user context.

use crate::{bindings, object::FirmwareObject, Gdma};
use kernel::{page::PAGE_SIZE, prelude::*, rbtree::RBTreeNodeReservation, sync::Arc};
use mana_hw::{
    command::adapter::{AllocateDoorbell, FreeDoorbell},
    id::DoorbellPage,
    ring::{Doorbells, Register},
};
use rdma::context::IoPage;

impl Gdma {
    /// Where `page` starts among the doorbell pages, if all of it is within the BAR.
    fn doorbell_offset(&self, page: DoorbellPage) -> Option<u64> {
        let context = self.context();
        // SAFETY: By the type invariant.
        let (first, stride, bar_size) = unsafe {
            (
                (*context).db_page_off,
                (*context).db_page_size,
                (*context).bar0_size,
            )
        };
        let offset = stride.checked_mul(page.0.into())?;
        let end = first
            .checked_add(offset)?
            .checked_add(stride.max(mana_hw::PAGE_SIZE.into()))?;
        (end <= bar_size).then_some(offset)
    }

    /// Whether mana.ko got `page` for one of its devices.
    fn is_kernel_doorbell(&self, page: DoorbellPage) -> bool {
        let context = self.context();
        // SAFETY: By the type invariant. A device that the function lacks has no context.
        unsafe {
            [
                &raw const (*context).hwc,
                &raw const (*context).mana,
                &raw const (*context).mana_ib,
            ]
            .iter()
            .any(|&device| {
                !(&raw const (*device).gdma_context)
                    .read_volatile()
                    .is_null()
                    && (&raw const (*device).doorbell).read_volatile() == page.0
            })
        }
    }
}

/// The doorbell page that mana.ko got for the device.
///
/// # Invariants
///
/// `registers` is the mapping of a whole doorbell page of `_gdma`.
pub struct KernelDoorbells {
    registers: *mut c_void,
    page: DoorbellPage,
    _gdma: Arc<Gdma>,
}

// SAFETY: Registers may be written from any thread.
unsafe impl Send for KernelDoorbells {}

// SAFETY: Each write to a register stands alone.
unsafe impl Sync for KernelDoorbells {}

impl KernelDoorbells {
    /// Those of `gdma`.
    pub fn new(gdma: &Arc<Gdma>) -> Result<Self> {
        // SAFETY: By the invariant of `Gdma`.
        let (page, base) = unsafe { ((*gdma.raw()).doorbell, (*gdma.context()).db_page_base) };
        let page = DoorbellPage(page);
        let offset = gdma.doorbell_offset(page).ok_or(ENODEV)?;
        // INVARIANT: mana.ko maps the whole BAR, and the page is within it.
        Ok(Self {
            registers: base.wrapping_byte_add(offset as usize),
            page,
            _gdma: gdma.clone(),
        })
    }

    /// The page's name in commands.
    pub fn page(&self) -> DoorbellPage {
        self.page
    }
}

impl Doorbells for KernelDoorbells {
    #[inline(always)]
    fn write(&self, register: Register, value: u64) {
        // SAFETY: Every register is within the page. `writeq` orders earlier writes to coherent
        // memory before its own.
        unsafe { bindings::writeq(value, self.registers.wrapping_byte_add(register as usize)) };
    }
}

/// A doorbell page for a program.
pub struct UserDoorbells {
    mapping: IoPage,
    object: FirmwareObject<FreeDoorbell>,
}

impl UserDoorbells {
    /// Gets a page from firmware.
    pub fn new(gdma: &Arc<Gdma>) -> Result<Self> {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        // Only the first device page of a kernel page is handed out, since all of that is mapped.
        let span = PAGE_SIZE as u32 / mana_hw::PAGE_SIZE;
        let page = gdma.execute(&AllocateDoorbell::new(span))?;
        let mut mapped = (page.0..page.0.saturating_add(span)).map(DoorbellPage);
        let bad = || gdma.bad_reply::<AllocateDoorbell>("doorbell page", page.0);

        let mut taken = gdma.doorbell_pages.lock();
        if mapped.any(|page| gdma.is_kernel_doorbell(page)) || taken.get(&page).is_some() {
            // Freeing it would take it from its owner.
            return Err(bad());
        }
        let object = FirmwareObject::new(gdma, FreeDoorbell::new(page), ());
        // SAFETY: By the invariant of `Gdma`.
        let base = unsafe { (*gdma.context()).phys_db_page_base };
        let address = gdma
            .doorbell_offset(page)
            .and_then(|offset| base.checked_add(offset));
        let address = address
            .filter(|address| address % PAGE_SIZE as u64 == 0)
            .ok_or_else(bad)?;
        taken.insert(node.into_node(page, ()));
        Ok(Self {
            // SAFETY: It is a doorbell page that nobody else has. The device takes doorbells on a
            // page only for the queues that were created with it.
            mapping: unsafe { IoPage::new(address) },
            object,
        })
    }

    /// The page's name in commands.
    pub fn page(&self) -> DoorbellPage {
        self.object.destroy_command().page
    }

    /// What the program maps.
    pub fn mapping(&self) -> &IoPage {
        &self.mapping
    }
}

impl Drop for UserDoorbells {
    fn drop(&mut self) {
        // Firmware may hand the page out again as soon as `object` has freed it.
        self.object
            .gdma()
            .doorbell_pages
            .lock()
            .remove(&self.page());
    }
}
