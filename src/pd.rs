// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    device::{Mana, Role},
    qp::{NvmeHostPd, PortShare},
};
use gdma::object::FirmwareObject;
use kernel::prelude::*;
use mana_hw::{
    abi::{PdRequest, PdResponse},
    command::memory::{CreatePd, DestroyPd},
    id::PdHandle,
};
use rdma::{uverbs::udata::User, verbs::pd};

pub(crate) struct Pd {
    /// On the Ethernet device, the port that the domain's QPs share.
    port: Option<PortShare>,
    object: FirmwareObject<DestroyPd>,
    _nvme_host: Option<NvmeHostPd>,
}

impl Pd {
    pub(crate) fn handle(&self) -> PdHandle {
        self.object.destroy_command().pd
    }

    pub(crate) fn port(&self) -> Result<&PortShare> {
        self.port.as_ref().ok_or(EOPNOTSUPP)
    }
}

fn flags(mana: &Mana, user: Option<&User<'_, Mana>>) -> Result<u32> {
    Ok(match user {
        None if mana.limits.has_kernel_rc() => CreatePd::PHYSICAL_MRS | CreatePd::FAST_MRS,
        None => CreatePd::PHYSICAL_MRS,
        Some(user) if user.udata.is_empty() => 0,
        Some(user) => match user.udata.read::<PdRequest>(size_of::<PdRequest>())?.flags {
            0 => 0,
            PdRequest::SHORT_NUMBER => CreatePd::SHORT_NUMBER,
            _ => return Err(EOPNOTSUPP),
        },
    })
}

impl pd::Operations<Mana> for Pd {
    fn new(
        mana: &Mana,
        user: Option<User<'_, Mana>>,
        consumer: Option<&CStr>,
    ) -> Result<impl PinInit<Self>> {
        let nvme_host = match (mana.adapter(), &user) {
            (Ok(adapter), None) => adapter.kernel_qps.admit_pd(consumer)?,
            _ => None,
        };
        let flags = flags(mana, user.as_ref())?;
        let (created, object) = mana.gdma.create(&CreatePd { flags, reserved: 0 })?;
        let number = created.number;
        if flags & CreatePd::SHORT_NUMBER != 0 && number > u16::MAX.into() {
            return Err(mana.gdma.bad_reply::<CreatePd>("short PD number", number));
        }
        if let Some(user) = user {
            user.udata.respond(&PdResponse {
                number,
                reserved: 0,
            })?;
        }
        let port = (mana.role() == Role::Ethernet).then(|| PortShare::new(number));
        Ok(Self {
            port: port.transpose()?,
            object,
            _nvme_host: nvme_host,
        })
    }
}
