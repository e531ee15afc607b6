// SPDX-License-Identifier: GPL-2.0

//! Ports and their addresses.

use crate::device::{Mana, Role};
use kernel::prelude::*;
use mana_hw::{
    address::{IpAddress, Route},
    command::adapter::{Change, ConfigureIp},
    limits::MAX_MESSAGE,
};
use rdma::{
    net::NetDevice,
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
pub(crate) fn route(route: &rdma::ah::Route, connection: Option<(u32, u32)>) -> Route {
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

impl Mana {
    fn change_gid(&self, change: Change, gid: Gid) -> Result {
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
                gsi: port == 1,
                gids: GIDS,
                max_message: MAX_MESSAGE,
            },
        }
    }

    fn netdev(&self, port: u32) -> Option<&NetDevice> {
        self.gdma.netdev(port).filter(|_| port <= self.ports)
    }

    fn add_gid(&self, gid: Gid) -> Result {
        self.change_gid(Change::Add, gid)
    }

    fn remove_gid(&self, gid: Gid) -> Result {
        self.change_gid(Change::Remove, gid)
    }
}
