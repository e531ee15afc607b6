// SPDX-License-Identifier: GPL-2.0

//! The QPs of a kernel CQ, by the queue ids in their CQEs.

use crate::kverbs::flush::CqUser;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};
use mana_hw::id::QueueGroup;

/// A CQ has a bucket for every two of its entries, up to this many.
const MAX_BUCKETS: u32 = 4096;

/// The memory that one [`QpIndex::insert`] may need.
pub(super) type Reservation = RBTreeNodeReservation<QueueGroup, CqUser>;

#[derive(Default)]
struct Bucket {
    /// Most buckets have one group, and a poll finds it here without following a pointer.
    first: Option<(QueueGroup, CqUser)>,
    others: RBTree<QueueGroup, CqUser>,
}

impl Bucket {
    #[cold]
    #[inline(never)]
    fn search(&self, group: QueueGroup) -> Option<&CqUser> {
        self.others.get(&group)
    }
}

/// A hash table that never grows. Collisions go to a tree, so no choice of ids makes it slow.
pub(super) struct QpIndex(KVVec<Bucket>);

impl QpIndex {
    /// Creates the index of a CQ whose number of `entries` is a power of two.
    pub(super) fn new(entries: u32) -> Result<Self> {
        let count = (entries / 2).clamp(1, MAX_BUCKETS) as usize;
        let mut buckets = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buckets.push(Bucket::default(), GFP_KERNEL)?;
        }
        Ok(Self(buckets))
    }

    #[inline(always)]
    fn bucket(&self, group: QueueGroup) -> usize {
        group.number() as usize & self.0.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn get(&self, group: QueueGroup) -> Option<&CqUser> {
        let bucket = self.0.get(self.bucket(group))?;
        match &bucket.first {
            Some((first, user)) if *first == group => Some(user),
            _ => bucket.search(group),
        }
    }

    /// Adds `group`, or replaces its QP.
    pub(super) fn insert(&mut self, group: QueueGroup, user: CqUser, memory: Reservation) {
        self.remove(group);
        let index = self.bucket(group);
        let bucket = &mut self.0[index];
        if bucket.first.is_none() {
            bucket.first = Some((group, user));
        } else {
            bucket.others.insert(memory.into_node(group, user));
        }
    }

    pub(super) fn remove(&mut self, group: QueueGroup) {
        let index = self.bucket(group);
        let bucket = &mut self.0[index];
        bucket.first.take_if(|(first, _)| *first == group);
        bucket.others.remove(&group);
    }

    /// Calls `visit` on each QP, once for each of its queue groups.
    ///
    /// As an iterator, this would have a symbol name that is too long for objtool.
    pub(super) fn for_each(&self, visit: impl Fn(&CqUser)) {
        for bucket in &self.0 {
            if let Some((_, user)) = &bucket.first {
                visit(user);
            }
            bucket.others.values().for_each(&visit);
        }
    }
}
