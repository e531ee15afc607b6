// SPDX-License-Identifier: GPL-2.0

//! Sending commands to firmware over mana.ko's hardware channel (HWC).

use crate::{bindings, Gdma};
use compat::code::EPROTO;
use kernel::{
    error::to_result,
    prelude::*,
    str::BStr,
    time::{Instant, Monotonic},
};
use mana_hw::command::{Command, Opcode, Recipient, ReplyHeader, RequestHeader, STATUS_MORE_PAGES};
use wire::{Message, Wire};

fn name_of(opcode: &Opcode) -> &BStr {
    BStr::from_bytes(opcode.name.to_bytes())
}

impl Gdma {
    pub(crate) fn channel(&self) -> *mut bindings::hw_channel_context {
        // SAFETY: By the type invariant, the context is valid.
        unsafe { (*self.context()).hwc.driver_data.cast() }
    }

    /// Returns the maximum size of a request, in bytes.
    pub(crate) fn max_request(&self) -> usize {
        // SAFETY: By the type invariant, the command channel is valid. mana.ko sets this field only
        // when it creates the channel.
        unsafe { (*self.channel()).max_req_msg_size as usize }
    }

    /// Returns whether mana.ko is about to tear down the channel, which ends all firmware objects.
    pub(crate) fn is_going_down(&self) -> bool {
        // SAFETY: By the type invariant, the context is valid. The read is volatile because mana.ko
        // may set the flag concurrently.
        let teardown =
            unsafe { (&raw const (*self.context()).mana_ib.rdma_teardown).read_volatile() };
        teardown || self.is_resetting() || self.is_halted()
    }

    /// Sends `command` and waits for its reply.
    ///
    /// After `ETIMEDOUT`, firmware may or may not have executed the command.
    pub(crate) fn execute<C: Command>(&self, command: &C) -> Result<C::Reply> {
        let (header, body) = (RequestHeader::default(), *command);
        match self.send::<C>(Message { header, body }.as_mut_bytes())? {
            (reply, false) => Ok(reply),
            (_, true) => Err(self.unexpected(C::OPCODE, STATUS_MORE_PAGES)),
        }
    }

    /// Builds a header. `sizes` are those of the request and of the reply, headers included.
    pub(crate) fn header(
        &self,
        opcode: &Opcode,
        sizes: (usize, usize),
        activity: u32,
    ) -> RequestHeader {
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
        RequestHeader::new(opcode, (sizes.0 as u32, sizes.1 as u32), device, activity)
    }

    /// Sends `request`, which starts with room for its header.
    ///
    /// Returns the reply, and whether firmware expects more pages of a DMA region.
    pub(crate) fn send<C: Command>(&self, request: &mut [u8]) -> Result<(C::Reply, bool)> {
        let mut reply = Message::<ReplyHeader, C::Reply>::zeroed();
        let status = self.exchange(C::OPCODE, request, reply.as_mut_bytes())?;
        Ok((reply.body, status == STATUS_MORE_PAGES))
    }

    fn exchange(&self, opcode: &Opcode, request: &mut [u8], reply: &mut [u8]) -> Result<u32> {
        let state = &mut *self.function.state.lock();
        self.admit(state)?;
        let replies = &mut state.channel.replies;
        let header = self.header(
            opcode,
            (request.len(), reply.len()),
            replies.next_activity(),
        );
        header.write_prefix(request).ok_or(EINVAL)?;

        let start = Instant::<Monotonic>::now();
        let sent = if replies.has_timed_out() {
            self.transfer_checked(replies, (opcode, &header), request, reply)
        } else {
            let sent = self.transfer(request, reply);
            // This command has no activity id, and may have been queued behind one of mana.ko's
            // that timed out. The reply may then belong to that command.
            if self.has_given_up() {
                Err(ETIMEDOUT)
            } else {
                sent
            }
        };
        self.count_wait(&mut state.channel.waits, start.elapsed());

        let result = self.conclude(opcode, sent, reply);
        if result == Err(ETIMEDOUT) {
            self.recover_from_timeout(state);
        }
        result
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

    /// Traces and logs the result of a command. Returns firmware's status.
    pub(crate) fn conclude(&self, opcode: &Opcode, sent: Result, reply: &[u8]) -> Result<u32> {
        let (answer, _) = ReplyHeader::read_prefix(reply).ok_or(EINVAL)?;
        // A late reply ends the next command's wait early, and `sent` then reflects the late
        // reply's status. The right reply may still overwrite the buffer before mana.ko returns.
        let is_consistent = sent.is_ok() == answer.is_success();
        let result = if is_consistent { sent } else { Err(ETIMEDOUT) };
        let (name, status) = (name_of(opcode), answer.status);
        let error = result.map_or_else(Error::to_errno, |()| 0);
        // SAFETY: By the type invariant, the context and its `dev` are valid. `name` is a C string.
        unsafe {
            let (device, name) = ((*self.context()).dev, compat::str::char_ptr(opcode.name));
            bindings::mana_helper_trace_command(device, name, status, error);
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
            name_of(opcode),
            status
        );
        EPROTO
    }

    /// Logs that the `what` in firmware's reply to `C` is out of range or in use. Returns `EPROTO`.
    pub fn bad_reply<C: Command>(&self, what: &str, value: u32) -> Error {
        let name = name_of(C::OPCODE);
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
