// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The kernel's side of a context, a CQ and a QP.
//!
//! libibverbs' commands take its structs, but read only a context and a handle from most. So a
//! handle is a plain value here, and a command gets a stand-in struct.

use super::{check, memory::Pages, sys, Result};
use mana_hw::{
    abi::{CqRequest, CqResponse},
    id::CqId,
};
use std::{ffi::c_int, ptr};
use wire::Wire;

/// The struct of a command or a response, followed by the driver's data.
#[repr(C)]
struct WithData<C, D>(C, D);

impl<C: Default, D: Wire> WithData<C, D> {
    fn zeroed() -> Self {
        Self(C::default(), D::zeroed())
    }
}

/// # Invariants
///
/// Both pointers are valid whenever a verb or the watchdog runs. `sentinel` is the oldest object of
/// `context`.
#[derive(Clone, Copy)]
pub(crate) struct Uverbs {
    pub(super) context: *mut sys::ibv_context,
    pub(super) sentinel: *mut sys::ibv_comp_channel,
}

// SAFETY: libibverbs' commands work from any thread, also at the same time.
unsafe impl Send for Uverbs {}
// SAFETY: As for `Send`.
unsafe impl Sync for Uverbs {}

impl Uverbs {
    /// Returns whether the kernel has taken the device away, after waiting `wait_ms` for that.
    ///
    /// Commands fail earlier, while QPs may still write to memory. But uverbs destroys a context's
    /// objects from the newest to the oldest. So all QPs have gone once the sentinel is closed.
    pub(crate) fn is_removed(self, wait_ms: c_int) -> bool {
        // SAFETY: By the type invariant the channel is valid.
        poll(unsafe { (*self.sentinel).fd }, sys::POLLERR, wait_ms)
    }

    /// Returns whether an asynchronous event waits for the program to read it.
    pub(crate) fn has_async_event(self) -> bool {
        // SAFETY: By the type invariant the context is valid.
        poll(unsafe { (*self.context).async_fd }, sys::POLLIN, 0)
    }
}

fn poll(fd: c_int, event: u32, wait_ms: c_int) -> bool {
    let (events, revents) = (event as i16, 0);
    let mut file = sys::pollfd {
        fd,
        events,
        revents,
    };
    // SAFETY: `file` is one writable entry.
    unsafe { sys::poll(&mut file, 1, wait_ms) };
    file.revents & events != 0
}

#[derive(Clone, Copy)]
pub(crate) struct KernelCq {
    uverbs: Uverbs,
    handle: u32,
}

impl KernelCq {
    fn stand_in(self) -> sys::ibv_cq {
        sys::ibv_cq {
            context: self.uverbs.context,
            handle: self.handle,
            ..Default::default()
        }
    }

    /// Has mana_rdma raise a completion event. mana_ib refuses, and has no other way.
    pub(crate) fn raise_event(self) {
        // SAFETY: The context is valid, and the command reads only that and the handle.
        unsafe { sys::ibv_cmd_req_notify_cq(&mut self.stand_in(), 0) };
    }
}

/// Creates the kernel CQs whose events name one `ibv_cq`.
///
/// # Invariants
///
/// `cq` is valid for as long as a verb can reach this value. So is `channel`, unless it is null.
pub(crate) struct CqCreator {
    pub(super) uverbs: Uverbs,
    pub(super) cq: *mut sys::ibv_cq,
    pub(super) channel: *mut sys::ibv_comp_channel,
    pub(super) vector: c_int,
    /// Whether `cq` has the handle of the first kernel CQ.
    pub(super) has_first: bool,
}

// SAFETY: Any thread may use a CQ and a channel.
unsafe impl Send for CqCreator {}

impl CqCreator {
    pub(crate) fn create(&mut self, ring: &Pages, entries: u32) -> Result<(KernelCq, CqId)> {
        let request = CqRequest {
            address: ring.address(),
            flags: CqRequest::RDMA,
            reserved: [0; 3],
        };
        let mut command = WithData(sys::ibv_create_cq::default(), request);
        let mut response = WithData::<sys::ib_uverbs_create_cq_resp, CqResponse>::zeroed();
        let (uverbs, cq) = (self.uverbs, self.cq);
        // SAFETY: By the type invariants the pointers are valid. The sizes are those of the buffers.
        let handle = unsafe {
            let before = ((*cq).handle, (*cq).cqe);
            check(sys::ibv_cmd_create_cq(
                uverbs.context,
                entries as c_int,
                self.channel,
                self.vector,
                cq,
                (&raw mut command).cast(),
                size_of_val(&command),
                (&raw mut response).cast(),
                size_of_val(&response),
            ))?;
            let handle = (*cq).handle;
            if std::mem::replace(&mut self.has_first, true) {
                ((*cq).handle, (*cq).cqe) = before;
            }
            handle
        };
        Ok((KernelCq { uverbs, handle }, response.1.id))
    }

    /// Destroys a kernel CQ other than the first.
    pub(crate) fn destroy_further(&self, kernel: KernelCq) -> Result {
        // SAFETY: By the type invariant the CQ is valid.
        check(unsafe { sys::provider_destroy_further_cq(self.cq, kernel.handle) })
    }
}

/// An MR for local reads of the provider's own memory. Dropping it deregisters it.
pub(crate) struct KernelMr(sys::verbs_mr);

