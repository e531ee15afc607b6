// SPDX-License-Identifier: GPL-2.0

//! The data path of a kernel QP: posting work requests, and matching CQEs to them.

use super::{
    ah::Ah,
    control::QpControl,
    cq::CqDatapath,
    qp::KernelQpAttr,
    shadow::{CqRing, KernelHost},
    wc::{Slice, WcWriter},
};
use crate::{
    common::mr::Mr,
    rnic::{addresses::Addresses, qp_table::FaultHandler},
};
use gdma::{memory::DmaMemory, Gdma};
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        static_lock_class, Arc,
    },
};
use mana_hw::{
    cqe::Trailer,
    key::MemoryKey,
    queues::{
        connected::{ConnectedQueue, Management, Remote, Transfer},
        datagram::{DatagramQueue, Destination},
        Opcode, Polled, PostError, SendFlags, Sender, Sides, WorkQueues,
    },
    wqe::{Sge, Sges},
};
use rdma::{
    datapath::{
        outstanding::NewWrId,
        wr::{self, Operation, Receives},
    },
    restrack::DriverAttrs,
    sleep::is_freezable_thread,
    sync::{new_irq_save_lock, IrqSaveLock},
    work::Work,
};

pub(super) type Sends<'a> = wr::Sends<'a, Mr, Ah>;
type SendWr<'a> = wr::SendWr<'a, Mr, Ah>;

/// The part of a kernel QP that its posters and the pollers of its CQs share.
#[pin_data]
pub(super) struct QpDatapath {
    #[pin]
    pub(super) queues: IrqSaveLock<WorkQueues<KernelHost>>,
    #[pin]
    pub(super) control: Work<QpControl>,
    /// Whether the QP has had a fatal event or a CQ overrun since its last reset. It changes under
    /// `queues`.
    has_fault: AtomicFlag,
    /// Whether the consumer has yet to get `IB_EVENT_QP_FATAL` for such a fault.
    is_event_due: AtomicFlag,
    /// Whether a GSI QP refuses new sends. It changes under `queues`.
    pub(super) refuses_sends: AtomicFlag,
    /// The source addresses from which a GSI QP may send.
    pub(super) addresses: Arc<Addresses>,
    /// Where the receives of a GSI QP put the excess of an oversized datagram.
    pub(super) overflow: Option<DmaMemory>,
    send_cq: CqDatapath,
    receive_cq: CqDatapath,
    pub(super) number: u32,
    pub(super) dma_key: MemoryKey,
    signal_all: bool,
    /// Whether a kernel thread that system sleep freezes has created the QP.
    pub(super) has_freezable_owner: bool,
    pub(super) gdma: Arc<Gdma>,
}

#[inline(always)]
pub(super) fn errno(error: PostError) -> Error {
    match error {
        PostError::Full => ENOMEM,
        PostError::Invalid => EINVAL,
    }
}

#[inline(always)]
pub(super) fn sges(list: &[wr::Sge]) -> impl Sges + '_ {
    list.iter().map(|sge| {
        let (address, length, key) = sge.parts();
        Sge {
            address,
            key: MemoryKey(key),
            length,
        }
    })
}

impl FaultHandler for QpDatapath {
    fn fault(&self) {
        self.report_fault();
    }
}

impl QpDatapath {
    pub(super) fn new(
        attr: &KernelQpAttr<'_>,
        number: u32,
        dma_key: MemoryKey,
        queues: WorkQueues<KernelHost>,
        overflow: Option<DmaMemory>,
    ) -> Result<Arc<Self>> {
        let class = (c"mana_rdma QP fault", static_lock_class!());
        let datapath = pin_init!(Self {
            queues <- new_irq_save_lock!(queues),
            control <- Work::new(attr.adapter.workqueue.clone(), class, QpControl::new()),
            has_fault: AtomicFlag::new(false),
            is_event_due: AtomicFlag::new(false),
            refuses_sends: AtomicFlag::new(false),
            overflow,
            addresses: attr.adapter.addresses.clone(),
            send_cq: attr.send_cq.datapath.clone(),
            receive_cq: attr.receive_cq.datapath.clone(),
            number,
            dma_key,
            signal_all: attr.signal_all,
            has_freezable_owner: is_freezable_thread(),
            gdma: attr.nic.gdma.clone(),
        });
        Arc::pin_init(datapath, GFP_KERNEL)
    }

