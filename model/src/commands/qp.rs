// SPDX-License-Identifier: GPL-2.0
//! Making, changing and destroying QPs.

use super::*;
use crate::bus::RDMA_PAGE;
use crate::bytes::{bit, quads, words};
use crate::device::{Adapter, GSI_QPN, Owner};
use crate::qp::{Attributes, Kind, Qp, Setup, State};
use crate::roce::{Path, Seq, UDP_PORT};
use crate::settings::feature;
use crate::wq::{UNIT, Wq};

/// rdma-core keeps this many bytes behind the ring of a requester SQ (its rollback.h).
const ROLLBACK_NOTES: u64 = 16;

const NO_MMQ: u64 = 1 << 1;
const FIXED_SIZE: u64 = 1 << 3;
const MSN_IN_WQE: u64 = 1 << 4;

/// Bits of `enum ib_qp_attr_mask`.
mod mask {
    pub const STATE: u32 = 0;
    pub const ACCESS_FLAGS: u32 = 3;
    pub const QKEY: u32 = 6;
    pub const AV: u32 = 7;
    pub const PATH_MTU: u32 = 8;
    pub const TIMEOUT: u32 = 9;
    pub const RETRY_COUNT: u32 = 10;
    pub const RNR_RETRY: u32 = 11;
    pub const RQ_PSN: u32 = 12;
    pub const MAX_RD_ATOMIC: u32 = 13;
    pub const MIN_RNR_TIMER: u32 = 15;
    pub const SQ_PSN: u32 = 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 17;
    pub const DEST_QPN: u32 = 20;
}

impl Device {
    /// Allocates four queue ids and returns the first. The settings allow fewer queues than ids.
    pub(super) fn claim_queue_id(&mut self, is_send: bool, owner: Owner) -> u32 {
        let (reuse, objects) = (self.reuse_ids(), &mut self.objects);
        let ids = if is_send { &mut objects.sq_ids } else { &mut objects.rq_ids };
        let group = ids.take(reuse).expect("queue ids outnumber queues");
        objects.owners.insert((is_send, group), owner);
        group << 2
    }

    pub(super) fn release_queue_id(&mut self, wq: &Wq) {
        let objects = &mut self.objects;
        objects.owners.remove(&(wq.is_send, wq.id >> 2));
        if wq.is_send { &mut objects.sq_ids } else { &mut objects.rq_ids }.free(wq.id >> 2);
    }

    pub(super) fn remove_qp(&mut self, handle: u64) {
        let Some(qp) = self.objects.qps.remove(&handle) else { return };
        self.release_queue_id(&qp.sq);
        self.release_queue_id(&qp.rq);
        let [pd, cqs @ ..] = qp.setup.parents;
        self.objects.pds.entry(pd).and_modify(|pd| pd.users -= 1);
        for cq in cqs {
            self.objects.cqs.entry(cq).and_modify(|(_, users)| *users -= 1);
        }
    }

    /// Checks the fields that all three create requests share. `tail` starts at the doorbell page.
    fn qp_setup(&mut self, request: &Request, kind: Kind, tail: &[u8]) -> Result<Setup, Failure> {
        let Adapter { features, eq, error_cqes, .. } = *self.adapter(request)?;
        let parents = [8, 16, 24].map(|at| request.body.le64(at));
        let (objects, settings) = (&self.objects, &self.bus.settings);
        let pd = objects.pds.get(&parents[0]).ok_or("there is no such PD")?.id;
        let cq = |handle| objects.cqs.get(handle).map(|(id, _)| *id).ok_or("there is no such CQ");
        let (send_cq, recv_cq) = (cq(&parents[1])?, cq(&parents[2])?);
        let [page, send_wr, recv_wr, send_sge, recv_sge] =
            [0, 4, 8, 12, 16].map(|at| tail.le32(at));
        self.check_page(page)?;
        allow(objects.qps.len() < settings.max_qp as usize, "max_qp")?;
        allow(send_wr.max(recv_wr) <= settings.max_qp_wr, "max_qp_wr")?;
        allow(send_sge <= settings.max_send_sge, "max_send_sge")?;
        allow(recv_sge <= settings.max_recv_sge, "max_recv_sge")?;
        let mac = objects.ethernet.vports[0].mac;
        let fixed_size = None;
        Ok(Setup {
            kind,
            parents,
            pd,
            page,
            send_cq,
            recv_cq,
            features,
            eq,
            error_cqes,
            mac,
            fixed_size,
        })
    }

