// SPDX-License-Identifier: GPL-2.0

//! Sending commands to firmware over mana.ko's hardware channel (HWC).

use crate::{bindings, Gdma};
use compat::code::EPROTO;
use kernel::{error::to_result, prelude::*, sync::atomic::Relaxed};
use mana_hw::command::{
    Command, Message, Opcode, Recipient, ReplyHeader, RequestHeader, STATUS_MORE_PAGES,
};
use zerocopy::FromZeros;

impl Gdma {
    fn channel(&self) -> *mut bindings::hw_channel_context {
        // SAFETY: By the type invariant, the context is valid.
        unsafe { (*self.context()).hwc.driver_data.cast() }
    }

    /// Returns the maximum size of a request, in bytes.
    pub(crate) fn max_request(&self) -> usize {
        // SAFETY: By the type invariant, the command channel is valid. mana.ko sets this field only
        // when it creates the channel.
        unsafe { (*self.channel()).max_req_msg_size as usize }
    }

    /// Returns how many milliseconds mana.ko waits for a reply.
    fn timeout(&self) -> u32 {
        // SAFETY: By the type invariant, the command channel is valid. The read is volatile because
        // mana.ko changes the field with plain stores.
        unsafe { (&raw const (*self.channel()).hwc_timeout).read_volatile() }
    }

    /// Returns whether mana.ko has stopped waiting for replies because it will reset the function.
    fn is_resetting(&self) -> bool {
        self.timeout() == 0
    }

    /// Returns whether a command has timed out, so that its late reply may reach another caller.
    ///
    /// After any timeout, mana.ko lowers its own timeout to 1 ms before it admits the next caller.
    pub(crate) fn may_get_stale_reply(&self) -> bool {
        self.timeout() <= 1 || self.replies.has_timed_out()
    }

    /// Returns whether the driver's most recent command on this PCI function timed out.
    pub fn last_command_timed_out(&self) -> bool {
        self.replies.last_timed_out.load(Relaxed)
    }

    /// Returns whether mana.ko is about to tear down the channel, which ends all firmware objects.
    pub(crate) fn is_going_down(&self) -> bool {
        // SAFETY: By the type invariant, the context is valid. The read is volatile because mana.ko
        // may set the flag concurrently.
        let teardown =
            unsafe { (&raw const (*self.context()).mana_ib.rdma_teardown).read_volatile() };
        teardown || self.is_resetting()
    }

    /// Sends `command` and waits for its reply.
    ///
    /// After `ETIMEDOUT`, firmware may or may not have executed the command.
    pub(crate) fn execute<C: Command>(&self, command: &C) -> Result<C::Reply> {
        let header = self.header::<C>(size_of::<Message<RequestHeader, C>>());
        let body = *command;
        match self.send::<C>(&header, Message { header, body }.as_bytes())? {
            (reply, false) => Ok(reply),
            (_, true) => Err(self.unexpected(C::OPCODE, STATUS_MORE_PAGES)),
        }
    }

    /// Builds the header for a request of `size` bytes, header included.
    pub(crate) fn header<C: Command>(&self, size: usize) -> RequestHeader {
        self.header_for(
            C::OPCODE,
            (
                size as u32,
                size_of::<Message<ReplyHeader, C::Reply>>() as u32,
            ),
        )
    }

    fn header_for(&self, opcode: &Opcode, sizes: (u32, u32)) -> RequestHeader {
        let context = self.context();
        // SAFETY: By the type invariant, the context is valid. mana.ko sets the device ids before
        // it adds the auxiliary devices. Every bit pattern is a valid `as_uint32`.
        let device = unsafe {
            match opcode.recipient {
                Recipient::Function => 0,
                Recipient::Ethernet => *(*context).mana.dev_id.__bindgen_anon_1.as_uint32,
                Recipient::Rdma => *(*context).mana_ib.dev_id.__bindgen_anon_1.as_uint32,
            }
        };
        let activity = if self.may_get_stale_reply() {
            self.replies.next_activity()
        } else {
            0
        };
        RequestHeader::new(opcode, sizes, device, activity)
    }

