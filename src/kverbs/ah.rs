// SPDX-License-Identifier: GPL-2.0

//! Address handles. A datagram WQE points to its address vector, which the device reads by DMA.

use super::KernelVerbs;
use crate::rnic::addresses::device_route;
use gdma::memory::DmaAddressVector;
use kernel::{alloc::Flags, prelude::*};
use mana_hw::address::AddressVector;
use rdma::verbs::ah::Route;

pub(crate) struct Ah {
    pub(super) vector: DmaAddressVector,
    /// The source GID.
    pub(super) source: [u8; 16],
}

impl Ah {
    pub(crate) fn create(kverbs: &KernelVerbs, route: &Route, flags: Flags) -> Result<Self> {
        let vector = AddressVector::new(&device_route(route, None));
        Ok(Self {
            vector: DmaAddressVector::new(&kverbs.address_vectors, vector, flags)?,
            source: route.source.bytes,
        })
    }
}
