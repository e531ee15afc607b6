// SPDX-License-Identifier: GPL-2.0

//! Tests of lkeys and rkeys, the limit on MRs, and the mapping of access flags.

use gdma::fixture::next_key;
use kernel::prelude::*;
use mana_hw::{command::adapter::Capabilities, key::MemoryKey, limits::Limits};
use mana_rdma::rights;
use rdma::verbs::access::Access;

fn max_mr(reported: u32) -> u32 {
    let capabilities = Capabilities {
        memory_regions: reported,
        ..Capabilities::default()
    };
    Limits::rdma(&capabilities, false).max_mr
}

fn bits(access: Access) -> Option<u32> {
    rights(access).map(|rights| rights.bits())
}

#[kunit_tests(mana_rdma_mr_key)]
mod tests {
    use super::*;

    #[test]
    fn index_is_above_the_tag() {
        assert_eq!(MemoryKey(0x1234_5678).index(), 0x12_3456);
        assert_eq!(MemoryKey(0xff).index(), 0);
        assert_eq!(MemoryKey(0x100).index(), 1);
        assert_eq!(MemoryKey(u32::MAX).index(), MemoryKey::MAX_INDEX);
    }

    #[test]
    fn rotation_keeps_the_index_and_wraps() {
        for first in [0x100, 0x1234_56fe, u32::MAX].map(MemoryKey) {
            let mut key = first;
            for turn in 1..=256 {
                key = next_key(key);
                assert_eq!(key.index(), first.index());
                let is_back = key == first;
                assert!(if turn == 256 { is_back } else { !is_back });
            }
        }
    }

    #[test]
    fn max_mr_fits_the_index() {
        assert_eq!(max_mr(1000), 1000);
        assert_eq!(max_mr((1 << 24) - 1), (1 << 24) - 1);
        assert_eq!(max_mr(1 << 24), (1 << 24) - 1);
        assert_eq!(max_mr(u32::MAX), (1 << 24) - 1);
    }

    #[test]
    fn access_flags_map_to_the_device_bits() {
        assert_eq!(bits(Access::default()), Some(0x01));
        assert_eq!(bits(Access::LOCAL_WRITE), Some(0x03));
        assert_eq!(bits(Access::REMOTE_READ), Some(0x05));
        assert_eq!(bits(Access::REMOTE_WRITE), Some(0x09));
        assert_eq!(bits(Access::REMOTE_ATOMIC), Some(0x11));
        assert_eq!(bits(Access::MW_BIND), Some(0x21));
        assert_eq!(bits(Access::LOCAL_WRITE | Access::REMOTE_WRITE), Some(0x0b));
    }

    #[test]
    fn access_flags_that_grant_nothing_are_ignored() {
        assert_eq!(bits(Access::ZERO_BASED | Access::OPTIONAL), Some(0x01));
    }

    #[test]
    fn unknown_access_flags_are_refused() {
        // These bits are `IB_ACCESS_ON_DEMAND`, `IB_ACCESS_HUGETLB`, the two `IB_ACCESS_FLUSH_*`
        // flags, and bits that are not assigned yet.
        for bit in (6..32).filter(|bit| !(20..30).contains(bit)) {
            assert_eq!(bits(Access(1 << bit)), None);
        }
    }
}