    /// Sends `request`, which starts with `header`.
    ///
    /// Returns the reply, and whether firmware expects more pages of a DMA region.
    pub(crate) fn send<C: Command>(
        &self,
        header: &RequestHeader,
        request: &[u8],
    ) -> Result<(C::Reply, bool)> {
        let mut reply = Message::<ReplyHeader, C::Reply>::new_zeroed();
        let status = self.exchange(C::OPCODE, header, request, reply.as_mut_bytes())?;
        Ok((reply.body, status == STATUS_MORE_PAGES))
    }

    fn exchange(
        &self,
        opcode: &Opcode,
        header: &RequestHeader,
        request: &[u8],
        reply: &mut [u8],
    ) -> Result<u32> {
        let sent = if header.activity == 0 {
            let sent = self.transfer(request, reply);
            // This command has no activity id, and may have been queued behind one that timed out.
            // The reply may then belong to that command.
            if self.may_get_stale_reply() {
                Err(ETIMEDOUT)
            } else {
                sent
            }
        } else {
            self.transfer_checked(opcode, header, request, reply)
        };
        self.conclude(opcode, sent, reply)
    }

    /// Passes `request` to mana.ko, which fills `reply` with the next reply that arrives.
    pub(crate) fn transfer(&self, request: &[u8], reply: &mut [u8]) -> Result {
        // SAFETY: By the type invariant, the context is valid. Each pointer and length comes from
        // one slice, and `reply` is writable.
        to_result(unsafe {
            bindings::mana_gd_send_request(
                self.context(),
                request.len() as u32,
                request.as_ptr().cast(),
                reply.len() as u32,
                reply.as_mut_ptr().cast(),
            )
        })
    }

    /// Records, traces and logs the result of a command. Returns firmware's status.
    pub(crate) fn conclude(&self, opcode: &Opcode, sent: Result, reply: &[u8]) -> Result<u32> {
        let (answer, _) = ReplyHeader::read_from_prefix(reply).map_err(|_| EINVAL)?;
        // A late reply ends the next command's wait early, and `sent` then reflects the late
        // reply's status. The right reply may still overwrite the buffer before mana.ko returns.
        let is_consistent = sent.is_ok() == answer.is_success();
        let result = if is_consistent { sent } else { Err(ETIMEDOUT) };
        let timed_out = result == Err(ETIMEDOUT);
        self.replies.last_timed_out.store(timed_out, Relaxed);
        if timed_out {
            self.replies.next_activity();
        }

        let (name, status) = (opcode.name, answer.status);
        let error = result.map_or_else(Error::to_errno, |()| 0);
        // SAFETY: By the type invariant, the context and its `dev` are valid. `name` is a C string.
        unsafe {
            let device = (*self.context()).dev;
            bindings::mana_helper_trace_command(device, name.as_char_ptr(), status, error);
        }
        match result {
            Err(ETIMEDOUT) if self.is_resetting() => {}
            Err(ETIMEDOUT) => dev_err!(self.parent(), "{} got no answer from firmware\n", name),
            Err(_) => dev_err!(
                self.parent(),
                "{} failed: firmware status {:#x}\n",
                name,
                status
            ),
            Ok(()) => {}
        }
        result.map(|()| status)
    }

    /// Logs a success status that is wrong at this point of a command. Returns `EPROTO`.
    pub(crate) fn unexpected(&self, opcode: &Opcode, status: u32) -> Error {
        dev_err!(
            self.parent(),
            "{} got the wrong firmware status {:#x}\n",
            opcode.name,
            status
        );
        EPROTO
    }

    /// Logs that the `what` in firmware's reply to `C` is out of range or in use. Returns `EPROTO`.
    pub fn bad_reply<C: Command>(&self, what: &str, value: u32) -> Error {
        let name = C::OPCODE.name;
        dev_err!(
            self.parent(),
            "{} gave {} {:#x}, out of range or in use\n",
            name,
            what,
            value
        );
        EPROTO
    }
}
