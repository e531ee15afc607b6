// SPDX-License-Identifier: GPL-2.0

//! The data path of a kernel QP, which its posters and the pollers of its CQs share.

use super::control::Control;
use crate::{cq::KernelCq, device::Mana, mr::Mr};
use gdma::{doorbell::KernelDoorbells, memory::DmaMemory, Gdma};
use kernel::{
    prelude::*,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_spinlock_irq, static_lock_class, Arc, SpinLockIrq,
    },
};
use mana_hw::{
    completion::{CompletionRing, Cqe},
    key::MemoryKey,
    queues::{
        connected::{ConnectedQueue, Management, Remote, Transfer},
        datagram::{DatagramQueue, Destination},
        Completion, Extra, Host, Opcode, Pending, PostError, SendFlags, Sender, Sides, Sink,
        WorkQueues,
    },
    status::{Status, VendorError},
    wqe::{Sge, Sges},
};
use rdma::{
    datapath::wc::{self, Completions, QpToken},
    datapath::wr::{self, Operation, Receives, Sends},
    restrack::DriverAttrs,
    verbs::qp::Init,
    work::Work,
};

/// The surroundings that the kernel gives to work queues.
pub(super) enum Kernel {}

impl Host for Kernel {
    type Memory = DmaMemory;
    type Doorbells = KernelDoorbells;
    type Storage = KVVec<Pending>;
}

#[pin_data]
pub(crate) struct Queues {
    #[pin]
    pub(super) work: SpinLockIrq<WorkQueues<Kernel>>,
    #[pin]
    pub(super) control: Work<Control>,
    /// Whether a fatal event or a CQ overrun has hit it since its last reset. Changes under `work`.
    has_fault: AtomicFlag,
    /// Whether a GSI QP refuses new sends. Changes under `work`.
    pub(super) refuses_sends: AtomicFlag,
    send_cq: KernelCq,
    receive_cq: KernelCq,
    token: QpToken,
    pub(super) number: u32,
    dma_key: MemoryKey,
    signal_all: bool,
    pub(super) gdma: Arc<Gdma>,
}

#[inline(always)]
pub(super) fn errno(error: PostError) -> Error {
    match error {
        PostError::Full => ENOMEM,
        PostError::Invalid => EINVAL,
    }
}

impl Queues {
    pub(super) fn new(
        mana: &Mana,
        init: &Init<'_, Mana>,
        number: u32,
        work: WorkQueues<Kernel>,
        [send_cq, receive_cq]: [&KernelCq; 2],
    ) -> Result<Arc<Self>> {
        let workqueue = mana.adapter()?.workqueue.clone();
        let class = (c"mana_rdma QP fault", static_lock_class!());
        let queues = pin_init!(Self {
            work <- new_spinlock_irq!(work),
            control <- Work::new(workqueue, class, Control::new()),
            has_fault: AtomicFlag::new(false),
            refuses_sends: AtomicFlag::new(false),
            send_cq: send_cq.clone(),
            receive_cq: receive_cq.clone(),
            token: init.token,
            number,
            dma_key: MemoryKey(init.dma_key),
            signal_all: init.signal_all,
            gdma: mana.gdma.clone(),
        });
        Arc::pin_init(queues, GFP_KERNEL)
    }

    /// Tells it from all other QPs in a list. The queue ids cannot: those of a GSI QP change.
    pub(crate) fn key(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    #[inline(always)]
    pub(super) fn sges(list: &[wr::Sge]) -> impl Sges + '_ {
        list.iter().map(|sge| Sge {
            address: sge.addr,
            key: MemoryKey(sge.lkey),
            length: sge.length,
        })
    }

    /// Its one or two CQs, with what completes on each.
    fn cqs(&self) -> impl Iterator<Item = (&KernelCq, Sides)> {
        let shared = self.send_cq.is(&self.receive_cq);
        let sides = |send, receive| Sides { send, receive };
        let both = [
            (&self.send_cq, sides(true, shared)),
            (&self.receive_cq, sides(false, true)),
        ];
        both.into_iter().take(if shared { 1 } else { 2 })
    }

    /// Lets its CQs hold it, until [`Self::detach`].
    pub(super) fn attach(this: &Arc<Self>) -> Result {
        this.cqs()
            .try_for_each(|(cq, sides)| cq.attach(this, sides))?;
        Self::route(this)
    }

    pub(super) fn detach(&self) {
        self.unroute();
        self.cqs().for_each(|(cq, _)| cq.detach(self));
    }

