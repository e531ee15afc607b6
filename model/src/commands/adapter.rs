// SPDX-License-Identifier: GPL-2.0
//! The RDMA adapter: its limits, addresses, CQs and counters.

use std::net::Ipv6Addr;

use super::*;
use crate::bus::{CQE_SIZE, Cq, RDMA_PAGE, event};
use crate::bytes::{quads, words};
use crate::device::Adapter;
use crate::settings::{CQ_IDS, feature};

const WANTS_ERROR_CQES: u64 = 1 << 1;

impl Device {
    /// The adapter, which the request must name in its first field.
    pub(super) fn adapter(&mut self, request: &Request) -> Result<&mut Adapter, Failure> {
        let adapter = self.objects.adapter.as_mut();
        Ok(adapter.filter(|it| it.handle == request.body.le64(0)).ok_or("no such adapter")?)
    }

    pub(super) fn check_page(&self, page: u32) -> Result<(), Failure> {
        require!(
            page == RDMA_PAGE || self.objects.pages.contains(&page),
            "no doorbell page {page}"
        );
        Ok(())
    }

    fn remove_cq(&mut self, id: u32) {
        let armed = self.bus.cqs.remove(&id).filter(|cq| cq.armed_at.is_some());
        if let Some(cq) = armed.filter(|_| self.bus.settings.event_after_destroy == 1) {
            self.bus.post_event(cq.eq, event::COMPLETION, &id.to_le_bytes());
        }
        self.objects.cq_ids.free(id);
    }
}

pub fn query(device: &mut Device, _: &Request) -> Outcome {
    let s = &device.bus.settings;
    device.objects.features = s.features;
    let (sq_size, rq_size) = (s.max_qp_wr.saturating_mul(512), s.max_qp_wr.saturating_mul(256));
    let ids = [0xff_ffff, 0xff_ffff, CQ_IDS - 1];
    let counts = [s.max_qp, s.max_cq, s.max_mr, s.max_pd, s.max_rd_atomic, s.max_rd_atomic];
    let windows_and_srqs = [s.max_mr, 0];
    let sizes = [sq_size, 4096, rq_size, rq_size, s.max_send_sge, s.max_recv_sge, 0];
    reply(words(&[&ids[..], &counts, &windows_and_srqs, &sizes, &[s.features]].concat()))
}

pub fn create(device: &mut Device, request: &Request) -> Outcome {
    let (eq, wanted, features) =
        (request.body.le32(0), request.body.le64(8), device.objects.features);
    let offered = if features & feature::ERROR_CQE != 0 { WANTS_ERROR_CQES } else { 0 };
    require!(wanted & !offered == 0, "features {wanted:#x} were not offered");
    require!(device.bus.eqs.get(&eq).is_some_and(|eq| eq.page == RDMA_PAGE), "no EQ {eq}");
    unused(device.objects.adapter.is_none(), "there is an adapter already")?;
    let (handle, error_cqes, macs) = (device.new_handle(), wanted != 0, vec![]);
    device.objects.adapter = Some(Adapter { handle, features, eq, error_cqes, macs });
    reply(quads(&[handle]))
}

/// Also destroys the remaining QPs and CQs, so that a driver can be loaded again.
pub fn destroy(device: &mut Device, request: &Request) -> Outcome {
    device.adapter(request)?;
    (device.objects.adapter, device.objects.suspend_deadline) = (None, None);
    device.bus.gids.clear();
    let empty = device.objects.qps.is_empty() && device.objects.cqs.is_empty();
    while let Some((&handle, _)) = device.objects.qps.first_key_value() {
        device.remove_qp(handle);
    }
    for (id, _) in std::mem::take(&mut device.objects.cqs).into_values() {
        device.remove_cq(id);
    }
    if let Err(failure) = unused(empty, "QPs or CQs were left") {
        device.judge(by_name("DESTROY_ADAPTER").expect("it is this command"), failure);
    }
    done()
}

