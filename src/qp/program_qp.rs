// SPDX-License-Identifier: GPL-2.0

//! The RC and UC QPs of programs, which fill the rings and ring the doorbells themselves.

use super::engine::{self, EngineQp, Ids, Rings};
use crate::{device::Mana, wq::user_ring};
use core::mem::offset_of;
use gdma::object::AnyFirmwareObject;
use kernel::prelude::*;
use mana_hw::{
    abi::{RcRequest, RcResponse, UcRequest, UcResponse},
    command::queue::{CreateRcQp, CreateUcQp, QpCaps, QpInitHandles},
    id::QueueId,
};
use rdma::{
    uverbs::udata::User,
    verbs::qp::{Attributes, Change, Init, Kind, State},
};

pub(super) struct ProgramQp {
    // It leaves the table before firmware can give its ids to another QP.
    pub(super) engine: EngineQp,
    _object: KBox<dyn AnyFirmwareObject>,
}

impl ProgramQp {
    pub(super) fn new(init: &Init<'_, Mana>, user: &User<'_, Mana>) -> Result<Self> {
        let parents = engine::parents(user.device, init)?;
        let depths = engine::depths(&user.device.limits, &init.capacity)?;
        match init.kind {
            Kind::Rc => Self::reliable(init, user, parents, depths),
            _ => Self::unreliable(init, user, parents, depths),
        }
    }

    /// Makes `change` to a QP that has the `present` attributes.
    pub(super) fn modify(&self, mana: &Mana, change: &Change, present: &Attributes) -> Result {
        mana.gdma
            .call(&self.engine.command(mana, present, change)?)?;
        if change.state == Some(State::Reset) {
            self.engine.listing.forget_fatal_event();
        }
        Ok(())
    }

    fn reliable(
        init: &Init<'_, Mana>,
        user: &User<'_, Mana>,
        parents: QpInitHandles,
        depths: QpCaps,
    ) -> Result<Self> {
        let (mana, table) = (user.device, &user.device.adapter()?.qps);
        let request: RcRequest = user.udata.read(offset_of!(RcRequest, mmq_address))?;
        if request.flags & !(RcRequest::FIXED_WQES | RcRequest::MMQ) != 0 {
            return Err(EOPNOTSUPP);
        }
        let has_mmq = request.flags & RcRequest::MMQ != 0;
        let (flags, wqe_units) = match request.flags & RcRequest::FIXED_WQES {
            0 => (0, 0),
            _ => engine::fixed_wqes(&mana.limits, &depths),
        };

        let ring = |index: usize| Some((request.addresses[index], request.sizes[index]));
        let mmq = has_mmq.then_some((request.mmq_address, request.mmq_size));
        let plans = [ring(0), ring(1), mmq, ring(2), ring(3)];
        let rings = Rings::new(plans, |(address, size)| user_ring(mana, address, size))?;
        let command = CreateRcQp {
            handles: parents,
            regions: Default::default(),
            reserved: [0; 2],
            flags: flags | (u64::from(!has_mmq) * CreateRcQp::NO_MMQ),
            doorbell: user.context.doorbell_page(),
            caps: depths,
            wqe_units,
        };
        let (created, handle, object) = rings.create(&mana.gdma, parents.adapter, &command)?;

        let [send, responses, mmq, reads, receive, _] = created.ids;
        let all = [
            send,
            responses,
            reads,
            receive,
            if has_mmq { mmq } else { send },
        ];
        let ids = Ids { send, receive };
        let engine =
            EngineQp::new::<CreateRcQp>(&mana.gdma, table, &init.events, handle, ids, &all)?;
        user.udata.respond(&RcResponse {
            ids: [send, responses, reads, receive],
            mmq_id: if has_mmq { mmq } else { QueueId(0) },
            reserved: 0,
        })?;
        Ok(Self {
            engine,
            _object: object,
        })
    }

    fn unreliable(
        init: &Init<'_, Mana>,
        user: &User<'_, Mana>,
        parents: QpInitHandles,
        depths: QpCaps,
    ) -> Result<Self> {
        let (mana, table) = (user.device, &user.device.adapter()?.qps);
        let request: UcRequest = user.udata.read(size_of::<UcRequest>())?;
        if request.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        let plans = [0, 1, 2].map(|index| Some((request.addresses[index], request.sizes[index])));
        let rings = Rings::new(plans, |(address, size)| user_ring(mana, address, size))?;
        let command = CreateUcQp {
            handles: parents,
            regions: Default::default(),
            flags: 0,
            doorbell: user.context.doorbell_page(),
            caps: depths,
            reserved: 0,
        };
        let (created, handle, object) = rings.create(&mana.gdma, parents.adapter, &command)?;

        let [send, receive, mmq, _] = created.ids;
        let all = [send, receive, mmq];
        let ids = Ids { send, receive };
        let engine =
            EngineQp::new::<CreateUcQp>(&mana.gdma, table, &init.events, handle, ids, &all)?;
        user.udata.respond(&UcResponse {
            ids: all,
            reserved: 0,
        })?;
        Ok(Self {
            engine,
            _object: object,
        })
    }
}
