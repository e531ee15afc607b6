// SPDX-License-Identifier: GPL-2.0

//! Telling a command's own reply from the late reply to an earlier one.
//!
//! mana.ko gives a reply to whichever caller waits. Until a command of the PCI function has timed
//! out, that is the right caller, and the driver checks nothing. From then on it numbers its
//! commands, and checks those fields of a reply that firmware was seen to echo at probe.

use crate::Gdma;
use kernel::{
    device::Device,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
        global_lock, new_mutex, Arc, Mutex,
    },
};
use mana_hw::command::{
    adapter::{QueryCapabilities, QueryResources, Resources},
    Command, Echo, Message, Opcode, Recipient, ReplyHeader, RequestHeader,
};
use zerocopy::FromZeros;

/// The activity id of the commands that test the echo. Those of other commands are odd.
const TEST_ACTIVITY: u32 = 0x5a5a_5a5a;

/// What firmware echoes for the function's commands and for the RDMA device's, once that is known.
#[derive(Default)]
struct Echoes {
    function: Option<Echo>,
    rdma: Option<Echo>,
}

/// What the driver knows about the replies of one PCI function.
///
/// Both devices of the function share its channel, and a late reply can outlast either.
#[pin_data]
pub(crate) struct Replies {
    /// The activity id of the latest command, which stays zero until one is not answered.
    activity: Atomic<u32>,
    /// Whether the latest command was not answered.
    pub(crate) last_timed_out: AtomicFlag,
    /// After a timeout, the lock also lets only one of the driver's commands be under way.
    #[pin]
    echoes: Mutex<Echoes>,
}

struct Function {
    /// The address of the PCI device.
    key: usize,
    users: u32,
    replies: Arc<Replies>,
}

global_lock! {
    // SAFETY: `ModuleState::new` initialises it once, and `Gdma::new` fails until then.
    pub(crate) unsafe(uninit) static FUNCTIONS: Mutex<Functions> = Functions(KVec::new());
}

/// The PCI functions that the driver is bound to, and those on which it has seen a timeout.
pub(crate) struct Functions(KVec<Function>);

impl Functions {
    pub(crate) fn clear(&mut self) {
        self.0 = KVec::new();
    }
}

impl Replies {
    /// The record of `function`. The caller gives it back with [`Self::release`].
    pub(crate) fn acquire(function: &Device) -> Result<Arc<Self>> {
        let (key, functions) = (
            core::ptr::from_ref(function).addr(),
            &mut FUNCTIONS.lock().0,
        );
        if let Some(known) = functions.iter_mut().find(|known| known.key == key) {
            known.users += 1;
            return Ok(known.replies.clone());
        }
        let replies = pin_init!(Self {
            activity: Atomic::new(0),
            last_timed_out: AtomicFlag::new(false),
            echoes <- new_mutex!(Echoes::default()),
        });
        let replies = Arc::pin_init(replies, GFP_KERNEL)?;
        let function = Function {
            key,
            users: 1,
            replies: replies.clone(),
        };
        functions.push(function, GFP_KERNEL)?;
        Ok(replies)
    }

    /// Forgets a function with its last user, unless a late reply can still come.
    pub(crate) fn release(&self, channel_ends: bool) {
        FUNCTIONS.lock().0.retain(|known| {
            if !core::ptr::eq(&*known.replies, self) {
                return true;
            }
            known.users -= 1;
            known.users != 0 || (self.has_timed_out() && !channel_ends)
        });
    }

    pub(crate) fn has_timed_out(&self) -> bool {
        self.activity.load(Relaxed) != 0
    }

    /// A new activity id. From now on [`Self::has_timed_out`] holds.
    #[cold]
    pub(crate) fn next_activity(&self) -> u32 {
        // Odd ids never wrap around to zero.
        let _ = self.activity.cmpxchg(0, 1, Relaxed);
        self.activity.fetch_add(2, Relaxed)
    }
}

impl Gdma {
    /// Sends a command without side effects, and takes whatever reply comes.
    fn query<C: Command>(&self, body: C) -> Result<(Echo, C::Reply)> {
        let mut header = self.header::<C>(size_of::<Message<RequestHeader, C>>());
        header.activity = TEST_ACTIVITY;
        let mut reply = Message::<ReplyHeader, C::Reply>::new_zeroed();
        let sent = self.transfer(Message { header, body }.as_bytes(), reply.as_mut_bytes());
        self.conclude(C::OPCODE, sent, reply.as_mut_bytes())?;
        Ok((header.echo_in(&{ reply.header }), reply.body))
    }

    fn echo(&self, echoes: &mut Echoes, recipient: Recipient) -> Result<Echo> {
        let (known, test): (_, fn(&Self) -> Result<Echo>) = match recipient {
            Recipient::Ethernet => return Ok(Echo::ALL),
            Recipient::Function => (&mut echoes.function, |this| {
                Ok(this.query(QueryResources {})?.0)
            }),
            Recipient::Rdma => (&mut echoes.rdma, |this| {
                Ok(this.query(QueryCapabilities {})?.0)
            }),
        };
        if known.is_none() && self.may_get_stale_reply() {
            // The first reply may be a late one.
            let _ = test(self);
        }
        Ok(*known.insert(known.map_or_else(|| test(self), Ok)?))
    }

    /// Finds out what firmware echoes in the replies of `recipient`, before any reply can be late.
    pub fn learn_echo(&self, recipient: Recipient) {
        // A failure is logged, and the first command that needs the answer asks again.
        let _ = self.echo(&mut self.replies.echoes.lock(), recipient);
    }

    /// Repeats a query until two replies in a row agree, and returns that reply.
    ///
    /// A late reply would have gone to one of these queries.
    fn drain_late_reply(&self) -> Option<Resources> {
        let ask = || Some(self.query(QueryResources {}).ok()?.1);
        let mut earlier = ask();
        (0..2).find_map(|_| {
            let before = core::mem::replace(&mut earlier, ask())?;
            earlier.filter(|reply| reply.as_bytes() == before.as_bytes())
        })
    }

    /// Sends a numbered command. The error is `ETIMEDOUT` if the reply may be another's.
    #[cold]
    pub(crate) fn transfer_checked(
        &self,
        opcode: &Opcode,
        header: &RequestHeader,
        request: &[u8],
        reply: &mut [u8],
    ) -> Result {
        let mut echoes = self.replies.echoes.lock();
        let echo = self.echo(&mut echoes, opcode.recipient).ok();
        let is_numbered = echo.is_some_and(|echo| echo.activity);
        let marker = (!is_numbered).then(|| self.drain_late_reply()).flatten();
        // The command goes out even if its reply cannot be trusted: it may be what stops a QP.
        let sent = self.transfer(request, reply);

        let (answer, body) = ReplyHeader::read_from_prefix(reply).map_err(|_| EINVAL)?;
        let is_marker = |marker: Resources| {
            opcode.code != QueryResources::OPCODE.code && body.starts_with(marker.as_bytes())
        };
        let is_own = echo.is_some_and(|echo| header.is_answered_by(&answer, echo))
            && (is_numbered || marker.is_some_and(|marker| !is_marker(marker)));
        if is_own {
            sent
        } else {
            Err(ETIMEDOUT)
        }
    }
}
