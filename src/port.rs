// SPDX-License-Identifier: GPL-2.0

//! Ports and their addresses.

use crate::device::{Mana, Role};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq},
};
use mana_hw::{
    address::{IpAddress, Route},
    command::adapter::{AddressOp, ConfigureIp},
    limits::{Feature, MAX_MESSAGE},
};
use rdma::{
    netdev::NetDevice,
    port::{self, Gid, Protocol},
};

const GIDS: u16 = 16;

fn address(gid: Gid) -> IpAddress {
    IpAddress {
        bytes: gid.bytes,
        is_v6: gid.is_v6,
    }
}

/// The device's form of `route`. A connection has a local and a remote QP number.
pub(crate) fn route(route: &rdma::verbs::ah::Route, connection: Option<(u32, u32)>) -> Route {
    Route {
        source: address(route.source),
        destination: route.attributes.dgid,
        destination_mac: route.attributes.dmac,
        source_port: route.source_port(connection),
        flow_label: route.attributes.flow_label,
        traffic_class: route.attributes.traffic_class,
        hop_limit: route.attributes.hop_limit,
    }
}

/// The adapter's IP addresses, each with the number of GIDs that have it.
///
/// Two GIDs can be equal, as on a VLAN and its parent. No source says that firmware counts them.
#[pin_data]
pub(crate) struct Addresses {
    /// Held across the command for a change.
    #[pin]
    changing: Mutex<()>,
    #[pin]
    counts: SpinLockIrq<RBTree<[u8; 16], u32>>,
}

impl Addresses {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let addresses = pin_init!(Self {
            changing <- new_mutex!(()),
            counts <- new_spinlock_irq!(RBTree::new()),
        });
        Arc::pin_init(addresses, GFP_KERNEL)
    }

    pub(crate) fn contains(&self, address: &[u8; 16]) -> bool {
        self.counts.lock().get(address).is_some()
    }

    /// Counts one more GID, after `configure` if it is the first.
    fn add(&self, address: [u8; 16], configure: impl FnOnce() -> Result) -> Result {
        let _changing = self.changing.lock();
        if let Some(count) = self.counts.lock().get_mut(&address) {
            *count += 1;
            return Ok(());
        }
        let node = RBTreeNode::new(address, 1, GFP_KERNEL)?;
        configure()?;
        self.counts.lock().insert(node);
        Ok(())
    }

    /// Counts one GID fewer, and then calls `configure` if it was the last.
    fn remove(&self, address: [u8; 16], configure: impl FnOnce() -> Result) -> Result {
        let _changing = self.changing.lock();
        if let Some(count @ 2..) = self.counts.lock().get_mut(&address) {
            *count -= 1;
            return Ok(());
        }
        self.counts.lock().remove(&address);
        configure()
    }
}

impl Mana {
    /// Whether each port names itself when it creates its GSI QP.
    pub(crate) fn has_gsi_per_port(&self) -> bool {
        self.ports > 1 && self.limits.has(Feature::GsiOnEveryPort)
    }

    fn change_gid(&self, change: AddressOp, gid: Gid) -> Result {
        self.gdma.call(&ConfigureIp::new(
            self.adapter()?.handle(),
            change,
            address(gid),
        ))
    }
}

impl port::Operations for Mana {
    fn protocol(&self, port: u32) -> Protocol {
        match self.role() {
            Role::Ethernet => Protocol::RawPacket,
            Role::Rdma => Protocol::Roce {
                gsi: (port == 1 || self.has_gsi_per_port())
                    && self.limits.gsi_shortfall().is_none(),
                gids: GIDS,
                max_message: MAX_MESSAGE,
            },
        }
    }

    fn netdev(&self, port: u32) -> Option<&NetDevice> {
        self.gdma.netdev(port).filter(|_| port <= self.ports)
    }

    fn add_gid(&self, gid: Gid) -> Result {
        let addresses = &self.adapter()?.addresses;
        addresses.add(gid.bytes, || self.change_gid(AddressOp::Add, gid))
    }

    fn remove_gid(&self, gid: Gid) -> Result {
        let addresses = &self.adapter()?.addresses;
        addresses.remove(gid.bytes, || self.change_gid(AddressOp::Remove, gid))
    }
}