    /// Has its CQs give it the entries with its present queue ids, until [`Self::unroute`].
    pub(super) fn route(this: &Arc<Self>) -> Result {
        let groups = this.work.lock().groups();
        this.cqs()
            .try_for_each(|(cq, sides)| cq.route(groups, this, sides))
    }

    pub(super) fn unroute(&self) {
        let groups = self.work.lock().groups();
        self.cqs().for_each(|(cq, _)| cq.unroute(groups));
    }

    pub(super) fn discard_completions(&self) {
        let groups = self.work.lock().groups();
        self.cqs().for_each(|(cq, _)| cq.discard(groups));
    }

    pub(super) fn has_failed(&self) -> bool {
        self.work.lock().has_failed()
    }

    pub(super) fn has_fault(&self) -> bool {
        self.has_fault.load(Relaxed)
    }

    /// Has the work item stop or restart a QP that cannot go on, but may still be running.
    pub(crate) fn fault(&self) {
        let mut work = self.work.lock();
        if !work.is_reset() {
            self.has_fault.store(!work.pause(None), Relaxed);
            self.control.run_now();
        }
    }

    /// Completes all outstanding requests with `IB_WC_WR_FLUSH_ERR`, and any that are posted later.
    /// The device has stopped the QP.
    pub(super) fn fail(&self) {
        let mut work = self.work.lock();
        work.fail();
        self.join_backlogs();
    }

    /// The caller holds `work`.
    #[cold]
    pub(super) fn join_backlogs(&self) {
        self.cqs().for_each(|(cq, _)| cq.join_backlog(self));
    }

    #[cold]
    fn after_error_completion(&self, is_paused: bool) {
        self.join_backlogs();
        if is_paused {
            self.control.run_now();
        }
    }

    /// Forgets all requests and their completions. The device has done so.
    pub(super) fn reset(&self) {
        self.discard_completions();
        let mut work = self.work.lock();
        work.reset();
        self.has_fault.store(false, Relaxed);
        self.cqs().for_each(|(cq, _)| cq.leave_backlog(self));
    }

    #[inline(always)]
    fn flags(&self, wr: &wr::Send<'_, Mana>) -> SendFlags {
        SendFlags {
            fence: wr.is_fenced(),
            signalled: wr.is_signalled() | self.signal_all,
            solicited: wr.is_solicited(),
        }
    }

    #[inline(always)]
    pub(super) fn post_datagram(
        &self,
        queue: &mut DatagramQueue<Kernel>,
        wr: wr::Send<'_, Mana>,
    ) -> Result {
        let to = wr.destination()?;
        let to = Destination {
            route: to.ah.route.address(),
            qp: to.qp,
            qkey: to.qkey,
        };
        queue
            .post(wr.id(), self.flags(&wr), to, Self::sges(wr.sges()?))
            .map_err(errno)
    }

    #[inline(always)]
    fn post_connected(&self, queue: &mut ConnectedQueue<Kernel>, wr: wr::Send<'_, Mana>) -> Result {
        let (id, flags) = (wr.id(), self.flags(&wr));
        let mut manage = |request| queue.manage(id, flags, request).map_err(errno);
        let remote = |at: wr::Remote| Remote {
            address: at.address,
            key: MemoryKey(at.key),
        };
        let transfer = match wr.operation()? {
            Operation::Send => Transfer::Send,
            Operation::SendWithImmediate(data) => Transfer::SendWithImmediate(data),
            Operation::SendWithInvalidate(key) => Transfer::SendWithInvalidate(MemoryKey(key)),
            Operation::Write(at) => Transfer::Write(remote(at)),
            Operation::WriteWithImmediate(at, data) => {
                Transfer::WriteWithImmediate(remote(at), data)
            }
            Operation::Read(at) => Transfer::Read(remote(at)),
            Operation::LocalInvalidate(key) => {
                return manage(Management::Invalidate(MemoryKey(key)))
            }
            Operation::Register(request) => {
                let buffer = Mr::prepare(&request, self.dma_key)?;
                return manage(Management::Register(MemoryKey(request.key), buffer));
            }
        };
        queue
            .post(id, flags, transfer, Self::sges(wr.sges()?))
            .map_err(errno)
    }

