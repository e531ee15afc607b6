// SPDX-License-Identifier: GPL-2.0

//! The limits of a device, and the `query_device` verb.

use super::{Device, Provider};
use crate::{
    bindings,
    object::{errno, no_udata},
};
use kernel::prelude::*;

/// The fields of `struct ib_device_attr` that a provider chooses.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// The vendor's id.
    pub vendor_id: u32,
    /// The vendor's id for the device.
    pub vendor_part_id: u32,
    /// The maximum length of a memory region.
    pub max_mr_size: u64,
    /// The page sizes that a memory region can have, with one bit for each.
    pub page_size_cap: u64,
    /// The maximum number of queue pairs.
    pub max_qp: u32,
    /// The maximum number of outstanding work requests on one work queue.
    pub max_qp_wr: u32,
    /// The maximum number of SGEs in a send.
    pub max_send_sge: u32,
    /// The maximum number of SGEs in a receive.
    pub max_recv_sge: u32,
    /// The maximum number of SGEs in an RDMA READ.
    pub max_sge_rd: u32,
    /// The maximum number of completion queues.
    pub max_cq: u32,
    /// The maximum number of entries in a completion queue.
    pub max_cqe: u32,
    /// The maximum number of memory regions.
    pub max_mr: u32,
    /// The maximum number of memory windows.
    pub max_mw: u32,
    /// The maximum number of protection domains.
    pub max_pd: u32,
    /// The maximum number of address handles.
    pub max_ah: u32,
    /// The maximum number of RDMA READs that a QP serves at once as the responder.
    pub max_qp_rd_atom: u32,
    /// The maximum number of RDMA READs that a QP has outstanding as the requester.
    pub max_qp_init_rd_atom: u32,
    /// The maximum number of pages in a fast registration. Zero means no fast registration.
    pub max_fast_reg_page_list_len: u32,
    /// An acknowledgement takes at most 4.096 µs times two to this power.
    pub local_ca_ack_delay: u8,
    /// Whether a responder sends RNR NAKs.
    pub rnr_nak: bool,
    /// Whether raw packet QPs offload IP checksums.
    pub raw_ip_checksum: bool,
}

/// # Safety
///
/// Only ib_core may call this, as `query_device` of a device that was registered for `P`.
pub(super) unsafe extern "C" fn query_device<P: Provider>(
    device: *mut bindings::ib_device,
    out: *mut bindings::ib_device_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: ib_core passes a live device, whose GUID does not change. Nothing else uses `out`
    // during the call, and all zeroes are a valid value for it.
    let (ours, guid, out) = unsafe {
        out.write_bytes(0, 1);
        (
            Device::<P>::from_raw(device).attributes(),
            (*device).node_guid,
            &mut *out,
        )
    };
    let flag = |on: bool, bit| if on { bit as u64 } else { 0 };
    out.sys_image_guid = guid;
    out.device_cap_flags = flag(guid != 0, bindings::IB_DEVICE_SYS_IMAGE_GUID)
        | flag(ours.rnr_nak, bindings::IB_DEVICE_RC_RNR_NAK_GEN)
        | flag(
            ours.max_fast_reg_page_list_len != 0,
            bindings::IB_DEVICE_MEM_MGT_EXTENSIONS,
        );
    out.raw_packet_caps = u32::from(ours.raw_ip_checksum) * bindings::IB_RAW_PACKET_CAP_IP_CSUM;
    out.max_res_rd_atom = compat::device_limit(ours.max_qp_rd_atom.saturating_mul(ours.max_qp));
    out.max_pkeys = 1;
    (out.vendor_id, out.vendor_part_id) = (ours.vendor_id, ours.vendor_part_id);
    (out.max_mr_size, out.page_size_cap) = (ours.max_mr_size, ours.page_size_cap);
    out.local_ca_ack_delay = ours.local_ca_ack_delay;
    macro_rules! limits {
        ($($field:ident)*) => { $(out.$field = compat::device_limit(ours.$field);)* };
    }
    limits!(max_qp max_qp_wr max_send_sge max_recv_sge max_sge_rd max_cq max_cqe max_mr max_mw);
    limits!(max_pd max_ah max_qp_rd_atom max_qp_init_rd_atom max_fast_reg_page_list_len);
    // SAFETY: ib_core passes a `udata` that is null or valid.
    errno(unsafe { no_udata(udata) })
}
