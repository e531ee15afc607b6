// SPDX-License-Identifier: GPL-2.0

//! The RDMA engine of a PCI function.

use crate::qp::{Brakes, QpTable};
use gdma::{eq::EventQueue, memory::RoutePool, object::Object, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::adapter::{ConfigureMac, CreateAdapter, DestroyAdapter},
    id::{AdapterHandle, EqId},
    limits::{Feature, Limits},
};

pub(crate) struct Adapter {
    // It goes before the event queues that it uses.
    object: Object<DestroyAdapter>,
    _errors: EventQueue,
    vectors: KVec<EventQueue>,
    pub(crate) qps: Arc<QpTable>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) routes: Arc<RoutePool>,
}

impl Adapter {
    /// Starts the engine on the first `ports` Ethernet ports.
    pub(crate) fn new(gdma: &Arc<Gdma>, limits: &Limits, ports: u32) -> Result<Self> {
        let qps = QpTable::new()?;
        let brakes = Brakes::new()?;
        let routes = RoutePool::new(gdma)?;
        let errors = EventQueue::for_errors(gdma, qps.clone())?;
        let mut vectors = KVec::new();
        for vector in 0..gdma.vectors() {
            vectors.push(EventQueue::for_completions(gdma, vector)?, GFP_KERNEL)?;
        }

        let error_completions = limits.has(Feature::ErrorCompletions);
        let adapter = gdma.call(&CreateAdapter::new(errors.id(), error_completions))?;
        let this = Self {
            object: Object::new(gdma, DestroyAdapter { adapter }, ()),
            _errors: errors,
            vectors,
            qps,
            brakes,
            routes,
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
        self.object.name().adapter
    }

    pub(crate) fn event_queue(&self, vector: u32) -> Result<EqId> {
        self.vectors
            .get(vector as usize)
            .map(EventQueue::id)
            .ok_or(EINVAL)
    }
}
