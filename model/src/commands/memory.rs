// SPDX-License-Identifier: GPL-2.0
//! DMA regions, protection domains, memory regions, windows and device memory.

use super::*;
use crate::bytes::{bit, quads, words};
use crate::device::{Mr, Pd};
use crate::keys::{self, Backing, LOCAL_READ, LOCAL_WRITE};
use crate::settings::feature;

const MORE_PAGES: u32 = 0x105;
const MOST_FAST_PAGES: u32 = 504;

/// Bits of a PD's flags.
const ALLOWS_PHYSICAL: u32 = 0;
const ALLOWS_FAST: u32 = 1;
const SHORT_NUMBER: u32 = 2;

const PHYSICAL: u32 = 1;
const VIRTUAL: u32 = 2;
const FAST: u32 = 3;
const ZERO_BASED: u32 = 4;
const DEVICE: u32 = 5;
const WINDOW_1: u32 = 6;
const WINDOW_2: u32 = 7;

/// Appends the pages that a request lists, and returns the status that says whether more are due.
fn extend(region: &mut Region, count: u32, list: &[u8]) -> Result<u32, Failure> {
    let pages: Vec<u64> = list.chunks(8).map(|page| page.le64(0)).collect();
    let missing = region.pages_needed() - region.pages.len() as u64;
    require!(count > 0 && pages.len() == count as usize, "{count} pages do not fill the request");
    require!(u64::from(count) <= missing, "{count} pages where {missing} are missing");
    for page in &pages {
        require!(page.trailing_zeros() >= region.page_shift, "page {page:#x} is not aligned");
    }
    region.pages.extend(pages);
    Ok(if u64::from(count) < missing { MORE_PAGES } else { 0 })
}

pub fn create_region(device: &mut Device, request: &Request) -> Outcome {
    let body = request.body;
    let page_shift = body.le32(12).saturating_add(12);
    let large = device.bus.settings.large_pages == 1 && matches!(page_shift, 22 | 30 | 31);
    require!(page_shift <= 21 || large, "pages of 2^{page_shift} bytes");
    let (length, offset) = (body.le64(0), body.le32(8).into());
    let mut region = Region { pages: Vec::new(), page_shift, offset, length };
    allow(length > 0, "the region is empty")?;
    require!(offset < 1 << page_shift, "offset {offset:#x} is outside the first page");
    let (count, needed) = (body.le32(16), region.pages_needed());
    require!(u64::from(count) == needed, "{count} pages for a region that takes {needed}");
    let status = extend(&mut region, body.le32(20), &body[24..])?;
    let handle = device.new_handle();
    device.objects.regions.insert(handle, region);
    Ok(Reply { status, body: quads(&[handle]) })
}

pub fn add_pages(device: &mut Device, request: &Request) -> Outcome {
    let region = device.objects.regions.get_mut(&request.body.le64(0)).ok_or("no such region")?;
    let status = extend(region, request.body.le32(8), &request.body[16..])?;
    Ok(Reply { status, body: Vec::new() })
}

pub fn destroy_region(device: &mut Device, request: &Request) -> Outcome {
    let region = device.objects.regions.remove(&request.body.le64(0));
    require!(region.is_some(), "there is no such region, or an object has consumed it");
    done()
}

pub fn create_pd(device: &mut Device, request: &Request) -> Outcome {
    let (flags, reuse, handle) = (request.body.le32(0), device.reuse_ids(), device.new_handle());
    let objects = &mut device.objects;
    require!(flags < 8, "unknown flags {flags:#x}");
    allow(objects.pds.len() < device.bus.settings.max_pd as usize, "max_pd")?;
    let short = bit(flags, SHORT_NUMBER);
    let id =
        available(if short { &mut objects.short_pd_ids } else { &mut objects.pd_ids }.take(reuse))?;
    objects.pds.insert(handle, Pd { id, flags, users: 0 });
    reply(quads(&[handle, id.into()]))
}

pub fn destroy_pd(device: &mut Device, request: &Request) -> Outcome {
    let (handle, objects) = (request.body.le64(0), &mut device.objects);
    let Pd { id, users, .. } = *objects.pds.get(&handle).ok_or("there is no such PD")?;
    unused(users == 0, "an MR or QP is in the PD")?;
    objects.pds.remove(&handle);
    objects.pd_ids.free(id);
    objects.short_pd_ids.free(id);
    done()
}

