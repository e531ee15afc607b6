// SPDX-License-Identifier: GPL-2.0
/*
 * Probes of the device behaviour in the ledger of docs/hardware.md. A figure has the name and the
 * value of the model's switch for that behaviour, if there is one. A probe harms only its own QPs.
 */

#include <linux/mm.h>
#include <net/netlink.h>
#include <uapi/rdma/rdma_netlink.h>

#include "harness/harness.h"

#define CQE_SIZE 64

static void free_message(void *message)
{
	nlmsg_free(message);
}

/* The number of CQEs that the driver has read, which 'rdma -dd res show cq' shows too. */
static u32 cqes_read(struct vt *t, struct ib_cq *cq)
{
	struct sk_buff *message = vt_made(t, nlmsg_new(NLMSG_DEFAULT_SIZE, GFP_KERNEL));
	struct nlattr *attr;
	bool named = false;
	int left;

	vt_defer(t, free_message, message);
	vt_check(t, t->dev->ops.fill_res_cq_entry, "the driver has no CQ attributes");
	vt_ok(t, t->dev->ops.fill_res_cq_entry(message, cq));
	nla_for_each_nested(attr, (struct nlattr *)message->data, left) {
		if (nla_type(attr) == RDMA_NLDEV_ATTR_DRIVER_STRING)
			named = !nla_strcmp(attr, "consumed");
		else if (named && nla_type(attr) == RDMA_NLDEV_ATTR_DRIVER_U32)
			return nla_get_u32(attr);
	}
	vt_check(t, false, "the driver does not count a CQ's CQEs");
	return 0;
}

/* Whether the device has written a CQE to a CQ that has no more work completions. */
static bool has_had_cqe(struct vt *t, struct ib_cq *cq)
{
	vt_settle();
	vt_quiet(t, cq);
	return cqes_read(t, cq);
}

/* Whether a request succeeds within a second. */
static bool succeeds(struct ib_cq *cq)
{
	struct ib_wc wc;

	for (int i = 0; i < 50; i++) {
		vt_settle();
		if (ib_poll_cq(cq, 1, &wc) == 1)
			return wc.status == IB_WC_SUCCESS;
	}
	return false;
}

static void disable(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	vt_recv(t, a, 1, 0, 8);
	vt_move(t, a, IB_QPS_ERR);
	vt_expect(t, a->qp->recv_cq, a, 1, IB_WC_WR_FLUSH_ERR);
	vt_figure(t, "error_cqe_on_disable", has_had_cqe(t, a->qp->recv_cq));
}

static void failure(struct vt *t)
{
	struct ib_mr *unregistered = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t);
	struct vt_wr w;

	vt_recv(t, a->peer, 1, 0, 8);
	vt_send_wr(&w, a, 1, 0, 8);
	w.sge.lkey = unregistered->lkey;
	vt_post(t, a, &w, 1);
	vt_check(t, !succeeds(a->qp->send_cq), "a send from an unregistered MR succeeded");
	if (has_had_cqe(t, a->qp->send_cq))
		vt_figure(t, "fatal_with_error_cqe", !!atomic_read(&a->fatal_events));
}

static void unsignalled_send(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct vt_wr w;

	vt_recv(t, a->peer, 1, 0, 8);
	vt_send_wr(&w, a, 1, 0, 8);
	w.wr.send_flags = 0;
	vt_post(t, a, &w, 1);
	vt_received(t, a->peer, 1, 8);
	vt_figure(t, "unsignalled_ud_cqes", has_had_cqe(t, a->qp->send_cq));
}

static void unsignalled_registration(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t);
	struct vt_wr w;

	vt_figure(t, "separate_rkeys", mr->lkey >> 8 != mr->rkey >> 8);
	vt_map(t, mr, a->buf, 0, 8);
	vt_reg_wr(&w, 1, mr, VT_REMOTE);
	w.wr.send_flags = 0;
	vt_post(t, a, &w, 1);
	vt_figure(t, "unsignalled_mmq_cqes", has_had_cqe(t, a->qp->send_cq));
}

static void free_mr_invalidation(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t);
	struct vt_wr w;

	vt_invalidate_wr(&w, 1, mr->rkey);
	vt_post(t, a, &w, 1);
	vt_figure(t, "strict_invalidate", !succeeds(a->qp->send_cq));
}

