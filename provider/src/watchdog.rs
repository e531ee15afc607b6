// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The thread that finds failed QPs for a program that sleeps on a CQ.
//!
//! The device raises no event on a CQ for a QP's fatal event, or for an error CQE in the QP's other
//! CQ. A program that only polls needs no thread, because its idle polls do the same search.

use crate::{
    context::{Context, IDLE_MS},
    shim::{self, lock::lock, Result},
};
use std::{
    mem, process,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError::Timeout, Sender},
        Arc, Mutex,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

/// The stack is small, because it counts against the memory lock limit after `mlockall`.
const STACK_SIZE: usize = 128 << 10;

struct Thread {
    handle: JoinHandle<()>,
    /// Dropping it ends the thread.
    leash: Sender<()>,
    process: u32,
}

#[derive(Default)]
pub(crate) struct Watchdog {
    has_started: AtomicBool,
    thread: Mutex<Option<Thread>>,
}

impl Watchdog {
    /// Starts the thread, unless it runs.
    pub(crate) fn start(&self, context: &Arc<Context>) -> Result {
        if self.has_started.load(Relaxed) {
            return Ok(());
        }
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            *thread = Some(spawn(context.clone())?);
            self.has_started.store(true, Relaxed);
        }
        Ok(())
    }

    /// Ends the thread, and waits for that.
    pub(crate) fn stop(&self) {
        match lock(&self.thread).take() {
            Some(thread) if thread.process == process::id() => {
                drop(thread.leash);
                _ = thread.handle.join();
            }
            // The child of a `fork` has no such thread.
            inherited => mem::forget(inherited),
        }
    }
}

fn spawn(context: Arc<Context>) -> Result<Thread> {
    let (leash, held) = mpsc::channel();
    let watch = move || {
        while held.recv_timeout(Duration::from_millis(IDLE_MS.into())) == Err(Timeout) {
            context.find_silent_failures();
        }
    };
    let builder = thread::Builder::new()
        .name("mana_watchdog".into())
        .stack_size(STACK_SIZE);
    Ok(Thread {
        handle: shim::with_signals_blocked(|| builder.spawn(watch))?,
        leash,
        process: process::id(),
    })
}
