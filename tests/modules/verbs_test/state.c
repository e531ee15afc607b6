// SPDX-License-Identifier: GPL-2.0
/* QP states: transitions, flushing, draining, reset and reuse. */

#include "verbs_test.h"

#define PENDING 6

static void flushed(struct vt *t, struct ib_cq *cq, struct vt_end *end, u64 first, u32 count)
{
	for (u64 id = first; id < first + count; id++)
		vt_expect(t, cq, end, id, IB_WC_WR_FLUSH_ERR);
	vt_quiet(t, cq);
}

static void flush_receives(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	for (int id = 0; id < PENDING; id++)
		vt_recv(t, a, id, 0, 8);
	vt_ok(t, ib_req_notify_cq(a->qp->recv_cq, IB_CQ_NEXT_COMP));
	vt_move(t, a, IB_QPS_ERR);
	vt_equal(t, vt_state(t, a), IB_QPS_ERR);
	vt_await_event(t, a->qp->recv_cq, 0);
	flushed(t, a->qp->recv_cq, a, 0, PENDING);
}

/* What the device completed before the move is still a success, and comes first. */
static void flush_after_successes(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	for (int id = 0; id < PENDING; id++)
		vt_recv(t, b, id, 0, 8);
	for (int id = 0; id < 2; id++) {
		vt_send(t, a, id, 0, 8);
		vt_sent(t, a, id, IB_WC_SEND);
	}
	vt_settle();
	vt_move(t, b, IB_QPS_ERR);
	vt_received(t, b, 0, 8);
	vt_received(t, b, 1, 8);
	flushed(t, b->qp->recv_cq, b, 2, PENDING - 2);
}

/* The peer has no receives, so everything waits behind the first send. */
static void flush_both_send_queues(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *old = vt_expose(t, a, VT_REMOTE), *mr = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, PENDING);

	vt_map(t, mr, a->buf, 0, 64);
	vt_send_wr(&w[0], a, 0, 0, 8);
	vt_invalidate_wr(&w[1], 1, old->rkey);
	vt_send_wr(&w[2], a, 2, 0, 8);
	vt_reg_wr(&w[3], 3, mr, VT_REMOTE);
	vt_invalidate_wr(&w[4], 4, mr->rkey);
	vt_send_wr(&w[5], a, 5, 0, 8);
	w[1].wr.send_flags |= IB_SEND_FENCE;
	w[2].wr.send_flags = 0;
	w[3].wr.send_flags = 0;
	vt_post(t, a, w, PENDING);
	vt_quiet(t, a->qp->send_cq);

	vt_ok(t, ib_req_notify_cq(a->qp->send_cq, IB_CQ_NEXT_COMP));
	vt_move(t, a, IB_QPS_ERR);
	vt_await_event(t, a->qp->send_cq, 0);
	flushed(t, a->qp->send_cq, a, 0, PENDING);
}

/* A device that cannot be stalled sends some of them before the move. */
static void flush_sends(struct vt *t)
{
	enum ib_wc_status last = IB_WC_SUCCESS;
	struct vt_end *a = VT_PAIR(t);
	int count = 0;

	vt_ok(t, ib_req_notify_cq(a->qp->send_cq, IB_CQ_NEXT_COMP));
	vt_control(t, "stall");
	for (int id = 0; id < PENDING; id++)
		vt_send(t, a, id, 0, 8);
	vt_move(t, a, IB_QPS_ERR);
	vt_control(t, "resume");
	vt_await_event(t, a->qp->send_cq, 0);
	for (int id = 0; id < PENDING; id++) {
		struct ib_wc wc;

		vt_check(t, vt_poll(t, a->qp->send_cq, 1, &wc), "send %d never completed", id);
		vt_equal(t, wc.wr_id, id);
		vt_check(t, wc.status == last || wc.status == IB_WC_WR_FLUSH_ERR,
			 "send %d ended with '%s'", id, ib_wc_status_msg(wc.status));
		last = wc.status;
		count += last == IB_WC_WR_FLUSH_ERR;
	}
	vt_quiet(t, a->qp->send_cq);
	vt_figure(t, "flushed", count);
}

/* More in all than the queues hold, so flushing must free their slots. */
static void post_after_error(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 4);
	struct ib_cq *send_cq = a->qp->send_cq, *recv_cq = a->qp->recv_cq;

	vt_move(t, a, IB_QPS_ERR);
	for (int id = 0; id < 20; id++) {
		int sends = vt_events(send_cq), recvs = vt_events(recv_cq);
		struct vt_wr w;

		vt_ok(t, ib_req_notify_cq(send_cq, IB_CQ_NEXT_COMP));
		vt_send_wr(&w, a, id, 0, 8);
		w.wr.send_flags = id % 2 ? IB_SEND_SIGNALED : 0;
		vt_post(t, a, &w, 1);
		vt_await_event(t, send_cq, sends);
		vt_expect(t, send_cq, a, id, IB_WC_WR_FLUSH_ERR);

		vt_ok(t, ib_req_notify_cq(recv_cq, IB_CQ_NEXT_COMP));
		vt_recv(t, a, id, 0, 8);
		vt_await_event(t, recv_cq, recvs);
		vt_expect(t, recv_cq, a, id, IB_WC_WR_FLUSH_ERR);
	}
}

