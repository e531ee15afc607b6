// SPDX-License-Identifier: GPL-2.0

//! Creating the firmware QP and the rings of a kernel QP.

use super::{
    qp::KernelQpAttr,
    shadow::{KernelHost, WrFifo},
};
use crate::rnic::{
    qp::{fixed_wqes, QpRegions, QueueIds, RnicQp},
    qp_table::QpTable,
};
use compat::code::EOPNOTSUPP;
use gdma::{memory::DmaMemory, region::DmaRegion, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::queue::{CreatePortGsiQp, CreateRcQp, CreateUdQp, QpCaps},
    id::DoorbellPage,
    queues::connected::{ConnectedQueue, RequesterRings},
    ring::WorkRing,
};
use rdma::{datapath::outstanding::QueuePermit, event::QpEvents, verbs::qp::QpType};

fn regions<const N: usize>(
    gdma: &Arc<Gdma>,
    rings: [&DmaMemory; N],
) -> Result<QpRegions<DmaMemory, N>> {
    QpRegions::new(rings.map(Some), |ring| {
        DmaRegion::from_dma_memory(gdma, ring)
    })
}

/// Creates an RC QP. Returns it with its send side and its receive ring.
pub(super) fn create_rc(
    attr: &KernelQpAttr<'_>,
    caps: QpCaps,
    doorbell: DoorbellPage,
    sends: QueuePermit,
) -> Result<(RnicQp, ConnectedQueue<KernelHost>, WorkRing<DmaMemory>)> {
    let (gdma, limits) = (&attr.nic.gdma, &attr.nic.limits);
    if !limits.has_kernel_rc() {
        return Err(EOPNOTSUPP);
    }
    let sizes = limits.connected_rings(&caps).ok_or(EINVAL)?;
    let [sq, responses, mmq, reads, rq] = sizes.map(|size| DmaMemory::new(gdma, size));
    let (sq, responses, mmq, reads, rq) = (sq?, responses?, mmq?, reads?, rq?);
    let fifo = WrFifo::new(sends, caps.max_send_wr)?;
    let regions = regions(gdma, [&sq, &responses, &mmq, &reads, &rq])?;
    let (flags, wqe_units) = fixed_wqes(limits, &caps);
    let command = CreateRcQp {
        handles: attr.handles(),
        regions: Default::default(),
        reserved: [0; 2],
        flags,
        doorbell,
        caps,
        wqe_units,
    };
    let (qp, [all_ids @ .., _]) = regions.create_qp(gdma, command.handles.adapter, &command)?;

    let [send, _, mmq_id, read_id, receive] = all_ids;
    let ids = QueueIds { send, receive };
    let qp = qp.add_to::<CreateRcQp>(gdma, &attr.adapter.qps, &attr.events, ids, &all_ids)?;
    let rings = RequesterRings {
        send: WorkRing::new(sq, send),
        management: WorkRing::new(mmq, mmq_id),
        read: WorkRing::new(reads, read_id),
    };
    let queue = ConnectedQueue::new(rings, fifo, caps.max_send_sge, limits);
    Ok((qp, queue, WorkRing::new(rq, receive)))
}

/// The arguments for creating a UD or GSI QP in firmware. A GSI QP keeps them for its restarts.
pub(super) struct DatagramQpArgs {
    gdma: Arc<Gdma>,
    table: Arc<QpTable>,
    events: QpEvents,
    /// The command, without its DMA regions.
    command: CreateUdQp,
    ring_sizes: [u32; 2],
    /// The MAC address of a GSI QP's port, if each port has a GSI QP.
    port_mac: Option<[u8; 6]>,
}

impl DatagramQpArgs {
    pub(super) fn new(
        attr: &KernelQpAttr<'_>,
        caps: QpCaps,
        doorbell: DoorbellPage,
    ) -> Result<Self> {
        let nic = attr.nic;
        let (limits, names_port) = match attr.qp_type {
            QpType::Gsi => (nic.limits.for_gsi(), nic.has_gsi_per_port()),
            _ => (nic.limits, false),
        };
        let netdev = names_port.then(|| nic.netdev(attr.port).ok_or(EINVAL));
        Ok(Self {
            gdma: nic.gdma.clone(),
            table: attr.adapter.qps.clone(),
            events: attr.events.clone(),
            command: CreateUdQp {
                handles: attr.handles(),
                regions: Default::default(),
                qp_type: attr.qp_type as u32,
                doorbell,
                caps,
            },
            ring_sizes: limits.datagram_rings(&caps).ok_or(EINVAL)?,
            port_mac: netdev.transpose()?.map(|netdev| netdev.mac()),
        })
    }

    /// Creates the QP. Returns it with its send ring and its receive ring.
    pub(super) fn create(&self) -> Result<(RnicQp, [WorkRing<DmaMemory>; 2])> {
        let (gdma, adapter) = (&self.gdma, self.command.handles.adapter);
        let [sq, rq] = self.ring_sizes.map(|size| DmaMemory::new(gdma, size));
        let (sq, rq) = (sq?, rq?);
        let regions = regions(gdma, [&sq, &rq])?;
        let (qp, all_ids @ [send, receive]) = match self.port_mac {
            Some(mac) => regions.create_qp(gdma, adapter, &CreatePortGsiQp::new(self.command, mac)),
            None => regions.create_qp(gdma, adapter, &self.command),
        }?;

        let ids = QueueIds { send, receive };
        let qp = qp.add_to::<CreateUdQp>(gdma, &self.table, &self.events, ids, &all_ids)?;
        Ok((qp, [WorkRing::new(sq, send), WorkRing::new(rq, receive)]))
    }
}
