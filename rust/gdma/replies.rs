// SPDX-License-Identifier: GPL-2.0

//! Detection of late replies after a command has timed out.
//!
//! mana.ko gives each reply to whichever caller is waiting. That is the right caller until a
//! command of the PCI function times out, so until then the driver checks nothing. After a timeout,
//! the driver gives each command an activity id. It then checks those fields of each reply that
//! firmware was seen to echo at probe.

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

/// The activity id of the queries that test what firmware echoes. All other activity ids are odd.
const TEST_ACTIVITY: u32 = 0x5a5a_5a5a;

/// The header fields that firmware echoes, for each recipient. `None` means not tested yet.
#[derive(Default)]
struct Echoes {
    function: Option<Echo>,
    rdma: Option<Echo>,
}

/// The record of one PCI function's command timeouts.
///
/// Both auxiliary devices of the function share its command channel. A late reply can also arrive
/// after either device has been removed. So this record belongs to the PCI function.
#[pin_data]
pub(crate) struct Replies {
    /// The next activity id. It is zero until a command times out.
    activity: Atomic<u32>,
    /// Whether the most recent command timed out.
    pub(crate) last_timed_out: AtomicFlag,
    /// After a timeout, this lock also serialises the driver's commands.
    #[pin]
    echoes: Mutex<Echoes>,
}

struct Function {
    /// The address of the PCI function's `struct device`.
    key: usize,
    users: u32,
    replies: Arc<Replies>,
}

global_lock! {
    // SAFETY: `ModuleState::new` initialises the lock exactly once. All other users run within or
    // after `Gdma::new`, which fails until then.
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
    /// Returns the record of `function`. The caller must later call [`Self::release`].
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

    /// Drops one user of the record. The last user removes it, unless a late reply can still
    /// arrive.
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

    /// Returns a new activity id. From this call on, [`Self::has_timed_out`] returns true.
    #[cold]
    pub(crate) fn next_activity(&self) -> u32 {
        // Use only odd ids, so that the counter never wraps around to zero.
        let _ = self.activity.cmpxchg(0, 1, Relaxed);
        self.activity.fetch_add(2, Relaxed)
    }
}

impl Gdma {
    /// Sends a command that has no side effects, and accepts any reply, even a late one.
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
            // The first reply may be a late one, so discard it.
            let _ = test(self);
        }
        Ok(*known.insert(known.map_or_else(|| test(self), Ok)?))
    }

    /// Tests which header fields firmware echoes in the replies of `recipient`.
    ///
    /// The driver calls this at probe, before a command can have timed out.
    pub fn learn_echo(&self, recipient: Recipient) -> Option<Echo> {
        // A failure is logged. The first command that needs the result repeats the test.
        self.echo(&mut self.replies.echoes.lock(), recipient).ok()
    }

    /// Repeats a query until two consecutive replies are equal, and returns that reply.
    ///
    /// If a late reply was pending, one of these queries has received it.
    fn drain_late_reply(&self) -> Option<Resources> {
        let ask = || Some(self.query(QueryResources {}).ok()?.1);
        let mut earlier = ask();
        (0..2).find_map(|_| {
            let before = core::mem::replace(&mut earlier, ask())?;
            earlier.filter(|reply| reply.as_bytes() == before.as_bytes())
        })
    }

    /// Sends a command that has an activity id.
    ///
    /// Fails with `ETIMEDOUT` if the reply may belong to another command.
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
        // Send the command even if its reply cannot be trusted, because it may have to stop a QP.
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
