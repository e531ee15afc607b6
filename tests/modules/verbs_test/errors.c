// SPDX-License-Identifier: GPL-2.0
/* Requests that fail: the status of the one that did, and the flush of all that follow. */

#include "verbs_test.h"

/* A key with a tag that its MR never had. */
static u32 bad_key(struct vt *t)
{
	return t->pd->local_dma_lkey ^ 0x55;
}

static void await_error_state(struct vt *t, struct vt_end *end)
{
	unsigned long deadline = jiffies + VT_TIMEOUT;

	while (vt_state(t, end) != IB_QPS_ERR && time_before(jiffies, deadline))
		usleep_range(500, 1000);
	vt_equal(t, vt_state(t, end), IB_QPS_ERR);
}

/*
 * Of four sends the third fails. The first is unsignalled and stays silent, the third is
 * unsignalled and completes all the same. The receive CQ learns of it without being polled.
 */
static void bad_local_key(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, 4);

	vt_recv(t, a, 9, 0, 8);
	vt_ok(t, ib_req_notify_cq(a->qp->recv_cq, IB_CQ_NEXT_COMP));
	for (int id = 0; id < 4; id++) {
		vt_recv(t, b, id, 0, 8);
		vt_send_wr(&w[id], a, id, 0, 8);
		w[id].wr.send_flags = id % 2 ? IB_SEND_SIGNALED : 0;
	}
	w[2].sge.lkey = bad_key(t);
	vt_post(t, a, w, 2);
	vt_received(t, b, 0, 8);
	vt_received(t, b, 1, 8);
	vt_settle();
	vt_post(t, a, w + 2, 2);
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_LOC_PROT_ERR);
	vt_expect(t, a->qp->send_cq, a, 3, IB_WC_WR_FLUSH_ERR);
	vt_await_event(t, a->qp->recv_cq, 0);
	vt_expect(t, a->qp->recv_cq, a, 9, IB_WC_WR_FLUSH_ERR);
	vt_quiet(t, b->qp->recv_cq);
	await_error_state(t, a);
}

/* The failure is in the middle of a list that uses both send queues. */
static void remote_error_in_list(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *remote = vt_expose(t, b, VT_REMOTE), *mr = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, 5);

	vt_map(t, mr, a->buf, 0, 64);
	vt_rdma_wr(&w[0], a, IB_WR_RDMA_WRITE, 0, 0, 3000, remote, 0);
	vt_reg_wr(&w[1], 1, mr, VT_REMOTE);
	vt_rdma_wr(&w[2], a, IB_WR_RDMA_WRITE, 2, 0, 3000, remote, b->buf->size);
	vt_invalidate_wr(&w[3], 3, mr->rkey);
	w[3].wr.send_flags |= IB_SEND_FENCE;
	vt_rdma_wr(&w[4], a, IB_WR_RDMA_WRITE, 4, 0, 8, remote, 0);
	vt_post(t, a, w, 5);
	vt_sent(t, a, 0, IB_WC_RDMA_WRITE);
	vt_sent(t, a, 1, IB_WC_REG_MR);
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_REM_ACCESS_ERR);
	vt_expect(t, a->qp->send_cq, a, 3, IB_WC_WR_FLUSH_ERR);
	vt_expect(t, a->qp->send_cq, a, 4, IB_WC_WR_FLUSH_ERR);
	await_error_state(t, a);
}

/* The specification leaves the status of a failed invalidation to the provider. */
static void bad_invalidation(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *remote = vt_expose(t, b, VT_REMOTE), *mr = vt_expose(t, a, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, 3);
	struct ib_wc wc;

	vt_rdma_wr(&w[0], a, IB_WR_RDMA_WRITE, 0, 0, 8, remote, 0);
	vt_invalidate_wr(&w[1], 1, ib_inc_rkey(mr->rkey));
	w[1].wr.send_flags = IB_SEND_FENCE;
	vt_fill(a->buf, 0, 8, 1);
	vt_rdma_wr(&w[2], a, IB_WR_RDMA_WRITE, 2, 0, 8, remote, 100);
	vt_post(t, a, w, 3);
	vt_sent(t, a, 0, IB_WC_RDMA_WRITE);
	vt_check(t, vt_poll(t, a->qp->send_cq, 1, &wc), "the invalidation never completed");
	vt_equal(t, wc.wr_id, 1);
	vt_check(t, wc.status != IB_WC_SUCCESS && wc.status != IB_WC_WR_FLUSH_ERR,
		 "the invalidation ended with '%s'", ib_wc_status_msg(wc.status));
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_WR_FLUSH_ERR);
	vt_untouched(t, b->buf, 100, 8);
}

static void read_into_bad_key(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE);
	struct vt_wr w;

	vt_fill(a->peer->buf, 0, 64, 1);
	vt_rdma_wr(&w, a, IB_WR_RDMA_READ, 1, 0, 64, mr, 0);
	w.sge.lkey = bad_key(t);
	vt_post(t, a, &w, 1);
	vt_expect(t, a->qp->send_cq, a, 1, IB_WC_LOC_PROT_ERR);
	vt_untouched(t, a->buf, 0, 64);
}

