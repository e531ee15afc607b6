// SPDX-License-Identifier: GPL-2.0

//! The attributes of a queue pair, and requests to modify them.

use crate::{
    bindings, c_enum,
    port::Mtu,
    verbs::ah::{self, Route},
};
use compat::code::EOPNOTSUPP;
use kernel::prelude::*;

c_enum! {
    /// The transport of a queue pair.
    pub enum QpType {
        Gsi = IB_QPT_GSI,
        Rc = IB_QPT_RC,
        Uc = IB_QPT_UC,
        Ud = IB_QPT_UD,
        RawPacket = IB_QPT_RAW_PACKET,
    }
}

c_enum! {
    /// The state of a queue pair.
    #[derive(Default)]
    pub enum State {
        #[default]
        Reset = IB_QPS_RESET,
        Init = IB_QPS_INIT,
        ReadyToReceive = IB_QPS_RTR,
        ReadyToSend = IB_QPS_RTS,
        SendDrained = IB_QPS_SQD,
        SendError = IB_QPS_SQE,
        Error = IB_QPS_ERR,
    }
}

/// Reads and converts `field`, unless its bit of the mask is zero.
///
/// # Safety
///
/// If `bit` is not zero, `field` must be valid and initialised.
unsafe fn selected<C: Copy, T: TryFrom<C>>(field: *const C, bit: u32) -> Result<Option<T>> {
    // SAFETY: The closure runs only if `bit` is not zero. The field is initialised then.
    let value = (bit != 0).then(|| unsafe { field.read() });
    value.map(T::try_from).transpose().map_err(|_| EINVAL)
}

/// Declares [`Attributes`] and [`Modify`] from rows of `field: type = C field, mask bit;`.
macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $c_field:ident, $bit:ident;)*) => {
        /// The attributes of a QP. A move to RESET clears all but the port.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Attributes {
            /// The state.
            pub state: State,
            /// The path MTU of a connected QP.
            pub path_mtu: Option<Mtu>,
            /// The address vector of a connected QP. Its port is zero if there is none.
            pub route: ah::Attributes,
            $($(#[$doc])* pub $field: $type,)*
        }

        /// A `modify_qp` request. An attribute that the mask leaves out is `None`.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Modify {
            mask: u32,
            assumed_state: Option<State>,
            /// The state to move to.
            pub state: Option<State>,
            /// The path MTU of a connected QP.
            pub path_mtu: Option<Mtu>,
            /// The address vector of a connected QP.
            pub route: Option<Route>,
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl Modify {
            /// # Safety
            ///
            /// `attr` must stay valid during the call. Each field that `mask` selects must be
            /// initialised. If that includes the address vector, ib_core must have resolved it.
            pub(super) unsafe fn new(attr: *const bindings::ib_qp_attr, mask: u32) -> Result<Self> {
                if mask & !(bindings::IB_QP_ATTR_STANDARD_BITS | bindings::IB_QP_RATE_LIMIT) != 0 {
                    return Err(EOPNOTSUPP);
                }
                // A consumer may leave the other fields uninitialised. So no reference to `*attr`
                // is made, and `selected` reads one field only if its bit is set.
                // SAFETY: `attr` is valid, and each field is paired with its own bit of the mask.
                unsafe {
                    let has_route = mask & bindings::IB_QP_AV != 0;
                    Ok(Self {
                        mask,
                        assumed_state: selected(
                            &raw const (*attr).cur_qp_state,
                            mask & bindings::IB_QP_CUR_STATE,
                        )?,
                        state: selected(&raw const (*attr).qp_state, mask & bindings::IB_QP_STATE)?,
                        path_mtu: selected(
                            &raw const (*attr).path_mtu,
                            mask & bindings::IB_QP_PATH_MTU,
                        )?,
                        route: has_route
                            .then(|| Route::new(&raw const (*attr).ah_attr))
                            .transpose()?,
                        $($field: selected(&raw const (*attr).$c_field, mask & bindings::$bit)?,)*
                    })
                }
            }
        }

        impl Attributes {
            /// Records a request that the device has carried out.
            pub fn apply(&mut self, request: &Modify) {
                if request.state == Some(State::Reset) {
                    *self = Self { port: self.port, ..Self::default() };
                }
                self.state = request.state.unwrap_or(self.state);
                self.path_mtu = request.path_mtu.or(self.path_mtu);
                self.route = request.route.map_or(self.route, |route| route.attributes);
                $(self.$field = request.$field.unwrap_or(self.$field);)*
            }

            pub(super) fn write(&self, out: &mut bindings::ib_qp_attr) {
                (out.qp_state, out.cur_qp_state) = (self.state as u32, self.state as u32);
                out.path_mtu = self.path_mtu.map_or(0, |mtu| mtu as u32);
                if self.route.port != 0 {
                    self.route.write(&mut out.ah_attr);
                }
                $(out.$c_field = self.$field.into();)*
            }
        }
    };
}

