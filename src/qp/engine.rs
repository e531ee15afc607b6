// SPDX-License-Identifier: GPL-2.0

//! What all QPs of the RDMA engine have in common, whoever posts to them.

use super::table::{Listing, QpTable};
use crate::{device::Mana, port};
use gdma::{command::CreateCommand, object::AnyFirmwareObject, region::DmaRegion, Gdma};
use kernel::{prelude::*, sync::Arc};
use mana_hw::{
    address::Path,
    command::{
        queue::{CreateRcQp, CreatedQp, ModifyQp, QpCaps, QpInitHandles},
        Command,
    },
    id::{AdapterHandle, Psn, QpHandle, QueueGroup, QueueId},
    limits::{Feature, Limits},
    wqe,
};
use rdma::{
    event::QpEvents,
    port::Operations as _,
    restrack::DriverAttrs,
    verbs::qp::{Attributes, Capacity, Change, Init, Kind, State},
};

/// A QP's name in commands.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    pub(super) adapter: AdapterHandle,
    pub(super) qp: QpHandle,
}

impl Handle {
    /// The command for `change`, but for its path.
    fn modify(self, change: &Change) -> ModifyQp {
        let wide = |value: Option<u8>| value.unwrap_or(0).into();
        ModifyQp {
            adapter: self.adapter,
            qp: self.qp,
            mask: change.mask().into(),
            state: change.state.map_or(0, |state| state as u32),
            path_mtu: change.path_mtu.map_or(0, |mtu| mtu as u32),
            rq_psn: Psn(change.rq_psn.unwrap_or(0)),
            sq_psn: Psn(change.sq_psn.unwrap_or(0)),
            dest_qp_num: change.dest_qp_num.unwrap_or(0),
            max_dest_rd_atomic: wide(change.max_dest_rd_atomic),
            retry_cnt: wide(change.retry_cnt),
            rnr_retry: wide(change.rnr_retry),
            min_rnr_timer: wide(change.min_rnr_timer),
            rate_limit: change.rate_limit.unwrap_or(0),
            qkey: change.qkey.unwrap_or(0),
            access: change.access.unwrap_or(0) as u32,
            timeout: change.timeout.unwrap_or(0),
            max_rd_atomic: change.max_rd_atomic.unwrap_or(0),
            ..ModifyQp::default()
        }
    }

    pub(super) fn move_to(self, state: State) -> ModifyQp {
        self.modify(&Change::to_state(state))
    }
}

/// The depths for `capacity`, if the device allows them.
pub(super) fn depths(limits: &Limits, capacity: &Capacity) -> Result<QpCaps> {
    let depths = QpCaps {
        max_send_wr: capacity.max_send_wr,
        max_recv_wr: capacity.max_recv_wr,
        max_send_sge: capacity.max_send_sge,
        max_recv_sge: capacity.max_recv_sge,
    };
    limits.admit(&depths).then_some(depths).ok_or(EINVAL)
}

pub(super) fn parents(mana: &Mana, init: &Init<'_, Mana>) -> Result<QpInitHandles> {
    Ok(QpInitHandles {
        adapter: mana.adapter()?.handle(),
        pd: init.pd.handle(),
        send_cq: init.send_cq.ok_or(EINVAL)?.handle()?,
        receive_cq: init.recv_cq.ok_or(EINVAL)?.handle()?,
    })
}

/// The flags and the WQE size of an RC QP with extended WQEs.
pub(super) fn fixed_wqes(limits: &Limits, depths: &QpCaps) -> (u64, u32) {
    let msn = u64::from(limits.has(Feature::MsnInWqe)) * CreateRcQp::MSN_IN_WQE;
    (
        CreateRcQp::FIXED_WQES | msn,
        wqe::extended_size(depths.max_send_sge) / wqe::UNIT,
    )
}

/// The DMA regions of a QP's rings, in firmware's order. A ring may be absent.
pub(super) struct Rings<M: Send + 'static, const N: usize>([Option<DmaRegion<M>>; N]);

