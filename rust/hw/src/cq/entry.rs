// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The fields of a CQE.

use crate::{
    id::{Psn, QueueGroup, MASK_24},
    status::VendorError,
    wqe,
};

/// The position of `is_sq` in the trailer.
const IS_SQ_SHIFT: u32 = 24;

/// The position of the vendor error code in a CQE's first 32-bit word.
const VENDOR_ERROR_SHIFT: u32 = 8;
/// The vendor error code has 10 bits in an error CQE.
const VENDOR_ERROR_MASK: u32 = 0x3ff;
/// The vendor error code has 9 bits in the CQE of a UD send.
const UD_VENDOR_ERROR_MASK: u32 = 0x1ff;

/// The low two bits of a queue id, which tell the queues of an RC QP apart.
mod queue_type {
    pub(super) const MASK: u32 = 3;
    pub(super) const REQUESTER_SQ: u32 = 0;
    pub(super) const MMQ: u32 = 2;
    pub(super) const REQUESTER_RQ: u32 = 1;
}

/// The parts of a CQE that the driver uses (`struct gdma_cqe` in rdma-core).
#[derive(Clone, Copy, Debug)]
pub struct Cqe {
    pub(crate) words: [u64; 3],
    /// The last 32 bits: the work queue's id, the `is_sq` bit and the owner bits.
    pub(crate) trailer: u32,
}

/// The part of an RC QP that a CQE comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Requester,
    MemoryManagement,
    Responder,
}

/// CQE types. The comments give their names in rdma-core's `providers/mana/gdma.h`.
pub(crate) mod cqe_type {
    /// `CQE_TYPE_UD_SEND`: a UD send or receive has completed.
    pub(crate) const DATAGRAM: u8 = 1;
    /// `CQE_TYPE_UD_SEND_IMM`.
    pub(crate) const DATAGRAM_WITH_IMMEDIATE: u8 = 2;
    /// `CQE_TYPE_RC_SEND`: the QP has received a SEND.
    pub(crate) const SEND: u8 = 3;
    /// `CQE_TYPE_RC_SEND_IMM`.
    pub(crate) const SEND_WITH_IMMEDIATE: u8 = 4;
    /// `CQE_TYPE_RC_SEND_INV`.
    pub(crate) const SEND_WITH_INVALIDATE: u8 = 5;
    /// `CQE_TYPE_RC_WRITE_IMM`.
    pub(crate) const WRITE_WITH_IMMEDIATE: u8 = 6;
    /// `CQE_TYPE_ARMED_CMPL`: the peer has responded up to a PSN that the driver armed.
    pub(crate) const ACKNOWLEDGED: u8 = 7;
    /// `CQE_TYPE_LWR`: the MMQ has executed its WQEs up to a sequence number (FSN).
    pub(crate) const MEMORY_MANAGED: u8 = 8;
    /// `CQE_TYPE_ERROR`: the QP has failed, and has stopped all DMA.
    pub(crate) const ERROR: u8 = 34;
}

impl Cqe {
    /// Returns the group of the work queue that the CQE names.
    #[inline]
    pub fn group(&self) -> QueueGroup {
        QueueGroup::from_completion(self.trailer)
    }

    #[inline]
    fn word(&self, index: usize) -> u32 {
        (self.words[index / 2] >> (index % 2 * 32)) as u32
    }

    #[inline]
    pub(crate) fn kind(&self) -> u8 {
        self.word(0) as u8
    }

    #[inline]
    pub(crate) fn is_from_send_queue(&self) -> bool {
        (self.trailer >> IS_SQ_SHIFT) & 1 != 0
    }

    /// Returns the origin of an RC QP's CQE.
    ///
    /// The `is_sq` bit and the low two bits of the queue id tell the QP's five queues apart.
    pub(crate) fn connected_origin(&self) -> Origin {
        match (self.is_from_send_queue(), self.trailer & queue_type::MASK) {
            (true, queue_type::REQUESTER_SQ) | (false, queue_type::REQUESTER_RQ) => {
                Origin::Requester
            }
            (true, queue_type::MMQ) => Origin::MemoryManagement,
            _ => Origin::Responder,
        }
    }

    #[inline]
    pub(crate) fn length(&self) -> u32 {
        self.word(1)
    }

    /// Returns the PSN, the FSN or the source QP number, depending on the CQE type.
    #[inline]
    pub(crate) fn number(&self) -> u32 {
        self.word(2) & MASK_24
    }

    /// Returns the PSN up to which the peer has acknowledged, or `None` if it sent a NAK or RNR
    /// NAK.
    #[inline]
    pub(crate) fn acknowledged(&self) -> Option<Psn> {
        // The bits of the AETH syndrome that are zero in an ACK.
        const NAK: u32 = 0x60 << 24;
        (self.word(1) & NAK == 0).then_some(Psn(self.number()))
    }

    /// Returns the immediate data, or the rkey that a SEND with invalidate has invalidated.
    #[inline]
    pub(crate) fn immediate(&self) -> u32 {
        self.word(3)
    }

    /// Returns the byte offset of the receive WQE in its queue.
    #[inline]
    pub(crate) fn receive_position(&self) -> u32 {
        self.word(4)
    }

    /// Returns the byte offset of a UD send WQE in its queue.
    #[inline]
    pub(crate) fn datagram_position(&self) -> u32 {
        self.word(1) & !(wqe::UNIT - 1)
    }

    /// Returns the vendor error of a failed UD send.
    #[inline]
    pub(crate) fn datagram_error(&self) -> Option<VendorError> {
        let code = (self.word(0) >> VENDOR_ERROR_SHIFT) & UD_VENDOR_ERROR_MASK;
        (code != 0).then_some(VendorError(code as u16))
    }

    /// Returns whether this is an error CQE, or that of a failed UD or UC send.
    pub(crate) fn is_error(&self) -> bool {
        match self.kind() {
            cqe_type::DATAGRAM => self.is_from_send_queue() && self.datagram_error().is_some(),
            kind => kind == cqe_type::ERROR,
        }
    }

    /// Returns the vendor error of an error CQE.
    pub(crate) fn error(&self) -> VendorError {
        VendorError(((self.word(0) >> VENDOR_ERROR_SHIFT) & VENDOR_ERROR_MASK) as u16)
    }
}