attributes! {
    /// The Q_Key that a datagram must have to be received.
    qkey: u32 = qkey, IB_QP_QKEY;
    /// The PSN of the first packet to receive.
    rq_psn: u32 = rq_psn, IB_QP_RQ_PSN;
    /// The PSN of the first packet to send.
    sq_psn: u32 = sq_psn, IB_QP_SQ_PSN;
    /// The peer's QP number.
    dest_qp_num: u32 = dest_qp_num, IB_QP_DEST_QPN;
    /// The maximum send rate, in kbit/s.
    rate_limit: u32 = rate_limit, IB_QP_RATE_LIMIT;
    /// The remote access rights, as the bits of [`crate::verbs::access::Access`].
    access: i32 = qp_access_flags, IB_QP_ACCESS_FLAGS;
    /// The index of the P_Key. Only index 0 exists.
    pkey_index: u8 = pkey_index, IB_QP_PKEY_INDEX;
    /// The port.
    port: u8 = port_num, IB_QP_PORT;
    /// The maximum number of outstanding RDMA READs as the requester.
    max_rd_atomic: u8 = max_rd_atomic, IB_QP_MAX_QP_RD_ATOMIC;
    /// The maximum number of RDMA READs to serve at once as the responder.
    max_dest_rd_atomic: u8 = max_dest_rd_atomic, IB_QP_MAX_DEST_RD_ATOMIC;
    /// The encoded delay that an RNR NAK asks of the peer.
    min_rnr_timer: u8 = min_rnr_timer, IB_QP_MIN_RNR_TIMER;
    /// The ACK timeout is 4.096 µs times two to this power. Zero means no timeout.
    timeout: u8 = timeout, IB_QP_TIMEOUT;
    /// The number of retries after a timeout or a sequence error.
    retry_cnt: u8 = retry_cnt, IB_QP_RETRY_CNT;
    /// The number of retries after an RNR NAK. 7 means no limit.
    rnr_retry: u8 = rnr_retry, IB_QP_RNR_RETRY;
}

impl Modify {
    /// Returns a request that changes only the state.
    pub fn to_state(state: State) -> Self {
        Self {
            mask: bindings::IB_QP_STATE,
            state: Some(state),
            ..Self::default()
        }
    }

    /// Returns the `enum ib_qp_attr_mask` bits.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// Returns whether the specification allows the request on a QP of `qp_type` in `state`.
    ///
    /// Each value must also fit its field in the packet headers.
    pub fn is_allowed(&self, qp_type: QpType, state: State) -> bool {
        let from = match (state, self.assumed_state) {
            // Only the consumer sees the error completion that moves a QP to SQE.
            (State::ReadyToSend, Some(State::SendError)) if qp_type != QpType::Rc => {
                State::SendError
            }
            _ => state,
        };
        let to = self.state.unwrap_or(from);
        let below = |value: Option<u8>, limit| value.is_none_or(|value| value < limit);
        // SAFETY: `State` and `QpType` hold only values that index ib_core's state table.
        (unsafe { bindings::ib_modify_qp_is_ok(from as u32, to as u32, qp_type as u32, self.mask) })
            && self.assumed_state.is_none_or(|assumed| assumed == from)
            && below(self.pkey_index, 1)
            && below(self.min_rnr_timer, 32)
            && below(self.timeout, 32)
            && below(self.retry_cnt, 8)
            && below(self.rnr_retry, 8)
            && self.dest_qp_num.is_none_or(|number| number < 1 << 24)
    }
}