static void post_too_early(struct vt *t)
{
	struct vt_end *a = vt_end(t, (struct vt_shape){});
	const struct ib_send_wr *bad_send;
	const struct ib_recv_wr *bad_recv;
	struct vt_wr w;

	vt_recv_wr(&w, a, 0, 0, 8);
	vt_equal(t, ib_post_recv(a->qp, &w.recv, &bad_recv), -EINVAL);
	vt_check(t, bad_recv == &w.recv, "bad_wr is not set");
	for (enum ib_qp_state next = IB_QPS_INIT; next <= IB_QPS_RTS; next++) {
		bad_send = NULL;
		vt_send_wr(&w, a, 0, 0, 8);
		vt_equal(t, ib_post_send(a->qp, &w.wr, &bad_send), -EINVAL);
		vt_check(t, bad_send == &w.wr, "bad_wr is not set");
		vt_move(t, a, next);
		/* Receives may be posted from INIT on. */
		vt_recv(t, a, next, 0, 8);
	}
	for (int id = IB_QPS_INIT; id <= IB_QPS_RTS; id++) {
		vt_send(t, a, id, 0, 8);
		vt_received(t, a, id, 8);
	}
}

struct drained {
	struct ib_cqe cqe;
	atomic_t done;
};

static void count_drained(struct ib_cq *cq, struct ib_wc *wc)
{
	atomic_inc(&container_of(wc->wr_cqe, struct drained, cqe)->done);
}

/* When ib_drain_qp() returns, every request has had its callback. */
static void drain(struct vt *t)
{
	for (int context = 0; context <= IB_POLL_DIRECT; context++) {
		struct drained *count = vt_alloc(t, sizeof(*count));
		struct ib_mr *mr = vt_mr(t, 1);
		struct vt_end *a = VT_PAIR(t, .cq = vt_core_cq(t, 128, 0, context));
		u64 id = (uintptr_t)&count->cqe;
		struct vt_wr w;

		count->cqe.done = count_drained;
		for (int i = 0; i < PENDING; i++) {
			vt_recv(t, a, id, 0, 8);
			vt_send(t, a, id, 0, 8);
		}
		vt_map(t, mr, a->buf, 0, 64);
		vt_reg_wr(&w, id, mr, VT_REMOTE);
		vt_post(t, a, &w, 1);
		ib_drain_qp(a->qp);
		vt_equal(t, atomic_read(&count->done), 2 * PENDING + 1);
		/* An idle QP, and one that is in ERR already. */
		ib_drain_qp(a->peer->qp);
		ib_drain_qp(a->qp);
	}
}

static void drain_receives(struct vt *t)
{
	struct drained *count = vt_alloc(t, sizeof(*count));
	struct vt_end *a = VT_PAIR(t, .cq = vt_core_cq(t, 128, 0, IB_POLL_SOFTIRQ));

	count->cqe.done = count_drained;
	for (int i = 0; i < PENDING; i++)
		vt_recv(t, a, (uintptr_t)&count->cqe, 0, 8);
	ib_drain_rq(a->qp);
	vt_equal(t, atomic_read(&count->done), PENDING);
}

/* ib_drain_sq() posts a WRITE whatever the QP's type, and warns if that is refused. */
static void drain_marker(struct vt *t)
{
	struct ib_rdma_wr marker = { .wr = { .wr_id = 1, .opcode = IB_WR_RDMA_WRITE } };
	struct vt_end *a = VT_PAIR(t);

	vt_move(t, a, IB_QPS_ERR);
	vt_ok(t, ib_post_send(a->qp, &marker.wr, NULL));
	flushed(t, a->qp->send_cq, a, 1, 1);
}

/* A consumer whose connection attempt fails drains a QP that never got to RTS. */
static void drain_unconnected(struct vt *t)
{
	struct ib_cq *cq = vt_core_cq(t, 16, 0, IB_POLL_SOFTIRQ);
	struct vt_end *a = vt_end(t, (struct vt_shape){ .cq = cq });

	vt_move(t, a, IB_QPS_INIT);
	ib_drain_qp(a->qp);
	vt_equal(t, vt_state(t, a), IB_QPS_ERR);
}

static void use_all_queues(struct vt *t, struct vt_end *a, u32 seed)
{
	struct ib_mr *mr;
	struct vt_wr w;

	for (int i = 0; i < 5; i++)
		vt_exchange(t, a, seed + i, 100);
	if (t->type != IB_QPT_RC)
		return;
	mr = vt_expose(t, a->peer, VT_REMOTE);
	vt_fill(a->peer->buf, 0, 2000, seed);
	vt_rdma_wr(&w, a, IB_WR_RDMA_READ, 1, 0, 2000, mr, 0);
	vt_post(t, a, &w, 1);
	vt_sent(t, a, 1, IB_WC_RDMA_READ);
	vt_verify(t, a->buf, 0, 2000, seed);
}

