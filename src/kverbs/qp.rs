// SPDX-License-Identifier: GPL-2.0

//! The create, modify and destroy verbs of a kernel consumer's RC, UD or GSI QP.

use super::{
    control::{ControlState, LiveQp},
    cq::KernelCq,
    create::{create_rc, DatagramQpArgs},
    datapath::{QpDatapath, Sends},
    gsi::{self, GsiRecovery},
    shadow::WrFifo,
    KernelVerbs,
};
use crate::{
    common::nic::{qp_caps, Nic},
    rnic::adapter::Adapter,
};
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    command::queue::QpInitHandles,
    id::{PdHandle, Psn},
    key::MemoryKey,
    queues::{datagram::DatagramQueue, ReceiveQueue, SendQueue, WorkQueues},
};
use rdma::{
    datapath::wr::Receives,
    event::QpEvents,
    port::Mtu,
    restrack::DriverAttrs,
    verbs::qp::{Attributes, Capacity, KernelAttr, Modify, QpType, State},
};

/// The arguments of a kernel consumer's `create_qp`.
pub(crate) struct KernelQpAttr<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) adapter: &'a Adapter,
    pub(crate) kverbs: &'a KernelVerbs,
    pub(crate) qp_type: QpType,
    pub(crate) pd: PdHandle,
    pub(crate) send_cq: &'a KernelCq,
    pub(crate) receive_cq: &'a KernelCq,
    pub(crate) capacity: Capacity,
    pub(crate) signal_all: bool,
    pub(crate) port: u32,
    pub(crate) events: QpEvents,
}

impl KernelQpAttr<'_> {
    pub(super) fn handles(&self) -> QpInitHandles {
        QpInitHandles {
            adapter: self.adapter.handle(),
            pd: self.pd,
            send_cq: self.send_cq.handle(),
            receive_cq: self.receive_cq.handle(),
        }
    }
}

fn refuse_capacity(nic: &Nic, error: Error, asked: &Capacity) -> Error {
    nic.refuse(
        error,
        fmt!(
            "a QP for {} sends of {} SGEs and {} receives of {}: the limits are {} requests, {} send SGEs and {} receive SGEs",
            asked.max_send_wr,
            asked.max_send_sge,
            asked.max_recv_wr,
            asked.max_recv_sge,
            nic.limits.max_qp_wr,
            nic.limits.max_send_sge,
            nic.limits.max_recv_sge
        ),
    )
}

pub(crate) struct KernelQp {
    datapath: Arc<QpDatapath>,
}

impl KernelQp {
    pub(crate) fn new(attr: &KernelQpAttr<'_>, kernel: KernelAttr) -> Result<Self> {
        let (is_rc, is_gsi) = (attr.qp_type == QpType::Rc, attr.qp_type == QpType::Gsi);
        let (nic, asked) = (attr.nic, attr.capacity);
        let caps = if is_gsi {
            gsi::caps(&nic.limits, asked)
        } else {
            qp_caps(&nic.limits, &asked).map_err(|error| refuse_capacity(nic, error, &asked))
        }?;
        let has_overflow = caps.max_recv_sge > asked.max_recv_sge;
        let overflow = has_overflow.then(|| DmaMemory::new(&nic.gdma, gsi::OVERFLOW_SIZE));
        let overflow = overflow.transpose()?;
        let dma_key = MemoryKey(kernel.local_dma_lkey);
        let doorbells = KernelDoorbells::new(&attr.nic.gdma)?;
        let receives = WrFifo::new(kernel.receive, caps.max_recv_wr)?;
        let (firmware, send, receive_ring, gsi) = if is_rc {
            let (firmware, queue, ring) = create_rc(attr, caps, doorbells.page(), kernel.send)?;
            (firmware, SendQueue::Connected(queue), ring, None)
        } else {
            let args = DatagramQpArgs::new(attr, caps, doorbells.page())?;
            let sends = WrFifo::new(kernel.send, caps.max_send_wr)?;
            let (firmware, [send_ring, ring]) = args.create()?;
            let queue = DatagramQueue::new(send_ring, sends, caps.max_send_sge, dma_key, is_gsi);
            let gsi = is_gsi.then(|| GsiRecovery::new(attr, args)).transpose()?;
            (firmware, SendQueue::Datagram(queue), ring, gsi)
        };

        let receive = ReceiveQueue::new(receive_ring, receives, caps.max_recv_sge, is_rc);
        let queues = WorkQueues::new(doorbells, send, receive);
        let number = if is_gsi { gsi::QPN } else { firmware.number() };
        let datapath = QpDatapath::new(attr, number, dma_key, queues, overflow)?;
        firmware.entry.set_handler(datapath.clone());
        let qp = LiveQp {
            datapath: datapath.clone(),
            firmware: Some(firmware),
            undestroyed: None,
            is_stopped: false,
            events: attr.events.clone(),
            kernel_qps: attr.kverbs.qps.clone(),
        };
        *datapath.control.state.lock() = Some(ControlState { qp, gsi });
        // From here on the drop of `this` unwinds.
        let this = Self { datapath };
        QpDatapath::add_to_cqs(&this.datapath)?;
        attr.kverbs.qps.add(&this.datapath, is_gsi)?;
        Ok(this)
    }

