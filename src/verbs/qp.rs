// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use super::{context::caller, cq::Cq, device::Mana};
use crate::{
    common::{mr::Mr, nic::qp_caps, user::UserCaller},
    eth::{raw_qp::RawQp, rss_qp::RssQp},
    kverbs::{
        ah::Ah,
        qp::{KernelQp, KernelQpAttr},
    },
    rnic::{qp::check_modify, user_qp::UserQp},
};
use compat::code::EOPNOTSUPP;
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};
use mana_hw::command::queue::QpInitHandles;
use rdma::{
    datapath::wr::{Receives, Sends},
    device::Provider,
    port::Mtu,
    restrack::DriverAttrs,
    uverbs::udata::Udata,
    verbs::qp::{self, Attributes, InitAttr, KernelAttr, Modify, Owner, QpType, State},
};

enum QpKind {
    Kernel(KernelQp),
    Gsi(KernelQp),
    User(KBox<UserQp>),
    Raw(KBox<RawQp>),
    Rss(KBox<RssQp>),
}

impl QpKind {
    fn new_user(mana: &Mana, attr: &InitAttr<'_, Mana>, user: &UserCaller<'_>) -> Result<Self> {
        let adapter = &mana.roce()?.adapter;
        let handles = QpInitHandles {
            adapter: adapter.handle(),
            pd: attr.pd.handle(),
            send_cq: attr.send_cq.and_then(Cq::handle).ok_or(EINVAL)?,
            receive_cq: attr.recv_cq.and_then(Cq::handle).ok_or(EINVAL)?,
        };
        let caps = qp_caps(&mana.nic.limits, &attr.capacity)?;
        let qp = match attr.qp_type {
            QpType::Rc => UserQp::new_rc(user, adapter, handles, caps, &attr.events),
            _ => UserQp::new_uc(user, adapter, handles, caps, &attr.events),
        }?;
        Ok(Self::User(KBox::new(qp, GFP_KERNEL)?))
    }

    fn new_kernel(mana: &Mana, attr: &InitAttr<'_, Mana>, kernel: KernelAttr) -> Result<Self> {
        let send_cq = attr.send_cq.and_then(Cq::as_kernel).ok_or(EINVAL)?;
        let receive_cq = attr.recv_cq.and_then(Cq::as_kernel).ok_or(EINVAL)?;
        let roce = mana.roce()?;
        let attr = KernelQpAttr {
            nic: &mana.nic,
            adapter: &roce.adapter,
            kverbs: &roce.kverbs,
            qp_type: attr.qp_type,
            pd: attr.pd.handle(),
            send_cq,
            receive_cq,
            capacity: attr.capacity,
            signal_all: attr.signal_all,
            port: attr.port,
            events: attr.events.clone(),
        };
        let qp = KernelQp::new(&attr, kernel)?;
        Ok(match attr.qp_type {
            QpType::Gsi => Self::Gsi(qp),
            _ => Self::Kernel(qp),
        })
    }

    fn new_raw_packet(attr: &InitAttr<'_, Mana>, user: &UserCaller<'_>) -> Result<Self> {
        let (vport, capacity) = (attr.pd.vport()?, &attr.capacity);
        Ok(match &attr.table {
            None => {
                let cq = attr.send_cq.and_then(Cq::as_ethernet);
                Self::Raw(KBox::new(
                    RawQp::new(user, vport, capacity, cq)?,
                    GFP_KERNEL,
                )?)
            }
            Some(table) => {
                let table = table.entries().map(|(wq, cq)| (&wq.0, cq.as_ethernet()));
                Self::Rss(KBox::new(
                    RssQp::new(user, vport, capacity, table)?,
                    GFP_KERNEL,
                )?)
            }
        })
    }
}

/// The variants of `kind` are one pointer each, so that a QP with its `ib_qp` fits `kmalloc-512`.
#[pin_data]
pub(super) struct Qp {
    kind: QpKind,
    qp_type: QpType,
    /// Firmware has no query command, so the driver keeps the attributes. The lock also serialises
    /// `modify_qp`.
    #[pin]
    attributes: Mutex<Attributes>,
}

impl Qp {
    /// Records the move to ERR, which is the only change that the device makes by itself.
    fn refresh_state(&self, attributes: &mut Attributes) {
        let has_failed = match &self.kind {
            QpKind::Kernel(qp) | QpKind::Gsi(qp) => qp.has_failed(),
            QpKind::User(qp) => qp.has_failed(),
            QpKind::Raw(_) | QpKind::Rss(_) => false,
        };
        if has_failed {
            attributes.state = State::Error;
        }
    }
}

