// SPDX-License-Identifier: GPL-2.0

//! Address handles, which only the kernel has.

use crate::{device::Mana, port};
use gdma::memory::PooledRoute;
use kernel::{alloc::Flags, prelude::*};
use mana_hw::address::AddressVector;
use rdma::ah::{self, Route};

pub(crate) struct Ah(pub(crate) PooledRoute);

impl ah::Operations<Mana> for Ah {
    fn new(mana: &Mana, route: &Route, flags: Flags) -> Result<Self> {
        let vector = AddressVector::new(&port::route(route, None));
        PooledRoute::new(&mana.adapter()?.routes, vector, flags).map(Self)
    }
}
