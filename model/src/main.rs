// SPDX-License-Identifier: GPL-2.0
//! A model of Azure's MANA NIC, served to QEMU over vfio-user. See docs/model.md.
//!
//! One lock guards the device. A doorbell, frame, control command or timer runs to its end on the
//! thread that brought it, so an idle device takes no CPU time.

mod bus;
mod bytes;
mod channel;
mod commands;
mod control;
mod device;
mod ethernet;
mod ids;
mod keys;
mod link;
mod memory;
mod net;
mod noise;
mod pci;
mod qp;
mod report;
mod roce;
mod settings;
mod wq;

use std::fmt::Display;
use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Condvar, Mutex};
use std::thread::spawn;
use std::time::{Duration, Instant};

use device::Device;
use net::Mac;

/// Serve a model of a MANA NIC to one QEMU, and exit with 1 if its driver broke the protocol.
#[derive(argh::FromArgs)]
struct Options {
    /// the vfio-user socket to listen on
    #[argh(option)]
    socket: PathBuf,
    /// the first port's address, such as 02:00:00:00:00:01
    #[argh(option, from_str_fn(parse_mac))]
    mac: Mac,
    /// the socket on which to take control commands
    #[argh(option)]
    control: PathBuf,
    /// the socket on which to wait for the other end of the link
    #[argh(option)]
    link_listen: Option<PathBuf>,
    /// the socket on which the other end of the link waits
    #[argh(option)]
    link_connect: Option<PathBuf>,
    /// write every frame to this pcap file
    #[argh(option)]
    pcap: Option<PathBuf>,
    /// write every firmware command to this file, as lines of JSON
    #[argh(option)]
    trace: Option<PathBuf>,
    /// change a setting, as NAME=VALUE
    #[argh(option)]
    set: Vec<String>,
}

fn parse_mac(text: &str) -> Result<Mac, String> {
    let octets =
        text.split(':').map(|octet| hex::FromHex::from_hex(octet).map(|[byte]: [u8; 1]| byte));
    match octets.collect::<Result<Vec<u8>, _>>().ok().and_then(|all| Mac::try_from(all).ok()) {
        Some(mac) if mac[0] & 1 == 0 && mac != [0; 6] => Ok(mac),
        _ => Err("expected a unicast address such as 02:00:00:00:00:01".into()),
    }
}

fn die(doing: &str, error: impl Display) -> ! {
    eprintln!("mana-model: {doing}: {error}");
    std::process::exit(2)
}

fn open<'a, T, E: Display>(path: &'a Path, how: impl FnOnce(&'a Path) -> Result<T, E>) -> T {
    how(path).unwrap_or_else(|error| die(&path.display().to_string(), error))
}

pub struct Shared {
    device: Mutex<Device>,
    timer_moved: Condvar,
}

impl Shared {
    /// Runs `action` on the device, and then all that follows from it.
    fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        let mut device = self.device.lock().expect("a panic ends the process");
        let wake = device.bus.wake;
        let result = action(&mut device);
        device.settle();
        if device.bus.wake != wake {
            self.timer_moved.notify_one();
        }
        result
    }

    fn run_timers(&self) {
        let mut device = self.device.lock().expect("a panic ends the process");
        loop {
            let now = Instant::now();
            if device.bus.wake.take_if(|time| *time <= now).is_some() {
                device.expire_timers(now);
                device.settle();
            }
            let wait = device.bus.wake.map_or(Duration::MAX, |time| time.duration_since(now));
            device = self.timer_moved.wait_timeout(device, wait).expect("as for the lock").0;
        }
    }

    fn run_link(&self, stream: UnixStream) {
        let writer = stream.try_clone().unwrap_or_else(|error| die("joining the link", error));
        self.with(|device| device.link.connect(writer));
        for frame in link::frames(stream) {
            self.with(|device| device.receive_from_link(frame));
        }
    }
}

fn main() -> ExitCode {
    let options: Options = argh::from_env();
    let mut device = Device::new(options.mac);
    for setting in &options.set {
        let parts = setting.split_once('=').ok_or("expected NAME=VALUE".to_string());
        if let Err(error) = parts.and_then(|(name, value)| device.bus.settings.set(name, value)) {
            die(&format!("--set {setting}"), error);
        }
    }
    if let Some(path) = &options.pcap {
        open(path, |path| device.link.start_capture(File::create(path)?));
    }
    device.trace.file = options.trace.as_deref().map(|path| open(path, File::create));
    let shared = Shared { device: Mutex::new(device), timer_moved: Condvar::new() };
    let shared: &Shared = Box::leak(Box::new(shared));

    match (&options.link_listen, &options.link_connect) {
        (Some(_), Some(_)) => die("--link-listen", "it cannot be given with --link-connect"),
        (Some(path), None) => {
            let listener = open(path, UnixListener::bind);
            spawn(move || listener.incoming().flatten().for_each(|peer| shared.run_link(peer)));
        }
        (None, Some(path)) => {
            let peer = open(path, UnixStream::connect);
            spawn(move || shared.run_link(peer));
        }
        (None, None) => {}
    }
    let controls = open(&options.control, UnixListener::bind);
    spawn(move || {
        for client in controls.incoming().flatten() {
            spawn(move || control::serve(shared, client));
        }
    });
    spawn(move || shared.run_timers());
    let server = open(&options.socket, pci::listen);
    println!("ready");

    match server.run(&mut pci::Function::new(shared)) {
        // A QEMU that is killed leaves in the middle of a message.
        Ok(()) | Err(vfio_user::Error::ReceiveWithFd(_) | vfio_user::Error::StreamWrite(_)) => {}
        Err(error) => die("serving QEMU", error),
    }
    ExitCode::from(shared.with(|device| u8::from(device.bus.report.counters.violations > 0)))
}