    /// Makes a QP from the regions of its SQ and its RQ, and those of its MMQ and READ queue.
    fn add_qp(&mut self, setup: Setup, main: [u64; 2], more: [Option<u64>; 2]) -> (u64, u32, u32) {
        let handle = self.new_handle();
        let sq_id = self.claim_queue_id(true, Owner::Qp(handle));
        // mana_ib finds the first port's GSI QP by this RQ id (mana_drain_gsi_sqs).
        let rq_id = if setup.kind == Kind::Gsi && setup.mac == self.objects.ethernet.vports[0].mac {
            self.objects.owners.insert((false, GSI_QPN >> 2), Owner::Qp(handle));
            GSI_QPN
        } else {
            self.claim_queue_id(false, Owner::Qp(handle))
        };
        let [pd, cqs @ ..] = setup.parents;
        self.objects.pds.entry(pd).and_modify(|pd| pd.users += 1);
        for cq in cqs {
            self.objects.cqs.entry(cq).and_modify(|(_, users)| *users += 1);
        }
        let sq = Wq::new(sq_id, true, self.consume(main[0]));
        let rq = Wq::new(rq_id, false, self.consume(main[1]));
        let mmq = more[0].map(|region| Wq::new(sq_id | 2, true, self.consume(region)));
        let reads = more[1].map(|region| Wq::new(rq_id | 1, false, self.consume(region)));
        self.objects.qps.insert(handle, Qp::new(setup, sq, rq, mmq, reads));
        (handle, sq_id, rq_id)
    }

    /// Checks the regions of a QP, of which the first is its SQ's and the second its RQ's.
    fn check_qp_rings(&self, regions: &[u64]) -> Result<(), Failure> {
        self.check_rings(regions, ROLLBACK_NOTES)?;
        let wrs = u64::from(self.bus.settings.max_qp_wr);
        allow(
            self.region(regions[0])?.length <= 512 * wrs + ROLLBACK_NOTES,
            "the SQ is too large",
        )?;
        allow(self.region(regions[1])?.length <= 256 * wrs, "the RQ is too large")
    }
}

pub fn create_ud(device: &mut Device, request: &Request) -> Outcome {
    const START_IN_INIT: u16 = 1;
    let body = request.body;
    let kind = match body.le32(48) {
        1 => Kind::Gsi,
        4 => Kind::Ud,
        other => return Err(format!("there is no QP type {other}").into()),
    };
    let mut setup = device.qp_setup(request, kind, &body[52..])?;
    let mut flags = 0;
    require!(body.len() == if request.version == 1 { 72 } else { 80 }, "not this version's size");
    // Version 2 of the command names a port by its MAC address.
    if request.version > 1 && !is_zero(&body[72..]) {
        require!(setup.features & feature::GSI_ON_EVERY_PORT != 0, "feature 15 is off");
        (setup.mac, flags) = (body.reversed(72), body.le16(78));
        let port = device.objects.ethernet.vports.iter().position(|vport| vport.mac == setup.mac);
        let port = port.ok_or(format!("no port has the address {:02x?}", setup.mac))?;
        require!(port == 0 || setup.features & feature::MULTI_PORT != 0, "feature 6 is off");
        require!(flags <= START_IN_INIT, "unknown flags {flags:#x}");
    }
    let taken = kind == Kind::Gsi && device.objects.qps.values().any(|qp| qp.is_gsi_of(setup.mac));
    unused(!taken, "the port has a GSI QP already")?;
    let regions = [body.le64(32), body.le64(40)];
    device.check_qp_rings(&regions)?;
    let (handle, sq, rq) = device.add_qp(setup, regions, [None, None]);
    if flags == START_IN_INIT {
        device.objects.qps.entry(handle).and_modify(|qp| qp.state = State::Init);
    }
    reply([quads(&[handle]), words(&[sq, rq])].concat())
}

