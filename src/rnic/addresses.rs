// SPDX-License-Identifier: GPL-2.0

//! The adapter's IP addresses, and routes in the device's form.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, Arc, Mutex},
};
use mana_hw::address::{IpAddress, Route};
use rdma::{
    port::Gid,
    sync::{new_irq_save_lock, IrqSaveLock},
    verbs::ah,
};

pub(super) fn ip_address(gid: Gid) -> IpAddress {
    IpAddress {
        bytes: gid.bytes,
        is_v6: gid.is_v6,
    }
}

/// Converts `route` to the device's form. `connection` has the local and the remote QP number of a
/// connected QP.
pub(crate) fn device_route(route: &ah::Route, connection: Option<(u32, u32)>) -> Route {
    Route {
        source: ip_address(route.source),
        destination: route.attributes.dgid,
        destination_mac: route.attributes.dmac,
        source_port: route.source_port(connection),
        flow_label: route.attributes.flow_label,
        traffic_class: route.attributes.traffic_class,
        hop_limit: route.attributes.hop_limit,
    }
}

/// The adapter's IP addresses, each with the number of GID table entries that have it.
///
/// Two entries can have the same GID, as on a VLAN and its parent. No source says that firmware
/// counts them. So the driver adds an address for its first entry, and removes it with its last.
#[pin_data]
pub(crate) struct Addresses {
    /// Held across the firmware command that adds or removes an address.
    #[pin]
    changing: Mutex<()>,
    #[pin]
    counts: IrqSaveLock<RBTree<[u8; 16], u32>>,
}

impl Addresses {
    pub(super) fn new() -> Result<Arc<Self>> {
        let addresses = pin_init!(Self {
            changing <- new_mutex!(()),
            counts <- new_irq_save_lock!(RBTree::new()),
        });
        Arc::pin_init(addresses, GFP_KERNEL)
    }

    /// Returns whether the adapter has `address`. Works in any context.
    pub(crate) fn contains(&self, address: &[u8; 16]) -> bool {
        self.counts.with(|counts| counts.get(address).is_some())
    }

    /// Counts one more entry. For the first one, `configure` runs before it is counted.
    pub(super) fn add(&self, address: [u8; 16], configure: impl FnOnce() -> Result) -> Result {
        let _changing = self.changing.lock();
        if self
            .counts
            .with(|counts| counts.get_mut(&address).map(|count| *count += 1))
            .is_some()
        {
            return Ok(());
        }
        let node = RBTreeNode::new(address, 1, GFP_KERNEL)?;
        configure()?;
        self.counts.with(|counts| counts.insert(node));
        Ok(())
    }

    /// Counts one entry fewer. For the last one, `configure` runs after it is gone.
    pub(super) fn remove(&self, address: [u8; 16], configure: impl FnOnce() -> Result) -> Result {
        let _changing = self.changing.lock();
        let was_last = self.counts.with(|counts| match counts.get_mut(&address) {
            Some(count @ 2..) => {
                *count -= 1;
                false
            }
            _ => {
                counts.remove(&address);
                true
            }
        });
        if was_last {
            configure()?;
        }
        Ok(())
    }
}
