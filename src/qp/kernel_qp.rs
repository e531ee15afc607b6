// SPDX-License-Identifier: GPL-2.0

//! Creating, changing and destroying the kernel's RC, UD and GSI QPs.

use super::{
    brakes::Brakes,
    engine::{self, EngineQp, Handle, Ids, Rings},
    queues::{Kernel, Queues},
};
use crate::device::Mana;
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory, region::Region};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::queue::{CreateRcQp, CreateUdQp, Depths, ModifyQp},
    id::{DoorbellPage, Psn},
    key::MemoryKey,
    queues::{
        connected::{self, ConnectedQueue},
        datagram::DatagramQueue,
        Log, Pending, ReceiveQueue, SendQueue, WorkQueues,
    },
    ring::WorkRing,
};
use rdma::{
    port::Operations as _,
    qp::{Attributes, Change, Init, Kind, State},
};

pub(super) struct KernelQp {
    pub(super) queues: Arc<Queues>,
    // It leaves the table before firmware can give its ids to another QP.
    pub(super) engine: EngineQp,
    _object: KBox<dyn Send + Sync>,
    brakes: Arc<Brakes>,
}

/// A QP that firmware has made. If this is dropped, it leaves the table before it is destroyed.
struct Created {
    engine: EngineQp,
    object: KBox<dyn Send + Sync>,
    send: SendQueue<Kernel>,
    receive: WorkRing<DmaMemory>,
}

fn log(depth: u32) -> Result<Log<KVVec<Pending>>> {
    Ok(Log::new(depth, |length| {
        KVVec::from_elem(Pending::default(), length, GFP_KERNEL)
    })?)
}

fn rings<const N: usize>(mana: &Mana, memory: [&DmaMemory; N]) -> Result<Rings<DmaMemory, N>> {
    Rings::new(memory.map(Some), |memory| {
        Region::kernel(&mana.gdma, memory)
    })
}

impl Created {
    fn connected(
        mana: &Mana,
        init: &Init<'_, Mana>,
        depths: Depths,
        doorbell: DoorbellPage,
    ) -> Result<Self> {
        if !mana.limits.has_kernel_rc() {
            return Err(EOPNOTSUPP);
        }
        let parents = engine::parents(mana, init)?;
        let sizes = mana.limits.connected_rings(&depths).ok_or(EINVAL)?;
        let [sq, responses, mmq, reads, rq] = sizes.map(|size| DmaMemory::new(&mana.gdma, size));
        let (sq, responses, mmq, reads, rq) = (sq?, responses?, mmq?, reads?, rq?);
        let log = log(depths.sends)?;
        let rings = rings(mana, [&sq, &responses, &mmq, &reads, &rq])?;
        let (flags, wqe_units) = engine::fixed_wqes(&mana.limits, &depths);
        let command = CreateRcQp {
            parents,
            regions: rings.handles(),
            reserved: [0; 2],
            flags,
            doorbell,
            depths,
            wqe_units,
        };
        let (created, handle, object) =
            rings.create(mana, &command, |it| it.qp, Handle::destroy_connected)?;

        let [all @ .., _] = created.ids;
        let [send, _, mmq_id, read_id, receive] = all;
        let ids = Ids { send, receive };
        let rings = connected::Rings {
            send: WorkRing::new(sq, send),
            management: WorkRing::new(mmq, mmq_id),
            read: WorkRing::new(reads, read_id),
        };
        Ok(Self {
            engine: EngineQp::new::<CreateRcQp>(mana, init, handle, ids, &all)?,
            object,
            send: SendQueue::Connected(ConnectedQueue::new(
                rings,
                log,
                depths.send_sges,
                &mana.limits,
            )),
            receive: WorkRing::new(rq, receive),
        })
    }

