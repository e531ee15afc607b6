// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Loading the provider, and the verbs of a device and a context.

use super::{
    check, cq,
    memory::{DoorbellPage, Mapping},
    mr, pointer, qp, sys,
    uverbs::Uverbs,
    Errno, Result,
};
use crate::{context::Context, qp::MAX_SEND_SGES};
use std::{
    ffi::{c_int, c_void, CStr, OsStr},
    fs,
    mem::offset_of,
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
    sync::Arc,
};

/// The major version of the rdma-core whose headers the provider was built with.
const BUILT_FOR: &str = env!("RDMA_CORE_VERSION");

/// How long after `IBV_EVENT_DEVICE_FATAL` the kernel may take to finish a removal.
const REMOVAL_MS: c_int = 1000;

#[used]
#[link_section = ".init_array"]
static LOAD: extern "C" fn() = load;

/// Registers the provider, and then loads rdma-core's. That one gets the devices that this one leaves.
extern "C" fn load() {
    // The provider interface has changed without a change of its own number.
    if rdma_core_version().is_some_and(|version| version == BUILT_FOR) {
        register();
    } else {
        eprintln!(
            "mana_rdma: the provider was built for rdma-core {BUILT_FOR}, so programs get \
             rdma-core's own. Build and install it again."
        );
    }
    // SAFETY: The name is a C string. The library only registers itself.
    unsafe { sys::dlopen(c"libmana.so.1".as_ptr(), sys::RTLD_NOW as c_int) };
}

fn path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// Returns the major version in the name of the loaded library, as in `libibverbs.so.1.14.56.1`.
fn rdma_core_version() -> Option<String> {
    let mut library = sys::Dl_info::default();
    // SAFETY: `library` is writable. After a success it has the name of a loaded file.
    let name = unsafe {
        let is_found = sys::dladdr(sys::verbs_set_ops as *const c_void, &mut library) != 0;
        is_found.then(|| CStr::from_ptr(library.dli_fname))?
    };
    let file = fs::canonicalize(path(name)).ok()?;
    Some(file.file_name()?.to_str()?.split('.').nth(4)?.into())
}

fn register() {
    let driver = sys::verbs_match_ent {
        u: sys::verbs_match_ent__bindgen_ty_1 {
            driver_id: sys::RDMA_DRIVER_MANA.into(),
        },
        kind: sys::VERBS_MATCH_DRIVER_ID as u8,
        ..Default::default()
    };
    let ops = sys::verbs_device_ops {
        name: c"mana_rdma".as_ptr(),
        match_min_abi_version: mana_hw::abi::VERSION,
        match_max_abi_version: mana_hw::abi::VERSION,
        match_table: Box::leak(Box::new([driver, Default::default()])).as_ptr(),
        match_device: Some(match_device),
        alloc_device: Some(alloc_device),
        uninit_device: Some(uninit_device),
        alloc_context: Some(alloc_context),
        ..Default::default()
    };
    // SAFETY: The tables are never freed, and libibverbs never unloads a provider.
    unsafe { sys::provider_register(Box::leak(ops.into())) };
}

/// Takes the RoCE device. The Ethernet device has no GUID, and `manadv_*` needs rdma-core's objects.
unsafe extern "C" fn match_device(device: *mut sys::verbs_sysfs_dev) -> bool {
    // SAFETY: libibverbs passes a valid device, whose path is a C string.
    let (is_mana, directory) = unsafe {
        (
            !(*device).match_.is_null(),
            CStr::from_ptr((*device).ibdev_path.as_ptr()),
        )
    };
    let guid = || fs::read_to_string(path(directory).join("node_guid"));
    is_mana && guid().is_ok_and(|guid| guid.trim() != "0000:0000:0000:0000")
}

extern "C" fn alloc_device(_: *mut sys::verbs_sysfs_dev) -> *mut sys::verbs_device {
    Box::into_raw(Box::default())
}

unsafe extern "C" fn uninit_device(device: *mut sys::verbs_device) {
    // SAFETY: `alloc_device` has made the box, and libibverbs is done with it.
    drop(unsafe { Box::from_raw(device) });
}

/// A context. libibverbs allocates it, and its `ibv_context` is at the end of `raw`.
#[repr(C)]
struct ContextObject {
    raw: sys::verbs_context,
    data: (Arc<Context>, Mapping),
}

fn object(raw: *mut sys::ibv_context) -> *mut ContextObject {
    raw.wrapping_byte_sub(offset_of!(sys::verbs_context, context))
        .cast()
}

/// # Safety
///
/// `raw` must be a context of this provider that is open during `'a`.
pub(super) unsafe fn context<'a>(raw: *mut sys::ibv_context) -> &'a Arc<Context> {
    // SAFETY: `alloc_context` has initialised the data.
    unsafe { &(*object(raw)).data.0 }
}

