// SPDX-License-Identifier: GPL-2.0
//! The memory-management queue: fast registration and invalidation.

use std::collections::VecDeque;

use super::{Qp, Side, cqe, vendor};
use crate::bus::Bus;
use crate::bytes::{Fields, bits, is_zero};
use crate::keys::{Backing, Entry, Keys, LOCAL_READ, index};
use crate::memory::Region;
use crate::report::require;
use crate::roce::Seq;
use crate::settings::feature;
use crate::wq::Wqe;

const REGISTER: u32 = 10;
const INVALIDATE: u32 = 12;
const DESCRIPTOR: usize = 64;

#[derive(Default)]
pub struct Management {
    queue: VecDeque<Wqe>,
    fetched: u32,
    done: u32,
    /// Whether the WQE that follows the queued ones is malformed.
    broken: bool,
    /// The SSN, PSN and FSN that the next SQ WQE must carry, for each MMQ WQE whose next SQ WQE has
    /// not been read yet.
    unfenced: VecDeque<(Seq, Seq, Seq)>,
}

impl Management {
    pub fn next_to_run(&self) -> Seq {
        Seq::new(self.done).plus(1)
    }

    /// The FSN that an SQ entry must carry, if it is the first after an MMQ entry.
    pub fn fence_for(&mut self, ssn: Seq, psn: Seq) -> Result<Option<Seq>, String> {
        let mut fence = None;
        while let Some(&(_, announced, fsn)) = self.unfenced.front().filter(|next| next.0 == ssn) {
            require!(announced == psn, "the MMQ entry before PSN {psn} said {announced} is next");
            fence = Some(fsn);
            self.unfenced.pop_front();
        }
        Ok(fence)
    }
}

/// Why an entry was not carried out.
enum Error {
    Vendor(u32),
    Malformed(String),
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self::Malformed(text)
    }
}

fn fast_mr(keys: &mut Keys, pd: u32, key: u32) -> Result<&mut Entry, u32> {
    match keys.entries.get_mut(&index(key)) {
        None => Err(vendor::KEY_INDEX),
        Some(entry) if entry.pd != pd => Err(vendor::KEY_PD),
        Some(entry) if entry.fast_pages.is_none() => Err(vendor::KEY_RIGHTS),
        Some(entry) => Ok(entry),
    }
}

pub fn invalidate(bus: &mut Bus, pd: u32, key: u32) -> Result<(), u32> {
    let entry = fast_mr(&mut bus.keys, pd, key)?;
    if entry.tag != key as u8 {
        return Err(vendor::KEY_TAG);
    }
    if matches!(entry.backing, Backing::Nothing) && bus.settings.strict_invalidate == 1 {
        return Err(vendor::KEY_STATE);
    }
    entry.backing = Backing::Nothing;
    Ok(())
}

fn register(bus: &mut Bus, pd: u32, wqe: &Wqe) -> Result<(), Error> {
    const ALWAYS: u32 = 0xc0 | LOCAL_READ;
    const VIRTUAL: u32 = 2;
    let (key, size) = (wqe.oob[2], wqe.list[0].length as usize);
    require!(size % 64 == 0 && (64..=4096).contains(&size), "a page list of {size} bytes");
    let payload = bus.gather(pd, LOCAL_READ, &wqe.list, 0, size);
    let payload = payload.map_err(|denied| Error::Vendor(denied.code(vendor::GATHER)))?;
    let (pages, descriptor) = payload.split_at(size - DESCRIPTOR);
    let (word, start, length) = (descriptor.le32(4), descriptor.le64(16), descriptor.le64(24));
    let (page_shift, rights) = (12 + bits(word, 8, 5), bits(word, 16, 8));
    let reserved = [&descriptor[..4], &descriptor[8..16], &descriptor[32..]];
    require!(reserved.into_iter().all(is_zero), "the descriptor has reserved bytes set");
    require!(
        word & 0xfc00_e0ff == 0 && bits(word, 24, 2) == VIRTUAL && rights & ALWAYS == ALWAYS,
        "word 1 of the descriptor is {word:#x}"
    );
    require!(matches!(page_shift, 12..=22 | 30 | 31), "pages of 2^{page_shift} bytes");
    let offset = start % (1 << page_shift);
    let mut region = Region { pages: Vec::new(), page_shift, offset, length };
    let needed = region.pages_needed();
    let is_corrupt = bus.settings.corrupt_fast_mr == 1;
    let entry = fast_mr(&mut bus.keys, pd, key).map_err(Error::Vendor)?;
    match entry.backing {
        _ if needed > entry.fast_pages.unwrap_or(0).into() => Err(vendor::TOO_MANY_PAGES),
        _ if needed * 8 > pages.len() as u64 => Err(vendor::TOO_FEW_PAGES),
        Backing::Nothing => Ok(()),
        _ => Err(vendor::KEY_STATE),
    }
    .map_err(Error::Vendor)?;
    for page in pages.chunks(8).take(needed as usize).map(|page| page.le64(0)) {
        require!(page % (1 << page_shift) == 1, "page {page:#x} is not aligned and marked valid");
        region.pages.push(page - 1);
    }
    if is_corrupt {
        region.pages.reverse();
    }
    (entry.tag, entry.rights, entry.backing) =
        (key as u8, rights, Backing::Pages { start, region });
    Ok(())
}

