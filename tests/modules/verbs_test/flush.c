// SPDX-License-Identifier: GPL-2.0
/* A flush gives a buffer back. It comes only when the QP has stopped, and then without delay. */

#include "verbs_test.h"

#define LENGTH 64

/* The flushed receive of @end must not take the message that its peer sends afterwards. */
static void check_buffer_is_free(struct vt *t, struct vt_end *end)
{
	vt_expect(t, end->qp->recv_cq, end, 1, IB_WC_WR_FLUSH_ERR);
	vt_fill(end->peer->buf, 0, LENGTH, 1);
	vt_send(t, end->peer, 2, 0, LENGTH);
	/* The answer comes after the device has served the doorbell. */
	vt_control(t, "counters");
	vt_settle();
	vt_untouched(t, end->buf, 0, end->header + LENGTH);
}

static int move_to_error(struct vt *t, struct vt_end *end, const char *fault)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_ERR };
	int err;

	vt_control(t, fault);
	err = ib_modify_qp(end->qp, &attr, IB_QP_STATE);
	vt_control(t, "fault clear");
	return err;
}

static void error_move_refused(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	vt_recv(t, a, 1, 0, LENGTH);
	vt_ok(t, move_to_error(t, a, "fault SET_QP_STATE 1 refuse"));
	vt_equal(t, vt_state(t, a), IB_QPS_ERR);
	check_buffer_is_free(t, a);

	vt_move(t, a, IB_QPS_RESET);
	vt_move(t, a->peer, IB_QPS_RESET);
	vt_connect(t, a, a->peer);
	vt_exchange(t, a->peer, 3, LENGTH);
}

static void error_move_and_reset_refused(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	vt_recv(t, a, 1, 0, LENGTH);
	vt_equal(t, move_to_error(t, a, "fault SET_QP_STATE 1+ refuse"), -EPROTO);
	vt_quiet(t, a->qp->recv_cq);
	vt_move(t, a, IB_QPS_ERR);
	check_buffer_is_free(t, a);
}

static void fatal_event_of_running_qp(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	char command[64];

	vt_recv(t, a, 1, 0, LENGTH);
	snprintf(command, sizeof(command), "qp-fatal %u", a->qp->qp_num);
	vt_control(t, command);
	check_buffer_is_free(t, a);
}

#define BUSY_MESSAGES 64

/* Each completion of the busy pair is replaced at once, so no poll finds the CQ empty. */
static void flush_on_busy_cq(struct vt *t)
{
	struct ib_cq *cq = vt_cq(t, 8 * BUSY_MESSAGES);
	struct vt_end *busy = VT_PAIR(t, .depth = 2 * BUSY_MESSAGES, .cq = cq);
	struct vt_end *failed = VT_PAIR(t, .depth = 4, .cq = cq);
	struct ib_wc wc = {};
	int polls;

	for (int i = 0; i < BUSY_MESSAGES; i++) {
		vt_recv(t, busy->peer, 0, 0, 8);
		vt_send(t, busy, 0, 0, 8);
	}
	vt_recv(t, failed, 1, 0, 8);
	vt_control(t, "counters");
	vt_move(t, failed, IB_QPS_ERR);

	for (polls = 0; wc.qp != failed->qp; polls++) {
		vt_check(t, polls <= 2 * cq->cqe, "no flush in %d polls", polls);
		vt_check(t, vt_poll(t, cq, 1, &wc), "the busy QPs have stopped");
		if (wc.qp == busy->peer->qp) {
			vt_recv(t, busy->peer, 0, 0, 8);
			vt_send(t, busy, 0, 0, 8);
			usleep_range(500, 1000);
		}
	}
	vt_equal(t, wc.status, IB_WC_WR_FLUSH_ERR);
	vt_figure(t, "polls", polls);
}

const struct vt_case vt_flush_cases[] = {
	UD_MANUAL(error_move_refused), RC_MANUAL(error_move_refused),
	UD_MANUAL(error_move_and_reset_refused), RC_MANUAL(error_move_and_reset_refused),
	UD_MANUAL(fatal_event_of_running_qp), RC_MANUAL(fatal_event_of_running_qp),
	UD_MANUAL(flush_on_busy_cq),
	{}
};