    #[inline]
    pub(super) fn post_send(&self, list: &mut Sends<'_, Mana>) -> Result {
        let mut work = self.work.lock();
        let result = match work.sender() {
            Sender::Datagram(queue) => list.try_for_each(|wr| self.post_datagram(queue, wr)),
            Sender::Connected(queue) => list.try_for_each(|wr| self.post_connected(queue, wr)),
            Sender::Flushing(log) => {
                self.send_cq.join_backlog(self);
                // The opcode of a failed completion is undefined, and a drain posts a WRITE even
                // to a datagram QP.
                list.try_for_each(|wr| log.post_flushed(wr.id(), Opcode::Send).map_err(errno))
            }
            Sender::Closed => Err(EINVAL),
        };
        work.announce_sends();
        result
    }

    #[inline]
    pub(super) fn post_recv(&self, list: &mut Receives<'_, Mana>) -> Result {
        let mut work = self.work.lock();
        let result =
            list.try_for_each(|id, list| work.post_receive(id, Self::sges(list)).map_err(errno));
        work.announce_receives();
        if work.has_failed() {
            self.receive_cq.join_backlog(self);
        }
        result
    }

    /// Works through the run of this QP's entries that starts with `first`.
    #[inline(always)]
    pub(crate) fn poll(
        &self,
        ring: &mut CompletionRing<DmaMemory>,
        first: Cqe,
        sides: Sides,
        budget: &mut u32,
        out: &mut Completions<'_>,
    ) {
        let mut work = self.work.lock();
        if work.poll(ring, first, sides, budget, &mut Reporter { qp: self, out }) {
            self.after_error_completion(work.is_paused());
        }
    }

    /// Flushes `sides` to `cq`, and returns whether the QP has left its backlog.
    pub(crate) fn flush(&self, cq: &KernelCq, sides: Sides, out: &mut Completions<'_>) -> bool {
        let mut work = self.work.lock();
        let done = work.flush(sides, &mut Reporter { qp: self, out });
        if done {
            cq.leave_backlog(self);
        }
        done
    }

    pub(super) fn describe(&self, detail: &mut DriverAttrs) -> Result {
        let positions = self.work.lock().positions();
        detail.put(c"sq_posted", positions.send.0)?;
        detail.put(c"sq_retired", positions.send.1)?;
        detail.put(c"rq_posted", positions.receive.0)?;
        detail.put(c"rq_retired", positions.receive.1)
    }

    /// Traces a failure, and gives its status in the verbs.
    #[cold]
    fn status(&self, error: VendorError) -> wc::Status {
        self.gdma.trace_error(self.number, error);
        match error.status() {
            Status::LocalLength => wc::Status::LocalLength,
            Status::LocalQpOperation => wc::Status::LocalQpOperation,
            Status::LocalProtection => wc::Status::LocalProtection,
            Status::Flushed => wc::Status::Flushed,
            Status::LocalAccess => wc::Status::LocalAccess,
            Status::RemoteInvalidRequest => wc::Status::RemoteInvalidRequest,
            Status::RemoteAccess => wc::Status::RemoteAccess,
            Status::RemoteOperation => wc::Status::RemoteOperation,
            Status::RetryExceeded => wc::Status::RetryExceeded,
            Status::RnrRetryExceeded => wc::Status::RnrRetryExceeded,
            Status::Fatal => wc::Status::Fatal,
            Status::General => wc::Status::General,
        }
    }
}

/// Writes a QP's completions into a consumer's array.
struct Reporter<'a, 'b> {
    qp: &'a Queues,
    out: &'a mut Completions<'b>,
}

impl Sink for Reporter<'_, '_> {
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.out.room() != 0
    }

    #[inline(always)]
    fn push(&mut self, completion: Completion) {
        let opcode = match completion.opcode {
            Opcode::Send => wc::Opcode::Send,
            Opcode::Write => wc::Opcode::Write,
            Opcode::Read => wc::Opcode::Read,
            Opcode::LocalInvalidate => wc::Opcode::LocalInvalidate,
            Opcode::Register => wc::Opcode::Register,
            Opcode::Receive => wc::Opcode::Receive,
            Opcode::ReceiveWrite => wc::Opcode::ReceiveWrite,
        };
        let Some(mut wc) =
            self.out
                .push(self.qp.token, completion.wr_id, opcode, completion.length)
        else {
            return;
        };
        match completion.extra {
            Extra::None => {}
            Extra::Immediate(data) => wc.immediate(data),
            Extra::Invalidated(key) => wc.invalidated(key),
        }
        if let Some(source) = completion.source {
            wc.datagram(source);
        }
        if let Some(error) = completion.error {
            wc.fail(self.qp.status(error), error.0.into());
        }
    }
}