pub fn create_rc(device: &mut Device, request: &Request) -> Outcome {
    let body = request.body;
    let mut setup = device.qp_setup(request, Kind::Rc, &body[96..])?;
    let [sq, responses, mmq, reads, rq] = [32, 40, 48, 56, 64].map(|at| body.le64(at));
    let (flags, size, features) = (body.le64(88), u32::from(body[116]) * UNIT, setup.features);
    let has = |feature| features & feature != 0;
    require!(flags & !(NO_MMQ | FIXED_SIZE | MSN_IN_WQE) == 0, "unknown flags {flags:#x}");
    require!((flags & NO_MMQ != 0) == (mmq == 0), "the MMQ's region disagrees with the flags");
    require!(flags & MSN_IN_WQE == 0 || has(feature::MSN_IN_WQE), "feature 7 is off");
    if flags & FIXED_SIZE != 0 {
        let needed = 48 + 16 * body.le32(108);
        allow(has(feature::POWER_OF_TWO_SQ), "feature 14 is off")?;
        require!(size.is_power_of_two() && (needed..=512).contains(&size), "WQEs of {size} bytes");
        setup.fixed_size = Some(size);
    }
    require!(size == 0 || flags & FIXED_SIZE != 0, "a WQE size is given without its flag");
    let mmq = Some(mmq).filter(|&region| region != 0);
    device
        .check_qp_rings(&[sq, rq, responses, reads].into_iter().chain(mmq).collect::<Vec<_>>())?;
    let sq_size = device.region(sq)?.length;
    allow(has(feature::POWER_OF_TWO_SQ) || !sq_size.is_power_of_two(), "feature 14 is off")?;
    if setup.page == RDMA_PAGE {
        require!(has(feature::EXTENDED_WQE), "feature 9 is off");
        require!(setup.fixed_size.is_some(), "the kernel's WQEs must have a fixed size");
        require!(u64::from(size * body.le32(100)) <= sq_size, "the SQ cannot hold max_send_wr");
    }
    device.consume(responses);
    let (handle, sq, rq) = device.add_qp(setup, [sq, rq], [mmq, Some(reads)]);
    reply([quads(&[handle]), words(&[sq, sq | 1, mmq.map_or(0, |_| sq | 2), rq | 1, rq])].concat())
}

pub fn create_uc(device: &mut Device, request: &Request) -> Outcome {
    let setup = device.qp_setup(request, Kind::Uc, &request.body[64..])?;
    let [sq, rq, mmq] = [32, 40, 48].map(|at| request.body.le64(at));
    device.check_qp_rings(&[sq, rq, mmq])?;
    let (handle, sq, rq) = device.add_qp(setup, [sq, rq], [Some(mmq), None]);
    reply([quads(&[handle]), words(&[sq, rq, sq | 2])].concat())
}

fn destroy(device: &mut Device, request: &Request, kinds: [Kind; 2]) -> Outcome {
    device.adapter(request)?;
    let handle = request.body.le64(8);
    let qp = device.objects.qps.get(&handle).ok_or("there is no such QP")?;
    require!(kinds.contains(&qp.setup.kind), "the QP is of type {:?}", qp.setup.kind);
    device.remove_qp(handle);
    done()
}

pub fn destroy_ud(device: &mut Device, request: &Request) -> Outcome {
    destroy(device, request, [Kind::Ud, Kind::Gsi])
}

pub fn destroy_connected(device: &mut Device, request: &Request) -> Outcome {
    destroy(device, request, [Kind::Rc, Kind::Uc])
}

fn path(device: &mut Device, request: &Request) -> Result<Path, Failure> {
    let av = &request.body[64..120];
    let path = Path {
        source: adapter::gid(av, av[44].into())?,
        destination: av.reversed::<16>(16).into(),
        source_mac: av.reversed(32),
        destination_mac: av.reversed(38),
        hop_limit: av[46],
        dscp: av[47],
        source_port: av.le16(48),
        flow_label: av.le32(52),
    };
    require!(av[44] == av[45], "the two addresses have different types");
    require!(av.le16(50) == UDP_PORT, "the destination port is {}", av.le16(50));
    require!(path.dscp < 64, "{} is not a DSCP", path.dscp);
    let ours = device.objects.ethernet.vports.iter().any(|vport| vport.mac == path.source_mac);
    require!(ours, "no port has the address {:02x?}", path.source_mac);
    allow(adapter::gid(&av[16..], av[45].into()).is_ok(), "the two addresses' families differ")?;
    allow(device.bus.gids.contains(&path.source), "the source is not a GID")?;
    Ok(path)
}

