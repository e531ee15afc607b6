// SPDX-License-Identifier: GPL-2.0

//! The kernel's types for the work queues of [`mana_hw::queues`], which has no kernel import.

use gdma::{cursor::DmaCursor, doorbell::KernelDoorbells, memory::DmaMemory};
use kernel::prelude::*;
use mana_hw::{
    completion::CompletionRing,
    queues::{Fifo, Host, PostError, ShadowWqe},
};
use rdma::datapath::outstanding::{NewWrId, Outstanding, QueuePermit, WrId};

pub(super) type CqRing = CompletionRing<DmaCursor, KernelDoorbells>;

pub(super) enum KernelHost {}

impl Host for KernelHost {
    type Memory = DmaMemory;
    type Doorbells = KernelDoorbells;
    type Fifo = WrFifo;
}

/// The storage of a shadow queue. It holds the `wr_id` of each outstanding work request.
pub(super) struct WrFifo(Outstanding<ShadowWqe>);

impl WrFifo {
    pub(super) fn new(permit: QueuePermit, depth: u32) -> Result<Self> {
        Outstanding::new(permit, depth).map(Self)
    }
}

impl Fifo for WrFifo {
    type NewId<'r> = NewWrId<'r>;
    type Id<'a> = WrId<'a>;

    #[inline(always)]
    fn head(&self) -> u32 {
        self.0.head()
    }

    #[inline(always)]
    fn tail(&self) -> u32 {
        self.0.tail()
    }

    #[inline(always)]
    fn push<'r>(&'r mut self, id: NewWrId<'r>, wqe: ShadowWqe) -> Result<(), PostError> {
        self.0.push(id, wqe).map(drop).ok_or(PostError::Full)
    }

    #[inline(always)]
    fn get(&self, index: u32) -> Option<&ShadowWqe> {
        self.0.get(index)
    }

    #[inline(always)]
    fn get_mut(&mut self, index: u32) -> Option<&mut ShadowWqe> {
        self.0.get_mut(index)
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<WrId<'_>> {
        self.0.pop()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
