// SPDX-License-Identifier: GPL-2.0

//! Creating, changing and destroying the kernel's RC, UD and GSI QPs.

use super::{
    control::{FirmwareQp, LiveQp, Owned},
    engine::{self, EngineQp, Ids, Rings},
    gsi::Gsi,
    queues::{Kernel, Queues},
    QpTable,
};
use crate::device::Mana;
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory, region::DmaRegion, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::queue::{CreatePortGsiQp, CreateRcQp, CreateUdQp, QpCaps},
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
    event::QpEvents,
    port::Operations as _,
    restrack::DriverAttrs,
    verbs::qp::{Attributes, Capacity, Change, Init, Kind, State},
};

/// The number of every port's GSI QP in the verbs. Its queue ids may be others.
const GSI_QPN: u32 = 1;

pub(super) struct KernelQp {
    pub(super) queues: Arc<Queues>,
}

/// A QP that firmware has made, and its empty queues.
struct Created {
    firmware: FirmwareQp,
    send: SendQueue<Kernel>,
    receive: WorkRing<DmaMemory>,
}

fn log(depth: u32) -> Result<Log<KVVec<Pending>>> {
    Ok(Log::new(depth, |length| {
        KVVec::from_elem(Pending::default(), length, GFP_KERNEL)
    })?)
}

fn rings<const N: usize>(gdma: &Arc<Gdma>, memory: [&DmaMemory; N]) -> Result<Rings<DmaMemory, N>> {
    Rings::new(memory.map(Some), |memory| {
        DmaRegion::from_dma_memory(gdma, memory)
    })
}

/// All that it takes to create a datagram QP in firmware. A GSI QP keeps it for its restarts.
pub(super) struct DatagramPlan {
    gdma: Arc<Gdma>,
    table: Arc<QpTable>,
    events: QpEvents,
    /// The command, but for its regions.
    command: CreateUdQp,
    sizes: [u32; 2],
    /// The address of a GSI QP's port, if each port has one.
    port_mac: Option<[u8; 6]>,
}

impl DatagramPlan {
    fn new(
        mana: &Mana,
        init: &Init<'_, Mana>,
        depths: QpCaps,
        doorbell: DoorbellPage,
    ) -> Result<Self> {
        let (limits, names_port) = match init.kind {
            Kind::Gsi => (mana.limits.for_gsi(), mana.has_gsi_per_port()),
            _ => (mana.limits, false),
        };
        let port = names_port.then(|| mana.netdev(init.port).ok_or(EINVAL));
        Ok(Self {
            gdma: mana.gdma.clone(),
            table: mana.adapter()?.qps.clone(),
            events: init.events.clone(),
            command: CreateUdQp {
                handles: engine::parents(mana, init)?,
                regions: Default::default(),
                qp_type: init.kind as u32,
                doorbell,
                caps: depths,
            },
            sizes: limits.datagram_rings(&depths).ok_or(EINVAL)?,
            port_mac: port.transpose()?.map(|netdev| netdev.mac()),
        })
    }

    /// Creates the QP, and returns it with its send and its receive ring.
    pub(super) fn create(&self) -> Result<(FirmwareQp, [WorkRing<DmaMemory>; 2])> {
        let (gdma, adapter) = (&self.gdma, self.command.handles.adapter);
        let [sq, rq] = self.sizes.map(|size| DmaMemory::new(gdma, size));
        let (sq, rq) = (sq?, rq?);
        let rings = rings(gdma, [&sq, &rq])?;
        let command = self.command;
        let (created, handle, object) = match self.port_mac {
            Some(mac) => {
                let command = CreatePortGsiQp::new(command, mac);
                rings.create(gdma, adapter, &command)?
            }
            None => rings.create(gdma, adapter, &command)?,
        };

        let all @ [send, receive] = created.ids;
        let (table, ids) = (&self.table, Ids { send, receive });
        let engine = EngineQp::new::<CreateUdQp>(gdma, table, &self.events, handle, ids, &all)?;
        let rings = [WorkRing::new(sq, send), WorkRing::new(rq, receive)];
        Ok((FirmwareQp { engine, object }, rings))
    }
}

impl Created {
    fn connected(
        mana: &Mana,
        init: &Init<'_, Mana>,
        depths: QpCaps,
        doorbell: DoorbellPage,
    ) -> Result<Self> {
        if !mana.limits.has_kernel_rc() {
            return Err(EOPNOTSUPP);
        }
        let parents = engine::parents(mana, init)?;
        let sizes = mana.limits.connected_rings(&depths).ok_or(EINVAL)?;
        let [sq, responses, mmq, reads, rq] = sizes.map(|size| DmaMemory::new(&mana.gdma, size));
        let (sq, responses, mmq, reads, rq) = (sq?, responses?, mmq?, reads?, rq?);
        let log = log(depths.max_send_wr)?;
        let rings = rings(&mana.gdma, [&sq, &responses, &mmq, &reads, &rq])?;
        let (flags, wqe_units) = engine::fixed_wqes(&mana.limits, &depths);
        let command = CreateRcQp {
            handles: parents,
            regions: Default::default(),
            reserved: [0; 2],
            flags,
            doorbell,
            caps: depths,
            wqe_units,
        };
        let (created, handle, object) = rings.create(&mana.gdma, parents.adapter, &command)?;

        let [all @ .., _] = created.ids;
        let [send, _, mmq_id, read_id, receive] = all;
        let ids = Ids { send, receive };
        let rings = connected::Rings {
            send: WorkRing::new(sq, send),
            management: WorkRing::new(mmq, mmq_id),
            read: WorkRing::new(reads, read_id),
        };
        let (table, events) = (&mana.adapter()?.qps, &init.events);
        let engine = EngineQp::new::<CreateRcQp>(&mana.gdma, table, events, handle, ids, &all)?;
        Ok(Self {
            firmware: FirmwareQp { engine, object },
            send: SendQueue::Connected(ConnectedQueue::new(
                rings,
                log,
                depths.max_send_sge,
                &mana.limits,
            )),
            receive: WorkRing::new(rq, receive),
        })
    }

