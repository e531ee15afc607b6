// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading a program's work requests.

use super::sys::{self, ibv_recv_wr, ibv_send_wr, ibv_sge};
use mana_hw::{
    key::MemoryKey,
    qp::request::{PostError, Remote, Transfer},
};
use std::{ffi::c_int, ptr, slice};

/// A work request.
///
/// # Invariants
///
/// Its `next`, its SGEs and its inline data are valid for `'a`.
pub(crate) struct Wr<'a, T>(&'a T);

pub(crate) type SendWr<'a> = Wr<'a, ibv_send_wr>;

impl<T> Clone for Wr<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Wr<'_, T> {}

/// The fields that sends and receives both have.
pub(crate) trait Linked {
    fn id(&self) -> u64;
    fn next(&self) -> *mut Self;
    fn sges(&self) -> (*mut ibv_sge, c_int);
}

macro_rules! linked {
    ($($name:ident)*) => {$(
        impl Linked for $name {
            fn id(&self) -> u64 {
                self.wr_id
            }

            fn next(&self) -> *mut Self {
                self.next
            }

            fn sges(&self) -> (*mut ibv_sge, c_int) {
                (self.sg_list, self.num_sge)
            }
        }
    )*};
}

linked!(ibv_send_wr ibv_recv_wr);

impl<'a, T: Linked> Wr<'a, T> {
    pub(crate) fn id(self) -> u64 {
        self.0.id()
    }

    pub(crate) fn only_sge(self) -> Option<&'a [ibv_sge; 1]> {
        let (first, count) = self.0.sges();
        // SAFETY: By the type invariant the SGEs are valid.
        (count == 1).then(|| unsafe { &*first.cast() })
    }

    #[inline]
    pub(crate) fn sges(self) -> Result<&'a [ibv_sge], PostError> {
        match self.0.sges() {
            // SAFETY: By the type invariant the SGEs are valid.
            (first, count @ 1..) => Ok(unsafe { slice::from_raw_parts(first, count as usize) }),
            (_, 0) => Ok(&[]),
            _ => Err(PostError::Invalid),
        }
    }
}

impl<'a> SendWr<'a> {
    pub(crate) fn has_flag(self, flag: u32) -> bool {
        self.0.send_flags & flag != 0
    }

    #[inline]
    pub(crate) fn transfer(self) -> Result<Transfer, PostError> {
        // SAFETY: Each closure runs only for an opcode that has its member of the union.
        let remote = || unsafe {
            let (address, key) = (self.0.wr.rdma.remote_addr, MemoryKey(self.0.wr.rdma.rkey));
            Remote { address, key }
        };
        // SAFETY: As above. The key to invalidate has the same place.
        let word = || unsafe { self.0.__bindgen_anon_1.imm_data };
        Ok(match self.0.opcode {
            sys::IBV_WR_SEND => Transfer::Send,
            sys::IBV_WR_SEND_WITH_IMM => Transfer::SendWithImmediate(u32::from_be(word())),
            sys::IBV_WR_SEND_WITH_INV => Transfer::SendWithInvalidate(MemoryKey(word())),
            sys::IBV_WR_RDMA_WRITE => Transfer::Write(remote()),
            sys::IBV_WR_RDMA_WRITE_WITH_IMM => {
                Transfer::WriteWithImmediate(remote(), u32::from_be(word()))
            }
            sys::IBV_WR_RDMA_READ => Transfer::Read(remote()),
            ..=sys::IBV_WR_ATOMIC_WRITE => return Err(PostError::Unsupported),
            _ => return Err(PostError::Invalid),
        })
    }

    /// Returns the bytes of an inline SEND or WRITE, and nothing for any other request.
    pub(crate) fn inline_data(self) -> impl Iterator<Item = &'a [u8]> {
        let is_inline =
            self.has_flag(sys::IBV_SEND_INLINE) && self.0.opcode != sys::IBV_WR_RDMA_READ;
        let sges = self.sges().ok().filter(|_| is_inline).unwrap_or_default();
        sges.iter().filter(|sge| sge.length != 0).map(|sge| {
            let start = ptr::with_exposed_provenance(sge.addr as usize);
            // SAFETY: By the type invariant the inline data is valid.
            unsafe { slice::from_raw_parts(start, sge.length as usize) }
        })
    }
}

/// The work requests of a list that have not been posted.
#[derive(Clone)]
pub(crate) struct List<'a, T>(Option<Wr<'a, T>>);

impl<'a, T: Linked> List<'a, T> {
    /// # Safety
    ///
    /// `first` must be null, or start a list that is valid for `'a` with its SGEs and inline data.
    pub(super) unsafe fn new(first: *const T) -> Self {
        // SAFETY: The caller promises that.
        Self(unsafe { first.as_ref() }.map(Wr))
    }

    pub(crate) fn peek(&self) -> Option<Wr<'a, T>> {
        self.0
    }

    pub(super) fn first(&self) -> *mut T {
        self.0.map_or(ptr::null(), |wr| wr.0).cast_mut()
    }

    /// Calls `post` on each work request. The one that fails stays first.
    #[inline]
    pub(crate) fn try_for_each<E>(
        &mut self,
        mut post: impl FnMut(Wr<'a, T>) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(wr) = self.0 {
            post(wr)?;
            // SAFETY: By the invariant of `Wr` the rest of the list is valid.
            *self = unsafe { Self::new(wr.0.next()) };
        }
        Ok(())
    }
}