/* From RTS and from ERR, with requests pending that must never complete afterwards. */
static void reset_and_reuse(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 8), *b = a->peer;

	for (u32 round = 0; round < 4; round++) {
		use_all_queues(t, a, round << 8);
		vt_recv(t, a, 77, 0, 8);
		if (round % 2) {
			vt_move(t, a, IB_QPS_ERR);
			flushed(t, a->qp->recv_cq, a, 77, 1);
		} else if (t->type == IB_QPT_RC) {
			vt_send(t, a, 78, 0, 8);
		}
		vt_move(t, a, IB_QPS_RESET);
		vt_move(t, b, IB_QPS_RESET);
		vt_equal(t, vt_state(t, a), IB_QPS_RESET);
		a->shape.psn = 0x345678 * (round + 1);
		b->shape.psn = a->shape.psn;
		vt_connect(t, a, b);
		vt_quiet(t, a->qp->send_cq);
		vt_quiet(t, a->qp->recv_cq);
		vt_exchange(t, b, round, 100);
	}
}

/* Completions from before a reset must not be taken for those of later requests. */
static void reset_with_unpolled_completions(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_wc wc;

	vt_recv(t, b, 1, 0, 8);
	vt_send(t, a, 1, 0, 8);
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_settle();
	vt_move(t, a, IB_QPS_RESET);
	vt_move(t, b, IB_QPS_RESET);
	vt_connect(t, a, b);
	vt_recv(t, b, 2, 0, 16);
	while (ib_poll_cq(b->qp->recv_cq, 1, &wc) > 0)
		vt_equal(t, wc.wr_id, 1);
	vt_send(t, a, 2, 0, 16);
	vt_received(t, b, 2, 16);
}

static void refused(struct vt *t, struct vt_end *a, struct ib_qp_attr *attr, int mask)
{
	enum ib_qp_state from = vt_state(t, a);
	int err = ib_modify_qp(a->qp, attr, mask);

	vt_check(t, err == -EINVAL, "state %d to %d with mask %#x gave %d", from, attr->qp_state,
		 mask, err);
	vt_equal(t, vt_state(t, a), from);
}

static void illegal_transitions(struct vt *t)
{
	static const struct {
		enum ib_qp_state state;
		u32 legal;
	} walk[] = {
		{ IB_QPS_RESET, 0 },
		{ IB_QPS_INIT, BIT(IB_QPS_INIT) },
		{ IB_QPS_RTR, 0 },
		{ IB_QPS_RTS, BIT(IB_QPS_RTS) | BIT(IB_QPS_SQD) },
		{ IB_QPS_ERR, 0 },
	};
	struct vt_end *a = vt_end(t, (struct vt_shape){});
	struct ib_qp_attr attr;

	for (int i = 0; i < ARRAY_SIZE(walk); i++) {
		enum ib_qp_state next = i + 1 < ARRAY_SIZE(walk) ? walk[i + 1].state : IB_QPS_RESET;
		u32 legal = walk[i].legal | BIT(next) | BIT(IB_QPS_RESET);
		int mask;

		if (walk[i].state != IB_QPS_RESET)
			legal |= BIT(IB_QPS_ERR);
		for (enum ib_qp_state to = IB_QPS_RESET; to <= IB_QPS_ERR; to++)
			if (!(legal & BIT(to)))
				refused(t, a, &attr, vt_transition(t, a, to, &attr));

		/* The legal move, short of one attribute or with one too many. */
		mask = vt_transition(t, a, next, &attr);
		for (int bit = IB_QP_STATE << 1; bit <= IB_QP_DEST_QPN; bit <<= 1)
			if (mask & bit)
				refused(t, a, &attr, mask & ~bit);
		refused(t, a, &attr, mask | IB_QP_CAP);
		vt_move(t, a, next);
	}
}

const struct vt_case vt_state_cases[] = {
	UD_CASE(flush_receives), RC_CASE(flush_receives),
	UD_CASE(flush_after_successes), RC_CASE(flush_after_successes),
	UD_CASE(flush_sends), RC_CASE(flush_sends),
	RC_CASE(flush_both_send_queues),
	UD_CASE(post_after_error), RC_CASE(post_after_error),
	UD_CASE(post_too_early), RC_CASE(post_too_early),
	RC_CASE(drain),
	RC_CASE(drain_unconnected),
	UD_CASE(drain_receives),
	UD_CASE(drain_marker), RC_CASE(drain_marker),
	UD_CASE(reset_and_reuse), RC_CASE(reset_and_reuse),
	UD_CASE(reset_with_unpolled_completions), RC_CASE(reset_with_unpolled_completions),
	UD_CASE(illegal_transitions), RC_CASE(illegal_transitions),
	{}
};
