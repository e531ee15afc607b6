// SPDX-License-Identifier: GPL-2.0

//! mana.ko's table from CQ ids to handlers.
//!
//! mana.ko reads the table in hard interrupt context under RCU alone, and warns about an event
//! for an empty slot. Ethernet and both of this driver's devices share it, and firmware reuses
//! ids.
//!
//! So an entry stays in its slot, vacant, after its CQ is gone. A late event finds it and is
//! dropped, and removal waits only for the entry's own lock, never for a grace period. The next
//! owner of the id takes the entry over or replaces it.

use crate::{bindings, vector::VectorCallback, Gdma};
use core::ptr::{self, NonNull};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        rcu, static_lock_class, Arc, LockClassKey, Mutex, SpinLockIrq,
    },
    types::Opaque,
};
use mana_hw::id::CqId;

/// Hears of completions.
pub trait CqCallback: Send + Unpin + 'static {
    /// Runs in hard interrupt context.
    fn interrupt(&mut self);
}

/// Its address is the context of every vacant entry, whichever table that belongs to.
static VACANT: u8 = 0;

fn vacant() -> *mut c_void {
    (&raw const VACANT).cast_mut().cast()
}

/// The lock classes of an entry and of a table.
///
/// lockdep wants a class to have one name at one address. Generic code would get a copy of the
/// name in each crate that uses it.
#[inline(never)]
fn lock_classes() -> [(&'static CStr, Pin<&'static LockClassKey>); 2] {
    [
        (c"mana_rdma CQ entry", static_lock_class!()),
        (c"mana_rdma CQ table", static_lock_class!()),
    ]
}

/// The fields that only a CQ has.
///
/// # Safety
///
/// `queue` must be valid.
pub(crate) unsafe fn cq_part(
    queue: *mut bindings::gdma_queue,
) -> *mut bindings::gdma_queue__bindgen_ty_1__bindgen_ty_2 {
    // SAFETY: By the caller's promise.
    unsafe { (&raw mut (*queue).__bindgen_anon_1.cq).cast() }
}

/// The `context` of a CQ.
///
/// # Safety
///
/// `queue` must be valid for `'a`.
pub(crate) unsafe fn context<'a>(queue: *mut bindings::gdma_queue) -> &'a Atomic<*mut c_void> {
    // SAFETY: By the caller's promise. mana.ko does not change the field of a published queue.
    unsafe { Atomic::from_ptr(&raw mut (*cq_part(queue)).context) }
}

/// # Invariants
///
/// `queue` is a CQ whose callback is [`Entry::on_event`].
#[repr(C)]
#[pin_data]
struct Entry<H> {
    #[pin]
    queue: Opaque<bindings::gdma_queue>,
    #[pin]
    handler: SpinLockIrq<Option<H>>,
}

// SAFETY: `queue` holds no pointer to anything that is tied to a thread, and `H` is `Send`.
unsafe impl<H: CqCallback> Send for Entry<H> {}

impl<H: CqCallback> Entry<H> {
    fn new(id: CqId) -> impl PinInit<Self> {
        let [(name, class), _] = lock_classes();
        pin_init!(Self {
            // SAFETY: `queue` is writable, and zeroes are valid for all of it.
            queue <- Opaque::ffi_init(|queue: *mut bindings::gdma_queue| unsafe {
                queue.write_bytes(0, 1);
                ((*queue).type_, (*queue).id) = (bindings::GDMA_CQ, id.0);
                (*cq_part(queue)).callback = Some(Self::on_event);
            }),
            handler <- SpinLockIrq::new(None, name, class),
        })
    }

    fn replace(&self, handler: Option<H>) -> Option<H> {
        let mark = if handler.is_some() {
            ptr::null_mut()
        } else {
            vacant()
        };
        // SAFETY: The queue is part of `self`.
        unsafe { context(self.queue.get()) }.store(mark, Relaxed);
        core::mem::replace(&mut *self.handler.lock(), handler)
    }

    /// # Safety
    ///
    /// `queue` must be that of a `Self`, read from the table under RCU.
    unsafe extern "C" fn on_event(_: *mut c_void, queue: *mut bindings::gdma_queue) {
        // SAFETY: The queue is at offset 0, and an entry is freed only after a grace period.
        let entry = unsafe { &*queue.cast::<Self>() };
        if let Some(handler) = &mut *entry.handler.lock() {
            handler.interrupt();
        }
    }
}

/// A device's entry for each id that it has ever had.
type Entries<H> = KVVec<Option<Pin<KBox<Entry<H>>>>>;

