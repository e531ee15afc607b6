// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The verbs of a QP.

use super::{
    batch::{self, Batch},
    check,
    cq::CqObject,
    device::context,
    lock::SpinLock,
    pointer, status, sys,
    uverbs::{Pd, QpCreator},
    wr::{Linked, List},
    Errno, Object, Result,
};
use crate::{
    host::Qp,
    post,
    qp::{self, InitAttr},
};
use mana_hw::qp::request::PostError;
use std::{ffi::c_int, sync::Arc};

pub(super) struct QpData {
    pub(super) qp: Arc<Qp>,
    /// The lock is held from `ibv_wr_start` to `ibv_wr_complete` or `ibv_wr_abort`.
    pub(super) batch: SpinLock<Batch>,
}

pub(super) type QpObject = Object<sys::verbs_qp, QpData>;

pub(super) fn install(ops: &mut sys::verbs_context_ops) {
    ops.create_qp = Some(create_qp);
    ops.create_qp_ex = Some(create_qp_ex);
    ops.modify_qp = Some(modify_qp);
    ops.query_qp = Some(query_qp);
    ops.destroy_qp = Some(destroy_qp);
    ops.post_send = Some(post_send);
    ops.post_recv = Some(post_recv);
}

/// Creates a QP, and sets `attr.cap` to what it has. `operations` are those for `ibv_wr_*`, if any.
///
/// # Safety
///
/// The PD of `attr` must be valid, and each CQ valid or null.
unsafe fn create(attr: &mut sys::ibv_qp_init_attr_ex, operations: Option<u64>) -> *mut sys::ibv_qp {
    QpObject::create(|raw| {
        let is_reliable = match attr.qp_type {
            sys::IBV_QPT_RC if attr.srq.is_null() => true,
            sys::IBV_QPT_UC if attr.srq.is_null() => false,
            _ => return Err(Errno::OPNOTSUPP),
        };
        if operations.is_some_and(|wanted| wanted & !batch::operations(is_reliable) != 0) {
            return Err(Errno::OPNOTSUPP);
        }
        // SAFETY: The caller promises a valid PD. A CQ of the same context is this provider's.
        let (context, cqs) = unsafe {
            let own = |cq: *mut sys::ibv_cq| {
                let is_own = !cq.is_null() && (*cq).context == (*attr.pd).context;
                is_own.then(|| &CqObject::data(cq).cq).ok_or(Errno::INVAL)
            };
            (
                context((*attr.pd).context),
                [own(attr.send_cq)?, own(attr.recv_cq)?],
            )
        };
        let init = InitAttr {
            is_reliable,
            cqs,
            capacity: qp::grant(attr.cap, &context.device)?,
            signal_all: attr.sq_sig_all != 0,
        };
        let batch = Batch::new(operations.map_or(Default::default(), |_| init.capacity))?;
        let creator = QpCreator {
            uverbs: context.uverbs,
            qp: raw.cast(),
            attr,
        };
        let qp = qp::create(context, &creator, init)?;
        attr.cap = qp.owner.capacity;
        if operations.is_some() {
            // SAFETY: The QP is new, and its union starts the struct.
            unsafe {
                (*raw).comp_mask |= sys::VERBS_QP_EX;
                batch::install(raw.cast());
            }
        }
        let batch = SpinLock::new(batch);
        Ok(QpData { qp, batch })
    })
}

unsafe extern "C" fn create_qp(
    pd: *mut sys::ibv_pd,
    attr: *mut sys::ibv_qp_init_attr,
) -> *mut sys::ibv_qp {
    // SAFETY: The verb's arguments are valid.
    unsafe {
        let plain = *attr;
        let mut extended = sys::ibv_qp_init_attr_ex {
            qp_context: plain.qp_context,
            send_cq: plain.send_cq,
            recv_cq: plain.recv_cq,
            srq: plain.srq,
            cap: plain.cap,
            qp_type: plain.qp_type,
            sq_sig_all: plain.sq_sig_all,
            pd,
            ..Default::default()
        };
        let qp = create(&mut extended, None);
        (*attr).cap = extended.cap;
        qp
    }
}

