// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod brakes;
mod engine;
mod ethernet;
mod kernel_qp;
mod program_qp;
mod queues;
mod table;

pub(crate) use brakes::Brakes;
pub(crate) use ethernet::PortShare;
pub(crate) use queues::Queues;
pub(crate) use table::QpTable;

use crate::device::Mana;
use engine::EngineQp;
use ethernet::{RawQp, RssQp};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};
use kernel_qp::KernelQp;
use program_qp::ProgramQp;
use rdma::{
    detail::Detail,
    qp::{self, Attributes, Change, Init, Kind, State},
    udata::User,
    wr::{Receives, Sends},
};

enum Body {
    Kernel(KBox<KernelQp>),
    Program(KBox<ProgramQp>),
    Raw(KBox<RawQp>),
    Rss(KBox<RssQp>),
}

#[pin_data]
pub(crate) struct Qp {
    body: Body,
    /// Firmware cannot be asked for them. The lock also orders changes.
    #[pin]
    attributes: Mutex<Attributes>,
}

impl Qp {
    fn engine(&self) -> Option<&EngineQp> {
        match &self.body {
            Body::Kernel(qp) => Some(&qp.engine),
            Body::Program(qp) => Some(&qp.engine),
            Body::Raw(_) | Body::Rss(_) => None,
        }
    }

    #[inline]
    fn queues(&self) -> Result<&Queues> {
        match &self.body {
            Body::Kernel(qp) => Ok(&qp.queues),
            _ => Err(EINVAL),
        }
    }

    /// Catches up with the one change that the device makes by itself.
    fn refresh(&self, attributes: &mut Attributes) {
        let failed = self.queues().is_ok_and(Queues::has_failed);
        if failed || self.engine().is_some_and(|qp| qp.listing.had_fatal_event()) {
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
            (Kind::Rc | Kind::Ud | Kind::Gsi, None, None) => {
                if init.kind == Kind::Gsi {
                    attributes.port = init.port.try_into()?;
                }
                Body::Kernel(KBox::new(KernelQp::new(mana, &init)?, GFP_KERNEL)?)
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
        Ok(pin_init!(Self {
            body,
            attributes <- new_mutex!(attributes),
        }))
    }

    fn number(&self) -> u32 {
        match &self.body {
            Body::Kernel(qp) => qp.engine.number(),
            Body::Program(qp) => qp.engine.number(),
            Body::Raw(qp) => qp.number(),
            Body::Rss(qp) => qp.number(),
        }
    }

    fn modify(&self, mana: &Mana, change: &Change) -> Result {
        let engine = self.engine().ok_or(EOPNOTSUPP)?;
        let mut attributes = self.attributes.lock();
        self.refresh(&mut attributes);
        let command = engine.command(mana, &attributes, change)?;
        let mut changed = *attributes;
        changed.apply(change);
        match &self.body {
            Body::Kernel(qp) => qp.modify(mana, &command, change, &changed)?,
            _ => mana.change_qp(&command)?,
        }
        if change.state == Some(State::Reset) {
            engine.listing.forget_fatal_event();
        }
        *attributes = changed;
        Ok(())
    }

    fn query(&self) -> Attributes {
        let mut attributes = self.attributes.lock();
        self.refresh(&mut attributes);
        *attributes
    }

    #[inline]
    fn post_send(&self, list: &mut Sends<'_, Mana>) -> Result {
        self.queues()?.post_send(list)
    }

    #[inline]
    fn post_recv(&self, list: &mut Receives<'_, Mana>) -> Result {
        self.queues()?.post_recv(list)
    }

    fn describe(&self, detail: &mut Detail) -> Result {
        match &self.body {
            Body::Kernel(qp) => qp
                .engine
                .describe(detail)
                .and_then(|()| qp.queues.describe(detail)),
            Body::Program(qp) => qp.engine.describe(detail),
            Body::Raw(qp) => qp.describe(detail),
            Body::Rss(qp) => qp.describe(detail),
        }
    }
}
