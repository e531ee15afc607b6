// SPDX-License-Identifier: GPL-2.0

//! A provider without an engine: each request of the kernel completes at once, as flushed.

#![forbid(unsafe_code)]

use core::mem;
use kernel::{
    alloc::Flags,
    device::Bound,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
    time::Delta,
};
use rdma::{
    counters::{self, Name, Scope},
    datapath::wc::{Completions, Opcode, QpToken, Status},
    datapath::wr::{Receives, Sends},
    device::{Attributes, Config, Device, DriverId, Provider, Registration},
    event::CqEvents,
    netdev::NetDevice,
    port::{self, Gid, Protocol},
    restrack::DriverAttrs,
    timer::{Timer, TimerHandler},
    uverbs::context::{self, IoPage},
    uverbs::udata::{Udata, User},
    verbs::ah::{self, Route},
    verbs::cq,
    verbs::mr::{self, Access, Keys, Source, WindowType},
    verbs::pd,
    verbs::qp::{self, Change, Kind},
    verbs::wq,
};

const MAX_CQE: u32 = 1024;

/// What the provider needs of the Ethernet driver.
pub trait Nic: Send + Sync {
    /// Its one port.
    fn netdev(&self) -> &NetDevice;
}

/// The provider's data for a device.
pub struct Example {
    nic: Arc<dyn Nic>,
    next_qp: Atomic<u32>,
}

/// A driver calls this from its probe, and keeps the result as its data.
pub fn register<'bound>(
    module: &'static ThisModule,
    parent: &'bound kernel::device::Device<Bound>,
    nic: Arc<dyn Nic>,
) -> Result<Registration<'bound, Example>> {
    let config = Config {
        name: c"example",
        guid: nic.netdev().guid(),
        ports: 1,
        vectors: 1,
        device_memory: false,
    };
    let next_qp = Atomic::new(2);
    Registration::new(module, parent, config, Example { nic, next_qp })
}

impl Provider for Example {
    const DRIVER_ID: DriverId = DriverId::Unknown;
    const ABI_VERSION: u32 = 1;

    type Pd = Pd;
    type Mr = Mr;
    type Cq = Cq;
    type Qp = Qp;
    type Context = Never;
    type Mw = Never;
    type Dm = Never;
    type Wq = Never;
    type Ah = Never;

    fn attributes(&self) -> Attributes {
        Attributes {
            max_qp_wr: MAX_CQE,
            max_cqe: MAX_CQE,
            ..Attributes::default()
        }
    }
}

impl port::Operations for Example {
    fn protocol(&self, _port: u32) -> Protocol {
        Protocol::Roce {
            gsi: false,
            gids: 4,
            max_message: 1 << 20,
        }
    }

    fn netdev(&self, port: u32) -> Option<&NetDevice> {
        (port == 1).then(|| self.nic.netdev())
    }

    fn add_gid(&self, _: Gid) -> Result {
        Ok(())
    }

    fn remove_gid(&self, _: Gid) -> Result {
        Ok(())
    }
}

impl counters::Operations for Example {
    fn counters(&self, _: Scope) -> &'static [Name] {
        &[]
    }

    fn read_counters(&self, _: Scope, _: &mut [u64]) -> Result {
        Ok(())
    }
}

/// A protection domain.
pub struct Pd;

impl pd::Operations<Example> for Pd {
    fn new(
        _: &Example,
        _: Option<User<'_, Example>>,
        _: Option<&CStr>,
    ) -> Result<impl PinInit<Self>> {
        Ok(Self)
    }
}

/// The region for all bus addresses, which the core makes for each domain of the kernel.
pub struct Mr;

impl mr::Operations<Example> for Mr {
    fn new(_: &Device<Example>, _: &Pd, source: Source<'_, Example>, _: Access) -> Result<Self> {
        matches!(source, Source::Dma)
            .then_some(Self)
            .ok_or(EOPNOTSUPP)
    }

    fn keys(&self) -> Keys {
        Keys {
            local: 1,
            remote: 0,
        }
    }

    fn set_page(&self, _: u32, _: u64) -> Result {
        Err(EINVAL)
    }

    fn revoke(&mut self) -> Result {
        Ok(())
    }
}

struct Entry {
    number: u32,
    token: QpToken,
    wr_id: u64,
}

struct Ring {
    entries: KVec<Entry>,
    armed: bool,
}

#[pin_data]
struct Queue {
    #[pin]
    ring: SpinLockIrq<Ring>,
    events: CqEvents,
}

// A handler may post, so the timer calls it rather than the verb that completed a request.
impl TimerHandler for Queue {
    fn expire(&self) {
        self.events.completion();
    }
}

/// A completion queue. Its queue pairs hold clones.
#[derive(Clone)]
pub struct Cq(Arc<Timer<Queue>>);

