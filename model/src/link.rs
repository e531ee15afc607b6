// SPDX-License-Identifier: GPL-2.0
//! The cable: a stream socket with QEMU's framing, a capture file, and loss on request.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::SystemTime;

use crate::bus::Bus;
use crate::bytes::words;

const LARGEST_FRAME: u32 = 1 << 17;

#[derive(Default)]
pub struct Link {
    pub down: bool,
    peer: Option<Sender<Vec<u8>>>,
    capture: Option<File>,
    random: Option<(u32, fastrand::Rng)>,
    /// A frame that will follow the next one.
    held: Option<Vec<u8>>,
}

impl Link {
    pub fn start_capture(&mut self, mut file: File) -> io::Result<()> {
        const ETHERNET: u32 = 1;
        file.write_all(&words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, LARGEST_FRAME, ETHERNET]))?;
        self.capture = Some(file);
        Ok(())
    }

    pub fn record(&mut self, frame: &[u8]) {
        let Some(file) = &mut self.capture else { return };
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = frame.len() as u32;
        let mut record = words(&[time.as_secs() as u32, time.subsec_micros(), length, length]);
        record.extend(frame);
        file.write_all(&record).unwrap_or_else(|error| crate::die("writing the capture", error));
    }

    /// A thread does the writes. Otherwise two models that both filled the socket would deadlock.
    pub fn connect(&mut self, stream: UnixStream) {
        let (sender, frames) = channel();
        self.peer = Some(sender);
        std::thread::spawn(move || write_frames(stream, frames));
    }

    pub fn send(&mut self, frame: Vec<u8>) {
        if !self.down && self.peer.as_ref().is_some_and(|peer| peer.send(frame).is_err()) {
            self.peer = None;
        }
    }

    /// Applies loss and reordering to `frame`, and returns the frames to send now.
    pub fn impair(&mut self, bus: &mut Bus, frame: Vec<u8>) -> [Option<Vec<u8>>; 2] {
        let (settings, counters) = (&bus.settings, &mut bus.report.counters);
        self.random.take_if(|(seed, _)| *seed != settings.seed);
        let seeded = || (settings.seed, fastrand::Rng::with_seed(settings.seed.into()));
        let (_, random) = self.random.get_or_insert_with(seeded);
        if settings.lose_percent > 0 && random.u32(..100) < settings.lose_percent {
            counters.frames_lost += 1;
            return [None, None];
        }
        let may_hold = settings.reorder_percent > 0 && self.held.is_none();
        if may_hold && random.u32(..100) < settings.reorder_percent {
            counters.frames_reordered += 1;
            self.held = Some(frame);
            return [None, None];
        }
        [Some(frame), self.held.take()]
    }
}

fn write_frames(stream: UnixStream, frames: Receiver<Vec<u8>>) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(1 << 16, stream);
    while let Ok(first) = frames.recv() {
        for frame in std::iter::once(first).chain(frames.try_iter()) {
            writer.write_all(&(frame.len() as u32).to_be_bytes())?;
            writer.write_all(&frame)?;
        }
        writer.flush()?;
    }
    Ok(())
}

/// The frames that arrive, until the peer leaves or sends a length that no frame has.
pub fn frames(stream: UnixStream) -> impl Iterator<Item = Vec<u8>> {
    let mut reader = BufReader::with_capacity(1 << 16, stream);
    std::iter::from_fn(move || {
        let mut length = [0; 4];
        reader.read_exact(&mut length).ok()?;
        let length = u32::from_be_bytes(length);
        if length > LARGEST_FRAME {
            eprintln!("mana-model: leaving the link, whose peer sent a frame of {length} bytes");
            return None;
        }
        let mut frame = vec![0; length as usize];
        reader.read_exact(&mut frame).ok()?;
        Some(frame)
    })
}
