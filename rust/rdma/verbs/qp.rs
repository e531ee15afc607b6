// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attributes;

pub use attributes::{Attributes, Change, State};

use crate::{
    bindings, c_enum,
    datapath::wc::QpToken,
    datapath::wr::{List, Receives, Sends},
    device::{Device, Provider},
    event::{EventGate, QpEvents, WithEvents},
    object::{errno, no_udata, Object},
    restrack::DriverAttrs,
    uverbs::udata::User,
    verbs::cq,
    verbs::pd,
    verbs::wq::Table,
};
use kernel::{error::from_result, prelude::*};

c_enum! {
    /// The transport of a queue pair.
    pub enum Kind {
        Gsi = IB_QPT_GSI,
        Rc = IB_QPT_RC,
        Uc = IB_QPT_UC,
        Ud = IB_QPT_UD,
        RawPacket = IB_QPT_RAW_PACKET,
    }
}

/// How much work a queue pair holds. None has room for inline data.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most outstanding sends.
    pub max_send_wr: u32,
    /// The most outstanding receives.
    pub max_recv_wr: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u32,
    /// The most SGEs in a receive.
    pub max_recv_sge: u32,
}

impl Capacity {
    fn write(&self, out: &mut bindings::ib_qp_cap) {
        (out.max_send_wr, out.max_send_sge) = (self.max_send_wr, self.max_send_sge);
        (out.max_recv_wr, out.max_recv_sge) = (self.max_recv_wr, self.max_recv_sge);
        out.max_inline_data = 0;
    }
}

/// What a new queue pair is asked to be.
pub struct Init<'a, P: Provider> {
    /// Its transport.
    pub kind: Kind,
    /// Its protection domain.
    pub pd: &'a P::Pd,
    /// The local key of that domain for all bus addresses, if it is the kernel's.
    pub dma_key: u32,
    /// Where its sends complete.
    pub send_cq: Option<&'a P::Cq>,
    /// Where its receives complete.
    pub recv_cq: Option<&'a P::Cq>,
    /// The work queues that receive in its place.
    pub table: Option<Table<'a, P>>,
    /// How much work it must hold.
    pub capacity: Capacity,
    /// Whether every send completes, signalled or not.
    pub signal_all: bool,
    /// The port of a GSI QP.
    pub port: u32,
    /// The way to its event handler.
    pub events: QpEvents,
    /// Its name in completions.
    pub token: QpToken,
}

