// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod control;
mod engine;
mod ethernet;
mod gsi;
mod kernel_qp;
mod program_qp;
mod queues;
mod table;
mod teardown;

pub(crate) use ethernet::PortShare;
pub(crate) use queues::Queues;
pub(crate) use table::QpTable;
pub(crate) use teardown::{KernelQps, NvmeHostPd};

use crate::{device::Mana, port::Addresses};
use ethernet::{RawQp, RssQp};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use kernel_qp::KernelQp;
use program_qp::ProgramQp;
use rdma::{
    datapath::wr::{Receives, Sends},
    restrack::DriverAttrs,
    uverbs::udata::User,
    verbs::qp::{self, Attributes, Change, Init, Kind, State},
};

enum Body {
    Kernel(KernelQp),
    Gsi(KernelQp, Arc<Addresses>),
    Program(KBox<ProgramQp>),
    Raw(KBox<RawQp>),
    Rss(KBox<RssQp>),
}

#[pin_data]
pub(crate) struct Qp {
    body: Body,
    kind: Kind,
    /// Firmware cannot be asked for them. The lock also orders changes.
    #[pin]
    attributes: Mutex<Attributes>,
}

impl Qp {
    /// Catches up with the one change that the device makes by itself.
    fn refresh(&self, attributes: &mut Attributes) {
        let has_failed = match &self.body {
            Body::Kernel(qp) | Body::Gsi(qp, _) => qp.queues.has_fault() || qp.queues.has_failed(),
            Body::Program(qp) => qp.engine.listing.had_fatal_event(),
            Body::Raw(_) | Body::Rss(_) => false,
        };
        if has_failed {
            attributes.state = State::Error;
        }
    }
}

impl qp::Operations<Mana> for Qp {
    fn new(
        mana: &Mana,
        init: Init<'_, Mana>,
        user: Option<User<'_, Mana>>,
    ) -> Result<impl PinInit<Self>> {
        let mut attributes = Attributes::default();
        let body = match (init.kind, user, &init.table) {
            (Kind::Rc | Kind::Uc, Some(user), None) => {
                Body::Program(KBox::new(ProgramQp::new(&init, &user)?, GFP_KERNEL)?)
            }
            (Kind::Rc | Kind::Ud, None, None) => Body::Kernel(KernelQp::new(mana, &init)?),
            (Kind::Gsi, None, None) => {
                attributes.port = init.port.try_into()?;
                let addresses = mana.adapter()?.addresses.clone();
                Body::Gsi(KernelQp::new(mana, &init)?, addresses)
            }
            (Kind::RawPacket, Some(user), table) => {
                let (body, port) = match table {
                    None => {
                        let qp = KBox::new(RawQp::new(&init, &user)?, GFP_KERNEL)?;
                        let port = qp.port();
                        (Body::Raw(qp), port)
                    }
                    Some(table) => {
                        let qp = KBox::new(RssQp::new(&init, table, &user)?, GFP_KERNEL)?;
                        let port = qp.port();
                        (Body::Rss(qp), port)
                    }
                };
                // These have no states to go through.
                (attributes.state, attributes.port) = (State::ReadyToSend, port.try_into()?);
                body
            }
            _ => return Err(EOPNOTSUPP),
        };
        let kind = init.kind;
        Ok(pin_init!(Self {
            body,
            kind,
            attributes <- new_mutex!(attributes),
        }))
    }

    fn number(&self) -> u32 {
        match &self.body {
            Body::Kernel(qp) | Body::Gsi(qp, _) => qp.queues.number,
            Body::Program(qp) => qp.engine.number(),
            Body::Raw(qp) => qp.number(),
            Body::Rss(qp) => qp.number(),
        }
    }

    fn modify(&self, mana: &Mana, change: &Change) -> Result {
        if self.kind == Kind::RawPacket {
            return Err(EOPNOTSUPP);
        }
        let mut attributes = self.attributes.lock();
        self.refresh(&mut attributes);
        engine::check(mana, self.kind, &attributes, change)?;
        let mut changed = *attributes;
        changed.apply(change);
        let result = match &self.body {
            // ib_mad asks for this after a send error. The driver restarts the QP by itself.
            Body::Gsi(..) if [attributes.state, changed.state] == [State::ReadyToSend; 2] => Ok(()),
            Body::Kernel(qp) | Body::Gsi(qp, _) => qp.modify(mana, change, &attributes, &changed),
            Body::Program(qp) => qp.modify(mana, change, &attributes),
            Body::Raw(_) | Body::Rss(_) => Err(EOPNOTSUPP),
        };
        if result == Err(ETIMEDOUT) {
            mana.adapter()?.kernel_qps.suspect_dead_engine();
        }
        result.map(|()| *attributes = changed)
    }

    fn query(&self) -> Attributes {
        let mut attributes = self.attributes.lock();
        self.refresh(&mut attributes);
        *attributes
    }

    #[inline]
    fn post_send(&self, list: &mut Sends<'_, Mana>) -> Result {
        match &self.body {
            Body::Kernel(qp) => qp.queues.post_send(list),
            Body::Gsi(qp, addresses) => qp.queues.post_gsi_send(list, addresses),
            _ => Err(EINVAL),
        }
    }

    #[inline]
    fn post_recv(&self, list: &mut Receives<'_, Mana>) -> Result {
        match &self.body {
            Body::Kernel(qp) => qp.queues.post_recv(list),
            Body::Gsi(qp, _) => qp.queues.post_gsi_recv(list),
            _ => Err(EINVAL),
        }
    }

    fn describe(&self, detail: &mut DriverAttrs) -> Result {
        match &self.body {
            Body::Kernel(qp) | Body::Gsi(qp, _) => qp.describe(detail),
            Body::Program(qp) => qp.engine.describe(detail),
            Body::Raw(qp) => qp.describe(detail),
            Body::Rss(qp) => qp.describe(detail),
        }
    }
}
