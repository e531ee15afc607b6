// SPDX-License-Identifier: GPL-2.0

//! Counters. Scripts read those of firmware by the names that mana_ib gave them.

use crate::device::{Mana, Role};
use kernel::{prelude::*, sync::atomic::Relaxed};
use mana_hw::{
    command::adapter::{QueryDeviceCounters, QueryPortCounters},
    limits::Feature,
};
use rdma::counters::{self, Name, Scope};

/// In the order of firmware's reply.
static PORT: [Name; 34] = [
    Name::new(c"requester_timeout"),
    Name::new(c"requester_oos_nak"),
    Name::new(c"requester_rnr_nak"),
    Name::new(c"responder_rnr_nak"),
    Name::new(c"responder_oos"),
    Name::new(c"responder_dup_request"),
    Name::new(c"requester_implicit_nak"),
    Name::new(c"requester_readresp_psn_mismatch"),
    Name::new(c"nak_inv_req"),
    Name::new(c"nak_access_error"),
    Name::new(c"nak_opp_error"),
    Name::new(c"nak_inv_read"),
    Name::new(c"responder_local_len_error"),
    Name::new(c"requestor_local_prot_error"),
    Name::new(c"responder_rem_access_error"),
    Name::new(c"responder_local_qp_error"),
    Name::new(c"responder_malformed_wqe"),
    Name::new(c"general_hw_error"),
    Name::new(c"requester_rnr_nak_retries_exceeded"),
    Name::new(c"requester_retries_exceeded"),
    Name::new(c"total_fatal_error"),
    Name::new(c"received_cnps"),
    Name::new(c"num_qps_congested"),
    Name::new(c"rate_inc_events"),
    Name::new(c"num_qps_recovered"),
    Name::new(c"current_rate"),
    Name::new(c"dup_rx_requests"),
    Name::new(c"tx_bytes"),
    Name::new(c"rx_bytes"),
    Name::new(c"rx_send_requests"),
    Name::new(c"rx_write_requests"),
    Name::new(c"rx_read_requests"),
    Name::new(c"tx_packets"),
    Name::new(c"rx_packets"),
];

/// The driver's own counters, and then firmware's. A device has the first few.
static DEVICE: [Name; 8] = [
    Name::new(c"eq_throttle_events"),
    Name::new(c"gsi_qp_restarts"),
    Name::new(c"sent_cnps"),
    Name::new(c"received_ecns"),
    Name::new(c"received_cnp_count"),
    Name::new(c"qp_congested_events"),
    Name::new(c"qp_recovered_events"),
    Name::new(c"rate_inc_events"),
];

/// Where each of firmware's device counters is in its reply, which has reserved words.
const DEVICE_WORDS: [usize; 6] = [0, 1, 3, 4, 5, 6];

impl counters::Operations for Mana {
    fn counters(&self, scope: Scope) -> &'static [Name] {
        match (scope, self.role()) {
            (Scope::Port, Role::Ethernet) => &[],
            (Scope::Port, Role::Rdma) => &PORT,
            (Scope::Device, Role::Ethernet) => &DEVICE[..1],
            (Scope::Device, Role::Rdma) if self.limits.has(Feature::DeviceCounters) => &DEVICE,
            (Scope::Device, Role::Rdma) => &DEVICE[..2],
        }
    }

    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result {
        let mut values = values.iter_mut();
        let mut store = |read: &[u64]| {
            let pairs = read.iter().zip(&mut values);
            pairs.for_each(|(&from, to)| *to = from)
        };
        if scope == Scope::Port {
            let adapter = self.adapter()?.handle();
            store(&self.gdma.call(&QueryPortCounters { adapter })?);
            return Ok(());
        }
        store(&[self.throttles.load(Relaxed)]);
        if let Ok(adapter) = self.adapter() {
            store(&[adapter.gsi_restarts.load(Relaxed)]);
        }
        if self.limits.has(Feature::DeviceCounters) {
            let adapter = self.adapter()?.handle();
            let words = self.gdma.call(&QueryDeviceCounters { adapter })?;
            store(&DEVICE_WORDS.map(|index| words[index].into()));
        }
        Ok(())
    }
}