// SAFETY: Any thread may deregister an MR.
unsafe impl Send for KernelMr {}

impl KernelMr {
    pub(crate) fn key(&self) -> u32 {
        self.0.ibv_mr.lkey
    }
}

impl Drop for KernelMr {
    fn drop(&mut self) {
        // If the kernel refuses, the MR lasts as long as its context. It lets nobody write.
        // SAFETY: `ibv_cmd_reg_mr` has filled the struct, and only a verb drops this value.
        unsafe { sys::ibv_cmd_dereg_mr(&mut self.0) };
    }
}

/// The PD of a QP.
///
/// # Invariants
///
/// The pointer is that of a valid PD of this provider.
pub(crate) struct Pd<'a>(pub(super) &'a *mut sys::ibv_pd);

impl Pd<'_> {
    /// Registers the first `length` bytes of `memory`.
    pub(crate) fn register(&self, memory: &Pages, length: u32) -> Result<KernelMr> {
        let (mut mr, address) = (sys::verbs_mr::default(), memory.address());
        let start = ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: By the type invariant the PD is valid. The MR allows no write.
        unsafe { super::mr::register(*self.0, (start, length as usize), address, 0, &mut mr) }?;
        Ok(KernelMr(mr))
    }
}

/// Creates the kernel's side of one `ibv_qp`.
///
/// # Invariants
///
/// `qp` is a new struct, and `attr.pd` is a valid PD of `uverbs`.
pub(crate) struct QpCreator<'a> {
    pub(super) uverbs: Uverbs,
    pub(super) qp: *mut sys::ibv_qp,
    pub(super) attr: &'a sys::ibv_qp_init_attr_ex,
}

impl QpCreator<'_> {
    /// Returns the address by which asynchronous events name the QP.
    pub(crate) fn key(&self) -> usize {
        self.qp.addr()
    }

    pub(crate) fn pd(&self) -> Pd<'_> {
        Pd(&self.attr.pd)
    }

    /// Creates the QP. `device_ring` is the ring of `request` that only the device uses.
    pub(crate) fn create<R: Wire>(
        &self,
        cqs: [KernelCq; 2],
        cap: sys::ibv_qp_cap,
        request: impl Wire,
        device_ring: Pages,
    ) -> Result<(KernelQp, R)> {
        let [mut send_cq, mut recv_cq] = cqs.map(KernelCq::stand_in);
        let mut attr = sys::ibv_qp_init_attr {
            qp_context: self.attr.qp_context,
            send_cq: &mut send_cq,
            recv_cq: &mut recv_cq,
            srq: ptr::null_mut(),
            cap: sys::ibv_qp_cap {
                max_inline_data: 0,
                ..cap
            },
            qp_type: self.attr.qp_type,
            sq_sig_all: self.attr.sq_sig_all,
        };
        let mut command = WithData(sys::ibv_create_qp::default(), request);
        let mut response = WithData::<sys::ib_uverbs_create_qp_resp, R>::zeroed();
        // SAFETY: By the type invariant the PD and the QP are valid. The sizes are those of the
        // buffers. The QP does not keep the stand-ins.
        let (handle, number) = unsafe {
            check(sys::ibv_cmd_create_qp(
                self.attr.pd,
                self.qp,
                &mut attr,
                (&raw mut command).cast(),
                size_of_val(&command),
                (&raw mut response).cast(),
                size_of_val(&response),
            ))?;
            ((*self.qp).send_cq, (*self.qp).recv_cq) = (self.attr.send_cq, self.attr.recv_cq);
            ((*self.qp).handle, (*self.qp).qp_num)
        };
        let kernel = KernelQp {
            uverbs: self.uverbs,
            handle,
            number,
            _device_ring: device_ring,
        };
        Ok((kernel, response.1))
    }
}

pub(crate) struct KernelQp {
    uverbs: Uverbs,
    handle: u32,
    pub(crate) number: u32,
    _device_ring: Pages,
}

impl KernelQp {
    fn stand_in(&self) -> sys::ibv_qp {
        sys::ibv_qp {
            context: self.uverbs.context,
            handle: self.handle,
            ..Default::default()
        }
    }

    pub(crate) fn modify(&self, mut attr: sys::ibv_qp_attr, mask: u32) -> Result {
        let (mut qp, mut command) = (self.stand_in(), sys::ibv_modify_qp::default());
        let size = size_of_val(&command);
        // SAFETY: The context is valid, and the command follows no other pointer of the QP.
        check(unsafe {
            sys::ibv_cmd_modify_qp(&mut qp, &mut attr, mask as c_int, &mut command, size)
        })
    }

    /// Returns whether the kernel reports the error state. mana_ib reports no state.
    pub(crate) fn has_failed(&self) -> Option<bool> {
        let (mut attr, mut init, mut command) = <(sys::ibv_qp_attr, _, _)>::default();
        let (mask, size) = (sys::IBV_QP_STATE as c_int, size_of::<sys::ibv_query_qp>());
        // SAFETY: The context is valid, and the command follows no other pointer of the QP.
        let status = unsafe {
            sys::ibv_cmd_query_qp(
                &mut self.stand_in(),
                &mut attr,
                mask,
                &mut init,
                &mut command,
                size,
            )
        };
        (status == 0).then_some(attr.qp_state == sys::IBV_QPS_ERR)
    }
}
