// SPDX-License-Identifier: GPL-2.0

//! The RDMA engine of a PCI function.

use crate::{
    port::Addresses,
    qp::{KernelQps, QpTable},
};
use gdma::{
    cq_table::CqTable,
    eq::{CompletionEq, EventQueue},
    memory::AddressVectorPool,
    object::FirmwareObject,
    vector::CompletionVector,
    Gdma,
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use mana_hw::{
    command::adapter::{ConfigureMac, CreateAdapter, DestroyAdapter},
    id::AdapterHandle,
    limits::{Feature, Limits},
};
use rdma::work::WorkQueue;

pub(crate) struct Adapter {
    // It goes before the event queues that it uses.
    object: FirmwareObject<DestroyAdapter>,
    _errors: EventQueue,
    vectors: KVec<CompletionVector>,
    pub(crate) qps: Arc<QpTable>,
    pub(crate) kernel_qps: Arc<KernelQps>,
    pub(crate) routes: Arc<AddressVectorPool>,
    pub(crate) addresses: Arc<Addresses>,
    pub(crate) workqueue: WorkQueue,
    pub(crate) gsi_restarts: Arc<Atomic<u64>>,
}

impl Adapter {
    /// Starts the engine on the first `ports` Ethernet ports. Its EQs add their throttle events to
    /// `throttles`.
    pub(crate) fn new(
        gdma: &Arc<Gdma>,
        limits: &Limits,
        ports: u32,
        cq_table: &Arc<CqTable>,
        throttles: &Arc<Atomic<u64>>,
    ) -> Result<Self> {
        let qps = QpTable::new()?;
        let kernel_qps = KernelQps::new()?;
        let routes = AddressVectorPool::new(gdma)?;
        let addresses = Addresses::new()?;
        let workqueue = WorkQueue::for_reclaim(c"mana_rdma")?;
        let gsi_restarts = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let errors = EventQueue::for_errors(gdma, qps.clone())?;
        let mut vectors = KVec::new();
        for vector in 0..gdma.vectors() {
            let eq = CompletionEq::new(gdma, vector)?;
            let vector =
                CompletionVector::new(eq, cq_table.clone(), workqueue.clone(), throttles.clone())?;
            vectors.push(vector, GFP_KERNEL)?;
        }

        let error_completions = limits.has(Feature::ErrorCompletions);
        let (adapter, object) = gdma.create(&CreateAdapter::new(errors.id(), error_completions))?;
        let this = Self {
            object,
            _errors: errors,
            vectors,
            qps,
            kernel_qps,
            routes,
            addresses,
            workqueue,
            gsi_restarts,
        };
        for port in 1..=ports {
            gdma.call(&ConfigureMac::add(
                adapter,
                gdma.netdev(port).ok_or(ENODEV)?.mac(),
            ))?;
        }
        Ok(this)
    }

    pub(crate) fn handle(&self) -> AdapterHandle {
        self.object.destroy_command().adapter
    }

    pub(crate) fn vector(&self, number: u32) -> Result<&CompletionVector> {
        self.vectors.get(number as usize).ok_or(EINVAL)
    }
}
