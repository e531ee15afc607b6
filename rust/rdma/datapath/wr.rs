// SPDX-License-Identifier: GPL-2.0

//! The work requests that the kernel posts.

use crate::{
    bindings,
    device::Provider,
    verbs::ah::Ah,
    verbs::mr::{Access, Mr},
};
use core::{marker::PhantomData, ptr::NonNull, slice};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// A piece of a message's memory.
pub type Sge = bindings::ib_sge;

/// # Safety
///
/// If `count` is positive, `first` must point to that many entries that last for `'a`.
#[inline(always)]
unsafe fn sges<'a>(first: *const Sge, count: c_int) -> Result<&'a [Sge]> {
    match count {
        // SAFETY: By the caller's promise.
        1.. => Ok(unsafe { slice::from_raw_parts(first, count as usize) }),
        0 => Ok(&[]),
        _ => Err(EINVAL),
    }
}

/// A list of requests that the provider works through.
///
/// When the provider returns an error, the consumer learns that the request it was looking at is
/// the first that was not posted.
///
/// # Invariants
///
/// `next` is null, or heads a well-formed list for a device of `P` that lasts for `'a`. The list
/// is for a datagram QP if `datagrams` is set.
pub struct List<'a, C, P> {
    pub(crate) next: *const C,
    datagrams: bool,
    _list: PhantomData<(&'a C, &'a P)>,
}

/// A list of sends.
pub type Sends<'a, P> = List<'a, bindings::ib_send_wr, P>;

/// A list of receives.
pub type Receives<'a, P> = List<'a, bindings::ib_recv_wr, P>;

impl<C, P> List<'_, C, P> {
    /// # Safety
    ///
    /// The arguments must satisfy the type invariant.
    #[inline]
    pub(crate) unsafe fn new(next: *const C, datagrams: bool) -> Self {
        Self {
            next,
            datagrams,
            _list: PhantomData,
        }
    }
}

impl<P> Receives<'_, P> {
    /// Calls `post` with the id and the SGEs of each request, up to the first error.
    #[inline(always)]
    pub fn try_for_each(&mut self, mut post: impl FnMut(u64, &[Sge]) -> Result) -> Result {
        // SAFETY: By the type invariant.
        while let Some(wr) = unsafe { self.next.as_ref() } {
            // SAFETY: The request is well formed, and any bits are an id.
            let (id, sges) = unsafe { (*wr.__bindgen_anon_1.wr_id, sges(wr.sg_list, wr.num_sge)?) };
            post(id, sges)?;
            self.next = wr.next;
        }
        Ok(())
    }
}

impl<'a, P: Provider> Sends<'a, P> {
    /// Calls `post` with each request, up to the first error.
    #[inline(always)]
    pub fn try_for_each(&mut self, mut post: impl FnMut(Send<'a, P>) -> Result) -> Result {
        while let Some(raw) = NonNull::new(self.next.cast_mut()) {
            // INVARIANT: From that of the list.
            let wr = Send {
                raw,
                datagram: self.datagrams,
                _request: PhantomData,
            };
            let next = wr.base().next;
            post(wr)?;
            self.next = next;
        }
        Ok(())
    }
}

/// Memory of the peer.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Where it starts.
    pub address: u64,
    /// The peer's key for it.
    pub key: u32,
}

/// A fast registration of the pages that the region was last given.
pub struct Registration<'a, P: Provider> {
    /// The region.
    pub mr: &'a P::Mr,
    /// Its new key.
    pub key: u32,
    /// What the key allows.
    pub access: Access,
    /// How many pages it has.
    pub pages: u32,
    /// Their size.
    pub page_size: u32,
    /// The address of its first byte under the key.
    pub iova: u64,
    /// Its length.
    pub length: u64,
}

/// What a send asks for. Immediate data is in host order.
pub enum Operation<'a, P: Provider> {
    /// A message for the peer's next receive.
    Send,
    /// One with immediate data.
    SendWithImmediate(u32),
    /// One that invalidates this key of the peer.
    SendWithInvalidate(u32),
    /// A write to the peer's memory.
    Write(Remote),
    /// One that also completes a receive there, with immediate data.
    WriteWithImmediate(Remote, u32),
    /// A read of the peer's memory.
    Read(Remote),
    /// The end of this local key.
    LocalInvalidate(u32),
    /// A fast registration.
    Register(Registration<'a, P>),
}

/// Where a datagram goes.
pub struct Destination<'a, P: Provider> {
    /// The route.
    pub ah: &'a P::Ah,
    /// The QP number there.
    pub qp: u32,
    /// Its Q_Key.
    pub qkey: u32,
}

