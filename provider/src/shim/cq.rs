// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The verbs of a CQ, and the polling functions of an `ibv_cq_ex`.

use super::{
    check, device::context, lock::SpinLock, pointer, status, sys, uverbs::CqCreator, Errno, Object,
    Result,
};
use crate::cq::Cq;
use std::{ffi::c_int, mem::MaybeUninit, slice, sync::Arc};

pub(super) struct CqData {
    pub(super) cq: Arc<Cq>,
    /// The completion that `ibv_wc_read_*` read. The lock is held from `start_poll` to `end_poll`.
    current: SpinLock<sys::ibv_wc>,
}

/// An `ibv_cq_ex` starts with the fields of an `ibv_cq`.
pub(super) type CqObject = Object<sys::ibv_cq_ex, CqData>;

pub(super) fn install(ops: &mut sys::verbs_context_ops) {
    ops.create_cq = Some(create_cq);
    ops.create_cq_ex = Some(create_cq_ex);
    ops.resize_cq = Some(resize_cq);
    ops.destroy_cq = Some(destroy_cq);
    ops.poll_cq = Some(poll_cq);
    ops.req_notify_cq = Some(req_notify_cq);
}

unsafe extern "C" fn create_cq(
    raw: *mut sys::ibv_context,
    entries: c_int,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut sys::ibv_cq {
    // SAFETY: The context is open, and `cq` is new. libibverbs keeps the channel as long as the CQ.
    CqObject::create(|cq| unsafe {
        let context = context(raw);
        let creator = CqCreator {
            uverbs: context.uverbs,
            cq: cq.cast(),
            channel,
            vector,
            has_first: false,
        };
        let data = CqData {
            cq: Cq::new(context.clone(), creator, entries as u32)?.into(),
            current: SpinLock::new(Default::default()),
        };
        // The rest of the ring is not the program's to fill.
        (*cq).cqe = entries;
        Ok(data)
    })
}

/// Defines a function that reads a field of the current completion.
macro_rules! reader {
    ($($field:ident).+ as $result:ty) => {{
        unsafe extern "C" fn read(cq: *mut sys::ibv_cq_ex) -> $result {
            // SAFETY: A program reads only between `start_poll` and `end_poll`, with the lock held.
            unsafe { CqObject::data(cq).current.held().$($field).+.into() }
        }
        Some(read)
    }};
}

unsafe extern "C" fn create_cq_ex(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_cq_init_attr_ex,
) -> *mut sys::ibv_cq_ex {
    const MASKS: u32 = sys::IBV_CQ_INIT_ATTR_MASK_FLAGS | sys::IBV_CQ_INIT_ATTR_MASK_PD;
    // SAFETY: The verb's arguments are valid. The flags count only if the mask says so. Nothing else
    // has the new CQ.
    unsafe {
        let has_flags = (*attr).comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_FLAGS != 0;
        if (*attr).comp_mask & !MASKS != 0
            || (*attr).wc_flags & !u64::from(sys::IBV_WC_STANDARD_FLAGS) != 0
            || (has_flags && (*attr).flags & !sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0)
        {
            return pointer(Err(Errno::OPNOTSUPP));
        }
        let (entries, vector) = ((*attr).cqe as c_int, (*attr).comp_vector as c_int);
        let raw = create_cq(context, entries, (*attr).channel, vector).cast::<sys::ibv_cq_ex>();
        if let Some(cq) = raw.as_mut() {
            cq.start_poll = Some(start_poll);
            cq.next_poll = Some(next_poll);
            cq.end_poll = Some(end_poll);
            cq.read_opcode = reader!(opcode as sys::ibv_wc_opcode);
            cq.read_vendor_err = reader!(vendor_err as u32);
            cq.read_byte_len = reader!(byte_len as u32);
            cq.read_imm_data = reader!(__bindgen_anon_1.imm_data as u32);
            cq.read_qp_num = reader!(qp_num as u32);
            cq.read_src_qp = reader!(src_qp as u32);
            cq.read_wc_flags = reader!(wc_flags as u32);
            cq.read_slid = reader!(slid as u32);
            cq.read_sl = reader!(sl as u8);
            cq.read_dlid_path_bits = reader!(dlid_path_bits as u8);
        }
        raw
    }
}

unsafe extern "C" fn resize_cq(raw: *mut sys::ibv_cq, entries: c_int) -> c_int {
    // SAFETY: The CQ is this provider's.
    unsafe {
        status((CqObject::data(raw).cq.resize(entries as u32)).map(|()| (*raw).cqe = entries))
    }
}

unsafe extern "C" fn destroy_cq(raw: *mut sys::ibv_cq) -> c_int {
    // SAFETY: The CQ is this provider's, and this is its destroy verb.
    unsafe {
        let result = CqObject::data(raw).cq.destroy();
        CqObject::free_after(
            raw,
            result.and_then(|()| check(sys::ibv_cmd_destroy_cq(raw))),
        )
    }
}

unsafe extern "C" fn poll_cq(raw: *mut sys::ibv_cq, room: c_int, array: *mut sys::ibv_wc) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: The CQ is this provider's, and the array has `room` entries.
    let (data, array) = unsafe {
        (
            CqObject::data(raw),
            slice::from_raw_parts_mut(array.cast::<MaybeUninit<_>>(), room as usize),
        )
    };
    data.cq.poll(array) as c_int
}

/// No source shows how to arm for solicited completions only. An event for any one is allowed.
unsafe extern "C" fn req_notify_cq(raw: *mut sys::ibv_cq, _solicited_only: c_int) -> c_int {
    // SAFETY: The CQ is this provider's.
    status(unsafe { CqObject::data(raw) }.cq.arm())
}

unsafe extern "C" fn start_poll(
    raw: *mut sys::ibv_cq_ex,
    attr: *mut sys::ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: The verb's arguments are valid. After a failure the program calls no `end_poll`.
    unsafe {
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return status(Result::Err(Errno::INVAL));
        }
        CqObject::data(raw).current.acquire();
        let status = next_poll(raw);
        if status != 0 {
            end_poll(raw);
        }
        status
    }
}

unsafe extern "C" fn next_poll(raw: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: `start_poll` has taken the lock, which also covers the two public fields.
    unsafe {
        let current = CqObject::data(raw).current.held();
        if poll_cq(raw.cast(), 1, current) == 0 {
            return sys::ENOENT as c_int;
        }
        ((*raw).wr_id, (*raw).status) = (current.wr_id, current.status);
    }
    0
}

unsafe extern "C" fn end_poll(raw: *mut sys::ibv_cq_ex) {
    // SAFETY: `start_poll` has taken the lock.
    unsafe { CqObject::data(raw).current.release() };
}