#[vtable]
impl qp::Operations<Mana> for Qp {
    fn new(
        mana: &Mana,
        attr: InitAttr<'_, Mana>,
        owner: Owner<'_, Mana>,
    ) -> Result<impl PinInit<Self>> {
        let qp_type = attr.qp_type;
        let kind = match (qp_type, owner, &attr.table) {
            (QpType::Rc | QpType::Uc, Owner::User(user), None) => {
                QpKind::new_user(mana, &attr, &caller(user))
            }
            (QpType::Rc | QpType::Ud | QpType::Gsi, Owner::Kernel(kernel), None) => {
                QpKind::new_kernel(mana, &attr, kernel)
            }
            (QpType::RawPacket, Owner::User(user), _) => {
                QpKind::new_raw_packet(&attr, &caller(user))
            }
            _ => Err(EOPNOTSUPP),
        }?;
        let (state, port) = match &kind {
            QpKind::Kernel(_) | QpKind::User(_) => (State::Reset, 0),
            QpKind::Gsi(_) => (State::Reset, attr.port),
            // A raw packet QP has no state machine.
            QpKind::Raw(qp) => (State::ReadyToSend, qp.port()),
            QpKind::Rss(qp) => (State::ReadyToSend, qp.port()),
        };
        let attributes = Attributes {
            state,
            port: port.try_into()?,
            ..Attributes::default()
        };
        Ok(pin_init!(Self {
            kind,
            qp_type,
            attributes <- new_mutex!(attributes),
        }))
    }

    fn number(&self) -> u32 {
        match &self.kind {
            QpKind::Kernel(qp) | QpKind::Gsi(qp) => qp.number(),
            QpKind::User(qp) => qp.number(),
            QpKind::Raw(qp) => qp.number(),
            QpKind::Rss(qp) => qp.number(),
        }
    }

    fn modify(&self, mana: &Mana, request: &Modify, udata: Option<Udata<'_>>) -> Result {
        if let Some(udata) = udata {
            udata.read::<()>(0)?;
            udata.respond(&())?;
        }
        if self.qp_type == QpType::RawPacket {
            return Err(EOPNOTSUPP);
        }
        let mut current = self.attributes.lock();
        self.refresh_state(&mut current);
        check_modify(&mana.nic, self.qp_type, &current, request)?;
        let mut new = *current;
        new.apply(request);
        let port = new.port.into();
        let port_mtu = || Some(Mtu::of(mana.netdev(port)?, mana.protocol(port)));
        match &self.kind {
            // ib_mad asks for this after a send error. The driver restarts the QP by itself.
            QpKind::Gsi(_) if [current.state, new.state] == [State::ReadyToSend; 2] => Ok(()),
            QpKind::Kernel(qp) | QpKind::Gsi(qp) => {
                qp.modify(&mana.nic, request, &current, &new, port_mtu)
            }
            QpKind::User(qp) => qp.modify(&mana.nic, request, &current),
            QpKind::Raw(_) | QpKind::Rss(_) => Err(EOPNOTSUPP),
        }?;
        *current = new;
        Ok(())
    }

    fn query(&self) -> Attributes {
        let mut attributes = self.attributes.lock();
        self.refresh_state(&mut attributes);
        *attributes
    }

    #[inline]
    fn post_send(&self, list: &mut Sends<'_, Mr, Ah>) -> Result {
        match &self.kind {
            QpKind::Kernel(qp) => qp.post_send(list),
            QpKind::Gsi(qp) => qp.post_gsi_send(list),
            _ => Err(EINVAL),
        }
    }

    #[inline]
    fn post_recv(&self, list: &mut Receives<'_>) -> Result {
        match &self.kind {
            QpKind::Kernel(qp) => qp.post_recv(list),
            QpKind::Gsi(qp) => qp.post_gsi_recv(list),
            _ => Err(EINVAL),
        }
    }

    fn describe(&self, attrs: &mut DriverAttrs) -> Result {
        match &self.kind {
            QpKind::Kernel(qp) | QpKind::Gsi(qp) => qp.describe(attrs),
            QpKind::User(qp) => qp.describe(attrs),
            QpKind::Raw(qp) => qp.describe(attrs),
            QpKind::Rss(qp) => qp.describe(attrs),
        }
    }
}
