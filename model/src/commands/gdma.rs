// SPDX-License-Identifier: GPL-2.0
//! The function's devices, event queues and doorbell pages.

use super::*;
use crate::bus::{ETHERNET_PAGE, Eq, RDMA_PAGE, event};
use crate::bytes::{quads, words};
use crate::keys::{Backing, LOCAL_READ, LOCAL_WRITE};
use crate::pci::VECTORS;
use crate::settings::DOORBELL_PAGES;

const EQ: u32 = 4;
const DOORBELL_PAGE: u32 = 27;

/// A device's doorbell page. Its PD has the same number.
fn page_of(device: u32) -> u32 {
    match device {
        ETHERNET => ETHERNET_PAGE,
        RDMA => RDMA_PAGE,
        _ => crate::bus::CHANNEL_PAGE,
    }
}

pub fn verify_version(device: &mut Device, _: &Request) -> Outcome {
    reply(quads(&[1, u64::from(device.bus.settings.large_pages) << 4]))
}

pub fn query_resources(device: &mut Device, _: &Request) -> Outcome {
    let settings = &device.bus.settings;
    // mana.ko needs queues of its own, however low the RDMA driver's limits are set.
    let (wqs, cqs) = (settings.max_qp.max(VECTORS), settings.max_cq.max(VECTORS));
    reply(words(&[0, wqs, wqs, cqs, 1024, DOORBELL_PAGES, settings.max_mr, 0, 0, VECTORS]))
}

pub fn list_devices(_: &mut Device, _: &Request) -> Outcome {
    reply(words(&[3, 0, CHANNEL, ETHERNET, RDMA]))
}

pub fn register(device: &mut Device, request: &Request) -> Outcome {
    let (kind, page) = (request.device as u16, page_of(request.device));
    unused(!device.objects.registered.contains_key(&kind), "the device is registered")?;
    let key = device.bus.keys.add(page, LOCAL_READ | LOCAL_WRITE, Backing::Physical, false);
    let key = available(key)?;
    device.objects.registered.insert(kind, key);
    reply(words(&[page, key, page]))
}

pub fn deregister(device: &mut Device, request: &Request) -> Outcome {
    let key = device.objects.registered.remove(&(request.device as u16));
    device.bus.keys.remove(key.ok_or("the device is not registered")?);
    done()
}

fn eq_of(device: &Device, request: &Request, at: usize) -> Result<u32, Failure> {
    let id = request.body.le32(at);
    let ours = device.bus.eqs.get(&id).is_some_and(|eq| eq.page == page_of(request.device));
    require!(ours, "the device has no EQ {id}");
    Ok(id)
}

pub fn test_eq(device: &mut Device, request: &Request) -> Outcome {
    let id = eq_of(device, request, 0)?;
    device.bus.post_event(id, event::TEST, &[]);
    done()
}

pub fn create_eq(device: &mut Device, request: &Request) -> Outcome {
    let (body, page) = (request.body, page_of(request.device));
    let (region, vector) = (body.le64(16), body.le32(36));
    require!(body.le32(0) == EQ, "only an EQ is made by this command");
    require!(body.le32(8) == page && body.le32(12) == page, "not the device's PD and doorbell");
    require!(vector < VECTORS, "there is no vector {vector}");
    device.check_rings(&[region], 0)?;
    require!(device.region(region)?.length == u64::from(body.le32(28)), "not the region's size");
    let reuse = device.reuse_ids();
    let id = available(device.objects.eq_ids.take(reuse))?;
    let rdma = page == RDMA_PAGE || device.objects.ethernet.configured_for_process;
    let mut eq = Eq::new(device.consume(region), vector, page, rdma);
    eq.throttle_limit = 1 << body.le32(32).min(31);
    device.bus.eqs.insert(id, eq);
    reply(words(&[id]))
}

pub fn destroy_eq(device: &mut Device, request: &Request) -> Outcome {
    require!(request.body.le32(0) == EQ, "only an EQ is destroyed by this command");
    let id = eq_of(device, request, 4)?;
    let notifies = device.objects.adapter.as_ref().is_some_and(|adapter| adapter.eq == id);
    let in_use = notifies || device.bus.cqs.values().any(|cq| cq.eq == id);
    // mana.ko frees the ring whatever the answer is, so the EQ must stop even if it is in use.
    device.bus.eqs.remove(&id);
    unused(!in_use, "a CQ or the adapter still uses the EQ")?;
    device.objects.eq_ids.free(id);
    done()
}

pub fn allocate_page(device: &mut Device, request: &Request) -> Outcome {
    let wanted = [0, 4, 8].map(|at| request.body.le32(at));
    require!(wanted == [DOORBELL_PAGE, 1, 1], "type, count and alignment are {wanted:?}");
    let (reuse, objects) = (device.reuse_ids(), &mut device.objects);
    allow(objects.pages.len() < device.bus.settings.max_doorbells as usize, "max_doorbells")?;
    let page = available(objects.page_ids.take(reuse))?;
    objects.pages.insert(page);
    reply(words(&[page]))
}

pub fn free_page(device: &mut Device, request: &Request) -> Outcome {
    let [kind, count, page] = [0, 4, 8].map(|at| request.body.le32(at));
    let objects = &mut device.objects;
    require!(kind == DOORBELL_PAGE && count == 1, "type {kind} and count {count}");
    require!(objects.pages.contains(&page), "page {page} is not allocated");
    let in_use = device.bus.cqs.values().any(|cq| cq.page == page);
    unused(
        !in_use && objects.qps.values().all(|qp| qp.setup.page != page),
        "a queue uses the page",
    )?;
    objects.pages.remove(&page);
    objects.page_ids.free(page);
    done()
}
