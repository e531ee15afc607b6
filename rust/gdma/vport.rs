// SPDX-License-Identifier: GPL-2.0

//! Ethernet ports in the hands of a program.

use crate::{bindings, eq::CompletionEq, Gdma};
use kernel::{error::to_result, prelude::*, sync::Arc};
use mana_hw::{
    command::ethernet::HASH_KEY_SIZE,
    id::{DoorbellPage, VportHandle},
};

/// A port with its event queues, taken from the Ethernet driver.
///
/// # Invariants
///
/// `raw` is a port of `_gdma`. It is configured for us and has its event queues, so mana.ko leaves
/// it alone.
pub struct Vport {
    raw: *mut bindings::mana_port_context,
    _gdma: Arc<Gdma>,
}

// SAFETY: mana.ko's functions may be called from any thread.
unsafe impl Send for Vport {}

// SAFETY: A shared reference only reads fields that do not change while the port is ours.
unsafe impl Sync for Vport {}

impl Vport {
    /// Takes `port`, counting from 1, for one protection domain and doorbell page. Returns it with
    /// its EQs, each of which keeps it taken.
    ///
    /// The error is `EBUSY` while the port's netdev is up, or another domain has it.
    pub fn new(
        gdma: &Arc<Gdma>,
        port: u32,
        pd: u32,
        doorbell: DoorbellPage,
    ) -> Result<(Arc<Self>, impl Iterator<Item = CompletionEq>)> {
        let netdev = gdma.netdev(port).ok_or(EINVAL)?;
        // SAFETY: The netdev is one of mana.ko's. Once the port is configured for us, nothing else
        // has event queues on it.
        let raw = unsafe {
            let raw = bindings::mana_helper_port(netdev.as_raw());
            to_result(bindings::mana_cfg_vport(raw, pd, doorbell.0, true))?;
            to_result(bindings::mana_create_eq(raw))
                .inspect_err(|_| bindings::mana_uncfg_vport(raw))?;
            raw
        };
        // INVARIANT: Both calls succeeded.
        let this = Self {
            raw,
            _gdma: gdma.clone(),
        };
        let this = Arc::new(this, GFP_KERNEL)?;
        let owner = this.clone();
        let eqs = (0..).map_while(move |index| {
            // SAFETY: By the type invariant `owner` keeps the port's EQs, on which mana.ko makes no
            // CQ. Each index comes once.
            unsafe {
                let eq = bindings::mana_helper_vport_eq(owner.raw, index);
                (!eq.is_null()).then(|| CompletionEq::from_raw(eq, owner.clone()))
            }
        });
        Ok((this, eqs))
    }

    /// Its name in commands.
    pub fn handle(&self) -> VportHandle {
        // SAFETY: By the type invariant.
        VportHandle(unsafe { bindings::mana_helper_vport_handle(self.raw) })
    }

    /// Its name in send WQEs.
    pub fn offset(&self) -> u32 {
        // SAFETY: By the type invariant.
        unsafe { bindings::mana_helper_vport_offset(self.raw) }
    }
}

impl Drop for Vport {
    fn drop(&mut self) {
        // SAFETY: Both are ours to undo by the type invariant.
        unsafe {
            bindings::mana_destroy_eq(self.raw);
            bindings::mana_uncfg_vport(self.raw);
        }
    }
}

/// The random hash key that this machine's netdevs share.
pub fn default_hash_key() -> [u8; HASH_KEY_SIZE] {
    let mut key = [0; HASH_KEY_SIZE];
    // SAFETY: The length is that of the buffer.
    unsafe { bindings::netdev_rss_key_fill(key.as_mut_ptr().cast(), key.len()) };
    key
}