    /// Returns the QP's key in a tree. Queue ids cannot serve, because those of a GSI QP change.
    pub(super) fn key(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Returns the QP's one or two CQs, each with the work queues that complete on it.
    fn cqs(&self) -> impl Iterator<Item = (&CqDatapath, Sides)> {
        let shared = self.send_cq.is(&self.receive_cq);
        let sides = |send, receive| Sides { send, receive };
        let both = [
            (&self.send_cq, sides(true, shared)),
            (&self.receive_cq, sides(false, true)),
        ];
        both.into_iter().take(if shared { 1 } else { 2 })
    }

    /// Adds the QP to its CQs, which hold references to it until [`Self::remove_from_cqs`].
    pub(super) fn add_to_cqs(this: &Arc<Self>) -> Result {
        this.cqs()
            .try_for_each(|(cq, sides)| cq.add_qp(this, sides))?;
        Self::map_ids(this)
    }

    pub(super) fn remove_from_cqs(&self) {
        self.unmap_ids();
        self.cqs().for_each(|(cq, _)| cq.remove_qp(self));
    }

    /// Makes the CQs pass on the CQEs that have the QP's current queue ids.
    pub(super) fn map_ids(this: &Arc<Self>) -> Result {
        let groups = this.queues.with(|queues| queues.groups());
        this.cqs()
            .try_for_each(|(cq, sides)| cq.map_ids(groups, this, sides))
    }

    pub(super) fn unmap_ids(&self) {
        let groups = self.queues.with(|queues| queues.groups());
        self.cqs().for_each(|(cq, _)| cq.unmap_ids(groups));
    }

    pub(super) fn discard_cqes(&self) {
        let groups = self.queues.with(|queues| queues.groups());
        self.cqs().for_each(|(cq, _)| cq.discard_cqes(groups));
    }

    /// Returns whether the QP is in the error state, so that the driver flushes it.
    pub(super) fn is_flushing(&self) -> bool {
        self.queues.with(|queues| queues.has_failed())
    }

    pub(super) fn has_fault(&self) -> bool {
        self.has_fault.load(Relaxed)
    }

    /// Pauses a GSI QP that had a fault before it was ready to send. Returns whether it is paused.
    pub(super) fn pause_after_fault(&self) -> bool {
        self.queues.with(|queues| {
            if self.has_fault() && queues.pause(None) {
                self.has_fault.store(false, Relaxed);
            }
            queues.is_paused()
        })
    }

    /// Returns whether a fault has come since the last call.
    pub(super) fn take_fault_event(&self) -> bool {
        self.is_event_due.xchg(false, Relaxed)
    }

    /// Handles a fatal event or a CQ overrun. The QP may still be running, so the work item has to
    /// stop it, or to restart it if it is a GSI QP.
    pub(super) fn report_fault(&self) {
        self.queues.with(|queues| {
            if !queues.is_reset() {
                self.has_fault.store(!queues.pause(None), Relaxed);
                self.is_event_due.store(true, Relaxed);
                self.control.run_now();
            }
        })
    }

    /// Completes outstanding work requests with `IB_WC_WR_FLUSH_ERR`, and any that are posted later.
    /// The device must have stopped the QP.
    pub(super) fn start_flushing(&self) {
        self.queues.with(|queues| {
            if !queues.has_stopped() {
                // A flush that an error CQE has scheduled would not wait for the CQEs since then.
                self.cqs().for_each(|(cq, _)| cq.cancel_flush(self));
            }
            queues.fail();
            self.schedule_flush();
        });
    }

    /// The caller holds `queues`.
    #[cold]
    pub(super) fn schedule_flush(&self) {
        self.cqs().for_each(|(cq, _)| cq.schedule_flush(self));
    }

    /// The work item stops the side that the CQE does not name, or restarts a GSI QP.
    #[cold]
    fn after_error_cqe(&self, has_stopped: bool) {
        self.schedule_flush();
        if !has_stopped {
            self.control.run_now();
        }
    }

    /// Drops all work requests and their CQEs. The device must have reset the QP.
    pub(super) fn reset(&self) {
        self.discard_cqes();
        self.queues.with(|queues| {
            queues.reset();
            self.has_fault.store(false, Relaxed);
            self.is_event_due.store(false, Relaxed);
            self.cqs().for_each(|(cq, _)| cq.cancel_flush(self));
        });
    }

    #[inline(always)]
    fn flags(&self, wr: &SendWr<'_>) -> SendFlags {
        SendFlags {
            fence: wr.is_fenced(),
            signalled: wr.is_signalled() | self.signal_all,
            solicited: wr.is_solicited(),
        }
    }

    #[inline(always)]
    pub(super) fn post_datagram<'r>(
        &self,
        queue: &'r mut DatagramQueue<KernelHost>,
        id: NewWrId<'r>,
        wr: SendWr<'r>,
    ) -> Result {
        let to = wr.destination()?;
        let to = Destination {
            address_vector: to.ah.vector.address(),
            qp: to.qp,
            qkey: to.qkey,
        };
        let (flags, sges) = (self.flags(&wr), sges(wr.sges()?));
        queue.post(id, flags, to, sges).map_err(errno)
    }