impl cq::Operations<Example> for Cq {
    fn new(
        _: &Example,
        init: cq::Init,
        _: Option<User<'_, Example>>,
    ) -> Result<impl PinInit<Self>> {
        if init.entries > MAX_CQE {
            return Err(EINVAL);
        }
        let entries = KVec::with_capacity(MAX_CQE as usize, GFP_KERNEL)?;
        let queue = pin_init!(Queue {
            ring <- new_spinlock_irq!(Ring { entries, armed: false }),
            events: init.events,
        });
        Arc::pin_init(Timer::new(queue), GFP_KERNEL).map(Self)
    }

    fn entries(&self) -> u32 {
        MAX_CQE
    }

    fn poll(&self, out: &mut Completions<'_>) -> Result {
        self.0.ring.lock().entries.retain(|entry| {
            let added = out.push(entry.token, entry.wr_id, Opcode::Send, 0);
            added.map(|mut wc| wc.fail(Status::Flushed, 0)).is_none()
        });
        Ok(())
    }

    fn arm(&self) -> Result<bool> {
        let mut ring = self.0.ring.lock();
        ring.armed = true;
        Ok(!ring.entries.is_empty())
    }

    fn moderate(&self, _: u16, _: u16) -> Result {
        Err(EOPNOTSUPP)
    }

    fn describe(&self, detail: &mut DriverAttrs) -> Result {
        let waiting = self.0.ring.lock().entries.len();
        detail.put(c"waiting", waiting.try_into()?)
    }
}

/// The way from a queue pair to one of its completion queues.
struct Outlet {
    cq: Cq,
    number: u32,
    token: QpToken,
}

impl Outlet {
    fn complete(&self, wr_id: u64) -> Result {
        let entry = Entry {
            number: self.number,
            token: self.token,
            wr_id,
        };
        let mut ring = self.cq.0.ring.lock();
        ring.entries
            .push_within_capacity(entry)
            .map_err(|_| ENOMEM)?;
        if mem::take(&mut ring.armed) {
            self.cq.0.start(Delta::ZERO);
        }
        Ok(())
    }
}

// This is the destroy verb's work: no completion may name the queue pair afterwards.
impl Drop for Outlet {
    fn drop(&mut self) {
        let mut ring = self.cq.0.ring.lock();
        ring.entries.retain(|entry| entry.number != self.number);
    }
}

/// A queue pair. It is made in place, so it can have a lock of its own.
#[pin_data]
pub struct Qp {
    send: Outlet,
    receive: Outlet,
    #[pin]
    attributes: Mutex<qp::Attributes>,
}

impl qp::Operations<Example> for Qp {
    fn new(
        example: &Example,
        init: qp::Init<'_, Example>,
        _: Option<User<'_, Example>>,
    ) -> Result<impl PinInit<Self>> {
        // All that can fail comes before the initialiser.
        let (Kind::Rc, Some(send_cq), Some(recv_cq)) = (init.kind, init.send_cq, init.recv_cq)
        else {
            return Err(EOPNOTSUPP);
        };
        let number = example.next_qp.fetch_add(1, Relaxed);
        let [send, receive] = [send_cq, recv_cq].map(|cq| Outlet {
            cq: cq.clone(),
            number,
            token: init.token,
        });
        Ok(pin_init!(Self {
            send,
            receive,
            attributes <- new_mutex!(qp::Attributes::default()),
        }))
    }

    fn number(&self) -> u32 {
        self.receive.number
    }

    fn modify(&self, _: &Example, change: &Change) -> Result {
        let mut attributes = self.attributes.lock();
        if !change.is_allowed(Kind::Rc, attributes.state) {
            return Err(EINVAL);
        }
        attributes.apply(change);
        Ok(())
    }

    fn query(&self) -> qp::Attributes {
        *self.attributes.lock()
    }

    fn post_send(&self, list: &mut Sends<'_, Example>) -> Result {
        list.try_for_each(|wr| self.send.complete(wr.id()))
    }

    fn post_recv(&self, list: &mut Receives<'_, Example>) -> Result {
        list.try_for_each(|id, _| self.receive.complete(id))
    }

    fn describe(&self, _: &mut DriverAttrs) -> Result {
        Ok(())
    }
}

/// The kinds of object that this provider lacks. With no context it serves no program.
pub enum Never {}

impl context::Operations<Example> for Never {
    fn new(_: &Example, _: &Udata<'_>) -> Result<impl PinInit<Self>> {
        Err::<Self, _>(EOPNOTSUPP)
    }

    fn doorbells(&self) -> &IoPage {
        match *self {}
    }
}

impl mr::WindowOperations<Example> for Never {
    fn new(_: &Example, _: &Pd, _: WindowType) -> Result<(Self, u32)> {
        Err(EOPNOTSUPP)
    }
}

impl mr::DeviceMemoryOperations<Example> for Never {
    fn new(_: &Example, _: u64, _: u32, _: u32) -> Result<Self> {
        Err(EOPNOTSUPP)
    }
}

impl wq::Operations<Example> for Never {
    fn new(_: User<'_, Example>, _: u32, _: u32) -> Result<impl PinInit<Self>> {
        Err::<Self, _>(EOPNOTSUPP)
    }
}

impl ah::Operations<Example> for Never {
    fn new(_: &Example, _: &Route, _: Flags) -> Result<Self> {
        Err(EOPNOTSUPP)
    }
}