/// Applies a modify request to the attributes. User space can put any value in the request.
fn changed(mut new: Attributes, body: &[u8], most_reads: u32) -> Result<Attributes, Failure> {
    for (number, name, value, range, field) in [
        (mask::ACCESS_FLAGS, "access", body.le32(132), 0..=u32::MAX, &mut new.access),
        (mask::QKEY, "qkey", body.le32(128), 0..=u32::MAX, &mut new.qkey),
        (mask::PATH_MTU, "path_mtu", body.le32(28), 1..=5, &mut new.path_mtu),
        (mask::TIMEOUT, "timeout", body[136].into(), 0..=31, &mut new.timeout),
        (mask::RETRY_COUNT, "retry_cnt", body.le32(48), 0..=7, &mut new.retries),
        (mask::RNR_RETRY, "rnr_retry", body.le32(52), 0..=7, &mut new.rnr_retries),
        (mask::MIN_RNR_TIMER, "min_rnr_timer", body.le32(56), 0..=31, &mut new.rnr_timer),
        (
            mask::MAX_RD_ATOMIC,
            "max_rd_atomic",
            body[137].into(),
            0..=most_reads,
            &mut new.reads_out,
        ),
        (
            mask::MAX_DEST_RD_ATOMIC,
            "max_dest_rd_atomic",
            body.le32(44),
            0..=most_reads,
            &mut new.reads_in,
        ),
        (mask::DEST_QPN, "dest_qpn", body.le32(40), 0..=0xff_ffff, &mut new.peer),
    ] {
        if bit(body.le32(16), number) {
            allow(range.contains(&value), &format!("{name} is {value}"))?;
            *field = value;
        }
    }
    Ok(new)
}

pub fn modify(device: &mut Device, request: &Request) -> Outcome {
    use State::*;
    device.adapter(request)?;
    let body = request.body;
    let given = |number| bit(body.le32(16), number);
    let path = given(mask::AV).then(|| path(device, request)).transpose()?;
    let qp = device.objects.qps.get_mut(&body.le64(8)).ok_or("there is no such QP")?;
    let state = match body.le32(24) {
        _ if !given(mask::STATE) => qp.state,
        0 => Reset,
        1 => Init,
        2 => Rtr,
        3 => Rts,
        6 => Error,
        other => return Err(Failure::Refused(format!("there is no state {other}"))),
    };
    let connected = matches!(qp.setup.kind, Kind::Rc | Kind::Uc);
    let needed: &[u32] = match (qp.state, state) {
        (Init, Rtr) if connected => &[mask::AV, mask::PATH_MTU, mask::DEST_QPN, mask::RQ_PSN],
        (Rtr, Rts) => &[mask::SQ_PSN],
        (_, Reset | Error) | (Reset | Init, Init) | (Init, Rtr) | (Rts, Rts) => &[],
        (from, to) => return Err(Failure::Refused(format!("from {from:?} to {to:?}"))),
    };
    allow(needed.iter().copied().all(given), "an attribute that the transition needs is missing")?;
    let fixed = [mask::PATH_MTU, mask::RQ_PSN, mask::SQ_PSN].into_iter().any(given);
    allow(!(fixed && (qp.state, state) == (Rts, Rts)), "the MTU and PSNs cannot change in RTS")?;
    qp.attributes = changed(qp.attributes.clone(), body, device.bus.settings.max_rd_atomic)?;
    qp.attributes.path = path.or(qp.attributes.path.take());
    let psn = |number, at| given(number).then(|| Seq::new(body.le32(at)));
    if state == Reset {
        qp.reset(connected || device.bus.settings.reset_rewinds_ud == 1);
    }
    qp.enter(state, psn(mask::RQ_PSN, 32), psn(mask::SQ_PSN, 36));
    if state == Error {
        qp.disable(&mut device.bus);
    } else if !device.stalled {
        qp.advance(&mut device.bus);
    }
    done()
}