static void receive_too_short(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	vt_fill(a->buf, 0, 100, 1);
	vt_recv(t, b, 1, 0, 99);
	vt_recv(t, b, 2, 0, 99);
	vt_send(t, a, 1, 0, 100);
	vt_expect(t, b->qp->recv_cq, b, 1, IB_WC_LOC_LEN_ERR);
	vt_untouched(t, b->buf, b->header + 99, 100);
	vt_expect(t, b->qp->recv_cq, b, 2, IB_WC_WR_FLUSH_ERR);
	vt_expect(t, a->qp->send_cq, a, 1, IB_WC_REM_INV_REQ_ERR);
}

static void receiver_not_ready(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .impatient = true);

	vt_send(t, a, 1, 0, 8);
	vt_send(t, a, 2, 0, 8);
	vt_expect(t, a->qp->send_cq, a, 1, IB_WC_RNR_RETRY_EXC_ERR);
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_WR_FLUSH_ERR);
}

static void peer_gone(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .impatient = true);

	vt_move(t, a->peer, IB_QPS_RESET);
	vt_send(t, a, 1, 0, 8);
	vt_send(t, a, 2, 0, 8);
	vt_expect(t, a->qp->send_cq, a, 1, IB_WC_RETRY_EXC_ERR);
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_WR_FLUSH_ERR);
}

/* Nothing that the error set in motion may hit the QP once it has been reset. */
static void reuse_right_after_error(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr w;

	for (int round = 0; round < 5; round++) {
		vt_send_wr(&w, a, round, 0, 8);
		w.sge.lkey = bad_key(t);
		vt_post(t, a, &w, 1);
		vt_expect(t, a->qp->send_cq, a, round, IB_WC_LOC_PROT_ERR);
		vt_move(t, a, IB_QPS_RESET);
		vt_move(t, b, IB_QPS_RESET);
		vt_connect(t, a, b);
		vt_exchange(t, a, round, 100);
	}
	vt_settle();
	vt_equal(t, vt_state(t, a), IB_QPS_RTS);
}

/* Has the device fail the one request in a queue, with the argument as the vendor's code. */
static void inject(struct vt *t, struct vt_end *end, struct ib_cq *cq, const char *queue)
{
	char command[64];
	struct ib_wc wc;

	snprintf(command, sizeof(command), "qp-error %u %d %s", end->qp->qp_num, t->arg, queue);
	vt_control(t, command);
	vt_check(t, vt_poll(t, cq, 1, &wc), "the request never completed");
	vt_equal(t, wc.wr_id, 1);
	vt_check(t, wc.qp == end->qp, "the completion names the wrong QP");
	vt_equal(t, wc.vendor_err, t->arg);
	vt_figure(t, "status", wc.status);
}

/* The caller has stalled the device. */
static void injected_send_error(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .cq = vt_cq(t, 64));

	vt_send(t, a, 1, 0, 8);
	inject(t, a, a->qp->send_cq, "sq");
}

static void injected_receive_error(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .cq = vt_cq(t, 64));

	vt_recv(t, a, 1, 0, 8);
	inject(t, a, a->qp->recv_cq, "rq");
}

/* No error CQE comes with the event, so the flush is the driver's doing alone. */
static void fatal_event_flushes(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	char command[64];

	vt_recv(t, a, 1, 0, 8);
	vt_ok(t, ib_req_notify_cq(a->qp->recv_cq, IB_CQ_NEXT_COMP));
	snprintf(command, sizeof(command), "qp-fatal %u", a->qp->qp_num);
	vt_control(t, command);
	vt_await_event(t, a->qp->recv_cq, 0);
	vt_expect(t, a->qp->recv_cq, a, 1, IB_WC_WR_FLUSH_ERR);
	vt_equal(t, vt_state(t, a), IB_QPS_ERR);
	vt_send(t, a, 2, 0, 8);
	vt_expect(t, a->qp->send_cq, a, 2, IB_WC_WR_FLUSH_ERR);
}

const struct vt_case vt_error_cases[] = {
	UD_CASE(bad_local_key), RC_CASE(bad_local_key),
	RC_CASE(remote_error_in_list),
	RC_CASE(bad_invalidation),
	RC_CASE(read_into_bad_key),
	RC_CASE(receive_too_short),
	RC_CASE(receiver_not_ready),
	RC_CASE(peer_gone),
	UD_CASE(reuse_right_after_error), RC_CASE(reuse_right_after_error),
	UD_MANUAL(fatal_event_flushes), RC_MANUAL(fatal_event_flushes),
	UD_MANUAL(injected_send_error), RC_MANUAL(injected_send_error),
	UD_MANUAL(injected_receive_error), RC_MANUAL(injected_receive_error),
	{}
};
