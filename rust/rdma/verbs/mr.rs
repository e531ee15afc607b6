// SPDX-License-Identifier: GPL-2.0

//! Memory regions, memory windows and device memory.

use crate::{
    bindings, c_enum,
    device::{Attributes, Config, Device, Provider},
    object::{errno, no_udata, pointer, Object},
    uverbs::udata,
    verbs::pd,
};
use core::ops::BitOr;
use kernel::{
    error::from_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// The access flags of the verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// The device may write for the local side.
    pub const LOCAL_WRITE: Self = Self(bindings::IB_ACCESS_LOCAL_WRITE);
    /// The peer may write.
    pub const REMOTE_WRITE: Self = Self(bindings::IB_ACCESS_REMOTE_WRITE);
    /// The peer may read.
    pub const REMOTE_READ: Self = Self(bindings::IB_ACCESS_REMOTE_READ);
    /// The peer may use atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(bindings::IB_ACCESS_REMOTE_ATOMIC);
    /// Windows may be bound to the region.
    pub const MW_BIND: Self = Self(bindings::IB_ACCESS_MW_BIND);
    /// The region's addresses start at zero.
    pub const ZERO_BASED: Self = Self(bindings::IB_ZERO_BASED);
    /// The hints that a provider may ignore.
    pub const OPTIONAL: Self = Self(bindings::IB_ACCESS_OPTIONAL);

    /// Whether all of `flags` are set.
    #[inline]
    pub fn contains(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a new memory region covers.
pub enum Source<'a, P: Provider> {
    /// All bus addresses, for the kernel.
    Dma,
    /// Memory of the calling program.
    User {
        /// Where it is in the program.
        address: u64,
        /// Its length.
        length: u64,
        /// Its address under the keys.
        iova: u64,
    },
    /// Part of a dma-buf of the calling program.
    Dmabuf {
        /// The dma-buf.
        fd: i32,
        /// Where the part starts.
        offset: u64,
        /// Its length.
        length: u64,
        /// Its address under the keys.
        iova: u64,
    },
    /// Part of an allocation of device memory, from address zero on.
    Device {
        /// The allocation.
        dm: &'a P::Dm,
        /// Where the part starts.
        offset: u64,
        /// Its length.
        length: u64,
    },
    /// Nothing until a work request of the kernel registers at most this many pages.
    Fast(u32),
}

/// The keys of a memory region.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// For local work requests.
    pub local: u32,
    /// For the peer's.
    pub remote: u32,
}

