// SPDX-License-Identifier: GPL-2.0

//! Firmware objects, and the memory that must outlive them.

use crate::Gdma;
use core::mem;
use kernel::{prelude::*, sync::Arc};
use mana_hw::command::Command;

/// An object in firmware, which command `D` destroys, and the memory `M` that it gives the device
/// access to.
///
/// Dropping it destroys the object and then drops the memory. If firmware does not confirm that,
/// the memory goes to the device's quarantine.
pub struct FirmwareObject<D: Command, M: Send + 'static = ()> {
    gdma: Arc<Gdma>,
    destroy: D,
    /// `None` once the object is gone.
    memory: Option<M>,
    /// Whether a command that ends the object went unanswered. Its handle may be another object's
    /// by now, so no destroy may be sent.
    in_doubt: bool,
}

impl<D: Command, M: Send + 'static> FirmwareObject<D, M> {
    /// Takes charge of an object that was just created.
    pub(crate) fn new(gdma: &Arc<Gdma>, destroy: D, memory: M) -> Self {
        Self {
            gdma: gdma.clone(),
            destroy,
            memory: Some(memory),
            in_doubt: false,
        }
    }

    /// The command that destroys the object, and so holds its handles.
    pub fn destroy_command(&self) -> &D {
        &self.destroy
    }

    /// The device that it is on.
    pub fn gdma(&self) -> &Arc<Gdma> {
        &self.gdma
    }

    /// The memory, until the object is gone.
    #[inline]
    pub(crate) fn memory(&self) -> Option<&M> {
        self.memory.as_ref()
    }

    /// Destroys the object and returns its memory. After an error both are still here.
    pub fn try_destroy(&mut self) -> Result<Option<M>> {
        if self.memory.is_some() {
            if self.in_doubt {
                return Err(ETIMEDOUT);
            }
            self.gdma
                .execute(&self.destroy)
                .inspect_err(|&error| self.in_doubt = error == ETIMEDOUT)?;
        }
        Ok(self.memory.take())
    }

    /// Destroys the object and returns its memory, or else puts that in quarantine.
    pub fn destroy(&mut self) -> Option<M> {
        self.try_destroy().unwrap_or_else(|_| {
            if let Some(memory) = self.memory.take().filter(|_| mem::needs_drop::<M>()) {
                self.gdma.quarantine(memory);
            }
            None
        })
    }

    /// Returns the memory of an object that firmware has made part of another.
    pub(crate) fn consumed(mut self) -> Option<M> {
        self.memory.take()
    }

    /// Puts the memory in quarantine: firmware may have made the object part of another.
    pub(crate) fn abandon(mut self) {
        self.in_doubt = true;
    }
}

/// An [`FirmwareObject`] of any kind.
pub trait AnyFirmwareObject: Send + Sync {
    /// Destroys the object and drops its memory. After an error both are still here.
    fn try_release(&mut self) -> Result;
}

impl<D: Command + Send + Sync, M: Send + Sync + 'static> AnyFirmwareObject
    for FirmwareObject<D, M>
{
    fn try_release(&mut self) -> Result {
        self.try_destroy().map(drop)
    }
}

impl<D: Command, M: Send + 'static> Drop for FirmwareObject<D, M> {
    fn drop(&mut self) {
        self.destroy();
    }
}
