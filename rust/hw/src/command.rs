// SPDX-License-Identifier: GPL-2.0

//! Firmware commands. Each is a type that names its opcode and its reply.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Declares structs that cross to the device or to user space as bytes. The derives refuse
/// padding.
macro_rules! wire {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, zerocopy_derive::Immutable)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[repr(C)]
        #[allow(missing_docs, reason = "most fields are explained by their names and types")]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }
    )*};
}
pub(crate) use wire;

/// Implements [`Command`] from rows of `type => reply: name, opcode, recipient, versions;`.
macro_rules! commands {
    ($($type:ty => $reply:ty: $name:literal, $code:literal, $to:ident, $versions:expr;)*) => {$(
        impl $crate::command::Command for $type {
            type Reply = $reply;
            const OPCODE: &'static $crate::command::Opcode = &$crate::command::Opcode {
                name: $name,
                code: $code,
                recipient: $crate::command::Recipient::$to,
                versions: $versions,
            };
        }
    )*};
}

pub mod adapter;
pub mod ethernet;
pub mod memory;
pub mod queue;

/// The body of a request.
pub trait Command: IntoBytes + Immutable + Copy {
    /// The body of its reply.
    type Reply: FromBytes + IntoBytes + Copy;
    /// What the header says about both.
    const OPCODE: &'static Opcode;
}

/// The part of the device that a command addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// The PCI function as a whole, which has device id zero.
    Function,
    /// The Ethernet device.
    Ethernet,
    /// The RDMA device.
    Rdma,
}

/// The identity of a command.
#[derive(Debug)]
pub struct Opcode {
    /// For logs and traces.
    pub name: &'static core::ffi::CStr,
    /// The message type.
    pub code: u32,
    /// Who carries it out.
    pub recipient: Recipient,
    /// The format versions of the request and of the reply.
    pub versions: (u16, u16),
}

/// The status with which firmware accepts part of a page list and waits for the rest.
pub const STATUS_MORE_PAGES: u32 = 0x105;

wire! {
    /// Describes a request or a reply.
    #[derive(Default)]
    pub struct MessageHeader {
        format: u32,
        code: u32,
        version: u16,
        /// Filled in by the command channel.
        message_id: u16,
        size: u32,
    }

    /// Precedes the body of a request.
    #[derive(Default)]
    pub struct RequestHeader {
        request: MessageHeader,
        reply: MessageHeader,
        device: u32,
        /// Any number. The reply may repeat it.
        activity: u32,
    }

    /// Precedes the body of a reply.
    #[derive(Default)]
    pub struct ReplyHeader {
        reply: MessageHeader,
        device: u32,
        activity: u32,
        status: u32,
        reserved: u32,
    }
}

impl RequestHeader {
    /// A header for messages of the given sizes, which include their headers.
    #[inline]
    pub fn new(opcode: &Opcode, sizes: (u32, u32), device: u32, activity: u32) -> Self {
        let describe = |version, size| MessageHeader {
            code: opcode.code,
            version,
            size,
            ..Default::default()
        };
        Self {
            request: describe(opcode.versions.0, sizes.0),
            reply: describe(opcode.versions.1, sizes.1),
            device,
            activity,
        }
    }

    /// The fields of this request that `reply` repeats.
    pub fn echo_in(&self, reply: &ReplyHeader) -> Echo {
        Echo {
            code: reply.reply.code == self.request.code,
            activity: reply.activity == self.activity,
        }
    }

    /// Whether `reply` can answer this request, from firmware that repeats `expected`.
    pub fn is_answered_by(&self, reply: &ReplyHeader, expected: Echo) -> bool {
        let found = self.echo_in(reply);
        (found.code || !expected.code) && (found.activity || !expected.activity)
    }
}

/// Which fields of a request firmware repeats in its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Echo {
    /// The message type.
    pub code: bool,
    /// The activity id.
    pub activity: bool,
}

impl Echo {
    /// Both. mana.ko demands this of the replies to Ethernet commands.
    pub const ALL: Self = Self {
        code: true,
        activity: true,
    };
}

impl ReplyHeader {
    /// Whether firmware says that it carried the command out.
    #[inline]
    pub fn is_success(&self) -> bool {
        matches!(self.status, 0 | STATUS_MORE_PAGES)
    }
}

/// A header and a body, with nothing between or after them.
#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C, packed)]
pub struct Message<H, B> {
    /// A [`RequestHeader`] or a [`ReplyHeader`].
    pub header: H,
    /// A [`Command`] or its reply.
    pub body: B,
}
