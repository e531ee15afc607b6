// SPDX-License-Identifier: GPL-2.0

//! One of mana.ko's auxiliary devices.

use crate::{
    bindings,
    quarantine::{ModuleState, Quarantine},
    replies::Replies,
};
use kernel::{
    auxiliary,
    device::{Bound, Device},
    devres,
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{AtomicFlag, Relaxed},
        new_mutex, Arc, Completion, Mutex,
    },
};
use mana_hw::{id::DoorbellPage, status::VendorError};
use rdma::net::NetDevice;

/// The end of a [`Gdma`].
#[pin_data]
struct Release {
    #[pin]
    done: Completion,
    /// Unset while probe holds the only reference, which it would otherwise wait for itself.
    is_awaited: AtomicFlag,
}

/// Holds up the end of unbinding until the [`Gdma`] is gone.
struct Unbinding(Arc<Release>);

impl Drop for Unbinding {
    fn drop(&mut self) {
        if self.0.is_awaited.load(Relaxed) {
            self.0.done.wait_for_completion();
        }
    }
}

/// The RDMA or the Ethernet device of a PCI function.
///
/// Unbinding waits until the last reference is dropped.
///
/// # Invariants
///
/// `raw` is the `gdma_dev` of an auxiliary device that is bound to this driver. mana.ko keeps it,
/// its context, its command channel, its CQ table and its netdevs for as long as that lasts.
#[pin_data(PinnedDrop)]
pub struct Gdma {
    raw: *mut bindings::gdma_dev,
    #[pin]
    pub(crate) quarantine: Mutex<Quarantine>,
    /// The doorbell pages that programs have.
    #[pin]
    pub(crate) doorbell_pages: Mutex<RBTree<DoorbellPage, ()>>,
    pub(crate) replies: Arc<Replies>,
    release: Arc<Release>,
}

// SAFETY: mana.ko's functions may be called from any thread.
unsafe impl Send for Gdma {}

// SAFETY: mana.ko does its own locking, and the fields that are read here do not change.
unsafe impl Sync for Gdma {}

/// Returns the `gdma_dev` behind `device`, or `None` if mana.ko did not register the device.
fn gdma_dev_of(device: &auxiliary::Device<Bound>) -> Option<*mut bindings::gdma_dev> {
    // CAST: `auxiliary::Device` is a transparent wrapper of `struct auxiliary_device`.
    let raw = core::ptr::from_ref(device).cast::<kernel::bindings::auxiliary_device>();
    // SAFETY: `raw` comes from a reference, and the field does not change while the device is
    // registered.
    let is_from_rust = unsafe { !(*raw).registration_data_rust.is_null() };
    // C code gets its module's name as the prefix of a device's name. Rust code may choose any.
    if is_from_rust || !device.as_ref().name().to_bytes().starts_with(b"mana.") {
        return None;
    }
    // SAFETY: mana.ko registered the device, as checked above. It embeds each of its auxiliary
    // devices at the start of a `mana_adev`.
    Some(unsafe { (*raw.cast::<bindings::mana_adev>()).mdev })
}

impl Gdma {
    /// Takes up `device` during its probe.
    pub fn new(device: &auxiliary::Device<Bound>) -> Result<Arc<Self>> {
        if !ModuleState::exists() {
            return Err(ENODEV);
        }
        let raw = gdma_dev_of(device).ok_or(ENODEV)?;
        let release = pin_init!(Release {
            done <- Completion::new(),
            is_awaited: AtomicFlag::new(false),
        });
        let release = Arc::pin_init(release, GFP_KERNEL)?;
        let unbinding = Unbinding(release.clone());
        let this = try_pin_init!(Self {
            raw,
            quarantine <- new_mutex!(Quarantine::default()),
            doorbell_pages <- new_mutex!(RBTree::new()),
            release,
            // The last field, so that only a whole `Self` has to release it.
            replies: Replies::acquire(device.parent())?,
        });
        let this = Arc::pin_init(this, GFP_KERNEL)?;
        devres::register(device.as_ref(), unbinding, GFP_KERNEL)?;
        // INVARIANT: The device stays bound until its resources are released.
        this.release.is_awaited.store(true, Relaxed);
        this.release_leftovers();
        Ok(this)
    }

    pub(crate) fn raw(&self) -> *mut bindings::gdma_dev {
        self.raw
    }

    pub(crate) fn context(&self) -> *mut bindings::gdma_context {
        // SAFETY: By the type invariant.
        unsafe { (*self.raw).gdma_context }
    }

    /// The PCI function, which does the DMA.
    pub fn parent(&self) -> &Device<Bound> {
        // SAFETY: By the type invariant. A parent is bound for as long as its auxiliary devices.
        unsafe { Device::<kernel::device::Normal>::from_raw((*self.context()).dev).as_bound() }
    }

    /// Firmware's number for this kind of device.
    pub fn device_type(&self) -> u16 {
        // SAFETY: By the type invariant. Any bits are an id, and the type is their low half.
        unsafe { *(*self.raw).dev_id.__bindgen_anon_1.as_uint32 as u16 }
    }

    /// How many completion vectors the function can have.
    pub fn vectors(&self) -> u32 {
        // SAFETY: By the type invariant.
        unsafe { (*self.context()).max_num_queues }
    }

    /// Whether DMA regions may have pages of 4 MiB, 1 GiB and 2 GiB.
    pub fn has_large_pages(&self) -> bool {
        // SAFETY: By the type invariant.
        let flags = unsafe { (*self.context()).pf_cap_flags1 };
        flags & u64::from(bindings::MANA_HELPER_LARGE_PAGES) != 0
    }

    /// How many Ethernet ports the function has.
    pub fn ports(&self) -> u32 {
        // SAFETY: By the type invariant.
        unsafe { bindings::mana_helper_port_count(self.context()) }
    }

    /// The netdev of `port`, counting from 1.
    pub fn netdev(&self, port: u32) -> Option<&NetDevice> {
        // SAFETY: By the type invariant. The helper checks the index.
        let raw = unsafe { bindings::mana_helper_netdev(self.context(), port.checked_sub(1)?) };
        // SAFETY: The netdev stays registered by the type invariant.
        (!raw.is_null()).then(|| unsafe { NetDevice::from_raw(raw) })
    }

    /// Whether the kernel's rate limit allows one more log line about something that the network
    /// can cause.
    pub fn may_log(&self) -> bool {
        // SAFETY: The function has no preconditions.
        unsafe { bindings::net_ratelimit() != 0 }
    }

    /// Fires the tracepoint for a failed work request.
    pub fn trace_error(&self, qp: u32, error: VendorError) {
        // SAFETY: By the type invariant.
        unsafe { bindings::mana_helper_trace_error((*self.context()).dev, qp, error.0.into()) };
    }
}

#[pinned_drop]
impl PinnedDrop for Gdma {
    fn drop(self: Pin<&mut Self>) {
        // Without memory for the record, the quarantine is leaked and says so.
        let _ = self.leave_quarantine();
        self.replies.release(self.is_going_down());
        self.release.done.complete_all();
    }
}
