// SPDX-License-Identifier: GPL-2.0

//! Hardware counters. Scripts read them by the names that mana_ib gave them.

use crate::device::{Mana, Role};
use kernel::prelude::*;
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

static DEVICE: [Name; 6] = [
    Name::new(c"sent_cnps"),
    Name::new(c"received_ecns"),
    Name::new(c"received_cnp_count"),
    Name::new(c"qp_congested_events"),
    Name::new(c"qp_recovered_events"),
    Name::new(c"rate_inc_events"),
];

/// Where each of [`DEVICE`] is in firmware's reply, which has reserved words.
const DEVICE_WORDS: [usize; 6] = [0, 1, 3, 4, 5, 6];

impl counters::Operations for Mana {
    fn counters(&self, scope: Scope) -> &'static [Name] {
        match scope {
            Scope::Port if self.role() == Role::Rdma => &PORT,
            Scope::Device if self.limits.has(Feature::DeviceCounters) => &DEVICE,
            _ => &[],
        }
    }

    fn read_counters(&self, scope: Scope, values: &mut [u64]) -> Result {
        let adapter = self.adapter()?.handle();
        let mut store = |read: &[u64]| {
            values
                .iter_mut()
                .zip(read)
                .for_each(|(to, &from)| *to = from)
        };
        match scope {
            Scope::Port => store(&self.gdma.call(&QueryPortCounters { adapter })?),
            Scope::Device => {
                let words = self.gdma.call(&QueryDeviceCounters { adapter })?;
                store(&DEVICE_WORDS.map(|index| words[index].into()));
            }
        }
        Ok(())
    }
}
