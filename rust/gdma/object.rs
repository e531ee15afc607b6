// SPDX-License-Identifier: GPL-2.0

//! Ownership of firmware objects, and of the host memory that must outlive them.

use crate::Gdma;
use core::mem;
use kernel::{prelude::*, sync::Arc};
use mana_hw::command::Command;

/// The owner of a firmware object, and of the host memory `M` that the device can access through
/// it.
///
/// `D` is the command that destroys the object. Dropping a `FirmwareObject` sends that command and
/// then drops the memory. If firmware does not confirm the destroy, the memory goes to the device's
/// quarantine instead.
pub struct FirmwareObject<D: Command, M: Send + 'static = ()> {
    gdma: Arc<Gdma>,
    destroy: D,
    /// `None` after the object has been destroyed.
    memory: Option<M>,
    /// Whether a command that destroys or takes over the object has timed out.
    ///
    /// Firmware may have reused the handle since then, so the driver must not send a destroy.
    in_doubt: bool,
}

impl<D: Command, M: Send + 'static> FirmwareObject<D, M> {
    /// Takes ownership of an object that firmware has just created.
    pub(crate) fn new(gdma: &Arc<Gdma>, destroy: D, memory: M) -> Self {
        Self {
            gdma: gdma.clone(),
            destroy,
            memory: Some(memory),
            in_doubt: false,
        }
    }

    /// Returns the command that destroys the object. It contains the object's firmware handles.
    pub fn destroy_command(&self) -> &D {
        &self.destroy
    }

    /// Returns the device that the object belongs to.
    pub fn gdma(&self) -> &Arc<Gdma> {
        &self.gdma
    }

    /// Destroys the object and returns its memory, or `None` if it was destroyed before.
    ///
    /// # Errors
    ///
    /// The errors of [`Gdma::call`]. `self` then keeps the object and its memory. After one
    /// `ETIMEDOUT`, every later call fails with `ETIMEDOUT` and sends no command.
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

    /// Destroys the object and returns its memory.
    ///
    /// If the destroy fails, this moves the memory to the quarantine and returns `None`.
    pub fn destroy(&mut self) -> Option<M> {
        self.try_destroy().unwrap_or_else(|_| {
            self.gdma.function.state.lock().channel.has_leaked = true;
            if let Some(memory) = self.memory.take().filter(|_| mem::needs_drop::<M>()) {
                self.gdma.quarantine(memory);
            }
            None
        })
    }

    /// Returns the memory without sending a destroy, because another object has taken this one
    /// over.
    pub(crate) fn consumed(mut self) -> Option<M> {
        self.memory.take()
    }

    /// Moves the memory to the quarantine without sending a destroy.
    ///
    /// This is for a create that timed out, whose new object may have taken this one over.
    pub(crate) fn abandon(mut self) {
        self.in_doubt = true;
    }
}

/// A [`FirmwareObject`] of any type.
pub trait AnyFirmwareObject: Send + Sync {
    /// Destroys the object and drops its memory.
    ///
    /// # Errors
    ///
    /// The errors of [`FirmwareObject::try_destroy`]. `self` then keeps the object and its memory.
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
