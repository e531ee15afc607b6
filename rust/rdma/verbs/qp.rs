// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attributes;

pub use attributes::{Attributes, Modify, QpType, State};

use crate::{
    bindings,
    datapath::{
        outstanding::{QpLinks, QueuePermit},
        wr::{Receives, Sends},
    },
    device::{Device, Provider},
    event::{EventGate, QpEvents},
    object::Object,
    restrack::DriverAttrs,
    uverbs::udata::{Udata, User},
    verbs::{cq, pd, wq::IndirectionTable},
};
use compat::code::EOPNOTSUPP;
use kernel::{
    error::{from_result, VTABLE_DEFAULT_ERROR},
    prelude::*,
};

/// The sizes of a QP's work queues, as in `struct ib_qp_cap`. No QP takes inline data.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The maximum number of outstanding sends.
    pub max_send_wr: u32,
    /// The maximum number of outstanding receives.
    pub max_recv_wr: u32,
    /// The maximum number of SGEs in a send.
    pub max_send_sge: u32,
    /// The maximum number of SGEs in a receive.
    pub max_recv_sge: u32,
}

impl Capacity {
    fn write(&self, out: &mut bindings::ib_qp_cap) {
        (out.max_send_wr, out.max_send_sge) = (self.max_send_wr, self.max_send_sge);
        (out.max_recv_wr, out.max_recv_sge) = (self.max_recv_wr, self.max_recv_sge);
        out.max_inline_data = 0;
    }
}

/// The attributes of a new queue pair.
pub struct InitAttr<'a, P: Provider> {
    /// The transport.
    pub qp_type: QpType,
    /// The protection domain.
    pub pd: &'a P::Pd,
    /// The CQ for sends.
    pub send_cq: Option<&'a P::Cq>,
    /// The CQ for receives.
    pub recv_cq: Option<&'a P::Cq>,
    /// The work queues that receive for an RSS QP.
    pub table: Option<IndirectionTable<'a, P>>,
    /// The sizes of the work queues.
    pub capacity: Capacity,
    /// Whether every send is signalled.
    pub signal_all: bool,
    /// The port of a GSI QP.
    pub port: u32,
    /// Delivers the QP's events.
    pub events: QpEvents,
}

/// What a provider needs for the data path of a kernel consumer's QP.
pub struct KernelAttr {
    /// The PD's `local_dma_lkey`.
    pub local_dma_lkey: u32,
    /// Lets the provider hold the QP's outstanding sends.
    pub send: QueuePermit,
    /// Lets the provider hold the QP's outstanding receives.
    pub receive: QueuePermit,
}

/// The caller that creates a queue pair.
pub enum Owner<'a, P: Provider> {
    /// A user process, which posts and polls without the provider.
    User(User<'a, P>),
    /// A kernel consumer.
    Kernel(KernelAttr),
}