    fn datagram(
        mana: &Mana,
        init: &Init<'_, Mana>,
        depths: Depths,
        doorbell: DoorbellPage,
    ) -> Result<Self> {
        let parents = engine::parents(mana, init)?;
        let sizes = mana.limits.datagram_rings(&depths).ok_or(EINVAL)?;
        let [sq, rq] = sizes.map(|size| DmaMemory::new(&mana.gdma, size));
        let (sq, rq) = (sq?, rq?);
        let log = log(depths.sends)?;
        let rings = rings(mana, [&sq, &rq])?;
        let command = CreateUdQp {
            parents,
            regions: rings.handles(),
            qp_type: init.kind as u32,
            doorbell,
            depths,
        };
        let (created, handle, object) =
            rings.create(mana, &command, |it| it.qp, Handle::destroy_datagram)?;

        let all @ [send, receive] = created.ids;
        let ids = Ids { send, receive };
        let (dma_key, is_gsi) = (MemoryKey(init.dma_key), init.kind == Kind::Gsi);
        let queue = DatagramQueue::new(
            WorkRing::new(sq, send),
            log,
            depths.send_sges,
            dma_key,
            is_gsi,
        );
        Ok(Self {
            engine: EngineQp::new::<CreateUdQp>(mana, init, handle, ids, &all)?,
            object,
            send: SendQueue::Datagram(queue),
            receive: WorkRing::new(rq, receive),
        })
    }
}

impl KernelQp {
    pub(super) fn new(mana: &Mana, init: &Init<'_, Mana>) -> Result<Self> {
        let send_cq = init.send_cq.ok_or(EINVAL)?.of_kernel()?;
        let receive_cq = init.recv_cq.ok_or(EINVAL)?.of_kernel()?;
        let depths = engine::depths(&mana.limits, &init.capacity)?;
        let doorbells = KernelDoorbells::new(&mana.gdma)?;
        let receive_log = log(depths.receives)?;
        let brakes = mana.adapter()?.brakes.clone();
        let is_connected = init.kind == Kind::Rc;
        let created = if is_connected {
            Created::connected(mana, init, depths, doorbells.page())?
        } else {
            Created::datagram(mana, init, depths, doorbells.page())?
        };

        let receive = ReceiveQueue::new(
            created.receive,
            receive_log,
            depths.receive_sges,
            is_connected,
        );
        let work = WorkQueues::new(doorbells, created.send, receive);
        let this = Self {
            queues: Queues::new(
                mana,
                init,
                created.engine.number(),
                work,
                [send_cq, receive_cq],
            )?,
            engine: created.engine,
            _object: created.object,
            brakes,
        };
        Queues::attach(&this.queues)?;
        this.engine.listing.set_queues(&this.queues);
        let is_gsi = init.kind == Kind::Gsi;
        this.brakes
            .add(this.engine.handle, this.queues.clone(), is_gsi)?;
        Ok(this)
    }

    /// Sends `command` for `change`, and makes the queues follow. `changed` is the outcome.
    pub(super) fn modify(
        &self,
        mana: &Mana,
        command: &ModifyQp,
        change: &Change,
        changed: &Attributes,
    ) -> Result {
        if change.state == Some(State::Reset) {
            // A doorbell that came after the device's reset would point into an empty ring.
            self.queues.work.lock().close();
            return mana.change_qp(command).map(|()| self.queues.reset());
        }
        let sent = mana.change_qp(command);
        if change.state == Some(State::Error) {
            // A consumer cannot disconnect without draining, so this works with dead firmware too.
            self.queues.fail();
            return Ok(());
        }
        sent?;

        // A datagram QP has no path, and takes the MTU that its port has now.
        let port = changed.port.into();
        let mtu = changed
            .path_mtu
            .or_else(|| Some(mana.netdev(port)?.mtu(mana.protocol(port))));
        let mut work = self.queues.work.lock();
        if changed.state != State::Reset {
            work.start_receiving();
        }
        work.set_qkey(changed.qkey);
        if let Some((psn, mtu)) = change.sq_psn.zip(mtu) {
            work.start_sending(Psn(psn), mtu.bytes());
        }
        Ok(())
    }
}

impl Drop for KernelQp {
    fn drop(&mut self) {
        self.brakes.remove(&self.queues);
        // After a reset the device writes no more CQEs, so all of the QP's can be found.
        let is_reset = self.queues.work.lock().is_reset();
        if !is_reset {
            self.queues.work.lock().close();
            // The error is logged, and the destroy that follows decides about the memory.
            let _ = self
                .queues
                .gdma
                .call(&self.engine.handle.move_to(State::Reset));
            self.queues.reset();
        }
        self.queues.detach();
    }
}
