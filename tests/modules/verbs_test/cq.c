// SPDX-License-Identifier: GPL-2.0
/* CQs: sizes, ib_core's poll contexts and pool, budgets, and sharing between QPs. */

#include "verbs_test.h"

#define BURST 32

static void cq_sizes(struct vt *t)
{
	const u32 most = t->dev->attrs.max_cqe;
	const u32 sizes[] = { 1, 63, 64, 65, 513, 4097, most };
	struct ib_cq *cq;

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		cq = vt_core_cq(t, sizes[i], 0, IB_POLL_DIRECT);
		vt_check(t, cq->cqe >= sizes[i], "asked for %u entries, got %d", sizes[i], cq->cqe);
		vt_destroy(t, cq);
	}
	cq = ib_alloc_cq(t->dev, NULL, most + 1, 0, IB_POLL_DIRECT);
	if (!IS_ERR(cq))
		ib_free_cq(cq);
	vt_equal(t, PTR_ERR_OR_ZERO(cq), -EINVAL);
}

struct tally {
	struct ib_cqe cqe;
	enum ib_poll_context context;
	atomic_t done;
	atomic_t wrong;
};

static bool runs_in(enum ib_poll_context context)
{
	if (context == IB_POLL_SOFTIRQ)
		return in_serving_softirq();
	return in_task() && !!current_work() == (context != IB_POLL_DIRECT);
}

static void count_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct tally *tally = container_of(wc->wr_cqe, struct tally, cqe);

	if (wc->status != IB_WC_SUCCESS || !runs_in(tally->context))
		atomic_inc(&tally->wrong);
	atomic_inc(&tally->done);
}

/* Bursts of every size up to BURST, each of which must wake the CQ anew. */
static void run_bursts(struct vt *t, struct ib_cq *cq, struct tally *tally)
{
	struct vt_end *a = VT_PAIR(t, .cq = cq), *b = a->peer;
	u64 id = (uintptr_t)&tally->cqe;
	int due = 0;

	tally->cqe.done = count_done;
	tally->context = cq->poll_ctx;
	for (int burst = 1; burst <= BURST; burst *= 2) {
		unsigned long deadline = jiffies + VT_TIMEOUT;

		for (int i = 0; i < burst; i++) {
			vt_recv(t, b, id, 0, 64);
			vt_send(t, a, id, 0, 64);
		}
		due += 2 * burst;
		while (atomic_read(&tally->done) < due && time_before(jiffies, deadline)) {
			if (cq->poll_ctx == IB_POLL_DIRECT)
				ib_process_cq_direct(cq, BURST);
			usleep_range(100, 200);
		}
		vt_equal(t, atomic_read(&tally->done), due);
	}
	vt_equal(t, atomic_read(&tally->wrong), 0);
	vt_destroy(t, a->qp);
	vt_destroy(t, b->qp);
}

static void poll_in(struct vt *t, enum ib_poll_context context, int vector)
{
	struct tally *tally = vt_alloc(t, sizeof(*tally));

	run_bursts(t, vt_core_cq(t, 2 * BURST, vector, context), tally);
}

static void poll_direct(struct vt *t)
{
	poll_in(t, IB_POLL_DIRECT, 0);
}

static void poll_softirq(struct vt *t)
{
	poll_in(t, IB_POLL_SOFTIRQ, 0);
}

static void poll_workqueue(struct vt *t)
{
	poll_in(t, IB_POLL_WORKQUEUE, 0);
}

static void poll_unbound_workqueue(struct vt *t)
{
	poll_in(t, IB_POLL_UNBOUND_WORKQUEUE, 0);
}

static void every_vector(struct vt *t)
{
	for (int vector = 0; vector < t->dev->num_comp_vectors; vector++)
		poll_in(t, IB_POLL_SOFTIRQ, vector);
}

/* What nvme-rdma takes for a queue of 128. */
#define POOL_ENTRIES (4 * 128 + 1)

static void put_pooled(void *cq)
{
	ib_cq_pool_put(cq, POOL_ENTRIES);
}

static struct ib_cq *get_pooled(struct vt *t, enum ib_poll_context context)
{
	struct ib_cq *cq = vt_made(t, ib_cq_pool_get(t->dev, POOL_ENTRIES, 0, context));

	vt_defer(t, put_pooled, cq);
	return cq;
}

static void cq_pool(struct vt *t)
{
	/* The pool would allocate without end if CQs did not report their size. */
	vt_check(t, vt_cq(t, POOL_ENTRIES)->cqe >= POOL_ENTRIES, "a CQ reports too few entries");
	for (int context = 0; context <= IB_POLL_LAST_POOL_TYPE; context++) {
		struct tally *tally = vt_alloc(t, sizeof(*tally));
		struct ib_cq *cq = get_pooled(t, context);

		vt_check(t, get_pooled(t, context) == cq, "the pool did not share its CQ");
		run_bursts(t, cq, tally);
	}
}

