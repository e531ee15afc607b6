// SPDX-License-Identifier: GPL-2.0
/* The cost of the data path: instructions inside each verb, with interrupts off. */

#include "verbs_test.h"

#define DEPTH		128
/* Whole laps of the rings, so that their ends count as often as they occur. */
#define REQUESTS	(4 * DEPTH)
#define MESSAGE		64
#define BATCH		16

enum part { POST_RECV, POST_SEND, POLL, PARTS };

struct bench {
	struct vt_end *a;
	/* A message on another pair tells that the device has caught up. */
	struct vt_end *marker;
	struct vt_wr w[BATCH];
	struct ib_wc wc[BATCH];
	u64 empty;
	u64 cost[PARTS];
};

static noinline u64 time_post_recv(struct ib_qp *qp, struct ib_recv_wr *list, int *result)
{
	const struct ib_recv_wr *bad;
	struct vt_stopwatch watch = vt_start();

	*result = ib_post_recv(qp, list, &bad);
	return vt_stop(watch);
}

static noinline u64 time_post_send(struct ib_qp *qp, struct ib_send_wr *list, int *result)
{
	const struct ib_send_wr *bad;
	struct vt_stopwatch watch = vt_start();

	*result = ib_post_send(qp, list, &bad);
	return vt_stop(watch);
}

static noinline u64 time_poll(struct ib_cq *cq, struct ib_wc *wc, int *result)
{
	struct vt_stopwatch watch = vt_start();

	*result = ib_poll_cq(cq, BATCH, wc);
	return vt_stop(watch);
}

/* Counts every poll that it takes to collect the completions. */
static void collect(struct vt *t, struct bench *bench, struct ib_cq *cq, int count)
{
	for (int polls = 0, got; count; count -= got) {
		vt_check(t, polls++ < 2 * BATCH, "%d completions never came", count);
		vt_exchange(t, bench->marker, 0, MESSAGE);
		bench->cost[POLL] += time_poll(cq, bench->wc, &got) - bench->empty;
		vt_check(t, got >= 0 && got <= count, "a poll gave %d", got);
		for (int i = 0; i < got; i++)
			vt_equal(t, bench->wc[i].status, IB_WC_SUCCESS);
	}
}

static void one_list(struct vt *t, struct bench *bench, int length)
{
	struct vt_end *a = bench->a, *b = a->peer;
	struct vt_wr *w = bench->w;
	int err;

	for (int i = 0; i < length; i++)
		vt_recv_wr(&w[i], b, i, 0, MESSAGE);
	bench->cost[POST_RECV] +=
		time_post_recv(b->qp, vt_recv_list(w, length), &err) - bench->empty;
	vt_ok(t, err);
	for (int i = 0; i < length; i++)
		vt_send_wr(&w[i], a, i, 0, MESSAGE);
	bench->cost[POST_SEND] +=
		time_post_send(a->qp, vt_send_list(w, length), &err) - bench->empty;
	vt_ok(t, err);
	collect(t, bench, b->qp->recv_cq, length);
	collect(t, bench, a->qp->send_cq, length);
}

/* Signalled sends of one SGE, in lists of the argument's length. Reports the total of each verb. */
static void bench_lists(struct vt *t)
{
	struct bench *bench = vt_alloc(t, sizeof(*bench));

	vt_check(t, is_power_of_2(t->arg) && t->arg <= BATCH, "no lists of %d", t->arg);
	bench->a = VT_PAIR(t, .depth = DEPTH);
	bench->marker = VT_PAIR(t);
	bench->empty = vt_empty_measurement();
	for (int done = 0; done < REQUESTS; done += t->arg)
		one_list(t, bench, t->arg);
	vt_figure(t, "requests", REQUESTS);
	vt_figure(t, "post_recv", bench->cost[POST_RECV]);
	vt_figure(t, "post_send", bench->cost[POST_SEND]);
	vt_figure(t, "poll", bench->cost[POLL]);
}

/* An empty poll of a CQ that serves the argument's number of QPs. */
static void bench_idle_poll(struct vt *t)
{
	struct vt_shape shape = { .cq = vt_cq(t, 4096), .depth = 1, .buffer = PAGE_SIZE };
	struct ib_wc *wc = vt_alloc(t, BATCH * sizeof(*wc));
	int got;

	for (int i = 0; i < t->arg; i++) {
		struct vt_end *end = vt_end(t, shape);

		for (enum ib_qp_state state = IB_QPS_INIT; state <= IB_QPS_RTS; state++)
			vt_move(t, end, state);
	}
	vt_figure(t, "poll", time_poll(shape.cq, wc, &got) - vt_empty_measurement());
	vt_equal(t, got, 0);
}

static void post_lists(struct vt *t, bool receives)
{
	struct vt_end *a = VT_PAIR(t, .depth = DEPTH);
	struct vt_wr *w = vt_wrs(t, BATCH);

	for (int i = 0; i < BATCH; i++)
		(receives ? vt_recv_wr : vt_send_wr)(&w[i], a, i, 0, MESSAGE);
	for (int list = 0; list < t->arg; list++) {
		if (receives)
			vt_ok(t, ib_post_recv(a->qp, vt_recv_list(w, BATCH), NULL));
		else
			vt_post(t, a, w, BATCH);
	}
}

/* These post the argument's number of lists of 16, for a caller that counts doorbells. */
static void bench_send_doorbells(struct vt *t)
{
	post_lists(t, false);
}

static void bench_receive_doorbells(struct vt *t)
{
	post_lists(t, true);
}

const struct vt_case vt_bench_cases[] = {
	UD_MANUAL(bench_lists), RC_MANUAL(bench_lists),
	UD_MANUAL(bench_idle_poll),
	UD_MANUAL(bench_send_doorbells), RC_MANUAL(bench_send_doorbells),
	UD_MANUAL(bench_receive_doorbells), RC_MANUAL(bench_receive_doorbells),
	{}
};