/// A request for a send queue.
///
/// # Invariants
///
/// `raw` lasts for `'a`, and starts the struct that its opcode calls for: an `ib_ud_wr` if that is
/// a SEND and `datagram` is set. The objects that it names are null or on a device of `P`.
pub struct Send<'a, P> {
    raw: NonNull<bindings::ib_send_wr>,
    datagram: bool,
    _request: PhantomData<&'a P>,
}

impl<'a, P: Provider> Send<'a, P> {
    #[inline(always)]
    fn base(&self) -> &'a bindings::ib_send_wr {
        // SAFETY: By the type invariant.
        unsafe { self.raw.as_ref() }
    }

    #[inline(always)]
    fn has(&self, flag: c_int) -> bool {
        self.base().send_flags & flag != 0
    }

    /// The consumer's name for the request.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        // SAFETY: Any bits are an id.
        unsafe { *self.base().__bindgen_anon_1.wr_id }
    }

    /// Whether it waits for earlier requests.
    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        self.has(bindings::IB_SEND_FENCE)
    }

    /// Whether it completes even on success.
    #[inline(always)]
    pub fn is_signalled(&self) -> bool {
        self.has(bindings::IB_SEND_SIGNALED)
    }

    /// Whether it asks the receiver for an event.
    #[inline(always)]
    pub fn is_solicited(&self) -> bool {
        self.has(bindings::IB_SEND_SOLICITED)
    }

    /// The memory of a message. Inline data, whose SGEs hold kernel addresses, is refused, and so
    /// are requests that have no message: their list need not be valid.
    #[inline(always)]
    pub fn sges(&self) -> Result<&'a [Sge]> {
        let wr = self.base();
        let is_local = matches!(
            wr.opcode,
            bindings::IB_WR_LOCAL_INV | bindings::IB_WR_REG_MR
        );
        if is_local || self.has(bindings::IB_SEND_INLINE) {
            return Err(EINVAL);
        }
        // SAFETY: The request is well formed by the type invariant.
        unsafe { sges(wr.sg_list, wr.num_sge) }
    }

    /// Where it goes, if it is a plain SEND on a datagram QP.
    #[inline(always)]
    pub fn destination(&self) -> Result<Destination<'a, P>> {
        if !self.datagram || self.base().opcode != bindings::IB_WR_SEND {
            return Err(EINVAL);
        }
        // SAFETY: By the type invariant it is then an `ib_ud_wr`.
        let wr = unsafe { self.raw.cast::<bindings::ib_ud_wr>().as_ref() };
        let ah = NonNull::new(wr.ah).ok_or(EINVAL)?;
        Ok(Destination {
            // SAFETY: The handle is on a device of `P` by the type invariant.
            ah: unsafe { Ah::<P>::data(ah.as_ptr()) },
            qp: wr.remote_qpn,
            qkey: wr.remote_qkey,
        })
    }

    /// What it asks for.
    #[inline(always)]
    pub fn operation(&self) -> Result<Operation<'a, P>> {
        // SAFETY: Both members of the union are 32 bits of any value.
        let word = unsafe { *self.base().ex.invalidate_rkey };
        let remote = || {
            // SAFETY: This is only called for opcodes that make it an `ib_rdma_wr`.
            let wr = unsafe { self.raw.cast::<bindings::ib_rdma_wr>().as_ref() };
            Remote {
                address: wr.remote_addr,
                key: wr.rkey,
            }
        };
        Ok(match self.base().opcode {
            bindings::IB_WR_SEND => Operation::Send,
            bindings::IB_WR_SEND_WITH_IMM => Operation::SendWithImmediate(u32::from_be(word)),
            bindings::IB_WR_SEND_WITH_INV => Operation::SendWithInvalidate(word),
            bindings::IB_WR_RDMA_WRITE => Operation::Write(remote()),
            bindings::IB_WR_RDMA_WRITE_WITH_IMM => {
                Operation::WriteWithImmediate(remote(), u32::from_be(word))
            }
            bindings::IB_WR_RDMA_READ => Operation::Read(remote()),
            bindings::IB_WR_LOCAL_INV => Operation::LocalInvalidate(word),
            bindings::IB_WR_REG_MR => {
                // SAFETY: By the type invariant this opcode makes it an `ib_reg_wr`.
                let wr = unsafe { self.raw.cast::<bindings::ib_reg_wr>().as_ref() };
                let mr = NonNull::new(wr.mr).ok_or(EINVAL)?.as_ptr();
                // SAFETY: The region is on a device of `P` by the type invariant, and its
                // consumer does not map it again while posting it.
                let (region, page_size, iova, length) =
                    unsafe { (Mr::<P>::data(mr), (*mr).page_size, (*mr).iova, (*mr).length) };
                Operation::Register(Registration {
                    mr: &region.data,
                    key: wr.key,
                    access: Access(wr.access as u32),
                    pages: region.pages.load(Relaxed),
                    page_size,
                    iova,
                    length,
                })
            }
            _ => return Err(EINVAL),
        })
    }
}