    fn datagram(plan: &DatagramPlan, init: &Init<'_, Mana>) -> Result<Self> {
        let depths = plan.command.caps;
        let log = log(depths.max_send_wr)?;
        let (firmware, [send, receive]) = plan.create()?;
        let (dma_key, is_gsi) = (MemoryKey(init.dma_key), init.kind == Kind::Gsi);
        let queue = DatagramQueue::new(send, log, depths.max_send_sge, dma_key, is_gsi);
        Ok(Self {
            firmware,
            send: SendQueue::Datagram(queue),
            receive,
        })
    }
}

fn depths(mana: &Mana, init: &Init<'_, Mana>) -> Result<QpCaps> {
    let (limits, asked) = (&mana.limits, init.capacity);
    if init.kind != Kind::Gsi {
        return engine::depths(limits, &asked);
    }
    // ib_mad does not look at the device's limits.
    let capacity = Capacity {
        max_send_wr: asked.max_send_wr.min(limits.max_qp_wr),
        max_recv_wr: asked.max_recv_wr.min(limits.max_qp_wr),
        ..asked
    };
    engine::depths(&limits.for_gsi(), &capacity)
}

impl KernelQp {
    pub(super) fn new(mana: &Mana, init: &Init<'_, Mana>) -> Result<Self> {
        let send_cq = init.send_cq.ok_or(EINVAL)?.of_kernel()?;
        let receive_cq = init.recv_cq.ok_or(EINVAL)?.of_kernel()?;
        let (adapter, depths) = (mana.adapter()?, depths(mana, init)?);
        let doorbells = KernelDoorbells::new(&mana.gdma)?;
        let receive_log = log(depths.max_recv_wr)?;
        let (is_connected, is_gsi) = (init.kind == Kind::Rc, init.kind == Kind::Gsi);
        let (created, gsi) = if is_connected {
            (
                Created::connected(mana, init, depths, doorbells.page())?,
                None,
            )
        } else {
            let plan = DatagramPlan::new(mana, init, depths, doorbells.page())?;
            let created = Created::datagram(&plan, init)?;
            let gsi = is_gsi.then(|| Gsi::new(plan, init.port, adapter.gsi_restarts.clone()));
            (
                created,
                gsi.map(|gsi| KBox::new(gsi, GFP_KERNEL)).transpose()?,
            )
        };

        let receive = ReceiveQueue::new(
            created.receive,
            receive_log,
            depths.max_recv_sge,
            is_connected,
        );
        let work = WorkQueues::new(doorbells, created.send, receive);
        let number = if is_gsi {
            GSI_QPN
        } else {
            created.firmware.engine.number()
        };
        let queues = Queues::new(mana, init, number, work, [send_cq, receive_cq])?;
        created.firmware.engine.listing.set_queues(&queues);
        let qp = LiveQp {
            queues: queues.clone(),
            firmware: Some(created.firmware),
            is_stopped: false,
            events: init.events.clone(),
            kernel_qps: adapter.kernel_qps.clone(),
        };
        *queues.control.owned.lock() = Some(Owned { qp, gsi });
        let this = Self { queues };
        Queues::attach(&this.queues)?;
        adapter.kernel_qps.add(&this.queues, is_gsi)?;
        Ok(this)
    }

    /// Takes the QP and its queues from the `present` attributes to the `changed` ones.
    pub(super) fn modify(
        &self,
        mana: &Mana,
        change: &Change,
        present: &Attributes,
        changed: &Attributes,
    ) -> Result {
        let mut owned = self.queues.control.owned.lock();
        let Owned { qp, gsi } = (*owned).as_mut().ok_or(EIO)?;
        if change.state == Some(State::Error) {
            return qp.stop();
        }
        let command = qp.engine()?.command(mana, present, change)?;
        if change.state == Some(State::Reset) {
            // A doorbell that came after the device's reset would point into an empty ring.
            self.queues.work.lock().close();
            qp.send(&command)?;
            qp.is_stopped = false;
            self.queues.reset();
            return Ok(());
        }
        qp.send(&command)?;
        if let Some(gsi) = gsi {
            gsi.record(changed.state, command);
        }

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

    pub(super) fn describe(&self, detail: &mut DriverAttrs) -> Result {
        if let Some(Ok(engine)) = self
            .queues
            .control
            .owned
            .lock()
            .as_ref()
            .map(|it| it.qp.engine())
        {
            engine.describe(detail)?;
        }
        self.queues.describe(detail)
    }
}

impl Drop for KernelQp {
    fn drop(&mut self) {
        self.queues.control.disable();
        let Some(Owned { qp, gsi: _gsi }) = self.queues.control.owned.lock().take() else {
            return;
        };
        // After a reset the device writes no more CQEs, so all of the QP's can be found. That
        // matters only while another QP can get its ids.
        let is_reset = self.queues.work.lock().is_reset();
        if !is_reset {
            self.queues.work.lock().close();
            if !qp.kernel_qps.is_removing() {
                // The error is logged, and the destroy that follows decides about the memory.
                let _ = qp.move_to(State::Reset);
            }
            self.queues.reset();
        }
        self.queues.detach();
        qp.kernel_qps.remove(&self.queues);
    }
}
