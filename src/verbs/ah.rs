// SPDX-License-Identifier: GPL-2.0

//! Address handles. Only kernel consumers create them.

use super::device::Mana;
use crate::kverbs::ah::Ah;
use kernel::{alloc::Flags, prelude::*};
use rdma::verbs::ah::{self, Route};

impl ah::Operations<Mana> for Ah {
    fn new(mana: &Mana, route: &Route, flags: Flags) -> Result<Self> {
        Self::create(&mana.roce()?.kverbs, route, flags)
    }
}