/// The provider's data for a queue pair.
///
/// The kernel posts only to its own queue pairs, and to one from several CPUs at once. It does so
/// in any context, so posting must not sleep.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Creates a queue pair for `user`, or for the kernel.
    fn new(
        provider: &P,
        init: Init<'_, P>,
        user: Option<User<'_, P>>,
    ) -> Result<impl PinInit<Self>>;

    /// Its QP number.
    fn number(&self) -> u32;

    /// Changes its attributes, all or none.
    fn modify(&self, provider: &P, change: &Change) -> Result;

    /// Its attributes.
    fn query(&self) -> Attributes;

    /// Posts sends.
    fn post_send(&self, list: &mut Sends<'_, P>) -> Result;

    /// Posts receives.
    fn post_recv(&self, list: &mut Receives<'_, P>) -> Result;

    /// Adds what an operator may want to know.
    fn describe(&self, detail: &mut DriverAttrs) -> Result;
}

/// The provider's data, and what `query_qp` must give back of the request to create it.
#[pin_data]
struct Created<T> {
    capacity: Capacity,
    signal_all: bool,
    is_datagram: bool,
    #[pin]
    data: T,
}

type Qp<P> = Object<bindings::ib_qp, WithEvents<bindings::ib_qp, Created<<P as Provider>::Qp>>>;

/// # Safety
///
/// `raw` must be a queue pair on a device of `P` that lasts for `'a`.
#[inline]
unsafe fn from_raw<'a, P: Provider>(raw: *mut bindings::ib_qp) -> &'a Created<P::Qp> {
    // SAFETY: By the caller's promise.
    unsafe { &Qp::<P>::data(raw).data }
}

pub(crate) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = Qp::<P>::SIZE;
    ops.create_qp = Some(create_qp::<P>);
    ops.modify_qp = Some(modify_qp::<P>);
    ops.query_qp = Some(query_qp::<P>);
    ops.destroy_qp = Some(Qp::<P>::destroy_verb);
    ops.post_send = Some(post_send::<P>);
    ops.post_recv = Some(post_recv::<P>);
    ops.fill_res_qp_entry = Some(fill_res_qp_entry::<P>);
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn create_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes attributes that are ours to read and to answer in.
    let attr = unsafe { &mut *attr };
    from_result(|| {
        let kind = Kind::try_from(attr.qp_type).map_err(|_| EOPNOTSUPP)?;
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
        // SAFETY: A queue pair of these kinds has a domain. The core holds that, the CQs and the
        // table during the call, and all are on our device.
        let ((device, pd), dma_key, [send_cq, recv_cq], table) = unsafe {
            let cq = |cq: *mut bindings::ib_cq| (!cq.is_null()).then(|| cq::from_raw::<P>(cq));
            (
                pd::from_raw::<P>((*raw).pd),
                (*(*raw).pd).local_dma_lkey,
                [attr.send_cq, attr.recv_cq].map(cq),
                attr.rwq_ind_tbl.as_ref().map(|table| Table::new(table)),
            )
        };
        let keeper = EventGate::new()?;
        let init = Init {
            kind,
            pd,
            dma_key,
            send_cq,
            recv_cq,
            table,
            capacity,
            signal_all,
            port: attr.port_num,
            events: QpEvents(keeper.0.clone()),
            token: QpToken(raw),
        };
        // SAFETY: The core passes the caller's udata, or null.
        let data = P::Qp::new(device, init, unsafe { User::new(device, udata) })?;
        let created = pin_init!(Created {
            capacity,
            signal_all,
            is_datagram: matches!(kind, Kind::Gsi | Kind::Ud),
            data <- data,
        });
        // SAFETY: It allocated `size_ib_qp` bytes, and calls `destroy_qp` before it frees them.
        // That drops the keeper, and nothing here fails any more.
        unsafe {
            Qp::<P>::init(raw, WithEvents::new(keeper, created));
            (*raw).qp_num = from_raw::<P>(raw).data.number();
            Qp::<P>::data(raw).keeper.open(raw);
        }
        capacity.write(&mut attr.cap);
        Ok(0)
    })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn modify_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a live queue pair, attributes whose route it has resolved, and null
    // or valid udata.
    let (device, qp, change) = unsafe {
        let change = no_udata(udata).and_then(|()| Change::new(&*attr, mask as u32));
        (
            Device::<P>::from_raw((*raw).device),
            from_raw::<P>(raw),
            change,
        )
    };
    errno(change.and_then(|change| qp.data.modify(device, &change)))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn query_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    _: c_int,
    init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The core passes a live queue pair and two structs to fill, for which zeroes are
    // valid. What is read from the queue pair does not change.
    let (qp, attr, init) = unsafe {
        attr.write_bytes(0, 1);
        init.write_bytes(0, 1);
        ((*init).qp_type, (*init).qp_context) = ((*raw).qp_type, (*raw).qp_context);
        ((*init).send_cq, (*init).recv_cq) = ((*raw).send_cq, (*raw).recv_cq);
        (*init).event_handler = (*raw).registered_event_handler;
        (from_raw::<P>(raw), &mut *attr, &mut *init)
    };
    qp.data.query().write(attr);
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

/// # Safety
///
/// `bad` must be writable.
#[inline(always)]
unsafe fn conclude<C, P>(result: Result, list: List<'_, C, P>, bad: *mut *const C) -> c_int {
    // SAFETY: By the caller's promise.
    errno(result.inspect_err(|_| unsafe { bad.write(list.next) }))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn post_send<P: Provider>(
    raw: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The consumer passes a live queue pair, a well-formed list for it, and a place for
    // the request that failed.
    unsafe {
        let qp = from_raw::<P>(raw);
        let mut list = List::new(first, qp.is_datagram);
        conclude(qp.data.post_send(&mut list), list, bad)
    }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn post_recv<P: Provider>(
    raw: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: As in `post_send`.
    unsafe {
        let qp = from_raw::<P>(raw);
        let mut list = List::new(first, qp.is_datagram);
        conclude(qp.data.post_recv(&mut list), list, bad)
    }
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn fill_res_qp_entry<P: Provider>(
    message: *mut bindings::sk_buff,
    raw: *mut bindings::ib_qp,
) -> c_int {
    // SAFETY: The core passes the message that it is building, and holds the queue pair.
    unsafe { DriverAttrs::fill(message, |detail| from_raw::<P>(raw).data.describe(detail)) }
}
