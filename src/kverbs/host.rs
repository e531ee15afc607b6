// SPDX-License-Identifier: GPL-2.0

//! The kernel as the host of the queue engine: its memory, locks, atomics and `wr_id`s.

use super::{control::QpOwner, qp_map::QpMap};
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory, vector::CqAlarm, Gdma};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::Delta,
};
use mana_hw::{
    host::{self, Fifo, Host, SharedWord},
    qp::{extended::Extended, request::PostError, ShadowWqe},
};
use rdma::{
    datapath::outstanding::{NewWrId, Outstanding, QueuePermit, WrId},
    sync::IrqSaveLock,
    timer::Timer,
};

pub(crate) type Cq = mana_hw::cq::Cq<Kernel>;
pub(super) type Qp = mana_hw::qp::Qp<Kernel>;

pub(crate) enum Kernel {}

impl Host for Kernel {
    type Memory = DmaMemory;
    type Doorbells = KernelDoorbells;
    type Format = Extended<DmaMemory>;
    type Fifo = WrFifo;
    type Shared<T> = Arc<T>;
    type Lock<T> = Lock<T>;
    type Word = Word;
    type Map<V> = QpMap<V>;
    type Timer = CqTimer;
    type Owner = QpOwner;
}

pub(crate) struct Lock<T>(Pin<KBox<IrqSaveLock<T>>>);

impl<T> Lock<T> {
    /// The caller makes the initialiser, so that the lock gets the caller's lockdep class.
    pub(super) fn new(lock: impl PinInit<IrqSaveLock<T>>) -> Result<Self> {
        KBox::pin_init(lock, GFP_KERNEL).map(Self)
    }
}

impl<T> host::Lock<T> for Lock<T> {
    #[inline(always)]
    fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        self.0.with(access)
    }

    #[inline(always)]
    fn with_nested<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        self.0.with_nested(access)
    }
}

pub(crate) struct Word(Atomic<u64>);

impl SharedWord for Word {
    fn new(value: u64) -> Self {
        Self(Atomic::new(value))
    }

    #[inline]
    fn load(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    fn store(&self, value: u64) {
        self.0.store(value, Relaxed);
    }
}

pub(crate) struct CqTimer(pub(super) Pin<KBox<Timer<CqAlarm>>>);

impl host::Timer for CqTimer {
    fn start(&self, delay_us: u16) {
        self.0.start(Delta::from_micros(delay_us.into()));
    }
}

/// The name of a QP in logs and traces.
#[derive(Clone)]
pub(crate) struct QpName {
    pub(super) gdma: Arc<Gdma>,
    pub(super) number: u32,
}

/// The `wr_id` of each outstanding work request of a work queue.
pub(crate) struct WrFifo(Outstanding<ShadowWqe>, QpName);

impl WrFifo {
    pub(super) fn new(permit: QueuePermit, depth: u32, qp: &QpName) -> Result<Self> {
        Ok(Self(Outstanding::new(permit, depth)?, qp.clone()))
    }
}

impl Fifo for WrFifo {
    type NewId<'r> = NewWrId<'r>;
    type Id<'a> = (WrId<'a>, &'a QpName);

    fn head(&self) -> u32 {
        self.0.head()
    }

    fn tail(&self) -> u32 {
        self.0.tail()
    }

    #[inline]
    fn push<'r>(&'r mut self, id: NewWrId<'r>, wqe: ShadowWqe) -> Result<(), PostError> {
        self.0.push(id, wqe).map(drop).ok_or(PostError::Full)
    }

    fn get(&self, index: u32) -> Option<&ShadowWqe> {
        self.0.get(index)
    }

    fn get_mut(&mut self, index: u32) -> Option<&mut ShadowWqe> {
        self.0.get_mut(index)
    }

    fn pop(&mut self) -> Option<Self::Id<'_>> {
        Some((self.0.pop()?, &self.1))
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