fn configure<T: PartialEq>(list: &mut Vec<T>, request: &Request, address: T) -> Outcome {
    match request.body.le32(8) {
        1 => list.push(address),
        2 => {
            let at = list.iter().position(|known| *known == address);
            list.remove(at.ok_or("the address was never added")?);
        }
        other => return Err(format!("there is no operation {other}").into()),
    }
    done()
}

/// Parses the IP address of a GID command or of QP attributes. It must match the type `kind`.
pub fn gid(bytes: &[u8], kind: u32) -> Result<Ipv6Addr, Failure> {
    let address = Ipv6Addr::from(bytes.reversed::<16>(0));
    let expected = if address.to_ipv4_mapped().is_some() { 1 } else { 2 };
    require!(kind == expected, "{address} is not of address type {kind}");
    Ok(address)
}

pub fn configure_gid(device: &mut Device, request: &Request) -> Outcome {
    let address = gid(&request.body[16..], request.body.le32(12))?;
    device.adapter(request)?;
    let bus = &mut device.bus;
    let is_repeated = request.body.le32(8) == 1 && bus.gids.contains(&address);
    if is_repeated && bus.settings.counts_addresses == 0 {
        return done();
    }
    configure(&mut bus.gids, request, address)
}

pub fn configure_mac(device: &mut Device, request: &Request) -> Outcome {
    configure(&mut device.adapter(request)?.macs, request, request.body.reversed(12))
}

pub fn create_cq(device: &mut Device, request: &Request) -> Outcome {
    let (region, eq, page) = (request.body.le64(8), request.body.le32(16), request.body.le32(20));
    device.adapter(request)?;
    device.check_page(page)?;
    require!(device.bus.eqs.get(&eq).is_some_and(|eq| eq.page == RDMA_PAGE), "no EQ {eq}");
    device.check_rings(&[region], 0)?;
    let (entries, settings) = (device.region(region)?.length / CQE_SIZE, &device.bus.settings);
    // mana_ib reports max_qp_wr as its max_cqe.
    allow(settings.small_cqs == 0 || entries <= settings.max_qp_wr.into(), "the CQ is too large")?;
    allow(device.objects.cqs.len() < device.bus.settings.max_cq as usize, "max_cq")?;
    let (reuse, handle) = (device.reuse_ids(), device.new_handle());
    let id = available(device.objects.cq_ids.take(reuse))?;
    let cq = Cq::new(device.consume(region), eq, page, true);
    device.bus.cqs.insert(id, cq);
    device.objects.cqs.insert(handle, (id, 0));
    reply(quads(&[handle, id.into()]))
}

pub fn destroy_cq(device: &mut Device, request: &Request) -> Outcome {
    device.adapter(request)?;
    let handle = request.body.le64(8);
    let (id, users) = *device.objects.cqs.get(&handle).ok_or("there is no such CQ")?;
    unused(users == 0, "a QP uses the CQ")?;
    device.objects.cqs.remove(&handle);
    device.remove_cq(id);
    done()
}

pub fn port_counters(device: &mut Device, request: &Request) -> Outcome {
    device.adapter(request)?;
    let c = &device.bus.report.counters;
    let mut values = [0; 34];
    values[..4].copy_from_slice(&[
        c.timeouts,
        c.sequence_naks,
        c.rnr_naks_received,
        c.rnr_naks_sent,
    ]);
    values[4..7].copy_from_slice(&[c.rx_out_of_sequence, c.rx_duplicates, c.implicit_naks]);
    values[20] = c.qp_errors;
    values[26..29].copy_from_slice(&[c.rx_duplicates, c.tx_bytes, c.rx_bytes]);
    values[29..].copy_from_slice(&[
        c.rx_sends,
        c.rx_writes,
        c.rx_reads,
        c.tx_packets,
        c.rx_packets,
    ]);
    reply(quads(&values))
}

/// All of these count congestion, which the model's link does not have.
pub fn device_counters(device: &mut Device, request: &Request) -> Outcome {
    require!(device.adapter(request)?.features & feature::DEVICE_COUNTERS != 0, "feature 5 is off");
    done()
}
