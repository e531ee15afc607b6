// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading, arming and moderating a completion queue.

mod rig;

use mana_hw::{
    cq::{
        moderation::Moderation,
        ring::{CqeSnapshot, NoCqe},
        Notifier,
    },
    id::{QueueGroup, QueueId},
    ring::Memory,
};
use rig::*;
use std::{cell::Cell, collections::VecDeque};

const ENTRIES: u32 = 64;

fn group(id: u32) -> QueueGroup {
    QueueGroup::of_receive(QueueId(id))
}

#[test]
fn an_arm_says_when_it_skips_an_unread_entry() {
    let mut cq = Cq::new(ENTRIES);
    assert!(!cq.ring.arm());
    cq.produce(RQ, [0; 5]);
    assert!(cq.ring.arm());
    cq.ring.advance();
    assert!(!cq.ring.arm());
}

#[test]
fn an_interrupt_on_another_cpu_sees_an_arm_that_rang_no_doorbell() {
    let (mut cq, mut notifier) = (Cq::new(ENTRIES), Notifier::default());
    // A late event answers the first arm, and leaves the device armed.
    cq.engine.arm(false);
    assert_eq!(cq.bells.take().len(), 1);
    assert!(notifier.interrupt(&cq.engine));

    BUFFERS_STORES.set(true);
    cq.engine.arm(false);
    BUFFERS_STORES.set(false);
    assert!(cq.bells.take().is_empty());
    cq.produce(RQ, [0; 5]);
    assert!(notifier.interrupt(&cq.engine));
}

#[test]
fn an_armed_ring_never_sleeps_through_an_entry() {
    for_seeds(100, |rng| {
        let mut cq = Cq::new(ENTRIES);
        // The device's state: the last doorbell index, unwrapped, and whether the CQ is armed.
        let (mut index, mut armed) = (ENTRIES - 1, false);
        // The producer index at the time of an arm that has not had its event yet.
        let mut waiting_since = None;
        let (mut head, arm_rate) = (ENTRIES, rng.choice([3, 30, 3000]).unwrap());
        for _ in 0..5000 {
            if rng.u32(..arm_rate) == 0 {
                cq.ring.arm();
                waiting_since = Some(cq.produced);
            } else if rng.bool() && cq.produced - head < ENTRIES {
                cq.produce(RQ, [0; 5]);
            } else {
                while rng.u8(..3) != 0 && cq.ring.peek().is_ok() {
                    cq.ring.advance();
                    head += 1;
                }
            }
            for (_, _, position) in cq.bells.take() {
                let step = position.wrapping_sub(index) % (8 * ENTRIES);
                assert!((1..=4 * ENTRIES).contains(&step), "a step of {step}");
                (index, armed) = (index + step, position >> 31 != 0);
                assert!(index <= cq.produced);
            }
            if armed && cq.produced > index {
                (armed, waiting_since) = (false, None);
            }
            assert!(waiting_since.is_none_or(|count| armed && count == cq.produced));
        }
        assert_ne!(cq.next_group(), Err(NoCqe::Overrun));
    });
}

#[test]
fn discarding_keeps_the_other_entries_in_order() {
    for_seeds(100, |rng| {
        let (mut cq, mut expected) = (Cq::new(ENTRIES), VecDeque::new());
        for _ in 0..100 {
            for _ in 0..rng.usize(..=ENTRIES as usize - expected.len()) {
                let id = rng.u32(1..9) * 4;
                cq.produce(id, [0; 5]);
                expected.push_back(group(id));
            }
            let gone = [group(rng.u32(1..9) * 4), group(rng.u32(1..9) * 4)];
            cq.ring.discard(gone);
            expected.retain(|entry| !gone.contains(entry));
            for _ in 0..rng.usize(..=expected.len()) {
                assert_eq!(cq.next_group().ok(), expected.pop_front());
                cq.ring.advance();
            }
            assert_eq!(cq.ring.peek().is_ok(), !expected.is_empty());
        }
    });
}

#[test]
fn discarding_a_full_ring_keeps_the_doorbell_within_four_laps() {
    for entries in [ENTRIES, 4 * ENTRIES] {
        for (armed_at, laps) in (0..ENTRIES).flat_map(|at| (1..5).map(move |laps| (at, laps))) {
            let mut cq = Cq::new(entries);
            let mut index = entries - 1;
            for count in 0..laps * entries + ENTRIES - 1 {
                if count == armed_at {
                    cq.ring.arm();
                }
                cq.produce(RQ, [0; 5]);
                cq.ring.advance();
            }
            (0..entries).for_each(|_| cq.produce(RQ, [0; 5]));
            cq.ring.discard([group(RQ); 2]);
            cq.ring.arm();
            for (_, _, position) in cq.bells.take() {
                let step = position.wrapping_sub(index) % (8 * entries);
                assert!((1..=4 * entries).contains(&step), "a step of {step}");
                index += step;
            }
            assert_eq!(index, cq.produced);
        }
    }
}

#[test]
fn a_ring_serves_again_after_it_has_skipped_an_overrun() {
    for_seeds(100, |rng| {
        let mut cq = Cq::new(ENTRIES);
        for _ in 0..20 {
            (0..rng.u32(ENTRIES + 1..7 * ENTRIES)).for_each(|_| cq.produce(RQ, [0; 5]));
            assert_eq!(cq.next_group(), Err(NoCqe::Overrun));
            cq.ring.skip_to_producer();
            assert_eq!(cq.next_group(), Err(NoCqe::Empty));
            let count = rng.u32(..=ENTRIES);
            (1..=count).for_each(|id| cq.produce(4 * id, [0; 5]));
            assert_eq!(cq.ring.waiting(), count);
            for id in 1..=count {
                assert_eq!(cq.next_group(), Ok(group(4 * id)));
                cq.ring.advance();
            }
        }
    });
}

#[test]
fn a_snapshot_costs_the_same_in_any_ring() {
    for_seeds(100, |rng| {
        let entries = 1 << rng.u32(..16);
        let (mut cq, mut snapshot) = (Cq::new(entries), CqeSnapshot::default());
        for _ in 0..50 {
            let count = rng.choice([1, 1, 5, entries / 2 + 1]).unwrap();
            (0..count).for_each(|_| cq.produce(RQ, [cq.produced; 5]));
            let reads = Cell::new(0);
            let read = |offset| {
                reads.set(reads.get() + 1);
                cq.memory.read::<1>(offset)[0]
            };
            snapshot = snapshot.next(entries, read);
            assert!(reads.get() <= 9 + 2 * count.ilog2());
            assert_eq!(snapshot, CqeSnapshot::default().next(entries, read));
        }
    });
}

fn holds(mut moderation: Moderation, batch: u32) -> usize {
    let arms = (0..1000).filter_map(|arm| moderation.hold(arm * batch));
    arms.count()
}

#[test]
fn moderation_holds_only_while_that_gathers_completions() {
    assert_eq!(holds(Moderation::new(16, 32), 8), 1000);
    assert!((1..50).contains(&holds(Moderation::new(16, 32), 1)));
    for off in [
        Moderation::default(),
        Moderation::new(1, 32),
        Moderation::new(16, 0),
    ] {
        assert_eq!(holds(off, 8), 0);
    }
}
