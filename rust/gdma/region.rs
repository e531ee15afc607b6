// SPDX-License-Identifier: GPL-2.0

//! DMA regions: page lists that firmware holds until a queue or a memory region consumes them.

use crate::{memory::DmaMemory, object::FirmwareObject, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::{
        memory::{AddDmaRegionPages, CreateDmaRegion, DestroyDmaRegion},
        Command, Message, RequestHeader, STATUS_MORE_PAGES,
    },
    id::DmaRegionHandle,
    PAGE_SIZE,
};
use rdma::umem::Umem;

/// A DMA region over the memory `M`.
pub struct DmaRegion<M: Send + 'static>(FirmwareObject<DestroyDmaRegion, M>);

impl DmaRegion<Umem> {
    /// Describes a program's memory in the largest of `page_sizes` that suits `iova`.
    ///
    /// The memory is taken only on success.
    pub fn from_umem(
        gdma: &Arc<Gdma>,
        umem: &mut Option<Umem>,
        page_sizes: u64,
        iova: u64,
    ) -> Result<Self> {
        let pages = umem.as_mut().ok_or(EINVAL)?.pages(page_sizes, iova)?;
        let mut builder = Builder::new(gdma, pages.len())?;
        let result = builder.describe(pages.size, pages.offset, pages.length, pages);
        builder.finish(umem, result)
    }
}

impl DmaRegion<DmaMemory> {
    /// Describes a ring of the kernel.
    pub fn from_dma_memory(gdma: &Arc<Gdma>, memory: &DmaMemory) -> Result<Self> {
        if !memory.is_mapped_for(gdma) {
            return Err(EINVAL);
        }
        let pages = memory.pages();
        let length = pages.len() as u64 * u64::from(PAGE_SIZE);
        let mut builder = Builder::new(gdma, pages.len())?;
        let result = builder.describe(PAGE_SIZE.into(), 0, length, pages);
        builder.finish(&mut Some(memory.clone()), result)
    }
}

impl Gdma {
    /// Sends the create command that `command` builds from the handles of `regions`.
    ///
    /// Returns the reply and the memory of the regions. The caller must move that memory into the
    /// [`FirmwareObject`] for the reply. [`Self::create_with_regions`] describes the errors.
    pub(crate) fn execute_with_regions<C: Command, M: Send + 'static, const N: usize>(
        &self,
        regions: [&mut Option<DmaRegion<M>>; N],
        command: impl FnOnce([DmaRegionHandle; N]) -> C,
    ) -> Result<(C::Reply, [Option<M>; N])> {
        let mut handles = [DmaRegionHandle::default(); N];
        for (handle, region) in handles.iter_mut().zip(&regions) {
            if let Some(DmaRegion(object)) = region {
                // On another PCI function the same handle would name someone else's region.
                if !core::ptr::eq(&**object.gdma(), self) {
                    return Err(EINVAL);
                }
                *handle = object.destroy_command().region;
            }
        }
        match self.execute(&command(handles)) {
            Ok(reply) => Ok((reply, regions.map(|region| region.take()?.0.consumed()))),
            Err(ETIMEDOUT) => {
                for region in regions.into_iter().filter_map(Option::take) {
                    region.0.abandon();
                }
                Err(ETIMEDOUT)
            }
            Err(refusal) => Err(refusal),
        }
    }
}

/// Sends a page list in as many messages as it takes.
struct Builder<'a> {
    gdma: &'a Arc<Gdma>,
    /// Room for one request.
    words: KVec<u64>,
    /// The region, as soon as firmware has named it.
    handle: Option<DmaRegionHandle>,
}

/// How many words of a request come before its page addresses.
const fn prefix<C>() -> usize {
    size_of::<Message<RequestHeader, C>>() / 8
}

impl<'a> Builder<'a> {
    fn new(gdma: &'a Arc<Gdma>, pages: usize) -> Result<Self> {
        let words = pages
            .saturating_add(prefix::<CreateDmaRegion>())
            .min(gdma.max_request() / 8);
        if words <= prefix::<CreateDmaRegion>() {
            return Err(EINVAL);
        }
        Ok(Self {
            gdma,
            words: KVec::zeroed(words, GFP_KERNEL)?,
            handle: None,
        })
    }

    fn describe(
        &mut self,
        page_size: u64,
        offset: u64,
        length: u64,
        mut pages: impl ExactSizeIterator<Item = u64>,
    ) -> Result {
        let (offset, total_pages) = (offset.try_into()?, pages.len().try_into()?);
        let (region, more) = self.send(&mut pages, |listed_pages| CreateDmaRegion {
            length,
            offset,
            page_order: page_size.trailing_zeros().saturating_sub(PAGE_SIZE.ilog2()),
            total_pages,
            listed_pages,
        })?;
        if region == DmaRegionHandle::default() {
            return Err(self.gdma.bad_reply::<CreateDmaRegion>("handle", 0));
        }
        self.handle = Some(region);
        self.check::<CreateDmaRegion>(more, pages.len())?;

        while pages.len() != 0 {
            let ((), more) = self.send(&mut pages, |listed_pages| AddDmaRegionPages {
                region,
                listed_pages,
                reserved: 0,
            })?;
            self.check::<AddDmaRegionPages>(more, pages.len())?;
        }
        Ok(())
    }

    /// Sends the `command` for as many of `pages` as fit.
    fn send<C: Command>(
        &mut self,
        pages: &mut impl ExactSizeIterator<Item = u64>,
        command: impl FnOnce(u32) -> C,
    ) -> Result<(C::Reply, bool)> {
        let length = pages
            .len()
            .saturating_add(prefix::<C>())
            .min(self.words.len());
        let request = self.words.get_mut(..length).ok_or(EINVAL)?;
        let (start, list) = request.split_at_mut_checked(prefix::<C>()).ok_or(EINVAL)?;
        for word in list.iter_mut() {
            *word = pages.next().ok_or(EINVAL)?;
        }
        let header = self.gdma.header::<C>(length * 8);
        let body = command(list.len() as u32);
        Message { header, body }
            .write_to(start.as_mut_bytes())
            .map_err(|_| EINVAL)?;
        self.gdma.send::<C>(&header, request.as_bytes())
    }

    /// Firmware must wait for more pages exactly when some are left.
    fn check<C: Command>(&self, waits: bool, left: usize) -> Result {
        if waits != (left != 0) {
            return Err(self
                .gdma
                .unexpected(C::OPCODE, u32::from(waits) * STATUS_MORE_PAGES));
        }
        Ok(())
    }

    /// Hands `memory` to the region, or destroys that if `result` is an error.
    fn finish<M: Send + 'static>(
        self,
        memory: &mut Option<M>,
        result: Result,
    ) -> Result<DmaRegion<M>> {
        let destroy = self.handle.map(|region| DestroyDmaRegion { region });
        if let (Err(_), Some(destroy)) = (result, destroy) {
            // The error is logged. A region that no object has consumed gives no access.
            let _ = self.gdma.execute(&destroy);
        }
        result?;
        let (destroy, memory) = destroy.zip(memory.take()).ok_or(EPROTO)?;
        Ok(DmaRegion(FirmwareObject::new(self.gdma, destroy, memory)))
    }
}