unsafe extern "C" fn create_qp_ex(
    _: *mut sys::ibv_context,
    attr: *mut sys::ibv_qp_init_attr_ex,
) -> *mut sys::ibv_qp {
    const KNOWN: u32 = sys::IBV_QP_INIT_ATTR_PD
        | sys::IBV_QP_INIT_ATTR_CREATE_FLAGS
        | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: The verb's arguments are valid. A field counts only if the mask says so.
    unsafe {
        let attr = &mut *attr;
        let has = |bit| attr.comp_mask & bit != 0;
        if has(!KNOWN) || (has(sys::IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr.create_flags != 0) {
            return pointer(Err(Errno::OPNOTSUPP));
        }
        if !has(sys::IBV_QP_INIT_ATTR_PD) || attr.pd.is_null() {
            return pointer(Err(Errno::INVAL));
        }
        let operations = has(sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then_some(attr.send_ops_flags);
        create(attr, operations)
    }
}

unsafe extern "C" fn modify_qp(
    raw: *mut sys::ibv_qp,
    attr: *mut sys::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: The verb's arguments are valid.
    unsafe { status(qp::modify(&QpObject::data(raw).qp, &*attr, mask as u32)) }
}

unsafe extern "C" fn query_qp(
    raw: *mut sys::ibv_qp,
    attr: *mut sys::ibv_qp_attr,
    _mask: c_int,
    init: *mut sys::ibv_qp_init_attr,
) -> c_int {
    // SAFETY: The verb's arguments are valid.
    unsafe {
        let qp = &QpObject::data(raw).qp;
        status(qp::query(qp).map(|found| {
            attr.write(found);
            init.write(sys::ibv_qp_init_attr {
                qp_context: (*raw).qp_context,
                send_cq: (*raw).send_cq,
                recv_cq: (*raw).recv_cq,
                srq: (*raw).srq,
                cap: found.cap,
                qp_type: (*raw).qp_type,
                sq_sig_all: qp.owner.signal_all.into(),
            });
        }))
    }
}

unsafe extern "C" fn destroy_qp(raw: *mut sys::ibv_qp) -> c_int {
    // SAFETY: The QP is this provider's, and this is its destroy verb.
    unsafe {
        let result = qp::destroy(&QpObject::data(raw).qp, || {
            check(sys::ibv_cmd_destroy_qp(raw))
        });
        QpObject::free_after(raw, result)
    }
}

/// # Safety
///
/// The arguments must be those of `ibv_post_send` or `ibv_post_recv`.
#[inline]
unsafe fn post<T: Linked>(
    raw: *mut sys::ibv_qp,
    first: *mut T,
    bad_wr: *mut *mut T,
    post: impl FnOnce(&Qp, &mut List<'_, T>) -> Result<(), PostError>,
) -> c_int {
    // SAFETY: The QP is this provider's, the list is valid, and `bad_wr` is writable or null.
    unsafe {
        let mut list = List::new(first);
        let Err(error) = post(&QpObject::data(raw).qp, &mut list) else {
            return 0;
        };
        if !bad_wr.is_null() {
            bad_wr.write(list.first());
        }
        status(Err(error.into()))
    }
}

unsafe extern "C" fn post_send(
    raw: *mut sys::ibv_qp,
    first: *mut sys::ibv_send_wr,
    bad_wr: *mut *mut sys::ibv_send_wr,
) -> c_int {
    let send = |qp: &Qp, list: &mut List<'_, _>| {
        post::send(qp, list).or_else(|error| {
            // The copy lets `list` stay in a register.
            let mut rest = list.clone();
            // SAFETY: The QP is valid, and its PD outlives it.
            let result = post::resume(qp, Pd(unsafe { &(*raw).pd }), &mut rest, error);
            *list = rest;
            result
        })
    };
    // SAFETY: These are the verb's arguments.
    unsafe { post(raw, first, bad_wr, send) }
}

unsafe extern "C" fn post_recv(
    raw: *mut sys::ibv_qp,
    first: *mut sys::ibv_recv_wr,
    bad_wr: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: These are the verb's arguments.
    unsafe { post(raw, first, bad_wr, post::receive) }
}
