// SPDX-License-Identifier: GPL-2.0

//! The raw packet QPs of the Ethernet device: one that sends, or one that spreads what a port
//! receives over work queues.

use super::engine;
use crate::{
    cq::{EthernetCq, Listener},
    device::Mana,
    wq::{user_ring, IdleRing, Loan},
};
use gdma::{
    object::FirmwareObject,
    vector::{AttachedCq, CompletionVector},
    vport::{self, Vport},
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use mana_hw::{
    abi::{RawRequest, RawResponse, RssQueue, RssRequest, RssResponse},
    command::ethernet::{
        ConfigureVportRx, CreateWq, DestroyWq, Direction, HASH_KEY_SIZE, STEERING_ENTRIES,
    },
    id::{CqId, QueueId},
};
use rdma::{
    restrack::DriverAttrs, uverbs::udata::User, uverbs::umem::Umem, verbs::qp::Init,
    verbs::wq::Table, work::WorkQueue as SweepQueue,
};

struct Claim {
    vport: Arc<Vport>,
    vectors: KVec<CompletionVector>,
    port: u32,
    users: u32,
    /// A port has one steering table, and so one RSS QP at most.
    is_steered: bool,
}

impl Claim {
    fn new(user: &User<'_, Mana>, port: u32, pd_number: u32) -> Result<Self> {
        let (mana, doorbell) = (user.device, user.context.doorbell_page());
        let (vport, eqs) = Vport::new(&mana.gdma, port, pd_number, doorbell)?;
        let mut vectors = KVec::new();
        for eq in eqs {
            let vector = CompletionVector::new(
                eq,
                mana.cq_table.clone(),
                SweepQueue::system(),
                mana.throttles.clone(),
            )?;
            vectors.push(vector, GFP_KERNEL)?;
        }
        Ok(Self {
            vport,
            vectors,
            port,
            users: 0,
            is_steered: false,
        })
    }
}

/// The port that the QPs of one protection domain share. Firmware ties a port to one domain.
pub(crate) struct PortShare {
    claim: Arc<Mutex<Option<Claim>>>,
    pd_number: u32,
}

impl PortShare {
    pub(crate) fn new(pd_number: u32) -> Result<Self> {
        Ok(Self {
            claim: Arc::pin_init(new_mutex!(None), GFP_KERNEL)?,
            pd_number,
        })
    }

    /// The first QP that sends takes the port from the Ethernet driver.
    fn join(&self, user: &User<'_, Mana>, port: u32, direction: Direction) -> Result<PortUse> {
        let steers = matches!(direction, Direction::Receive);
        let mut guard = self.claim.lock();
        let claim = match &mut *guard {
            Some(claim) if claim.port == port => claim,
            vacant @ None if !steers => vacant.insert(Claim::new(user, port, self.pd_number)?),
            _ => return Err(EINVAL),
        };
        if steers && core::mem::replace(&mut claim.is_steered, true) {
            return Err(EBUSY);
        }
        claim.users += 1;
        Ok(PortUse {
            claim: self.claim.clone(),
            port,
            steers,
        })
    }
}

/// One QP's use of a port. The last gives the port back.
struct PortUse {
    claim: Arc<Mutex<Option<Claim>>>,
    port: u32,
    steers: bool,
}

impl PortUse {
    fn with<T>(&self, access: impl FnOnce(&Vport) -> T) -> Result<T> {
        Ok(access(&self.claim.lock().as_ref().ok_or(ENODEV)?.vport))
    }

    /// ethtool can leave a port with fewer EQs than the device has completion vectors.
    fn vector(&self, number: u32) -> Result<CompletionVector> {
        let claim = self.claim.lock();
        let vectors = &claim.as_ref().ok_or(ENODEV)?.vectors;
        let index = (number as usize).checked_rem(vectors.len()).ok_or(ENODEV)?;
        vectors.get(index).cloned().ok_or(ENODEV)
    }
}

impl Drop for PortUse {
    fn drop(&mut self) {
        self.claim.lock().take_if(|claim| {
            claim.is_steered &= !self.steers;
            claim.users -= 1;
            claim.users == 0
        });
    }
}

/// A work queue and its completion queue, made of two borrowed rings.
struct WorkQueue {
    listener: Option<AttachedCq>,
    object: FirmwareObject<DestroyWq, [Option<Umem>; 2]>,
    loans: [Loan; 2],
    id: QueueId,
    cq_id: CqId,
}

impl WorkQueue {
    fn new(
        mana: &Mana,
        port: &PortUse,
        direction: Direction,
        ring: &IdleRing,
        cq: &EthernetCq,
    ) -> Result<Self> {
        let mut loans = [ring.borrow(mana)?, cq.ring.borrow(mana)?];
        let (vport, vector) = (port.with(Vport::handle)?, port.vector(cq.vector)?);
        let listener = Listener::for_program(cq.evented.as_ref())?;
        let direction = direction as u32;
        let command = CreateWq {
            vport,
            direction,
            reserved: 0,
            regions: Default::default(),
            wq_size: ring.size,
            cq_size: cq.ring.size,
            moderation_context: 0,
            event_queue: vector.id(),
            moderation: 0,
        };
        let regions = loans.each_mut().map(|loan| &mut loan.region);
        let (created, object) = mana.gdma.create_with_regions(&command, regions)?;
        let mut this = Self {
            listener: None,
            object,
            loans,
            id: created.id,
            cq_id: created.cq_id,
        };
        if !this.id.fits_doorbell() {
            return Err(mana.gdma.bad_reply::<CreateWq>("queue id", this.id.0));
        }
        this.listener = Some(listener.attach::<CreateWq>(mana, &vector, this.cq_id)?);
        Ok(this)
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        // The CQ's id ends with the work queue, and Ethernet may be the next to get it.
        self.listener = None;
        for (loan, umem) in self
            .loans
            .iter()
            .zip(self.object.destroy().unwrap_or_default())
        {
            if let Some(umem) = umem {
                loan.repay(umem);
            }
        }
    }
}

pub(super) struct RawQp {
    queue: WorkQueue,
    port: PortUse,
}

impl RawQp {
    pub(super) fn new(init: &Init<'_, Mana>, user: &User<'_, Mana>) -> Result<Self> {
        let (mana, share) = (user.device, init.pd.port()?);
        let request: RawRequest = user.udata.read(size_of::<RawRequest>())?;
        engine::depths(&mana.limits, &init.capacity)?;
        let cq = init.send_cq.ok_or(EINVAL)?.of_ethernet()?;
        let port = share.join(user, request.port, Direction::Send)?;
        let ring = IdleRing::new(
            user_ring(mana, request.address, request.size)?,
            request.size,
        )?;
        let queue = WorkQueue::new(mana, &port, Direction::Send, &ring, cq)?;
        user.udata.respond(&RawResponse {
            id: queue.id,
            cq_id: queue.cq_id,
            vport_offset: port.with(Vport::offset)?,
            reserved: 0,
        })?;
        Ok(Self { queue, port })
    }

    /// The device has no number for it, but the core lists QPs by theirs.
    pub(super) fn number(&self) -> u32 {
        self.queue.id.0
    }

    pub(super) fn port(&self) -> u32 {
        self.port.port
    }

    pub(super) fn describe(&self, detail: &mut DriverAttrs) -> Result {
        detail.put(c"sq_id", self.queue.id.0)?;
        detail.put(c"cq_id", self.queue.cq_id.0)
    }
}

pub(super) struct RssQp {
    queues: KVec<WorkQueue>,
    port: PortUse,
}

impl RssQp {
    pub(super) fn new(
        init: &Init<'_, Mana>,
        table: &Table<'_, Mana>,
        user: &User<'_, Mana>,
    ) -> Result<Self> {
        let (mana, share) = (user.device, init.pd.port()?);
        let request: RssRequest = user.udata.read(size_of::<RssRequest>())?;
        engine::depths(&mana.limits, &init.capacity)?;
        let mut key = request.key;
        match request.key_length as usize {
            0 => key = vport::default_hash_key(),
            length @ ..=HASH_KEY_SIZE => key.iter_mut().skip(length).for_each(|byte| *byte = 0),
            _ => return Err(EINVAL),
        }
        if request.function != RssRequest::TOEPLITZ || table.entries().len() > STEERING_ENTRIES {
            return Err(EINVAL);
        }

        let port = share.join(user, request.port, Direction::Receive)?;
        let mut queues = KVec::with_capacity(table.entries().len(), GFP_KERNEL)?;
        for (wq, cq) in table.entries() {
            let queue = WorkQueue::new(mana, &port, Direction::Receive, &wq.0, cq.of_ethernet()?)?;
            queues.push(queue, GFP_KERNEL)?;
        }
        // From here on a failure stops the steering, which an unanswered command may have started.
        let this = Self { queues, port };
        this.steer(mana, key)?;
        this.respond(user)?;
        Ok(this)
    }

    // Not inlined, so that the two large messages are not on the stack together.
    #[inline(never)]
    fn steer(&self, mana: &Mana, key: [u8; HASH_KEY_SIZE]) -> Result {
        let handles = self
            .queues
            .iter()
            .map(|queue| queue.object.destroy_command().wq);
        mana.gdma
            .call(&ConfigureVportRx::new(
                self.port.with(Vport::handle)?,
                handles,
                key,
            ))
            .map(drop)
    }

    #[inline(never)]
    fn respond(&self, user: &User<'_, Mana>) -> Result {
        let mut response = RssResponse {
            count: self.queues.len() as u64,
            queues: [RssQueue::default(); STEERING_ENTRIES],
        };
        for (entry, queue) in response.queues.iter_mut().zip(&self.queues) {
            (entry.id, entry.cq_id) = (queue.id, queue.cq_id);
        }
        user.udata.respond(&response)
    }

    /// The id of its first receive queue, set apart from those of send queues.
    pub(super) fn number(&self) -> u32 {
        self.queues.first().map_or(0, |queue| queue.id.0 | 1 << 23)
    }

    pub(super) fn port(&self) -> u32 {
        self.port.port
    }

    pub(super) fn describe(&self, detail: &mut DriverAttrs) -> Result {
        detail.put(c"work_queues", self.queues.len() as u32)
    }
}

impl Drop for RssQp {
    fn drop(&mut self) {
        // Frames must stop coming before their queues go. mana.ko's function for this allocates,
        // and so can fail without having asked firmware. A failure here is logged.
        if let (Some(queue), Ok(vport)) = (self.queues.first(), self.port.with(Vport::handle)) {
            let _ = queue.object.gdma().call(&ConfigureVportRx::stop(vport));
        }
    }
}
