// SPDX-License-Identifier: GPL-2.0

//! Raw Ethernet queues for user space, such as DPDK. They are behind `manae_N`.

pub(crate) mod raw_qp;
pub(crate) mod ring;
pub(crate) mod rss_qp;
pub(crate) mod vport;
pub(crate) mod work_queue;