/// The provider's data for a memory region.
pub trait Operations<P: Provider>: Send + Sync + Sized {
    /// Registers `source` in `pd`.
    fn new(device: &Device<P>, pd: &P::Pd, source: Source<'_, P>, access: Access) -> Result<Self>;

    /// The keys that the region starts with.
    fn keys(&self) -> Keys;

    /// Stores the address of page `index` of the next fast registration. It must not sleep.
    fn set_page(&self, index: u32, address: u64) -> Result;

    /// Ends all access through the region, or says that it could not.
    ///
    /// This precedes the drop when a program waits for the answer, and an error leaves the region
    /// with the program. In all other cases the drop comes alone: the kernel's consumers free what
    /// the region covered whatever the answer, and the core warns about an error.
    fn revoke(&mut self) -> Result;
}

c_enum! {
    /// How a memory window is bound.
    pub enum WindowType { One = IB_MW_TYPE_1, Two = IB_MW_TYPE_2 }
}

/// The provider's data for a memory window.
pub trait WindowOperations<P: Provider>: Send + Sync + Sized {
    /// Allocates a window in `pd`, and returns it with its remote key.
    fn new(provider: &P, pd: &P::Pd, kind: WindowType) -> Result<(Self, u32)>;
}

/// The provider's data for an allocation of device memory.
pub trait DeviceMemoryOperations<P: Provider>: Send + Sync + Sized {
    /// Allocates `length` bytes. The alignment and the flags are as the program gave them.
    fn new(provider: &P, length: u64, alignment: u32, flags: u32) -> Result<Self>;
}

pub(crate) struct Region<T> {
    pub(crate) data: T,
    /// How many pages the latest `map_mr_sg` stored.
    pub(crate) pages: Atomic<u32>,
}

pub(crate) type Mr<P> = Object<bindings::ib_mr, Region<<P as Provider>::Mr>>;
type Mw<P> = Object<bindings::ib_mw, <P as Provider>::Mw>;
type Dm<P> = Object<bindings::ib_dm, <P as Provider>::Dm>;

pub(crate) fn install<P: Provider>(
    ops: &mut bindings::ib_device_ops,
    attributes: &Attributes,
    config: &Config<'_>,
) {
    ops.get_dma_mr = Some(get_dma_mr::<P>);
    ops.reg_user_mr = Some(reg_user_mr::<P>);
    ops.reg_user_mr_dmabuf = Some(reg_user_mr_dmabuf::<P>);
    ops.dereg_mr = Some(dereg_mr::<P>);
    ops.size_ib_mw = Mw::<P>::SIZE;
    ops.alloc_mw = Some(alloc_mw::<P>);
    ops.dealloc_mw = Some(dealloc_mw::<P>);
    if attributes.max_fast_reg_page_list_len != 0 {
        ops.alloc_mr = Some(alloc_mr::<P>);
        ops.map_mr_sg = Some(map_mr_sg::<P>);
    }
    if config.device_memory {
        ops.alloc_dm = Some(alloc_dm::<P>);
        ops.dealloc_dm = Some(dealloc_dm::<P>);
        ops.reg_dm_mr = Some(reg_dm_mr::<P>);
    }
}

/// # Safety
///
/// `pd` must be a live domain on a device of `P`.
unsafe fn register<P: Provider>(
    pd: *mut bindings::ib_pd,
    source: Source<'_, P>,
    access: c_int,
) -> Result<*mut bindings::ib_mr> {
    // SAFETY: By the caller's promise.
    let (device, pd) = unsafe { pd::from_raw::<P>(pd) };
    let raw = Mr::<P>::allocate(|| {
        Ok(Region {
            data: P::Mr::new(device, pd, source, Access(access as u32))?,
            pages: Atomic::new(0),
        })
    })?;
    // SAFETY: The object was just made, and nothing else knows of it.
    unsafe {
        let keys = Mr::<P>::data(raw).data.keys();
        ((*raw).lkey, (*raw).rkey) = (keys.local, keys.remote);
    }
    Ok(raw)
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn get_dma_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain.
    pointer(unsafe { register::<P>(pd, Source::Dma, access) })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn reg_user_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    address: u64,
    length: u64,
    iova: u64,
    access: c_int,
    dmah: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    if !dmah.is_null() {
        return EOPNOTSUPP.to_ptr();
    }
    let source = Source::User {
        address,
        length,
        iova,
    };
    // SAFETY: The core passes a live domain, and null or valid udata.
    pointer(unsafe { no_udata(udata).and_then(|()| register::<P>(pd, source, access)) })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn reg_user_mr_dmabuf<P: Provider>(
    pd: *mut bindings::ib_pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: c_int,
    dmah: *mut bindings::ib_dmah,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    if !dmah.is_null() {
        return EOPNOTSUPP.to_ptr();
    }
    let source = Source::Dmabuf {
        fd,
        offset,
        length,
        iova,
    };
    // SAFETY: The core passes a live domain.
    pointer(unsafe { register::<P>(pd, source, access) })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn reg_dm_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    dm: *mut bindings::ib_dm,
    attr: *mut bindings::ib_dm_mr_attr,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes valid attributes and a live allocation on the same device.
    let (dm, attr) = unsafe { (Dm::<P>::data(dm), &*attr) };
    let source = Source::Device {
        dm,
        offset: attr.offset,
        length: attr.length,
    };
    // SAFETY: It passes a live domain.
    pointer(unsafe { register::<P>(pd, source, attr.access_flags as c_int) })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::ib_mr_type::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The core passes a live domain.
    pointer(unsafe { register::<P>(pd, Source::Fast(pages), 0) })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn map_mr_sg<P: Provider>(
    raw: *mut bindings::ib_mr,
    list: *mut bindings::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: The core passes a live region and a valid list. `set_page` gets the same region.
    unsafe {
        Mr::<P>::data(raw).pages.store(0, Relaxed);
        bindings::ib_sg_to_pages(raw, list, entries, offset, Some(set_page::<P>))
    }
}

/// # Safety
///
/// `raw` must be a live region on a device of `P`.
unsafe extern "C" fn set_page<P: Provider>(raw: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: By the caller's promise.
    let region = unsafe { Mr::<P>::data(raw) };
    let index = region.pages.load(Relaxed);
    let stored = region.data.set_page(index, address);
    errno(stored.map(|()| region.pages.store(index.wrapping_add(1), Relaxed)))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn dereg_mr<P: Provider>(
    raw: *mut bindings::ib_mr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes null or valid udata, and a region that nothing else uses during
    // the call, or after its success.
    from_result(|| unsafe {
        no_udata(udata)?;
        // The core warns if it cannot undo a registration whose response it could not write.
        if udata::is_from_live_program(udata) && bindings::rdma_helper_program_has(raw) {
            (*Mr::<P>::slot(raw)).data.revoke()?;
        }
        Mr::<P>::free(raw);
        Ok(0)
    })
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_mw<P: Provider>(
    raw: *mut bindings::ib_mw,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a new window in a live domain, and null or valid udata.
    let ((device, pd), kind) = unsafe {
        (
            pd::from_raw::<P>((*raw).pd),
            no_udata(udata).map(|()| (*raw).type_),
        )
    };
    let window = kind.and_then(|kind| P::Mw::new(device, pd, kind.try_into()?));
    // SAFETY: It allocated `size_ib_mw` bytes, and calls `dealloc_mw` before it frees them.
    errno(window.map(|(data, key)| unsafe {
        (*raw).rkey = key;
        Mw::<P>::init(raw, data);
    }))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn dealloc_mw<P: Provider>(raw: *mut bindings::ib_mw) -> c_int {
    // SAFETY: The core is done with the window.
    unsafe { Mw::<P>::destroy(raw) };
    0
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn alloc_dm<P: Provider>(
    device: *mut bindings::ib_device,
    _: *mut bindings::ib_ucontext,
    attr: *mut bindings::ib_dm_alloc_attr,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_dm {
    // SAFETY: The core passes our device and valid attributes.
    let (device, attr) = unsafe { (Device::<P>::from_raw(device), &*attr) };
    pointer(Dm::<P>::allocate(|| {
        P::Dm::new(device, attr.length, attr.alignment, attr.flags)
    }))
}

/// # Safety
///
/// Only the core may call it, as the operation of that name on a device of `P`.
unsafe extern "C" fn dealloc_dm<P: Provider>(
    raw: *mut bindings::ib_dm,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: `alloc_dm` made the allocation, and the core is done with it.
    unsafe { Dm::<P>::free(raw) };
    0
}
