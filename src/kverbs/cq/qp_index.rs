// SPDX-License-Identifier: GPL-2.0

//! The QPs of a kernel CQ, by the queue ids in their CQEs.

use crate::kverbs::flush::CqUser;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
};
use mana_hw::id::QueueGroup;

/// A CQ has a bucket for every four of its entries, up to this many.
const MAX_BUCKETS: u32 = 4096;

/// A hash table that never grows. Each bucket is a tree, so no choice of ids makes it slow.
pub(super) struct QpIndex(KVVec<RBTree<QueueGroup, CqUser>>);

impl QpIndex {
    /// Creates the index of a CQ whose number of `entries` is a power of two.
    pub(super) fn new(entries: u32) -> Result<Self> {
        let count = (entries / 4).clamp(1, MAX_BUCKETS) as usize;
        let mut buckets = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buckets.push(RBTree::new(), GFP_KERNEL)?;
        }
        Ok(Self(buckets))
    }

    #[inline(always)]
    fn bucket(&self, group: QueueGroup) -> usize {
        group.number() as usize & self.0.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn get(&self, group: QueueGroup) -> Option<&CqUser> {
        self.0.get(self.bucket(group))?.get(&group)
    }

    /// Adds `node`, whose key is `group`.
    pub(super) fn insert(&mut self, group: QueueGroup, node: RBTreeNode<QueueGroup, CqUser>) {
        let bucket = self.bucket(group);
        self.0[bucket].insert(node);
    }

    pub(super) fn remove(&mut self, group: QueueGroup) {
        let bucket = self.bucket(group);
        self.0[bucket].remove(&group);
    }

    /// Yields each QP once for each of its queue groups.
    pub(super) fn iter(&self) -> impl Iterator<Item = &CqUser> {
        self.0.iter().flat_map(RBTree::values)
    }
}