/// One device's share of the table.
///
/// # Invariants
///
/// `_owner` keeps `slots` valid. A slot is null, or points to a queue that stays valid for a grace
/// period after it leaves. `entries` is as long as `slots`.
#[pin_data(PinnedDrop)]
pub struct CqTable<H: CqCallback = VectorCallback> {
    slots: *const [Atomic<*mut bindings::gdma_queue>],
    #[pin]
    entries: Mutex<Entries<H>>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: The slots are atomic, and what keeps them is `Send` and `Sync`.
unsafe impl<H: CqCallback> Send for CqTable<H> {}

// SAFETY: Likewise, and the entries are under a mutex.
unsafe impl<H: CqCallback> Sync for CqTable<H> {}

impl<H: CqCallback> CqTable<H> {
    /// The table of the function that `gdma` is on.
    pub fn new(gdma: &Arc<Gdma>) -> Result<Arc<Self>> {
        let context = gdma.context();
        // SAFETY: By the invariant of `Gdma` the table lasts, with that many slots. Ethernet waits
        // for a grace period after it clears one.
        unsafe {
            Self::from_raw(
                (*context).cq_table,
                (*context).max_num_cqs as usize,
                gdma.clone(),
            )
        }
    }

    /// # Safety
    ///
    /// The `count` slots at `first` and their `owner` must satisfy the type invariant.
    pub(crate) unsafe fn from_raw(
        first: *mut *mut bindings::gdma_queue,
        count: usize,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Arc<Self>> {
        let mut entries = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            entries.push(None, GFP_KERNEL)?;
        }
        let [_, (name, class)] = lock_classes();
        let table = pin_init!(Self {
            slots: ptr::slice_from_raw_parts(first.cast_const().cast(), count),
            entries <- Mutex::new(entries, name, class),
            _owner: owner,
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    fn slots(&self) -> &[Atomic<*mut bindings::gdma_queue>] {
        // SAFETY: By the type invariant.
        unsafe { &*self.slots }
    }

    /// Sends the events of `id` to `handler`, until the result is dropped.
    ///
    /// The error is `ERANGE` for an id beyond the table, and `EEXIST` for one that is in use.
    pub fn install(self: &Arc<Self>, id: CqId, handler: H) -> Result<InstalledCq<H>> {
        let mut entries = self.entries.lock();
        let index = id.0 as usize;
        let (slot, entry) = self
            .slots()
            .get(index)
            .zip(entries.get_mut(index))
            .ok_or(ERANGE)?;
        let entry = match entry {
            Some(entry) if entry.handler.lock().is_some() => return Err(EEXIST),
            Some(entry) => entry,
            None => entry.insert(KBox::pin_init(Entry::new(id), GFP_KERNEL)?),
        };

        let published = {
            let _rcu = rcu::read_lock();
            let present = slot.load(Acquire);
            // SAFETY: By the type invariant the queue lasts until the end of the RCU section.
            (present.is_null() || unsafe { context(present) }.load(Relaxed) == vacant())
                && slot.cmpxchg(present, entry.queue.get(), Full).is_ok()
        };
        if !published {
            return Err(EEXIST);
        }
        entry.replace(Some(handler));
        // INVARIANT: The entry is one of `entries`.
        Ok(InstalledCq {
            entry: NonNull::from(&**entry),
            table: self.clone(),
        })
    }
}

#[pinned_drop]
impl<H: CqCallback> PinnedDrop for CqTable<H> {
    fn drop(self: Pin<&mut Self>) {
        let mut was_used = false;
        for (slot, entry) in self.slots().iter().zip(self.entries.lock().iter()) {
            if let Some(entry) = entry {
                // The slot may be another's by now.
                let _ = slot.cmpxchg(entry.queue.get(), ptr::null_mut(), Full);
                was_used = true;
            }
        }
        if was_used {
            rcu::synchronize_rcu();
        }
    }
}

/// A handler's place in the table. Once it is dropped the handler is not running, and will not.
///
/// # Invariants
///
/// `entry` is one of the entries of `table`, which frees none before it is dropped itself.
pub struct InstalledCq<H: CqCallback> {
    entry: NonNull<Entry<H>>,
    table: Arc<CqTable<H>>,
}

// SAFETY: The table is `Send` and `Sync`, and the entry's handler is only reached under its lock.
unsafe impl<H: CqCallback> Send for InstalledCq<H> {}

impl<H: CqCallback> InstalledCq<H> {
    fn entry(&self) -> &Entry<H> {
        // SAFETY: By the type invariant the entry lasts as long as `self`.
        unsafe { self.entry.as_ref() }
    }

    /// The CQ, as mana.ko knows it.
    pub(crate) fn as_raw(&self) -> *mut bindings::gdma_queue {
        self.entry().queue.get()
    }

    /// Calls `access` with the handler, under the lock that an event takes.
    pub(crate) fn with_handler<T>(&self, access: impl FnOnce(&mut H) -> T) -> Option<T> {
        (*self.entry().handler.lock()).as_mut().map(access)
    }
}

impl<H: CqCallback> Drop for InstalledCq<H> {
    fn drop(&mut self) {
        let _entries = self.table.entries.lock();
        self.entry().replace(None);
    }
}
