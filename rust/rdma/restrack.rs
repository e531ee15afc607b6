// SPDX-License-Identifier: GPL-2.0

//! The provider's own lines in `rdma res show -dd`.

use crate::{bindings, object::errno};
use kernel::{error::to_result, prelude::*};

/// Takes named numbers about one object.
///
/// # Invariants
///
/// It has the use of a netlink message, in which a table of driver attributes is open.
pub struct DriverAttrs(*mut bindings::sk_buff);

impl DriverAttrs {
    /// Adds one.
    pub fn put(&mut self, name: &CStr, value: u32) -> Result {
        // SAFETY: The message is ours by the type invariant, and the name is a C string.
        to_result(unsafe { bindings::rdma_nl_put_driver_u32(self.0, name.as_char_ptr(), value) })
    }

    /// Adds what `describe` puts to `message`.
    ///
    /// # Safety
    ///
    /// `message` must be a netlink message that the caller may add to.
    pub(crate) unsafe fn fill(
        message: *mut bindings::sk_buff,
        describe: impl FnOnce(&mut Self) -> Result,
    ) -> c_int {
        // SAFETY: By the caller's promise.
        let table = unsafe { bindings::rdma_helper_detail_start(message) };
        if table.is_null() {
            return EMSGSIZE.to_errno();
        }
        // INVARIANT: The table was just opened.
        let result = describe(&mut Self(message));
        // SAFETY: `table` is the open table of `message`. The core discards it after an error.
        unsafe { bindings::rdma_helper_detail_end(message, table) };
        errno(result)
    }
}
