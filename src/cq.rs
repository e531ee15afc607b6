// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod kernel_cq;
mod user_cq;

pub(crate) use kernel_cq::KernelCq;

use crate::{
    device::{Mana, Role},
    wq::{self, IdleRing},
};
use gdma::{
    doorbell::KernelDoorbells,
    memory::DmaMemory,
    object::FirmwareObject,
    region::DmaRegion,
    vector::{AttachedCq, CompletionVector, CqHandler},
};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    abi::{CqRequest, CqResponse},
    command::{
        queue::{CreateCq, DestroyCq},
        Command,
    },
    completion::CQE_SIZE,
    id::{CqHandle, CqId, DoorbellPage},
    limits::ring_size,
};
use rdma::{
    datapath::wc::Completions,
    restrack::DriverAttrs,
    uverbs::udata::User,
    uverbs::umem::Umem,
    verbs::cq::{self, Init},
};
use user_cq::{EventedCq, Notifier};

/// Who hears of the events of a completion queue.
pub(crate) struct Listener(Option<KBox<dyn CqHandler>>);

impl Listener {
    fn new(handler: impl CqHandler) -> Result<Self> {
        Ok(Self(Some(KBox::new(handler, GFP_KERNEL)?)))
    }

    pub(crate) fn for_program(cq: Option<&Arc<EventedCq>>) -> Result<Self> {
        cq.map_or(Ok(Self(None)), |cq| Self::new(Notifier::new(cq)))
    }

    /// Starts listening to the queue that firmware made on `vector` for a `C`.
    pub(crate) fn attach<C: Command>(
        self,
        mana: &Mana,
        vector: &CompletionVector,
        id: CqId,
    ) -> Result<AttachedCq> {
        vector.attach(id, self.0).map_err(|error| match error {
            ENOMEM => ENOMEM,
            _ => mana.gdma.bad_reply::<C>("CQ id", id.0),
        })
    }
}

/// A completion queue of the Ethernet device. Firmware makes it along with a work queue.
pub(crate) struct EthernetCq {
    pub(crate) ring: IdleRing,
    pub(crate) vector: u32,
    pub(crate) evented: Option<Arc<EventedCq>>,
}

// A listener leaves the table before firmware can give its id to another queue.
enum Kind {
    Program {
        listener: AttachedCq,
        object: FirmwareObject<DestroyCq, [Option<Umem>; 1]>,
    },
    Kernel {
        listener: AttachedCq,
        queue: KernelCq,
        object: FirmwareObject<DestroyCq, [Option<DmaMemory>; 1]>,
    },
    Ethernet(EthernetCq),
}

pub(crate) struct Cq {
    kind: Kind,
    entries: u32,
}

type FirmwareCq<M> = FirmwareObject<DestroyCq, [Option<M>; 1]>;

fn create<M: Send + 'static>(
    mana: &Mana,
    region: DmaRegion<M>,
    vector: &CompletionVector,
    doorbell: DoorbellPage,
) -> Result<(FirmwareCq<M>, CqId)> {
    let adapter = mana.adapter()?;
    let command = CreateCq {
        adapter: adapter.handle(),
        regions: Default::default(),
        event_queue: vector.id(),
        doorbell,
    };
    let (created, object) = mana
        .gdma
        .create_with_regions(&command, [&mut Some(region)])?;
    Ok((object, created.id))
}

