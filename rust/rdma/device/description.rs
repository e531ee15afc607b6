// SPDX-License-Identifier: GPL-2.0

//! The texts that describe a device in sysfs: `node_desc` and `fw_ver`.

use crate::bindings;
use compat::code::EOPNOTSUPP;
use kernel::prelude::*;

const NODE_DESC_SIZE: usize = bindings::IB_DEVICE_NODE_DESC_MAX as usize;

/// No provider has a firmware version to report.
const FIRMWARE_VERSION: &[u8] = b"unknown\0";

static_assert!(FIRMWARE_VERSION.len() <= bindings::IB_FW_VERSION_NAME_MAX as usize);

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.modify_device = Some(modify_device);
    ops.get_dev_fw_str = Some(get_dev_fw_str);
}

/// Makes the first line of `text` the device's `node_desc`.
///
/// # Safety
///
/// `device` must be valid.
pub(super) unsafe fn set(device: *mut bindings::ib_device, text: &[u8]) {
    let mut description = [0; NODE_DESC_SIZE];
    let line = text.iter().take_while(|byte| !b"\r\n".contains(byte));
    description
        .iter_mut()
        .zip(line)
        .for_each(|(to, &from)| *to = from);
    // SAFETY: `device` is valid. ib_core has no lock for the field, so the write is volatile. Its
    // readers need no terminator.
    unsafe { (&raw mut (*device).node_desc).write_volatile(description) };
}

/// # Safety
///
/// Only ib_core may call this, as `modify_device`.
unsafe extern "C" fn modify_device(
    device: *mut bindings::ib_device,
    mask: c_int,
    request: *mut bindings::ib_device_modify,
) -> c_int {
    if mask != bindings::IB_DEVICE_MODIFY_NODE_DESC as c_int {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: ib_core passes a live device and an initialised request.
    unsafe { set(device, &(*request).node_desc) };
    0
}

/// # Safety
///
/// `out` must have room for `IB_FW_VERSION_NAME_MAX` bytes.
unsafe extern "C" fn get_dev_fw_str(_: *mut bindings::ib_device, out: *mut c_char) {
    // SAFETY: `out` has room for the text, by the assertion above.
    unsafe { out.copy_from_nonoverlapping(FIRMWARE_VERSION.as_ptr(), FIRMWARE_VERSION.len()) };
}
