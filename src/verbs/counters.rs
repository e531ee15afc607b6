// SPDX-License-Identifier: GPL-2.0

//! Hardware counters. Firmware's counters have the names that mana_ib gave them.

use super::device::Mana;
use kernel::{prelude::*, sync::atomic::Relaxed};
use mana_hw::{
    command::adapter::{QueryDeviceCounters, QueryPortCounters},
    limits::Feature,
};
use rdma::counters::{Counter, Scope};

/// The port counters, in the order of firmware's reply.
static PORT: [Counter; 34] = [
    Counter::new(c"requester_timeout"),
    Counter::new(c"requester_oos_nak"),
    Counter::new(c"requester_rnr_nak"),
    Counter::new(c"responder_rnr_nak"),
    Counter::new(c"responder_oos"),
    Counter::new(c"responder_dup_request"),
    Counter::new(c"requester_implicit_nak"),
    Counter::new(c"requester_readresp_psn_mismatch"),
    Counter::new(c"nak_inv_req"),
    Counter::new(c"nak_access_error"),
    Counter::new(c"nak_opp_error"),
    Counter::new(c"nak_inv_read"),
    Counter::new(c"responder_local_len_error"),
    Counter::new(c"requestor_local_prot_error"),
    Counter::new(c"responder_rem_access_error"),
    Counter::new(c"responder_local_qp_error"),
    Counter::new(c"responder_malformed_wqe"),
    Counter::new(c"general_hw_error"),
    Counter::new(c"requester_rnr_nak_retries_exceeded"),
    Counter::new(c"requester_retries_exceeded"),
    Counter::new(c"total_fatal_error"),
    Counter::new(c"received_cnps"),
    Counter::new(c"num_qps_congested"),
    Counter::new(c"rate_inc_events"),
    Counter::new(c"num_qps_recovered"),
    Counter::new(c"current_rate"),
    Counter::new(c"dup_rx_requests"),
    Counter::new(c"tx_bytes").standard(c"port_xmit_data"),
    Counter::new(c"rx_bytes").standard(c"port_rcv_data"),
    Counter::new(c"rx_send_requests"),
    Counter::new(c"rx_write_requests"),
    Counter::new(c"rx_read_requests"),
    Counter::new(c"tx_packets").standard(c"port_xmit_packets"),
    Counter::new(c"rx_packets").standard(c"port_rcv_packets"),
];

/// The device counters: first the driver's own, then firmware's. A device has a prefix of this list.
static DEVICE: [Counter; 8] = [
    Counter::new(c"eq_throttle_events"),
    Counter::new(c"gsi_qp_restarts"),
    Counter::new(c"sent_cnps"),
    Counter::new(c"received_ecns"),
    Counter::new(c"received_cnp_count"),
    Counter::new(c"qp_congested_events"),
    Counter::new(c"qp_recovered_events"),
    Counter::new(c"rate_inc_events"),
];

/// The index of each of firmware's device counters in its reply, which has a reserved word.
const DEVICE_WORDS: [usize; 6] = [0, 1, 3, 4, 5, 6];

pub(super) fn list(mana: &Mana, scope: Scope) -> &'static [Counter] {
    match (scope, mana.roce().is_ok()) {
        (Scope::Port(_), false) => &[],
        (Scope::Port(_), true) => &PORT,
        (Scope::Device, false) => &DEVICE[..1],
        (Scope::Device, true) if mana.nic.limits.has(Feature::DeviceCounters) => &DEVICE,
        (Scope::Device, true) => &DEVICE[..2],
    }
}

pub(super) fn read(mana: &Mana, scope: Scope, values: &mut [u64]) -> Result {
    let mut values = values.iter_mut();
    let mut store = |read: &[u64]| {
        let pairs = read.iter().zip(&mut values);
        pairs.for_each(|(&from, to)| *to = from)
    };
    let nic = &mana.nic;
    // Firmware has one set of port counters for the whole adapter.
    if let Scope::Port(_) = scope {
        let adapter = mana.roce()?.adapter.handle();
        store(&nic.gdma.call(&QueryPortCounters { adapter })?);
        return Ok(());
    }
    store(&[nic.throttle_events()]);
    if let Ok(roce) = mana.roce() {
        store(&[roce.kverbs.gsi_restarts.load(Relaxed)]);
        if nic.limits.has(Feature::DeviceCounters) {
            let adapter = roce.adapter.handle();
            let words = nic.gdma.call(&QueryDeviceCounters { adapter })?;
            store(&DEVICE_WORDS.map(|index| words[index].into()));
        }
    }
    Ok(())
}