    #[inline(always)]
    fn post_connected<'r>(
        &self,
        queue: &'r mut ConnectedQueue<KernelHost>,
        id: NewWrId<'r>,
        wr: SendWr<'r>,
    ) -> Result {
        let remote = |at: wr::Remote| Remote {
            address: at.address,
            key: MemoryKey(at.key),
        };
        // Each arm gets its own copy of `transfer`, in which most of the WQE is constant.
        match wr.operation()? {
            Operation::Send => self.transfer(queue, id, &wr, Transfer::Send),
            Operation::SendWithImmediate(data) => {
                self.transfer(queue, id, &wr, Transfer::SendWithImmediate(data))
            }
            Operation::SendWithInvalidate(key) => {
                self.transfer(queue, id, &wr, Transfer::SendWithInvalidate(MemoryKey(key)))
            }
            Operation::Write(at) => self.transfer(queue, id, &wr, Transfer::Write(remote(at))),
            Operation::WriteWithImmediate(at, data) => self.transfer(
                queue,
                id,
                &wr,
                Transfer::WriteWithImmediate(remote(at), data),
            ),
            Operation::Read(at) => self.transfer(queue, id, &wr, Transfer::Read(remote(at))),
            Operation::LocalInvalidate(key) => {
                let request = Management::Invalidate(MemoryKey(key));
                queue.manage(id, self.flags(&wr), request)
            }
            Operation::FastReg(request) => {
                let page_list = Mr::finish_page_list(&request, self.dma_key)?;
                let request = Management::FastReg(MemoryKey(request.key), page_list);
                queue.manage(id, self.flags(&wr), request)
            }
        }
        .map_err(errno)
    }

    #[inline(always)]
    fn transfer<'r>(
        &self,
        queue: &'r mut ConnectedQueue<KernelHost>,
        id: NewWrId<'r>,
        wr: &SendWr<'r>,
        transfer: Transfer,
    ) -> Result<(), PostError> {
        let sges = sges(wr.sges().or(Err(PostError::Invalid))?);
        queue.post(id, self.flags(wr), transfer, sges)
    }

    #[inline]
    pub(super) fn post_send(&self, list: &mut Sends<'_>) -> Result {
        self.queues.with(
            #[inline(always)]
            |queues| {
                let result = match queues.sender() {
                    Sender::Datagram(queue) => list.try_for_each(
                        queue,
                        #[inline(always)]
                        |queue, id, wr| self.post_datagram(queue, id, wr),
                    ),
                    Sender::Connected(queue) => list.try_for_each(
                        queue,
                        #[inline(always)]
                        |queue, id, wr| self.post_connected(queue, id, wr),
                    ),
                    Sender::Flushing(shadow) => {
                        self.send_cq.schedule_flush(self);
                        // The opcode of a failed completion is undefined. It is not checked either, because
                        // `ib_drain_sq` posts an RDMA WRITE even to a datagram QP.
                        list.try_for_each(shadow, |shadow, id, _| {
                            shadow.post_flushed(id, Opcode::Send).map_err(errno)
                        })
                    }
                    Sender::Closed => Err(EINVAL),
                };
                queues.ring_send_doorbells();
                result
            },
        )
    }

    #[inline]
    pub(super) fn post_recv(&self, list: &mut Receives<'_>) -> Result {
        self.queues.with(|queues| {
            let result = list.try_for_each(
                queues,
                #[inline(always)]
                |queues, id, list| queues.post_receive(id, sges(list)).map_err(errno),
            );
            queues.ring_receive_doorbell();
            if queues.has_failed() {
                self.receive_cq.schedule_flush(self);
            }
            result
        })
    }

    /// Processes `first` and the CQEs after it, for as long as they belong to this QP. The caller
    /// holds the CQ's lock, as it does for [`Self::flush`].
    #[inline(always)]
    pub(super) fn poll(
        &self,
        ring: &mut CqRing,
        first: Trailer,
        sides: &Sides,
        slice: &mut Slice<'_, '_>,
    ) -> Polled {
        self.queues.with_nested(
            #[inline(always)]
            |queues| {
                let polled = queues.poll(ring, first, sides, &mut WcWriter { qp: self, slice });
                if polled == Polled::Error {
                    self.after_error_cqe(queues.has_stopped());
                }
                polled
            },
        )
    }

    /// Flushes `sides` of the QP to `cq`. Returns whether nothing is left to flush.
    pub(super) fn flush(&self, cq: &CqDatapath, sides: Sides, slice: &mut Slice<'_, '_>) -> bool {
        self.queues.with_nested(|queues| {
            let done = queues.flush(sides, &mut WcWriter { qp: self, slice });
            if done {
                cq.cancel_flush(self);
            }
            done
        })
    }

    pub(super) fn describe(&self, attrs: &mut DriverAttrs) -> Result {
        let positions = self.queues.with(|queues| queues.positions());
        attrs.put(c"sq_posted", positions.send.0)?;
        attrs.put(c"sq_retired", positions.send.1)?;
        attrs.put(c"rq_posted", positions.receive.0)?;
        attrs.put(c"rq_retired", positions.receive.1)
    }
}
