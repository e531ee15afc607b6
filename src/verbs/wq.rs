// SPDX-License-Identifier: GPL-2.0

//! Receive work queues, for the RSS QPs of the Ethernet device.

use super::{context::caller, device::Mana};
use crate::eth::ring::EthRing;
use compat::code::EOPNOTSUPP;
use kernel::prelude::*;
use mana_hw::abi::WqRequest;
use rdma::{uverbs::udata::User, verbs::wq};

pub(super) struct Wq(pub(super) EthRing);

impl wq::Operations<Mana> for Wq {
    fn new(user: User<'_, Mana>, max_wr: u32, max_sge: u32) -> Result<impl PinInit<Self>> {
        if !user.device.is_ethernet() {
            return Err(EOPNOTSUPP);
        }
        let user = caller(user);
        let request: WqRequest = user.udata.read(size_of::<WqRequest>())?;
        if max_wr > user.nic.limits.max_qp_wr || max_sge > user.nic.limits.max_recv_sge {
            return Err(EINVAL);
        }
        let ring = EthRing::new(user.ring(request.address, request.size)?, request.size)?;
        user.udata.respond(&())?;
        Ok(Self(ring))
    }
}
