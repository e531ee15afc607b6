// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Error CQEs in a CQ that the consumer neither arms nor polls.

mod rig;

use rig::*;

const RECEIVED: [u32; 5] = [3, 8, 0, 0, 0];
const ERROR: [u32; 5] = [34 | (0x162 << 8), 0, 0, 0, 0];

#[test]
fn an_error_is_found_at_any_place_and_stays_for_the_poll() {
    for_seeds(200, |rng| {
        let mut receive_cq = Cq::new(64);
        let rig = Rig::receiving_on(Some(&receive_cq), true, 4, 1, 0);
        rig.cq.engine.arm(false);
        // These CQEs match no request. Some are searched, and some are polled before that.
        for _ in 0..rng.u32(..20) {
            (0..rng.u32(..30)).for_each(|_| receive_cq.produce(RQ, RECEIVED));
            if rng.bool() {
                rig.qp.find_unread_errors();
            }
            while receive_cq.engine.has_completions() {
                assert!(receive_cq.poll(1).is_empty());
            }
        }
        (0..rng.u32(..30)).for_each(|_| receive_cq.produce(RQ + 4, RECEIVED));
        rig.qp.find_unread_errors();
        assert!(rig.qp.can_fail_unnoticed() && !rig.qp.owner.take());

        rig.receive(7, sges(0, 1, 8)).unwrap();
        receive_cq.produce(RQ, ERROR);
        rig.qp.find_unread_errors();
        assert!(rig.qp.owner.take() && rig.qp.has_failed() && !rig.qp.take_fault_event());
        assert!(!rig.qp.can_fail_unnoticed());
        rig.qp.fail();
        let done = receive_cq.poll(4);
        assert_eq!(done.len(), 1);
        assert_eq!((done[0].wr_id, done[0].error.unwrap().0), (7, 0x162));
    });
}

#[test]
fn a_qp_with_one_cq_or_with_armed_cqs_needs_no_search() {
    assert!(!Rig::new(true, 4, 1, 0).qp.can_fail_unnoticed());
    let receive_cq = Cq::new(64);
    let rig = Rig::receiving_on(Some(&receive_cq), true, 4, 1, 0);
    for cq in [&rig.cq, &receive_cq] {
        assert!(rig.qp.can_fail_unnoticed());
        cq.engine.arm(false);
    }
    assert!(!rig.qp.can_fail_unnoticed());
}
