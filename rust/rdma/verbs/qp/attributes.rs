// SPDX-License-Identifier: GPL-2.0

//! The attributes of a queue pair, and changes to them.

use super::Kind;
use crate::{
    bindings, c_enum,
    port::Mtu,
    verbs::ah::{self, Route},
};
use kernel::prelude::*;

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

/// Declares [`Attributes`] and [`Change`] from rows of `field: type = C field, mask bit;`.
macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $c_field:ident, $bit:ident;)*) => {
        /// What has been set on a queue pair since its last reset.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Attributes {
            /// The state.
            pub state: State,
            /// The most payload in a packet of a connection.
            pub path_mtu: Option<Mtu>,
            /// The way to the peer. Its port is zero if there is none.
            pub route: ah::Attributes,
            $($(#[$doc])* pub $field: $type,)*
        }

        /// A request to modify a queue pair, which has the attributes that are to change.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Change {
            mask: u32,
            assumed_state: Option<State>,
            /// The state to move to.
            pub state: Option<State>,
            /// The most payload in a packet of a connection.
            pub path_mtu: Option<Mtu>,
            /// The way to the peer.
            pub route: Option<Route>,
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl Change {
            /// # Safety
            ///
            /// If `mask` selects the route, its `sgid_attr` must be null or valid.
            pub(super) unsafe fn new(attr: &bindings::ib_qp_attr, mask: u32) -> Result<Self> {
                if mask & !(bindings::IB_QP_ATTR_STANDARD_BITS | bindings::IB_QP_RATE_LIMIT) != 0 {
                    return Err(EOPNOTSUPP);
                }
                let has = |bit: u32| mask & bit != 0;
                let state = |bit, value: u32| has(bit).then(|| value.try_into()).transpose();
                let path_mtu = has(bindings::IB_QP_PATH_MTU).then(|| attr.path_mtu.try_into());
                // SAFETY: By the caller's promise.
                let route = has(bindings::IB_QP_AV).then(|| unsafe { Route::new(&attr.ah_attr) });
                Ok(Self {
                    mask,
                    assumed_state: state(bindings::IB_QP_CUR_STATE, attr.cur_qp_state)?,
                    state: state(bindings::IB_QP_STATE, attr.qp_state)?,
                    path_mtu: path_mtu.transpose()?,
                    route: route.transpose()?,
                    $($field: has(bindings::$bit)
                        .then(|| <$type>::try_from(attr.$c_field).map_err(|_| EINVAL))
                        .transpose()?,)*
                })
            }
        }

        impl Attributes {
            /// Records a change that has been made.
            pub fn apply(&mut self, change: &Change) {
                if change.state == Some(State::Reset) {
                    *self = Self { port: self.port, ..Self::default() };
                }
                self.state = change.state.unwrap_or(self.state);
                self.path_mtu = change.path_mtu.or(self.path_mtu);
                self.route = change.route.map_or(self.route, |route| route.attributes);
                $(self.$field = change.$field.unwrap_or(self.$field);)*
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
    /// The most to send, in kbit/s.
    rate_limit: u32 = rate_limit, IB_QP_RATE_LIMIT;
    /// What the peer may do, as the bits of [`crate::verbs::mr::Access`].
    access: i32 = qp_access_flags, IB_QP_ACCESS_FLAGS;
    /// The partition. There is only number 0.
    pkey_index: u8 = pkey_index, IB_QP_PKEY_INDEX;
    /// The port.
    port: u8 = port_num, IB_QP_PORT;
    /// The most READs in flight.
    max_rd_atomic: u8 = max_rd_atomic, IB_QP_MAX_QP_RD_ATOMIC;
    /// The most READs to answer at once.
    max_dest_rd_atomic: u8 = max_dest_rd_atomic, IB_QP_MAX_DEST_RD_ATOMIC;
    /// The code of the time that RNR NAKs tell the peer to wait.
    min_rnr_timer: u8 = min_rnr_timer, IB_QP_MIN_RNR_TIMER;
    /// The wait for an acknowledgement is 4.096 µs times two to this power, or endless for 0.
    timeout: u8 = timeout, IB_QP_TIMEOUT;
    /// How often to send again after a timeout or a sequence error.
    retry_cnt: u8 = retry_cnt, IB_QP_RETRY_CNT;
    /// How often to send again after an RNR NAK. 7 stands for no limit.
    rnr_retry: u8 = rnr_retry, IB_QP_RNR_RETRY;
}

impl Change {
    /// A change of the state alone.
    pub fn to_state(state: State) -> Self {
        Self {
            mask: bindings::IB_QP_STATE,
            state: Some(state),
            ..Self::default()
        }
    }

    /// The attribute mask of the verbs.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// Whether the specification allows the change on a queue pair of `kind` in `state`, and its
    /// values fit their fields on the wire.
    pub fn is_allowed(&self, kind: Kind, state: State) -> bool {
        let from = match (state, self.assumed_state) {
            // Only its consumer sees the completion that says that a send queue has stopped.
            (State::ReadyToSend, Some(State::SendError)) if kind != Kind::Rc => State::SendError,
            _ => state,
        };
        let to = self.state.unwrap_or(from);
        let below = |value: Option<u8>, limit| value.is_none_or(|value| value < limit);
        // SAFETY: The enums keep the indices within the core's table.
        (unsafe { bindings::ib_modify_qp_is_ok(from as u32, to as u32, kind as u32, self.mask) })
            && self.assumed_state.is_none_or(|assumed| assumed == from)
            && below(self.pkey_index, 1)
            && below(self.min_rnr_timer, 32)
            && below(self.timeout, 32)
            && below(self.retry_cnt, 8)
            && below(self.rnr_retry, 8)
            && self.dest_qp_num.is_none_or(|number| number < 1 << 24)
    }
}