/// The provider's data for a queue pair.
#[vtable]
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a QP.
    ///
    /// # Errors
    ///
    /// An error goes to the caller of the verb.
    fn new(provider: &P, attr: InitAttr<'_, P>, owner: Owner<'_, P>) -> Result<impl PinInit<Self>>;

    /// Returns the QP number.
    fn number(&self) -> u32;

    /// Changes all attributes that `request` has, or none. `udata` is there if user space calls.
    ///
    /// A move to RESET gives the buffers of all work requests back to the consumer. So the provider
    /// must [clear](crate::datapath::outstanding::Outstanding::clear) both queues of a kernel QP
    /// during that move. A queue that it does not clear completes nothing ever again.
    ///
    /// # Errors
    ///
    /// An error goes to the caller of the verb.
    fn modify(&self, provider: &P, request: &Modify, udata: Option<Udata<'_>>) -> Result;

    /// Returns the current attributes.
    fn query(&self) -> Attributes {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Posts sends. It must not sleep, and can run on several CPUs at once.
    ///
    /// # Errors
    ///
    /// The error is that of the first work request that is left in `list`.
    fn post_send(&self, list: &mut Sends<'_, P::Mr, P::Ah>) -> Result;

    /// Posts receives. It must not sleep, and can run on several CPUs at once.
    ///
    /// # Errors
    ///
    /// The error is that of the first work request that is left in `list`.
    fn post_recv(&self, list: &mut Receives<'_>) -> Result;

    /// Adds the QP's driver attributes for resource tracking.
    ///
    /// # Errors
    ///
    /// The errors of [`DriverAttrs::put`].
    fn describe(&self, _attrs: &mut DriverAttrs) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

#[pin_data]
struct QpData<T> {
    // Fields drop in order, so events and completions end before the provider's data does.
    gate: EventGate<bindings::ib_qp>,
    /// Only a kernel QP has these. The box keeps the QPs of user space small.
    links: Option<KBox<QpLinks>>,
    capacity: Capacity,
    signal_all: bool,
    is_datagram: bool,
    #[pin]
    provider: T,
}

type Qp<P> = Object<bindings::ib_qp, QpData<<P as Provider>::Qp>>;

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = Qp::<P>::SIZE;
    ops.create_qp = Some(create_qp::<P>);
    ops.modify_qp = Some(modify_qp::<P>);
    ops.destroy_qp = Some(Qp::<P>::destroy_verb);
    ops.post_send = Some(post_send::<P>);
    ops.post_recv = Some(post_recv::<P>);
    if P::Qp::HAS_QUERY {
        ops.query_qp = Some(query_qp::<P>);
    }
    if P::Qp::HAS_DESCRIBE {
        ops.fill_res_qp_entry = Some(fill_res_qp_entry::<P>);
    }
}

/// # Safety
///
/// Only ib_core may call this, as `create_qp` of a device that was registered for `P`.
unsafe extern "C" fn create_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The caller of the verb zeroes `attr` before it fills it in, because zero stands for
    // each option that it does not use. Nothing else uses `attr` during the call.
    let attr = unsafe { &mut *attr };
    from_result(|| {
        let qp_type = QpType::try_from(attr.qp_type).map_err(|_| EOPNOTSUPP)?;
        if attr.create_flags != 0 || !attr.srq.is_null() {
            return Err(EOPNOTSUPP);
        }
        let capacity = Capacity {
            max_send_wr: attr.cap.max_send_wr,
            max_recv_wr: attr.cap.max_recv_wr,
            max_send_sge: attr.cap.max_send_sge,
            max_recv_sge: attr.cap.max_recv_sge,
        };
        let signal_all = attr.sq_sig_type == bindings::IB_SIGNAL_ALL_WR;
        let (cqs, table) = ([attr.send_cq, attr.recv_cq], attr.rwq_ind_tbl);
        // SAFETY: Each `QpType` has a PD. The caller keeps the PD, the CQs and the table live
        // during the call, and all are on this device.
        let ((device, pd), local_dma_lkey, [send_cq, recv_cq], table) = unsafe {
            (
                pd::from_raw::<P>((*raw).pd),
                (*(*raw).pd).local_dma_lkey,
                cqs.map(|cq| (!cq.is_null()).then(|| cq::from_raw::<P>(cq))),
                (!table.is_null()).then(|| IndirectionTable::new(table)),
            )
        };
        let gate = EventGate::new()?;
        // SAFETY: `udata` is null or belongs to this verb.
        let (owner, links) = match unsafe { User::new(device, udata) } {
            Some(user) => (Owner::User(user), None),
            None => {
                // SAFETY: `cqs` are the CQs of `raw`. `links` is dropped before ib_core frees
                // `raw`: on an error here, or else by `destroy_qp`.
                let (links, [send, receive]) = unsafe { QpLinks::new(raw, cqs) }?;
                let attr = KernelAttr {
                    local_dma_lkey,
                    send,
                    receive,
                };
                (Owner::Kernel(attr), Some(KBox::new(links, GFP_KERNEL)?))
            }
        };
        let init_attr = InitAttr {
            qp_type,
            pd,
            send_cq,
            recv_cq,
            table,
            capacity,
            signal_all,
            port: attr.port_num,
            events: QpEvents(gate.target()),
        };
        let provider = P::Qp::new(device, init_attr, owner)?;
        let data = pin_init!(QpData {
            gate,
            links,
            capacity,
            signal_all,
            is_datagram: matches!(qp_type, QpType::Gsi | QpType::Ud),
            provider <- provider,
        });
        // SAFETY: ib_core allocated `size_ib_qp` bytes. It calls `destroy_qp`, which drops the
        // gate, before it frees them. The verb cannot fail from here on.
        unsafe {
            Qp::<P>::init(raw, data);
            let qp = Qp::<P>::data(raw);
            (*raw).qp_num = qp.provider.number();
            qp.gate.open(raw);
        }
        capacity.write(&mut attr.cap);
        Ok(0)
    })
}

/// # Safety
///
/// Only ib_core may call this, as `modify_qp` of a device that was registered for `P`.
unsafe extern "C" fn modify_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    udata: *mut bindings::ib_udata,
) -> c_int {
    from_result(|| {
        // SAFETY: ib_core passes a live QP, whose device outlives it.
        let (device, qp) = unsafe { (Device::<P>::from_raw((*raw).device), Qp::<P>::data(raw)) };
        // SAFETY: The caller has set the fields that `mask` selects. ib_core has resolved the
        // address vector, if that is one of them.
        let request = unsafe { Modify::new(attr, mask as u32) }?;
        // SAFETY: A `udata` that is not null belongs to this verb.
        let udata = (!udata.is_null()).then(|| unsafe { Udata::new(udata) });
        let modify = || qp.provider.modify(device, &request, udata);
        match &qp.links {
            Some(links) if request.state == Some(State::Reset) => links.reset_with(modify)?,
            _ => modify()?,
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only ib_core may call this, as `query_qp` of a device that was registered for `P`.
unsafe extern "C" fn query_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    _: c_int,
    init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: ib_core passes a live QP, and two writable structs that nothing else uses meanwhile.
    // Zeroes are valid for both structs. The fields that are read from the QP never change.
    let (qp, attr, init) = unsafe {
        attr.write_bytes(0, 1);
        init.write_bytes(0, 1);
        ((*init).qp_type, (*init).qp_context) = ((*raw).qp_type, (*raw).qp_context);
        ((*init).send_cq, (*init).recv_cq) = ((*raw).send_cq, (*raw).recv_cq);
        (*init).event_handler = (*raw).registered_event_handler;
        (Qp::<P>::data(raw), &mut *attr, &mut *init)
    };
    qp.provider.query().write(attr);
    qp.capacity.write(&mut attr.cap);
    qp.capacity.write(&mut init.cap);
    init.port_num = attr.port_num;
    init.sq_sig_type = if qp.signal_all {
        bindings::IB_SIGNAL_ALL_WR
    } else {
        bindings::IB_SIGNAL_REQ_WR
    };
    0
}

/// Returns the result of a post verb whose first unposted work request is `rest`.
///
/// The verb fails if and only if a work request is left. After an error the consumer frees `rest`
/// and all behind it, so an outstanding request must never be among them.
///
/// # Safety
///
/// `bad_wr` must be writable.
#[inline(always)]
unsafe fn post_result<C>(result: Result, rest: *const C, bad_wr: *mut *const C) -> c_int {
    if rest.is_null() {
        return 0;
    }
    // SAFETY: `bad_wr` is writable.
    unsafe { bad_wr.write(rest) };
    result.err().unwrap_or(EINVAL).to_errno()
}

/// # Safety
///
/// Only `ib_post_send` may call this, on a device that was registered for `P`.
unsafe extern "C" fn post_send<P: Provider>(
    raw: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad_wr: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The caller of `ib_post_send` passes a live QP.
    let qp = unsafe { Qp::<P>::data(raw) };
    // SAFETY: The caller also passes a well-formed list for that QP. The MRs and address handles
    // in it are on the QP's device.
    let mut list = unsafe { Sends::new(raw, first, qp.is_datagram) };
    let result = qp.provider.post_send(&mut list);
    // SAFETY: `ib_post_send` always passes a writable `bad_wr`.
    unsafe { post_result(result, list.rest(), bad_wr) }
}

/// # Safety
///
/// Only `ib_post_recv` may call this, on a device that was registered for `P`.
unsafe extern "C" fn post_recv<P: Provider>(
    raw: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad_wr: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: The caller of `ib_post_recv` passes a live QP, and a well-formed list for it.
    let (qp, mut list) = unsafe { (Qp::<P>::data(raw), Receives::new(raw, first)) };
    let result = qp.provider.post_recv(&mut list);
    // SAFETY: `ib_post_recv` always passes a writable `bad_wr`.
    unsafe { post_result(result, list.rest(), bad_wr) }
}

/// # Safety
///
/// Only ib_core may call this, as `fill_res_qp_entry` of a device that was registered for `P`.
unsafe extern "C" fn fill_res_qp_entry<P: Provider>(
    message: *mut bindings::sk_buff,
    raw: *mut bindings::ib_qp,
) -> c_int {
    // SAFETY: ib_core passes the message that it is building, and holds a reference to the QP.
    unsafe { DriverAttrs::fill(message, |attrs| Qp::<P>::data(raw).provider.describe(attrs)) }
}
