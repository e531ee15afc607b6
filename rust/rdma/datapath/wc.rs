// SPDX-License-Identifier: GPL-2.0

//! Work completions.

use crate::{bindings, c_enum};
use core::{
    marker::PhantomData,
    mem::{self, ManuallyDrop},
};

c_enum! {
    /// Why a work request failed.
    pub enum Status {
        LocalLength = IB_WC_LOC_LEN_ERR,
        LocalQpOperation = IB_WC_LOC_QP_OP_ERR,
        LocalProtection = IB_WC_LOC_PROT_ERR,
        Flushed = IB_WC_WR_FLUSH_ERR,
        LocalAccess = IB_WC_LOC_ACCESS_ERR,
        RemoteInvalidRequest = IB_WC_REM_INV_REQ_ERR,
        RemoteAccess = IB_WC_REM_ACCESS_ERR,
        RemoteOperation = IB_WC_REM_OP_ERR,
        RetryExceeded = IB_WC_RETRY_EXC_ERR,
        RnrRetryExceeded = IB_WC_RNR_RETRY_EXC_ERR,
        Fatal = IB_WC_FATAL_ERR,
        General = IB_WC_GENERAL_ERR,
    }
}

c_enum! {
    /// What a work request did.
    pub enum Opcode {
        Send = IB_WC_SEND,
        Write = IB_WC_RDMA_WRITE,
        Read = IB_WC_RDMA_READ,
        LocalInvalidate = IB_WC_LOCAL_INV,
        Register = IB_WC_REG_MR,
        Receive = IB_WC_RECV,
        ReceiveWrite = IB_WC_RECV_RDMA_WITH_IMM,
    }
}

/// Names a queue pair in its completions, until the drop of its data returns.
#[derive(Clone, Copy)]
pub struct QpToken(pub(crate) *mut bindings::ib_qp);

// SAFETY: The pointer is only ever copied.
unsafe impl Send for QpToken {}

// SAFETY: The pointer is only ever copied.
unsafe impl Sync for QpToken {}

/// A completion that was just added, and can take more details.
pub struct Completion<'a>(&'a mut bindings::ib_wc);

impl Completion<'_> {
    /// The request failed.
    #[inline]
    pub fn fail(&mut self, status: Status, vendor_error: u32) {
        (self.0.status, self.0.vendor_err) = (status as u32, vendor_error);
    }

    /// The message had immediate data, given here in host order.
    #[inline]
    pub fn immediate(&mut self, data: u32) {
        self.0.ex.imm_data = ManuallyDrop::new(data.to_be());
        self.0.wc_flags |= bindings::IB_WC_WITH_IMM as i32;
    }

    /// The message invalidated `key`.
    #[inline]
    pub fn invalidated(&mut self, key: u32) {
        self.0.ex.invalidate_rkey = ManuallyDrop::new(key);
        self.0.wc_flags |= bindings::IB_WC_WITH_INVALIDATE as i32;
    }

    /// The message is a datagram from `source`, and its buffer starts with the network header.
    #[inline]
    pub fn datagram(&mut self, source: u32) {
        self.0.src_qp = source;
        self.0.wc_flags |= bindings::IB_WC_GRH as i32;
    }
}

/// The consumer's array, as a poll fills it.
///
/// # Invariants
///
/// The `room` entries from `next` on are writable for `'a`.
pub struct Completions<'a> {
    next: *mut bindings::ib_wc,
    room: u32,
    _array: PhantomData<&'a mut [bindings::ib_wc]>,
}

impl Completions<'_> {
    /// # Safety
    ///
    /// The `room` entries from `first` on must be writable for as long as the result lives.
    #[inline]
    pub(crate) unsafe fn new(first: *mut bindings::ib_wc, room: u32) -> Self {
        // INVARIANT: By the caller's promise.
        Self {
            next: first,
            room,
            _array: PhantomData,
        }
    }

    /// How many more fit.
    #[inline]
    pub fn room(&self) -> u32 {
        self.room
    }

    /// Adds a successful completion, if there is room.
    ///
    /// The consumer takes `qp` and `wr_id` for pointers. They must be those of a request that was
    /// posted to a queue pair that still exists, and that has had no completion. Nothing checks
    /// this: see [what is left to the provider](crate#what-is-left-to-the-provider).
    #[inline(always)]
    pub fn push(
        &mut self,
        qp: QpToken,
        wr_id: u64,
        opcode: Opcode,
        length: u32,
    ) -> Option<Completion<'_>> {
        self.room = self.room.checked_sub(1)?;
        // SAFETY: There was room, so the entry is writable by the type invariant. Zeroes are a
        // valid `ib_wc`.
        let wc = unsafe {
            self.next.write(mem::zeroed());
            &mut *self.next
        };
        // INVARIANT: One entry fewer, from the next one on.
        self.next = self.next.wrapping_add(1);
        wc.__bindgen_anon_1.wr_id = ManuallyDrop::new(wr_id);
        (wc.qp, wc.opcode, wc.byte_len) = (qp.0, opcode as u32, length);
        Some(Completion(wc))
    }
}
