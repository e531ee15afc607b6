// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::device::Mana;
use crate::{eth::vport::PdVport, kverbs::teardown::NvmeHostPd};
use compat::code::EOPNOTSUPP;
use gdma::object::FirmwareObject;
use kernel::prelude::*;
use mana_hw::{
    abi::{PdRequest, PdResponse},
    command::memory::{CreatePd, DestroyPd},
    id::PdHandle,
};
use rdma::verbs::pd::{self, Owner};

pub(super) struct Pd {
    /// Only a PD of the Ethernet device has this.
    vport: Option<PdVport>,
    object: FirmwareObject<DestroyPd>,
    _nvme_host: Option<NvmeHostPd>,
}

impl Pd {
    pub(super) fn handle(&self) -> PdHandle {
        self.object.destroy_command().pd
    }

    /// Returns the vport for raw packet QPs. `EOPNOTSUPP` on the RoCE device.
    pub(super) fn vport(&self) -> Result<&PdVport> {
        self.vport.as_ref().ok_or(EOPNOTSUPP)
    }
}

fn flags(mana: &Mana, owner: &Owner<'_, Mana>) -> Result<u32> {
    Ok(match owner {
        Owner::Kernel(_) if mana.nic.limits.has_kernel_rc() => {
            CreatePd::PHYSICAL_MRS | CreatePd::FAST_MRS
        }
        Owner::Kernel(_) => CreatePd::PHYSICAL_MRS,
        Owner::User(user) if user.udata.is_empty() => 0,
        Owner::User(user) => match user.udata.read::<PdRequest>(size_of::<PdRequest>())?.flags {
            0 => 0,
            PdRequest::SHORT_NUMBER => CreatePd::SHORT_NUMBER,
            _ => return Err(EOPNOTSUPP),
        },
    })
}

impl pd::Operations<Mana> for Pd {
    fn new(mana: &Mana, owner: Owner<'_, Mana>) -> Result<impl PinInit<Self>> {
        let nvme_host = match (mana.roce(), &owner) {
            (Ok(roce), Owner::Kernel(module)) => roce.kverbs.qps.admit_pd(module)?,
            _ => None,
        };
        let (gdma, flags) = (&mana.nic.gdma, flags(mana, &owner)?);
        let (created, object) = gdma.create(&CreatePd { flags, reserved: 0 })?;
        let number = created.number;
        if flags & CreatePd::SHORT_NUMBER != 0 && number > u16::MAX.into() {
            return Err(gdma.bad_reply::<CreatePd>("short PD number", number));
        }
        if let Owner::User(user) = owner {
            user.udata.respond(&PdResponse {
                number,
                reserved: 0,
            })?;
        }
        let vport = mana.is_ethernet().then(|| PdVport::new(number));
        Ok(Self {
            vport: vport.transpose()?,
            object,
            _nvme_host: nvme_host,
        })
    }
}
