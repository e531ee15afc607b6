// SPDX-License-Identifier: GPL-2.0
//! The PCI function, served to QEMU over vfio-user.

use std::fs::File;
use std::io;
use std::path::Path;

use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};
use vm_memory::{FileOffset, MmapRegion};

use crate::Shared;
use crate::bytes::{Fields, put, words};
use crate::settings::DOORBELL_PAGES;

pub const VECTORS: u32 = 64;

const PAGE: u64 = 4096;
const MAILBOX: u64 = 0x1000;
const DOORBELLS: u64 = 0x1_0000;
const BAR0_SIZE: u64 = DOORBELLS + DOORBELL_PAGES as u64 * PAGE;
/// QEMU serves the MSI-X table itself.
const BAR2_SIZE: u64 = 2 * PAGE;
const CONFIG_SIZE: usize = 256;
const COMMAND: usize = 4;
const BUS_MASTER: u8 = 1 << 2;

pub fn listen(socket: &Path) -> Result<Server, vfio_user::Error> {
    let irq = |index| match index {
        VFIO_PCI_MSIX_IRQ_INDEX => IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count: VECTORS },
        _ => IrqInfo { index, flags: 0, count: 0 },
    };
    let region = |index| {
        let size = match index {
            VFIO_PCI_BAR0_REGION_INDEX => BAR0_SIZE,
            VFIO_PCI_BAR2_REGION_INDEX => BAR2_SIZE,
            VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE as u64,
            _ => 0,
        };
        let access = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
        let flags = if size > 0 { access } else { 0 };
        let argsz = size_of::<vfio_region_info>() as u32;
        let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
        ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
    };
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(irq).collect();
    Server::new(socket, true, irqs, (0..VFIO_PCI_NUM_REGIONS).map(region).collect())
}

pub struct Function<'a> {
    shared: &'a Shared,
    config: [u8; CONFIG_SIZE],
    writable: [u8; CONFIG_SIZE],
    mailbox: [u8; 32],
}

impl<'a> Function<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        let (mut config, mut writable) = ([0; CONFIG_SIZE], [0; CONFIG_SIZE]);
        for (at, value, mask) in [
            (0x00, 0x00ba_1414, 0),                // a MANA virtual function
            (0x04, 0x0010_0000, 0x0406),           // has capabilities; memory, DMA, no INTx
            (0x08, 0x0200_0000, 0),                // an Ethernet controller
            (0x10, 0x0c, !(BAR0_SIZE as u32 - 1)), // BAR 0: 64 bits, prefetchable
            (0x14, 0, u32::MAX),
            (0x18, 0, !(BAR2_SIZE as u32 - 1)),
            (0x34, 0x40, 0),                                   // the one capability
            (0x40, 0x11 | ((VECTORS - 1) << 16), 0xc000_0000), // MSI-X
            (0x44, 2, 0),                                      // its table in BAR 2
            (0x48, PAGE as u32 | 2, 0),                        // and its pending bits
        ] {
            put(&mut config, at, &u32::to_le_bytes(value));
            put(&mut writable, at, &u32::to_le_bytes(mask));
        }
        Self { shared, config, writable, mailbox: [0; 32] }
    }

    fn write_bar0(&mut self, offset: u64, data: &[u8]) {
        self.shared.with(|device| match (offset, data.len()) {
            (DOORBELLS.., 8) => {
                let page = (offset - DOORBELLS) / PAGE;
                device.doorbell(page as u32, (offset % PAGE) as u32, data.le32(0), data.le32(4));
            }
            (MAILBOX..=0x101c, 4) => {
                put(&mut self.mailbox, (offset - MAILBOX) as usize, data);
                if offset == MAILBOX + 28 {
                    let answer = device.mailbox(&self.mailbox);
                    put(&mut self.mailbox, 28, &answer.to_le_bytes());
                }
            }
            (_, size) => {
                let text = format!("a write of {size} bytes at {offset:#x} in BAR 0");
                device.bus.report.violation(text);
            }
        });
    }
}

fn copy_out(source: &[u8], offset: u64, data: &mut [u8]) {
    for (at, byte) in (offset as usize..).zip(data) {
        *byte = source.get(at).copied().unwrap_or(0);
    }
}

impl ServerBackend for Function<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let registers = words(&[0, 0, DOORBELLS as u32, 0, PAGE as u32, 0, MAILBOX as u32, 0]);
        match (region, offset) {
            (VFIO_PCI_CONFIG_REGION_INDEX, _) => copy_out(&self.config, offset, data),
            (VFIO_PCI_BAR0_REGION_INDEX, ..MAILBOX) => copy_out(&registers, offset, data),
            (VFIO_PCI_BAR0_REGION_INDEX, _) => copy_out(&self.mailbox, offset - MAILBOX, data),
            _ => data.fill(0),
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        if region == VFIO_PCI_BAR0_REGION_INDEX {
            self.write_bar0(offset, data);
        } else if region == VFIO_PCI_CONFIG_REGION_INDEX {
            for (at, byte) in (offset as usize..CONFIG_SIZE).zip(data) {
                self.config[at] ^= (self.config[at] ^ byte) & self.writable[at];
            }
            let bus_master = self.config[COMMAND] & BUS_MASTER != 0;
            self.shared.with(|device| device.bus_master = bus_master);
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // Only the guest's RAM comes with a file. DMA to anything else is a violation.
        let Some(file) = file else { return Ok(()) };
        let pages = MmapRegion::from_file(FileOffset::new(file, offset), size as usize)
            .unwrap_or_else(|error| crate::die("mapping the guest's memory", error));
        let writable = flags.contains(DmaMapFlags::WRITE);
        self.shared.with(|device| device.bus.memory.map(address, pages, writable));
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        self.shared.with(|device| match flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            true => device.bus.memory.unmap(0..u64::MAX),
            false => device.unmap(address..address.saturating_add(size)),
        });
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.shared.with(|device| device.reset());
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index == VFIO_PCI_MSIX_IRQ_INDEX && flags & VFIO_IRQ_SET_ACTION_TRIGGER != 0 {
            let replaced = if count == 0 { 0..VECTORS } else { start..start + count };
            self.shared.with(|device| {
                device.bus.vectors.retain(|vector, _| !replaced.contains(vector));
                device.bus.vectors.extend((start..).zip(files));
            });
        }
        Ok(())
    }
}
