// SPDX-License-Identifier: GPL-2.0
//! What the model has counted, and what it has seen the driver do wrong.

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Counters {
    pub commands: u64,
    pub refused: u64,
    pub faults_fired: u64,
    pub violations: u64,
    pub doorbells: u64,
    pub doorbells_sq: u64,
    pub doorbells_rq: u64,
    pub doorbells_mmq: u64,
    pub doorbells_psn: u64,
    pub doorbells_cq: u64,
    pub doorbells_eq: u64,
    pub other_doorbells: u64,
    pub interrupts: u64,
    pub other_interrupts: u64,
    pub throttled: u64,
    pub cqes: u64,
    pub ignored_arms: u64,
    pub qp_errors: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub rx_packets: u64,
    pub rx_bytes: u64,
    pub rx_sends: u64,
    pub rx_writes: u64,
    pub rx_reads: u64,
    pub rx_duplicates: u64,
    pub rx_out_of_sequence: u64,
    pub rx_dropped: u64,
    pub rx_malformed: u64,
    pub retransmits: u64,
    pub timeouts: u64,
    pub sequence_naks: u64,
    pub implicit_naks: u64,
    pub rnr_naks_received: u64,
    pub rnr_naks_sent: u64,
    pub frames_lost: u64,
    pub frames_reordered: u64,
    pub unknown_sources: u64,
    pub ethernet_tx: u64,
    pub ethernet_rx: u64,
    pub ethernet_dropped: u64,
}

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip)]
    pub counters: Counters,
    /// Set by a test that breaks the protocol on purpose.
    #[serde(skip)]
    pub tolerant: bool,
    pub violations: Vec<String>,
    pub tolerated: Vec<String>,
}

impl Report {
    pub fn violation(&mut self, text: String) {
        if self.tolerant {
            return self.tolerate(text);
        }
        eprintln!("violation: {text}");
        self.counters.violations += 1;
        self.violations.push(text);
    }

    pub fn tolerate(&mut self, text: String) {
        eprintln!("tolerated: {text}");
        self.tolerated.push(text);
    }
}

/// Returns `Err` with a formatted message unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}
pub(crate) use require;