/* The first send uses the PSN doorbell up. The poll rings it after the second is acknowledged. */
static void old_psn(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	for (u64 id = 1; id <= 2; id++) {
		vt_recv(t, a->peer, id, 0, 8);
		vt_send(t, a, id, 0, 8);
		vt_received(t, a->peer, id, 8);
		vt_settle();
	}
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_figure(t, "answers_old_psn", succeeds(a->qp->send_cq));
}

/* The send draws RNR NAKs until its receive is posted. */
static void naks(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	vt_send(t, a, 1, 0, 8);
	vt_figure(t, "nak_cqes", has_had_cqe(t, a->qp->send_cq));
	vt_recv(t, a->peer, 1, 0, 8);
	vt_received(t, a->peer, 1, 8);
	vt_figure(t, "completes_after_nak", succeeds(a->qp->send_cq));
}

static void reset(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	vt_exchange(t, a, 1, 8);
	vt_exchange(t, a, 2, 8);
	vt_move(t, a, IB_QPS_RESET);
	vt_move(t, b, IB_QPS_RESET);
	vt_connect(t, a, b);
	vt_recv(t, b, 3, 0, 8);
	vt_send(t, a, 3, 0, 8);
	vt_figure(t, t->type == IB_QPT_RC ? "reset_rewinds_rc" : "reset_rewinds_ud",
		  succeeds(a->qp->send_cq) && succeeds(b->qp->recv_cq));
}

static void three_sges(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .send_sges = 3);
	struct ib_sge list[] = { vt_sge(a, 0, 8), vt_sge(a, 8, 8), vt_sge(a, 16, 8) };
	struct vt_wr w;

	vt_recv(t, a->peer, 1, 0, 24);
	vt_send_wr(&w, a, 1, 0, 24);
	w.wr.sg_list = list;
	w.wr.num_sge = ARRAY_SIZE(list);
	vt_post(t, a, &w, 1);
	vt_figure(t, "two_ud_sges", !succeeds(a->qp->send_cq));
}

static void ids(struct vt *t)
{
	struct ib_qp *first = vt_end(t, (struct vt_shape){})->qp;
	u32 number = first->qp_num;

	vt_destroy(t, first);
	vt_figure(t, "reuse_ids", vt_end(t, (struct vt_shape){})->qp->qp_num == number);
}

static void check_memory(struct vt *t, u64 bytes)
{
	vt_check(t, bytes < (u64)si_mem_available() * PAGE_SIZE / 4, "too little memory is free");
}

/* Returns whether firmware refused a create command. Any other error fails the case. */
static bool is_refusal(struct vt *t, void *object)
{
	if (PTR_ERR_OR_ZERO(object) == -EPROTO)
		return true;
	vt_made(t, object);
	return false;
}

static void largest_cq(struct vt *t)
{
	struct ib_cq_init_attr attr = { .cqe = t->dev->attrs.max_cqe };
	struct ib_cq *cq;

	check_memory(t, (u64)attr.cqe * CQE_SIZE);
	cq = ib_create_cq(t->dev, NULL, NULL, NULL, &attr);
	/* The driver lowers max_cqe if firmware refuses a larger CQ at probe. */
	vt_figure(t, "small_cqs", is_refusal(t, cq) || attr.cqe <= t->dev->attrs.max_qp_wr);
	if (!IS_ERR(cq))
		ib_destroy_cq(cq);
}

static void deepest_qp(struct vt *t)
{
	u32 depth = t->dev->attrs.max_qp_wr;
	struct ib_cq *cq = vt_cq(t, 1);
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { depth, depth, 1, 1 },
	};
	struct ib_qp *qp;

	check_memory(t, (u64)depth * SZ_512);
	qp = ib_create_qp(t->pd, &attr);
	vt_figure(t, "deepest_qp", !is_refusal(t, qp));
	if (!IS_ERR(qp))
		ib_destroy_qp(qp);
}

const struct vt_case ledger_cases[] = {
	RC_CASE(disable),
	RC_CASE(failure),
	UD_CASE(unsignalled_send),
	RC_CASE(unsignalled_registration),
	RC_CASE(free_mr_invalidation),
	RC_CASE(old_psn),
	RC_CASE(naks),
	RC_CASE(reset),
	UD_CASE(reset),
	UD_CASE(three_sges),
	RC_CASE(ids),
	RC_CASE(largest_cq),
	RC_CASE(deepest_qp),
	{}
};
