// SPDX-License-Identifier: GPL-2.0

//! The numbers by which firmware names things.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($number:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name(pub $number);
    )*};
}

numbers! {
    /// The RDMA engine of one PCI function.
    AdapterHandle(u64);
    /// A list of pages that a queue or a memory region is about to use. Zero stands for none.
    DmaRegionHandle(u64);
    /// A protection domain.
    PdHandle(u64);
    /// A memory region or window.
    MrHandle(u64);
    /// An allocation of device memory.
    DmHandle(u64);
    /// An RDMA completion queue.
    CqHandle(u64);
    /// An RDMA queue pair.
    QpHandle(u64);
    /// An Ethernet port.
    VportHandle(u64);
    /// An Ethernet work queue together with its completion queue.
    WqHandle(u64);
    /// A work queue, in doorbells and completions. Send and receive queues are numbered apart.
    QueueId(u32);
    /// A completion queue, in doorbells and events.
    CqId(u32);
    /// An event queue.
    EqId(u32);
    /// A page of doorbell registers.
    DoorbellPage(u32);
    /// A 24-bit packet sequence number.
    Psn(u32);
}

/// Queue ids and sequence numbers are 24 bits wide.
pub(crate) const MASK_24: u32 = (1 << 24) - 1;

impl QueueId {
    /// Whether any queue can have this id.
    pub fn fits_doorbell(self) -> bool {
        self.0 <= MASK_24
    }

    /// Whether an RDMA queue can have this id.
    pub fn is_valid(self) -> bool {
        self.0 != 0 && self.fits_doorbell()
    }
}

/// Names the send queues of one QP, or its receive queues.
///
/// Their ids differ in the low two bits only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueGroup(u32);

impl QueueGroup {
    const SEND: u32 = 1 << 24;

    /// The group of a send queue.
    #[inline]
    pub fn of_send(id: QueueId) -> Self {
        Self::from_completion(id.0 & MASK_24 | Self::SEND)
    }

    /// The group of a receive queue. That of the responder's is the QP's identity in events.
    #[inline]
    pub fn of_receive(id: QueueId) -> Self {
        Self::from_completion(id.0 & MASK_24)
    }

    /// The groups of a QP with these send and receive queues.
    pub fn of_qp(send: QueueId, receive: QueueId) -> [Self; 2] {
        [Self::of_send(send), Self::of_receive(receive)]
    }

    /// The group that the last word of a CQE names.
    #[inline]
    pub(crate) fn from_completion(word: u32) -> Self {
        Self(word & (Self::SEND | MASK_24) & !3)
    }
}