/// The layout of a CREATE_MR request depends on its type.
pub fn mr_layout(body: &[u8]) -> Option<&'static str> {
    Some(match body.get(8..12)?.le32(0) {
        PHYSICAL | WINDOW_1 | WINDOW_2 => "h8 v4 z36",
        VIRTUAL => "h8 v4 z4 h8 h8 v4 z12",
        FAST => "h8 v4 z8 v4 z24",
        ZERO_BASED => "h8 v4 z4 h8 v4 z20",
        DEVICE => "h8 v4 z4 h8 v8 v4 z4 v8",
        _ => return None,
    })
}

fn rights(word: u32) -> Result<u32, Failure> {
    require!(word < 1 << 6 && word & LOCAL_READ != 0, "access flags {word:#x}");
    Ok(word)
}

pub fn create_mr(device: &mut Device, request: &Request) -> Outcome {
    let body = request.body;
    let (pd, kind, source) = (body.le64(0), body.le32(8), body.le64(16));
    let Pd { id, flags, .. } = *device.objects.pds.get(&pd).ok_or("there is no such PD")?;
    allow(device.objects.mrs.len() < device.bus.settings.max_mr as usize, "max_mr")?;
    let (rights, backing) = match kind {
        PHYSICAL => {
            require!(bit(flags, ALLOWS_PHYSICAL), "the PD does not allow a DMA MR");
            (LOCAL_READ | LOCAL_WRITE, Backing::Physical)
        }
        VIRTUAL => {
            let (start, rights, region) =
                (body.le64(24), rights(body.le32(32))?, device.region(source)?);
            require!(
                start % (1 << region.page_shift) == region.offset,
                "address {start:#x} and the region start at different offsets in a page"
            );
            (rights, Backing::Pages { start, region: device.consume(source) })
        }
        ZERO_BASED => {
            let rights = rights(body.le32(24))?;
            device.region(source)?;
            (rights, Backing::Pages { start: 0, region: device.consume(source) })
        }
        FAST => {
            require!(bit(flags, ALLOWS_FAST), "the PD does not allow a fast MR");
            require!(device.objects.features & feature::EXTENDED_WQE != 0, "feature 9 is off");
            require!(body.le32(20) <= MOST_FAST_PAGES, "{} pages", body.le32(20));
            (0, Backing::Nothing)
        }
        DEVICE => {
            let (offset, length) = (body.le64(24), body.le64(40));
            let memory = device.bus.keys.device_memory.get(&source).ok_or("no such memory")?;
            allow(offset.saturating_add(length) <= memory.len() as u64, "outside the memory")?;
            (rights(body.le32(32))?, Backing::Device { handle: source, offset, length })
        }
        WINDOW_1 | WINDOW_2 => (0, Backing::Nothing),
        _ => return Err(format!("there is no type {kind}").into()),
    };
    let (reuse, handle) = (device.reuse_ids(), device.new_handle());
    let key = available(device.bus.keys.add(id, rights, backing, reuse))?;
    let rkey_bit = device.bus.settings.separate_rkeys * keys::RKEY_BIT;
    device.bus.keys.entries.entry(keys::index(key)).and_modify(|mr| {
        (mr.fast_pages, mr.rkey_bit) = ((kind == FAST).then(|| body.le32(20)), rkey_bit);
    });
    device.objects.mrs.insert(handle, Mr { key, pd, window: kind >= WINDOW_1 });
    device.objects.pds.entry(pd).and_modify(|pd| pd.users += 1);
    reply([quads(&[handle]), words(&[key, key | rkey_bit])].concat())
}

pub fn destroy_mr(device: &mut Device, request: &Request) -> Outcome {
    let mr = device.objects.mrs.remove(&request.body.le64(0)).ok_or("there is no such MR")?;
    device.bus.keys.remove(mr.key);
    device.objects.pds.entry(mr.pd).and_modify(|pd| pd.users -= 1);
    done()
}

pub fn allocate_dm(device: &mut Device, request: &Request) -> Outcome {
    let (length, handle) = (request.body.le64(0), device.new_handle());
    let memory = &mut device.bus.keys.device_memory;
    let used = memory.values().map(|bytes| bytes.len() as u64).sum();
    let free = u64::from(device.bus.settings.device_memory).saturating_sub(used);
    allow((1..=free).contains(&length), "device_memory")?;
    memory.insert(handle, vec![0; length as usize]);
    reply(quads(&[handle]))
}

pub fn destroy_dm(device: &mut Device, request: &Request) -> Outcome {
    let (wanted, keys) = (request.body.le64(0), &mut device.bus.keys);
    let uses = |backing: &_| matches!(backing, Backing::Device { handle, .. } if *handle == wanted);
    unused(!keys.entries.values().any(|mr| uses(&mr.backing)), "an MR uses the memory")?;
    require!(keys.device_memory.remove(&wanted).is_some(), "there is no such memory");
    done()
}
