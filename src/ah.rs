// SPDX-License-Identifier: GPL-2.0

//! Address handles, which only the kernel has.

use crate::{device::Mana, port};
use gdma::memory::DmaAddressVector;
use kernel::{alloc::Flags, prelude::*};
use mana_hw::address::AddressVector;
use rdma::verbs::ah::{self, Route};

pub(crate) struct Ah {
    pub(crate) route: DmaAddressVector,
    pub(crate) source: [u8; 16],
}

impl ah::Operations<Mana> for Ah {
    fn new(mana: &Mana, route: &Route, flags: Flags) -> Result<Self> {
        let vector = AddressVector::new(&port::route(route, None));
        Ok(Self {
            route: DmaAddressVector::new(&mana.adapter()?.routes, vector, flags)?,
            source: route.source.bytes,
        })
    }
}
