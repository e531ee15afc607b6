// SPDX-License-Identifier: GPL-2.0
//! Fields of the device's little-endian structures, and of big-endian packets.

pub trait Fields {
    fn array<const N: usize>(&self, at: usize) -> [u8; N];

    fn le16(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.array(at))
    }
    fn le32(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array(at))
    }
    fn le64(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.array(at))
    }
    fn be16(&self, at: usize) -> u16 {
        u16::from_be_bytes(self.array(at))
    }
    fn be32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.array(at))
    }
    /// An address that the driver stores last byte first.
    fn reversed<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut bytes = self.array(at);
        bytes.reverse();
        bytes
    }
}

impl Fields for [u8] {
    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|i| self[at + i])
    }
}

pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

pub fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn quads(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|quad| quad.to_le_bytes()).collect()
}

pub fn bits(word: u32, first: u32, count: u32) -> u32 {
    (word >> first) & ((1 << count) - 1)
}

pub fn bit(word: u32, number: u32) -> bool {
    bits(word, number, 1) == 1
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