/* One acknowledgment may cover a whole list: no budget may lose, repeat or reorder any of it. */
static void budgets(struct vt *t)
{
	static const int budgets[] = { 1, 2, 3, 16, BURST + 1 };
	struct ib_wc *wc = vt_alloc(t, (BURST + 2) * sizeof(*wc));
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, BURST);

	for (int round = 0; round < ARRAY_SIZE(budgets); round++) {
		int budget = budgets[round];

		for (int i = 0; i < BURST; i++) {
			vt_recv(t, b, i, 0, 8);
			vt_send_wr(&w[i], a, i, 0, 8);
		}
		vt_post(t, a, w, BURST);
		for (int i = 0; i < BURST; i++)
			vt_received(t, b, i, 8);
		vt_equal(t, ib_poll_cq(a->qp->send_cq, 0, wc), 0);
		for (int next = 0; next < BURST;) {
			int got;

			wc[budget].wr_id = U64_MAX;
			got = vt_poll(t, a->qp->send_cq, budget, wc);
			vt_check(t, got, "send %d never completed at budget %d", next, budget);
			vt_check(t, wc[budget].wr_id == U64_MAX, "a poll wrote past its budget");
			for (int i = 0; i < got; i++, next++) {
				vt_equal(t, wc[i].wr_id, next);
				vt_equal(t, wc[i].status, IB_WC_SUCCESS);
			}
		}
	}
	vt_quiet(t, a->qp->send_cq);
}

#define SHARERS 6

static void shared_cq(struct vt *t)
{
	struct ib_cq *cq = vt_cq(t, SHARERS * 2 * BURST);
	int sent[SHARERS] = {}, received[SHARERS] = {};
	struct vt_end *ends[SHARERS];

	for (int i = 0; i < SHARERS; i += 2) {
		ends[i] = VT_PAIR(t, .cq = cq);
		ends[i + 1] = ends[i]->peer;
	}
	for (int n = 0; n < BURST; n++) {
		for (int i = 0; i < SHARERS; i++) {
			vt_recv(t, ends[i]->peer, n * SHARERS + (i ^ 1), 0, 8);
			vt_send(t, ends[i], n * SHARERS + i, 0, 8);
		}
	}
	for (int n = 0; n < SHARERS * 2 * BURST; n++) {
		struct ib_wc wc;
		int i, *next;

		vt_check(t, vt_poll(t, cq, 1, &wc), "only %d completions came", n);
		vt_equal(t, wc.status, IB_WC_SUCCESS);
		i = wc.wr_id % SHARERS;
		next = wc.opcode == IB_WC_RECV ? &received[i] : &sent[i];
		vt_check(t, wc.qp == ends[i]->qp, "request %llu names the wrong QP", wc.wr_id);
		vt_equal(t, wc.wr_id / SHARERS, (*next)++);
	}
	vt_quiet(t, cq);
}

/* Reports whether the id was in fact reused, which is the device's choice. */
static void reused_qp_id(struct vt *t)
{
	enum { OLD, NEW };
	struct ib_cq *cq = vt_cq(t, 64);
	struct vt_end *other = vt_end(t, (struct vt_shape){});
	struct vt_end *end = vt_end(t, (struct vt_shape){ .cq = cq });
	u32 old_number = end->qp->qp_num;
	int stale = 0;
	struct ib_wc wc;

	vt_connect(t, other, end);
	for (int i = 0; i < 4; i++) {
		vt_recv(t, end, OLD, 0, 8);
		vt_send(t, other, i, 0, 8);
		vt_sent(t, other, i, IB_WC_SEND);
		vt_recv(t, other, i, 0, 8);
		vt_send(t, end, OLD, 0, 8);
		vt_received(t, other, i, 8);
	}
	vt_settle();
	vt_move(t, other, IB_QPS_RESET);
	vt_destroy(t, end->qp);

	end = vt_end(t, (struct vt_shape){ .cq = cq });
	vt_figure(t, "reused", end->qp->qp_num == old_number);
	vt_connect(t, other, end);
	vt_recv(t, end, NEW, 0, 8);
	/* With no receive to meet it, an RC send stays pending. */
	if (t->type == IB_QPT_RC)
		vt_send(t, end, NEW, 0, 8);
	vt_settle();
	for (; ib_poll_cq(cq, 1, &wc) > 0; stale++)
		vt_check(t, wc.wr_id == OLD, "an old CQE completed a request of the new QP");

	vt_send(t, other, 0, 0, 8);
	vt_received(t, end, NEW, 8);
	vt_check(t, !stale, "completions outlived their QP");
}

/* The CQ goes while its events are on their way. */
static void destroy_under_events(struct vt *t)
{
	struct vt_wr *w = vt_wrs(t, 8);

	for (int round = 0; round < 8; round++) {
		struct ib_cq *cq = vt_cq(t, 64);
		struct vt_cq *counter = cq->cq_context;
		struct vt_end *a = VT_PAIR(t, .cq = cq), *b = a->peer;
		int events;

		for (int i = 0; i <= round; i++) {
			vt_recv(t, b, i, 0, 8);
			vt_send_wr(&w[i], a, i, 0, 8);
		}
		vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
		vt_post(t, a, w, round + 1);
		vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
		vt_destroy(t, a->qp);
		vt_destroy(t, b->qp);
		vt_destroy(t, cq);
		events = atomic_read(&counter->events);
		vt_settle();
		vt_equal(t, atomic_read(&counter->events), events);
	}
}

const struct vt_case vt_cq_cases[] = {
	UD_CASE(cq_sizes),
	UD_CASE(poll_direct), RC_CASE(poll_direct),
	UD_CASE(poll_softirq), RC_CASE(poll_softirq),
	UD_CASE(poll_workqueue), RC_CASE(poll_workqueue),
	UD_CASE(poll_unbound_workqueue), RC_CASE(poll_unbound_workqueue),
	UD_CASE(every_vector),
	UD_CASE(cq_pool), RC_CASE(cq_pool),
	UD_CASE(budgets), RC_CASE(budgets),
	UD_CASE(shared_cq), RC_CASE(shared_cq),
	UD_CASE(reused_qp_id), RC_CASE(reused_qp_id),
	UD_CASE(destroy_under_events), RC_CASE(destroy_under_events),
	{}
};
