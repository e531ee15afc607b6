// SPDX-License-Identifier: GPL-2.0

//! User contexts. Each has a doorbell page of its own.

use crate::device::Mana;
use gdma::doorbell::UserDoorbells;
use kernel::prelude::*;
use mana_hw::{abi::ContextResponse, id::DoorbellPage, limits::Feature};
use rdma::{
    uverbs::context::{self, IoPage},
    uverbs::udata::Udata,
};

pub(crate) struct Context(UserDoorbells);

impl Context {
    pub(crate) fn doorbell_page(&self) -> DoorbellPage {
        self.0.page()
    }
}

impl context::Operations<Mana> for Context {
    fn new(mana: &Mana, udata: &Udata<'_>) -> Result<impl PinInit<Self>> {
        udata.read::<()>(0)?;
        let doorbells = UserDoorbells::new(&mana.gdma)?;
        let mut extensions = ContextResponse::PD_NUMBERS | ContextResponse::RC_EXTENSIONS;
        if mana.limits.has(Feature::PowerOfTwoSq) {
            extensions |= ContextResponse::POWER_OF_TWO_SQ;
        }
        udata.respond(&ContextResponse { extensions })?;
        Ok(Self(doorbells))
    }

    fn doorbells(&self) -> &IoPage {
        self.0.mapping()
    }
}