unsafe extern "C" fn alloc_context(
    device: *mut sys::ibv_device,
    fd: c_int,
    _: *mut c_void,
) -> *mut sys::verbs_context {
    let size = size_of::<ContextObject>();
    // SAFETY: libibverbs passes a valid device and its file. The null is the offset of `raw`. After a
    // failure nothing else has the allocation.
    unsafe {
        let raw = sys::_verbs_init_and_alloc_context(
            device,
            fd,
            size,
            ptr::null_mut(),
            sys::RDMA_DRIVER_MANA,
        );
        let raw = raw.cast::<sys::verbs_context>();
        if raw.is_null() {
            return raw;
        }
        pointer(open(raw).map(|()| raw).inspect_err(|_| {
            sys::verbs_uninit_context(raw);
            sys::free(raw.cast());
        }))
    }
}

/// # Safety
///
/// `raw` must start a new `ContextObject`, whose first field libibverbs has initialised.
unsafe fn open(raw: *mut sys::verbs_context) -> Result {
    let mut ops = sys::verbs_context_ops {
        async_event: Some(async_event),
        free_context: Some(free_context),
        query_device_ex: Some(query_device),
        query_port: Some(query_port),
        ..Default::default()
    };
    cq::install(&mut ops);
    mr::install(&mut ops);
    qp::install(&mut ops);
    let mut device = sys::ibv_device_attr_ex::default();
    // SAFETY: The caller promises a valid context. `free_context` alone drops the mapping and
    // destroys the sentinel, which is created before any other object.
    unsafe {
        let context = &raw mut (*raw).context;
        check(sys::provider_get_context(raw))?;
        sys::verbs_set_ops(raw, &ops);
        check(query_device(
            context,
            ptr::null(),
            &mut device,
            size_of_val(&device),
        ))?;
        let mapping = Mapping::doorbells((*context).cmd_fd)?;
        let sentinel = sys::ibv_create_comp_channel(context);
        if sentinel.is_null() {
            return Err(Errno::last());
        }
        let (uverbs, doorbells) = (Uverbs { context, sentinel }, DoorbellPage::new(&mapping));
        let data = Context::new(uverbs, doorbells, device.orig_attr);
        (&raw mut (*object(context)).data).write((data.into(), mapping));
    }
    Ok(())
}

unsafe extern "C" fn free_context(raw: *mut sys::ibv_context) {
    let object = object(raw);
    // SAFETY: The context is open, and no verb uses it or its objects any more. Nor does its
    // watchdog, once that has stopped.
    unsafe {
        context(raw).watchdog.stop();
        sys::ibv_destroy_comp_channel(context(raw).uverbs.sentinel);
        (&raw mut (*object).data).drop_in_place();
        sys::verbs_uninit_context(object.cast());
        sys::free(object.cast());
    }
}

unsafe extern "C" fn query_device(
    context: *mut sys::ibv_context,
    input: *const sys::ibv_query_device_ex_input,
    attr: *mut sys::ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // The flag promises LOCAL_INV, but the device can invalidate no key that a program can own.
    const HIDDEN: u32 = sys::IBV_DEVICE_MEM_MGT_EXTENSIONS;
    let mut response = sys::ib_uverbs_ex_query_device_resp::default();
    let mut response_size = size_of_val(&response);
    // SAFETY: The verb's arguments are valid. `attr` has `size` bytes, and at least `orig_attr`.
    unsafe {
        let status = sys::ibv_cmd_query_device_any(
            context,
            input,
            attr,
            size,
            &mut response,
            &mut response_size,
        );
        if status == 0 {
            let plain = &mut (*attr).orig_attr;
            plain.device_cap_flags &= !HIDDEN;
            plain.max_sge = plain.max_sge.min(MAX_SEND_SGES as c_int);
            if size >= offset_of!(sys::ibv_device_attr_ex, device_cap_flags_ex) + size_of::<u64>() {
                (*attr).device_cap_flags_ex &= !u64::from(HIDDEN);
            }
        }
        status
    }
}

unsafe extern "C" fn query_port(
    context: *mut sys::ibv_context,
    port: u8,
    attr: *mut sys::ibv_port_attr,
) -> c_int {
    let mut command = sys::ibv_query_port::default();
    // SAFETY: The verb's arguments are valid.
    unsafe {
        sys::ibv_cmd_query_port(
            context,
            port,
            attr,
            &mut command,
            size_of::<sys::ibv_query_port>(),
        )
    }
}

unsafe extern "C" fn async_event(raw: *mut sys::ibv_context, event: *mut sys::ibv_async_event) {
    // SAFETY: The context is open, and libibverbs has filled the event. Those of a QP name it.
    unsafe {
        match (*event).event_type {
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                context(raw).qp_has_failed((*event).element.qp.addr());
            }
            sys::IBV_EVENT_DEVICE_FATAL => context(raw).check_removal(REMOVAL_MS),
            _ => {}
        }
    }
}