impl Cq {
    fn for_program(mana: &Mana, init: Init, size: u32, user: &User<'_, Mana>) -> Result<Self> {
        let request: CqRequest = user.udata.read(size_of::<u64>())?;
        if request.flags & !CqRequest::RDMA != 0 {
            return Err(EOPNOTSUPP);
        }
        let umem = wq::pin_ring(user.device, request.address, size)?;
        let evented = EventedCq::new(&init, &umem)?;
        let region = wq::describe(mana, &mut Some(umem))?;
        let (kind, id) = match mana.role() {
            Role::Rdma => {
                let listener = Listener::for_program(evented.as_ref())?;
                let vector = mana.adapter()?.vector(init.vector)?;
                let (object, id) = create(mana, region, vector, user.context.doorbell_page())?;
                let listener = listener.attach::<CreateCq>(mana, vector, id)?;
                (Kind::Program { listener, object }, id)
            }
            Role::Ethernet => {
                let cq = EthernetCq {
                    ring: IdleRing::new(region, size)?,
                    vector: init.vector,
                    evented,
                };
                (Kind::Ethernet(cq), CqId(u32::MAX))
            }
        };
        user.udata.respond(&CqResponse { id, reserved: 0 })?;
        Ok(Self {
            kind,
            entries: init.entries,
        })
    }

    fn for_kernel(mana: &Mana, init: Init, size: u32) -> Result<Self> {
        let vector = mana.adapter()?.vector(init.vector)?;
        let doorbells = KernelDoorbells::new(&mana.gdma)?;
        let memory = DmaMemory::new(&mana.gdma, size)?;
        let region = DmaRegion::from_dma_memory(&mana.gdma, &memory)?;
        let (object, id) = create(mana, region, vector, doorbells.page())?;
        let queue = KernelCq::new(memory, id, doorbells, init.events)?;
        let listener = Listener::new(queue.clone())?.attach::<CreateCq>(mana, vector, id)?;
        Ok(Self {
            kind: Kind::Kernel {
                listener,
                queue,
                object,
            },
            entries: size / CQE_SIZE,
        })
    }

    /// The queue's name in the commands of the RDMA device.
    pub(crate) fn handle(&self) -> Result<CqHandle> {
        match &self.kind {
            Kind::Program { object, .. } => Ok(object.destroy_command().cq),
            Kind::Kernel { object, .. } => Ok(object.destroy_command().cq),
            Kind::Ethernet(_) => Err(EINVAL),
        }
    }

    #[inline]
    pub(crate) fn of_kernel(&self) -> Result<&KernelCq> {
        match &self.kind {
            Kind::Kernel { queue, .. } => Ok(queue),
            _ => Err(EINVAL),
        }
    }

    pub(crate) fn of_ethernet(&self) -> Result<&EthernetCq> {
        match &self.kind {
            Kind::Ethernet(cq) => Ok(cq),
            _ => Err(EINVAL),
        }
    }
}

impl cq::Operations<Mana> for Cq {
    fn new(mana: &Mana, init: Init, user: Option<User<'_, Mana>>) -> Result<impl PinInit<Self>> {
        let size = mana.limits.cq_size(init.entries).ok_or(EINVAL)?;
        match user {
            Some(user) => Self::for_program(mana, init, size, &user),
            None => Self::for_kernel(mana, init, ring_size(size)),
        }
    }

    fn entries(&self) -> u32 {
        self.entries
    }

    #[inline]
    fn poll(&self, out: &mut Completions<'_>) -> Result {
        self.of_kernel().map(|cq| cq.poll(out))
    }

    fn arm(&self) -> Result<bool> {
        self.of_kernel().map(KernelCq::arm)
    }

    fn moderate(&self, count: u16, period_us: u16) -> Result {
        // A program rings its own arm doorbell.
        self.of_kernel()
            .map(|cq| cq.moderate(count, period_us))
            .or(Err(EOPNOTSUPP))
    }

    fn describe(&self, detail: &mut DriverAttrs) -> Result {
        match &self.kind {
            Kind::Program { listener, .. } => detail.put(c"cq_id", listener.id().0),
            Kind::Kernel {
                listener, queue, ..
            } => {
                detail.put(c"cq_id", listener.id().0)?;
                detail.put(c"consumed", queue.consumed())
            }
            Kind::Ethernet(cq) => detail.put(c"vector", cq.vector),
        }
    }
}