    pub(crate) fn number(&self) -> u32 {
        self.datapath.number
    }

    /// Returns whether the QP has had an error since its last reset.
    pub(crate) fn has_failed(&self) -> bool {
        self.datapath.has_fault() || self.datapath.is_flushing()
    }

    /// Carries out `request`, which takes the QP from the `current` attributes to the `new` ones.
    ///
    /// A datagram QP has no path MTU. It uses the MTU that `port_mtu` returns.
    pub(crate) fn modify(
        &self,
        nic: &Nic,
        request: &Modify,
        current: &Attributes,
        new: &Attributes,
        port_mtu: impl FnOnce() -> Option<Mtu>,
    ) -> Result {
        let mut state = self.datapath.control.state.lock();
        let ControlState { qp, gsi } = (*state).as_mut().ok_or(EIO)?;
        if request.state == Some(State::Error) {
            return qp.force_error();
        }
        let command = qp.firmware()?.modify_command(nic, current, request)?;
        if request.state == Some(State::Reset) {
            // A doorbell that came after the device's reset would point into an empty ring.
            self.datapath.queues.with(|queues| queues.close());
            qp.send(&command)?;
            qp.is_stopped = false;
            self.datapath.reset();
            return Ok(());
        }
        qp.send(&command)?;
        if let Some(gsi) = gsi {
            gsi.record(new.state, command);
        }

        let mtu = new.path_mtu.or_else(port_mtu);
        self.datapath.queues.with(|queues| {
            if new.state != State::Reset {
                queues.start_receiving();
            }
            queues.set_qkey(new.qkey);
            if let Some((psn, mtu)) = request.sq_psn.zip(mtu) {
                queues.start_sending(Psn(psn), mtu.bytes());
            }
        });
        if gsi.is_some() {
            // A fault, or system sleep, could not pause the QP before it was ready to send.
            self.datapath.control.run_now();
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn post_send(&self, list: &mut Sends<'_>) -> Result {
        self.datapath.post_send(list)
    }

    #[inline(always)]
    pub(crate) fn post_recv(&self, list: &mut Receives<'_>) -> Result {
        self.datapath.post_recv(list)
    }

    #[inline(always)]
    pub(crate) fn post_gsi_send(&self, list: &mut Sends<'_>) -> Result {
        gsi::post_send(&self.datapath, list)
    }

    #[inline(always)]
    pub(crate) fn post_gsi_recv(&self, list: &mut Receives<'_>) -> Result {
        gsi::post_recv(&self.datapath, list)
    }

    pub(crate) fn describe(&self, attrs: &mut DriverAttrs) -> Result {
        if let Some(ControlState { qp, .. }) = &*self.datapath.control.state.lock() {
            qp.firmware.iter().try_for_each(|qp| qp.describe(attrs))?;
        }
        self.datapath.describe(attrs)
    }
}

impl Drop for KernelQp {
    fn drop(&mut self) {
        let datapath = &self.datapath;
        datapath.control.disable();
        let Some(ControlState { mut qp, .. }) = datapath.control.state.lock().take() else {
            return;
        };
        // After a reset the device writes no more CQEs for the QP, so all of them can be discarded.
        // That matters only while firmware can give the queue ids to another QP.
        let is_reset = datapath.queues.with(|queues| queues.is_reset());
        qp.is_stopped |= is_reset;
        if !is_reset {
            datapath.queues.with(|queues| queues.close());
            if !qp.kernel_qps.is_removing() {
                qp.is_stopped |= qp.move_to(State::Reset).is_ok();
            }
            datapath.reset();
        }
        datapath.remove_from_cqs();
        qp.kernel_qps.remove(datapath);
        qp.stop_for_good();
    }
}
