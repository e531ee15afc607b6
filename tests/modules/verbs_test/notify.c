// SPDX-License-Identifier: GPL-2.0
/* Arming a CQ, with and without moderation. No wake-up may be lost. */

#include "verbs_test.h"

#define ARM_AND_REPORT (IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS)

/* Sends a message to the peer, whose completion is left in its CQ. */
static void deliver(struct vt *t, struct vt_end *a, u64 id, int flags)
{
	struct vt_wr w;

	vt_recv(t, a->peer, id, 0, 8);
	vt_send_wr(&w, a, id, 0, 8);
	w.wr.send_flags |= flags;
	vt_post(t, a, &w, 1);
	vt_sent(t, a, id, IB_WC_SEND);
}

static void arm_and_wake(struct vt *t, struct vt_end *a, u64 id)
{
	struct ib_cq *cq = a->peer->qp->recv_cq;
	int seen = vt_events(cq);

	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	deliver(t, a, id, 0);
	vt_await_event(t, cq, seen);
	vt_received(t, a->peer, id, 8);
}

/* As ib_core does before it sleeps: what is in the CQ must be reported or raise an event. */
static void arm_with_backlog(struct vt *t, struct ib_cq *cq)
{
	int seen = vt_events(cq);
	int missed = ib_req_notify_cq(cq, ARM_AND_REPORT);

	vt_check(t, missed >= 0, "arming gave %d", missed);
	if (!missed)
		vt_await_event(t, cq, seen);
}

static void one_event_per_arm(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_cq *cq = a->peer->qp->recv_cq;

	for (int armed = 0; armed < 3; armed++) {
		vt_exchange(t, a, armed, 8);
		vt_settle();
		vt_equal(t, vt_events(cq), armed);
		arm_and_wake(t, a, armed);
	}
}

static void completion_before_arm(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	for (int i = 0; i < 3; i++) {
		vt_quiet(t, b->qp->recv_cq);
		deliver(t, a, i, 0);
		vt_settle();
		arm_with_backlog(t, b->qp->recv_cq);
		vt_received(t, b, i, 8);
	}
}

/* A poll with a budget of 1 may stop half way through what one CQE completes. */
static void arm_after_partial_poll(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, 8);

	for (int i = 0; i < 8; i++) {
		vt_recv(t, b, i, 0, 8);
		vt_send_wr(&w[i], a, i, 0, 8);
	}
	vt_post(t, a, w, 8);
	for (int i = 0; i < 8; i++) {
		arm_with_backlog(t, a->qp->send_cq);
		vt_sent(t, a, i, IB_WC_SEND);
	}
}

static void arm_twice(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_cq *cq = b->qp->recv_cq;

	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	vt_ok(t, ib_req_notify_cq(cq, ARM_AND_REPORT));
	arm_and_wake(t, a, 0);

	/* Again after each event, without polling. */
	for (int i = 1; i <= 4; i++) {
		int seen = vt_events(cq);

		vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
		deliver(t, a, i, 0);
		vt_await_event(t, cq, seen);
	}
	for (int i = 1; i <= 4; i++)
		vt_received(t, b, i, 8);
	arm_and_wake(t, a, 5);
}

/* An index that counts laps modulo 8 looks the same after exactly eight of them. */
static void arm_after_eight_laps(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 32), *b = a->peer;
	u32 entries = roundup_pow_of_two(max(b->qp->recv_cq->cqe, 64));
	struct vt_wr *w = vt_wrs(t, 32);

	arm_and_wake(t, a, 0);
	for (u32 left = 8 * entries - 1, count; left; left -= count) {
		count = min(left, 32);
		for (int i = 0; i < count; i++)
			vt_recv_wr(&w[i], b, i, 0, 8);
		vt_ok(t, ib_post_recv(b->qp, vt_recv_list(w, count), NULL));
		for (int i = 0; i < count; i++)
			vt_send_wr(&w[i], a, i, 0, 8);
		vt_post(t, a, w, count);
		for (int i = 0; i < count; i++) {
			vt_sent(t, a, i, IB_WC_SEND);
			vt_received(t, b, i, 8);
		}
	}
	arm_and_wake(t, a, 1);
	arm_and_wake(t, a, 2);
}

