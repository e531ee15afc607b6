// SPDX-License-Identifier: GPL-2.0
//! Ethernet vports: their owners, queues and steering.

use super::*;
use crate::bus::{Cq, ETHERNET_PAGE};
use crate::bytes::{put, quads, words};
use crate::device::Owner;
use crate::ethernet::{MAX_FRAME, Queue, vport_offset};
use crate::wq::Wq;

const FIRST_VPORT: u64 = 0x5650_0000_0000;
const TABLE_SIZE: usize = 64;
const SPEED_MBPS: u32 = 100_000;
const SQ: u32 = 1;
const RQ: u32 = 2;

fn port_of(device: &Device, request: &Request) -> Result<usize, Failure> {
    let port = request.body.le64(0).wrapping_sub(FIRST_VPORT) as usize;
    require!(port < device.objects.ethernet.vports.len(), "there is no such vport");
    Ok(port)
}

pub fn unsupported(_: &mut Device, _: &Request) -> Outcome {
    Err(Failure::Unsupported)
}

pub fn query_device(device: &mut Device, _: &Request) -> Outcome {
    let ports = device.objects.ethernet.vports.len() as u32;
    reply([quads(&[0; 4]), words(&[ports, 1024, MAX_FRAME.into()])].concat())
}

/// Returns a reply without any statistics.
pub fn query_statistics(_: &mut Device, _: &Request) -> Outcome {
    done()
}

pub fn query(device: &mut Device, request: &Request) -> Outcome {
    let port = request.body.le32(0);
    let vport = device.objects.ethernet.vports.get(port as usize).ok_or("no such vport")?;
    let mut body = words(&[64, 64, TABLE_SIZE as u32, 0, 0, 0]);
    put(&mut body, 16, &vport.mac);
    reply([body, quads(&[FIRST_VPORT + u64::from(port)])].concat())
}

pub fn query_link(device: &mut Device, request: &Request) -> Outcome {
    port_of(device, request)?;
    reply(words(&[SPEED_MBPS, 0, SPEED_MBPS]))
}

pub fn configure(device: &mut Device, request: &Request) -> Outcome {
    const SHORT_FORM_ALLOWED: u32 = 1 << 16;
    let (port, pd, page) = (port_of(device, request)?, request.body.le32(8), request.body.le32(12));
    let objects = &mut device.objects;
    let process = objects.pages.contains(&page) && objects.pds.values().any(|known| known.id == pd);
    require!(process || (pd, page) == (ETHERNET_PAGE, ETHERNET_PAGE), "PD {pd} and page {page}");
    unused(objects.ethernet.queues.values().all(|queue| queue.port != port), "it has queues")?;
    objects.ethernet.vports[port].owner = Some((pd, page));
    objects.ethernet.configured_for_process = process;
    reply(words(&[vport_offset(port) | SHORT_FORM_ALLOWED]))
}

pub fn create_queue(device: &mut Device, request: &Request) -> Outcome {
    let (port, body) = (port_of(device, request)?, request.body);
    let (kind, regions, eq) = (body.le32(8), [body.le64(16), body.le64(24)], body.le32(44));
    let owner = device.objects.ethernet.vports[port].owner;
    let (pd, page) = owner.ok_or("the vport is not configured")?;
    require!(kind == SQ || kind == RQ, "there is no queue type {kind}");
    require!(device.bus.eqs.get(&eq).is_some_and(|eq| eq.page == ETHERNET_PAGE), "no EQ {eq}");
    // This is what mana_ib sends for a WQ or CQ that a process uses twice.
    allow(!regions.contains(&0), "a region is missing")?;
    device.check_rings(&regions, 0)?;
    for (region, size) in regions.into_iter().zip([body.le32(32), body.le32(36)]) {
        require!(
            device.region(region)?.length == u64::from(size),
            "{size} is not the region's size"
        );
    }
    let (is_send, reuse, handle) = (kind == SQ, device.reuse_ids(), device.new_handle());
    let cq = available(device.objects.cq_ids.take(reuse))?;
    let id = device.claim_queue_id(is_send, Owner::Ethernet(handle));
    let [wq_region, cq_region] = regions.map(|region| device.consume(region));
    device.bus.cqs.insert(cq, Cq::new(cq_region, eq, page, false));
    let queue = Queue { port, wq: Wq::new(id, is_send, wq_region), cq, pd, page };
    device.objects.ethernet.queues.insert(handle, queue);
    reply([words(&[id, cq]), quads(&[handle])].concat())
}

pub fn destroy_queue(device: &mut Device, request: &Request) -> Outcome {
    let (kind, handle) = (request.body.le32(0), request.body.le64(8));
    let queue = device.objects.ethernet.queues.remove(&handle).ok_or("there is no such queue")?;
    device.release_queue_id(&queue.wq);
    device.bus.cqs.remove(&queue.cq);
    device.objects.cq_ids.free(queue.cq);
    require!(kind == if queue.wq.is_send { SQ } else { RQ }, "the queue is not of type {kind}");
    let vport = &device.objects.ethernet.vports[queue.port];
    let steered = vport.default_queue == handle || vport.table.contains(&handle);
    unused(!(vport.receiving && steered), "the vport still steers frames to the queue")?;
    done()
}

pub fn fence(device: &mut Device, request: &Request) -> Outcome {
    let queue = device.objects.ethernet.queues.get(&request.body.le64(0));
    queue.filter(|queue| !queue.wq.is_send).ok_or("there is no such RQ")?.fence(&mut device.bus);
    done()
}

pub fn steer(device: &mut Device, request: &Request) -> Outcome {
    const TABLE: usize = 80;
    let (port, body) = (port_of(device, request)?, request.body);
    let [new_default, new_key, new_table] = [20, 21, 22].map(|at| body[at] != 0);
    let table: Vec<u64> = body[TABLE..].chunks(8).map(|entry| entry.le64(0)).collect();
    require!(usize::from(body.le16(10)) == REQUEST_HEADER + TABLE, "the table's offset is wrong");
    require!(
        table.len() == TABLE_SIZE && usize::from(body.le16(8)) == TABLE_SIZE,
        "the table must have {TABLE_SIZE} entries"
    );
    let ethernet = &mut device.objects.ethernet;
    let targets = table.iter().copied().filter(|_| new_table);
    for handle in targets.chain(new_default.then_some(body.le64(24))) {
        let queue = ethernet.queues.get(&handle).filter(|queue| !queue.wq.is_send);
        require!(queue.is_some_and(|queue| queue.port == port), "the vport has no RQ {handle:#x}");
    }
    let vport = &mut ethernet.vports[port];
    for (setting, at) in [(&mut vport.receiving, 12), (&mut vport.rss, 16)] {
        // The third state, -1, leaves the setting as it is.
        if body.le32(at) != u32::MAX {
            *setting = body.le32(at) != 0;
        }
    }
    if new_default {
        vport.default_queue = body.le64(24);
    }
    if new_key {
        vport.key = body.array(32);
    }
    if new_table {
        vport.table = table;
    }
    done()
}