impl Qp {
    pub(super) fn fetch_management(&mut self, bus: &mut Bus) {
        while let Some(mmq) = self.mmq.as_mut().filter(|_| !self.management.broken) {
            let fetched = mmq.fetch(&bus.memory);
            match fetched.and_then(|wqe| wqe.map(|wqe| self.accept_management(wqe)).transpose()) {
                Ok(None) => return,
                Ok(Some(())) => {}
                Err(text) => {
                    self.violation(bus, "MMQ", &text);
                    self.management.broken = true;
                }
            }
        }
    }

    fn accept_management(&mut self, wqe: Wqe) -> Result<(), String> {
        let management = &mut self.management;
        let fsn = Seq::new(management.fetched).plus(1);
        let registers = wqe.kind() == REGISTER;
        let in_list = registers && self.setup.features & feature::PAGE_LIST_IN_OOB != 0;
        require!(registers || wqe.kind() == INVALIDATE, "there is no type {}", wqe.kind());
        require!(
            wqe.extended() && wqe.oob_size == 32 && wqe.size == 64,
            "not an extended WQE of 64 bytes"
        );
        wqe.check_reserved([0xff_ffff, u32::MAX, 0, 0, 0, 0, 0xff_ffff])?;
        require!(registers || wqe.has_empty_list(), "an invalidation with a list");
        require!(wqe.oob_in_list() == in_list, "OOB in SGL is for REG_MR with feature 8, always");
        require!(wqe.fence() == wqe.extended_fence(), "only one of the two fences is set");
        require!(
            wqe.data_unit() == 0 && !(wqe.check_sn() || wqe.check_rsn() || wqe.oob_fence()),
            "a field that only the SQ uses is set"
        );
        // An MMQ WQE has its FSN in the PSN field, and the next PSN in the FSN field.
        require!(wqe.psn() == fsn, "FSN {} where {fsn} is next", wqe.psn());
        let earliest =
            management.unfenced.back().map_or(self.requester.expected.ssn, |last| last.0);
        require!(
            wqe.ssn().since(earliest) >= 0,
            "SSN {} has been passed: {earliest} is next",
            wqe.ssn()
        );
        management.unfenced.push_back((wqe.ssn(), wqe.fsn(), fsn.plus(1)));
        management.fetched = fsn.get();
        management.queue.push_back(wqe);
        Ok(())
    }

    /// An MMQ WQE without a fence runs ahead of earlier SQ WQEs, as a separate queue allows.
    pub(super) fn run_management(&mut self, bus: &mut Bus) {
        while let Some(wqe) = self.management.queue.front() {
            if wqe.fence() && wqe.ssn().since(self.requester.oldest_ssn()) > 0 {
                return;
            }
            let result = match wqe.kind() {
                REGISTER => register(bus, self.setup.pd, wqe),
                _ => invalidate(bus, self.setup.pd, wqe.oob[2]).map_err(Error::Vendor),
            };
            match result {
                Ok(()) => {}
                Err(Error::Vendor(code)) => return self.fail(bus, Side::Management, code),
                Err(Error::Malformed(text)) => {
                    self.violation(bus, "MMQ", &text);
                    return self.fail(bus, Side::Management, vendor::MALFORMED_SEND);
                }
            }
            let mmq = self.mmq.as_mut().expect("the entry came from it");
            mmq.released = wqe.end();
            if wqe.signalled() || bus.settings.unsignalled_mmq_cqes == 1 {
                let words = [cqe::MANAGEMENT, wqe.fsn().get(), wqe.psn().get()];
                bus.post_cqe(self.setup.send_cq, mmq.id, true, &words);
            }
            self.management.done = wqe.psn().get();
            self.management.queue.pop_front();
        }
        if self.management.broken {
            self.fail(bus, Side::Management, vendor::MALFORMED_SEND);
        }
    }
}