/* A provider may wake for any completion, but must for a solicited one. */
static void solicited(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	vt_ok(t, ib_req_notify_cq(b->qp->recv_cq, IB_CQ_SOLICITED));
	deliver(t, a, 0, IB_SEND_SOLICITED);
	vt_await_event(t, b->qp->recv_cq, 0);
	vt_received(t, b, 0, 8);
}

static void moderation_loses_nothing(struct vt *t)
{
	static const u16 settings[][2] = { { 1, 1 }, { 4, 2 }, { 32, 32 }, { 64, 5000 }, { 0, 0 } };
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_cq *cq = b->qp->recv_cq;

	for (int i = 0; i < ARRAY_SIZE(settings); i++) {
		vt_ok(t, rdma_set_cq_moderation(cq, settings[i][0], settings[i][1]));
		for (int burst = 1; burst <= 8; burst++) {
			for (int n = 0; n < burst; n++)
				deliver(t, a, n, 0);
			arm_with_backlog(t, cq);
			for (int n = 0; n < burst; n++)
				vt_received(t, b, n, 8);
			arm_and_wake(t, a, burst);
		}
	}
}

/* Polls a full batch, as a busy consumer does, so that the next arm is one to hold back. */
static void make_busy(struct vt *t, struct vt_end *a)
{
	for (int n = 0; n < 16; n++)
		deliver(t, a, n, 0);
	for (int n = 0; n < 16; n++)
		vt_received(t, a->peer, n, 8);
}

static void moderation_switched_off_while_held(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_cq *cq = b->qp->recv_cq;

	vt_ok(t, rdma_set_cq_moderation(cq, 16, U16_MAX));
	make_busy(t, a);
	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	vt_ok(t, rdma_set_cq_moderation(cq, 0, 0));
	deliver(t, a, 0, 0);
	vt_await_event(t, cq, 0);
	vt_received(t, b, 0, 8);
}

static void moderation_timer_dies_with_cq(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_cq *cq = b->qp->recv_cq;
	struct vt_cq *counter = cq->cq_context;
	int events;

	vt_ok(t, rdma_set_cq_moderation(cq, 16, U16_MAX));
	make_busy(t, a);
	vt_destroy(t, b->qp);
	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	vt_destroy(t, cq);
	events = atomic_read(&counter->events);
	/* KASAN and the object debugger report a timer that is still there. */
	msleep(2 * U16_MAX / USEC_PER_MSEC);
	vt_equal(t, atomic_read(&counter->events), events);
}

/* Reports how long a lone completion waits on a busy CQ whose period is the argument, in us. */
static void moderation_delay(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_cq *cq = b->qp->recv_cq;
	struct vt_cq *counter = cq->cq_context;
	u64 longest = 0;

	vt_ok(t, rdma_set_cq_moderation(cq, 16, t->arg));
	for (int i = 0; i < 8; i++) {
		int seen = vt_events(cq);
		u64 armed;

		make_busy(t, a);
		armed = ktime_get_ns();
		vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
		deliver(t, a, i, 0);
		/* Spinning keeps the host's delays out of an instruction-counting clock. */
		while (vt_events(cq) == seen && ktime_get_ns() - armed < NSEC_PER_SEC)
			cpu_relax();
		vt_check(t, vt_events(cq) > seen, "the handler was not called");
		longest = max(longest, READ_ONCE(counter->event_ns) - armed);
		vt_received(t, b, i, 8);
	}
	vt_figure(t, "longest_ns", longest);
}

const struct vt_case vt_notify_cases[] = {
	UD_CASE(one_event_per_arm), RC_CASE(one_event_per_arm),
	UD_CASE(completion_before_arm), RC_CASE(completion_before_arm),
	UD_CASE(arm_after_partial_poll), RC_CASE(arm_after_partial_poll),
	UD_CASE(arm_twice), RC_CASE(arm_twice),
	UD_CASE(arm_after_eight_laps), RC_CASE(arm_after_eight_laps),
	UD_CASE(solicited), RC_CASE(solicited),
	UD_CASE(moderation_loses_nothing), RC_CASE(moderation_loses_nothing),
	RC_CASE(moderation_switched_off_while_held),
	RC_CASE(moderation_timer_dies_with_cq),
	RC_MANUAL(moderation_delay),
	{}
};
