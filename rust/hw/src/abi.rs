// SPDX-License-Identifier: GPL-2.0

//! The driver's part of the verbs ABI, as in `<rdma/mana-abi.h>` and its successors.

use crate::{
    command::{
        ethernet::{HASH_KEY_SIZE, STEERING_ENTRIES},
        wire,
    },
    id::{CqId, QueueId},
};

/// Changes only when old programs would break.
pub const VERSION: u32 = 1;

wire! {
    /// Tells a new context which extensions it may use.
    pub struct ContextResponse { extensions: u64 }

    /// Optional when allocating a protection domain.
    pub struct PdRequest { flags: u32, reserved: u32 }

    /// Describes a new protection domain.
    pub struct PdResponse { number: u32, reserved: u32 }

    /// Gives the ring of a completion queue.
    pub struct CqRequest { address: u64, flags: u16, reserved: [u16; 3] }

    /// Describes a new completion queue.
    pub struct CqResponse { id: CqId, reserved: u32 }

    /// Gives the rings of an RC queue pair.
    pub struct RcRequest {
        /// Requester SQ, responder SQ, requester RQ and responder RQ.
        addresses: [u64; 4],
        sizes: [u32; 4],
        mmq_address: u64,
        mmq_size: u32,
        flags: u32,
    }

    /// Describes a new RC queue pair.
    pub struct RcResponse { ids: [QueueId; 4], mmq_id: QueueId, reserved: u32 }

    /// Gives the rings of a UC queue pair.
    pub struct UcRequest {
        /// SQ, RQ and MMQ.
        addresses: [u64; 3],
        sizes: [u32; 3],
        flags: u32,
    }

    /// Describes a new UC queue pair.
    pub struct UcResponse { ids: [QueueId; 3], reserved: u32 }

    /// Gives the send ring of a raw packet queue pair.
    pub struct RawRequest { address: u64, size: u32, port: u32 }

    /// Describes a new raw packet queue pair.
    pub struct RawResponse { id: QueueId, cq_id: CqId, vport_offset: u32, reserved: u32 }

    /// Gives the ring of a receive work queue.
    pub struct WqRequest { address: u64, size: u32, reserved: u32 }

    /// Says how an RSS queue pair hashes.
    pub struct RssRequest {
        fields: u64,
        function: u8,
        reserved: [u8; 7],
        /// Zero asks for a random key.
        key_length: u32,
        key: [u8; HASH_KEY_SIZE],
        port: u32,
    }

    /// The ids that one work queue of an RSS queue pair got.
    #[derive(Default)]
    pub struct RssQueue { cq_id: CqId, id: QueueId }

    /// Describes a new RSS queue pair.
    pub struct RssResponse { count: u64, queues: [RssQueue; STEERING_ENTRIES] }
}

impl ContextResponse {
    /// [`PdRequest`] and [`PdResponse`] are understood.
    pub const PD_NUMBERS: u64 = 1 << 0;
    /// So are the last three fields of [`RcRequest`].
    pub const RC_EXTENSIONS: u64 = 1 << 1;
    /// A requester SQ may be a plain power of two, with no trailer.
    pub const POWER_OF_TWO_SQ: u64 = 1 << 2;
}

impl PdRequest {
    /// The domain's number must fit in 16 bits.
    pub const SHORT_NUMBER: u32 = 1 << 0;
}

impl CqRequest {
    /// The queue is for RDMA. The device that it is made on says as much.
    pub const RDMA: u16 = 1 << 0;
}

impl RcRequest {
    /// Send WQEs are extended, and all of one size.
    pub const FIXED_WQES: u32 = 1 << 0;
    /// There is a memory-management queue.
    pub const MMQ: u32 = 1 << 1;
}

impl RssRequest {
    /// The only hash function.
    pub const TOEPLITZ: u8 = 1;
}