impl<M: Send + Sync + 'static, const N: usize> Rings<M, N> {
    pub(super) fn new<T>(
        plans: [Option<T>; N],
        mut describe: impl FnMut(T) -> Result<DmaRegion<M>>,
    ) -> Result<Self> {
        let mut regions = [const { None }; N];
        for (region, plan) in regions.iter_mut().zip(plans) {
            *region = plan.map(&mut describe).transpose()?;
        }
        Ok(Self(regions))
    }

    /// Sends `command`, which makes a QP of the rings. Dropping the box destroys that.
    pub(super) fn create<C: CreateCommand<N, Reply = CreatedQp<K>>, const K: usize>(
        mut self,
        gdma: &Arc<Gdma>,
        adapter: AdapterHandle,
        command: &C,
    ) -> Result<(C::Reply, Handle, KBox<dyn AnyFirmwareObject>)> {
        let (created, object) = gdma.create_with_regions(command, self.0.each_mut())?;
        let qp = created.qp;
        Ok((
            created,
            Handle { adapter, qp },
            KBox::new(object, GFP_KERNEL)?,
        ))
    }
}

/// The queues of a QP that carry its own requests.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub(super) send: QueueId,
    /// This one is the QP's number too.
    pub(super) receive: QueueId,
}

pub(super) struct EngineQp {
    pub(super) listing: Listing,
    pub(super) handle: Handle,
    ids: Ids,
}

/// Checks that a QP of `kind` that has the `present` attributes may make `change`.
pub(super) fn check(mana: &Mana, kind: Kind, present: &Attributes, change: &Change) -> Result {
    let within = |reads: Option<u8>, limit| reads.is_none_or(|reads| u32::from(reads) <= limit);
    let allowed = change.is_allowed(kind, present.state)
        && change
            .port
            .is_none_or(|port| mana.netdev(port.into()).is_some())
        && within(change.max_rd_atomic, mana.limits.max_qp_init_rd_atom)
        && within(change.max_dest_rd_atomic, mana.limits.max_qp_rd_atom);
    allowed.then_some(()).ok_or(EINVAL)
}

impl EngineQp {
    /// Lists a QP that firmware made for a `C`, after checking `all` the ids that it gave.
    pub(super) fn new<C: Command>(
        gdma: &Gdma,
        table: &Arc<QpTable>,
        events: &QpEvents,
        handle: Handle,
        ids: Ids,
        all: &[QueueId],
    ) -> Result<Self> {
        let bad = |id: &QueueId| gdma.bad_reply::<C>("queue id", id.0);
        if let Some(id) = all.iter().find(|id| !id.is_valid()) {
            return Err(bad(id));
        }
        let listing = table.insert(QueueGroup::of_qp(ids.send, ids.receive), events.clone());
        Ok(Self {
            listing: listing.map_err(|error| {
                if error == EEXIST {
                    bad(&ids.receive)
                } else {
                    error
                }
            })?,
            handle,
            ids,
        })
    }

    pub(super) fn number(&self) -> u32 {
        self.ids.receive.0
    }

    /// The command for `change` on a QP that has the `present` attributes.
    pub(super) fn command(
        &self,
        mana: &Mana,
        present: &Attributes,
        change: &Change,
    ) -> Result<ModifyQp> {
        let mut command = self.handle.modify(change);
        if let Some(route) = &change.route {
            let netdev = mana
                .netdev(change.port.unwrap_or(present.port).into())
                .ok_or(EINVAL)?;
            let remote = change.dest_qp_num.unwrap_or(present.dest_qp_num);
            command.path = Path::new(
                &port::route(route, Some((self.number(), remote))),
                netdev.mac(),
            );
        }
        Ok(command)
    }

    pub(super) fn describe(&self, detail: &mut DriverAttrs) -> Result {
        detail.put(c"sq_id", self.ids.send.0)?;
        detail.put(c"rq_id", self.ids.receive.0)
    }
}
