// SPDX-License-Identifier: GPL-2.0
/* Work whose outcome depends on a switch of the model. The caller has set that. */

#include "verbs_test.h"

/* As the NFS client does it. The peer sends nothing that could carry an acknowledgment. */
static void invalidate_behind_unsignalled_send(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, 2);

	vt_recv(t, a->peer, 0, 0, 8);
	vt_send_wr(&w[0], a, 1, 0, 8);
	w[0].wr.send_flags = 0;
	vt_invalidate_wr(&w[1], 2, mr->rkey);
	vt_post(t, a, w, 2);
	vt_sent(t, a, 2, IB_WC_LOCAL_INV);
}

/* Reports the status of an invalidation of an MR that was never registered. */
static void invalidate_free_mr(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct vt_wr w;
	struct ib_wc wc;

	vt_invalidate_wr(&w, 1, vt_mr(t, 1)->rkey);
	vt_post(t, a, &w, 1);
	vt_check(t, vt_poll(t, a->qp->send_cq, 1, &wc), "the invalidation never completed");
	vt_figure(t, "status", wc.status);
}

/* The send draws RNR NAKs until its receive is posted. */
static void send_through_naks(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);

	vt_send(t, a, 1, 0, 8);
	vt_quiet(t, a->qp->send_cq);
	vt_recv(t, a->peer, 1, 0, 8);
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_received(t, a->peer, 1, 8);
	vt_exchange(t, a, 2, 100);
}

/* rdma_rw registers under the lkey, and the other consumers under the rkey. */
static void register_under_lkey(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, 2);

	vt_map(t, mr, a->buf, 0, 64);
	vt_reg_wr(&w[0], 1, mr, IB_ACCESS_LOCAL_WRITE);
	w[0].reg.key = mr->lkey;
	vt_fill(a->buf, 0, 64, 1);
	vt_send_wr(&w[1], a, 2, 0, 64);
	w[1].sge = (struct ib_sge){ .addr = mr->iova, .length = 64, .lkey = mr->lkey };
	vt_recv(t, b, 3, 0, 64);
	vt_post(t, a, w, 2);
	vt_sent(t, a, 1, IB_WC_REG_MR);
	vt_sent(t, a, 2, IB_WC_SEND);
	vt_received(t, b, 3, 64);
	vt_verify(t, b->buf, 0, 64, 1);
}

const struct vt_case vt_unsettled_cases[] = {
	RC_MANUAL(invalidate_behind_unsignalled_send),
	RC_MANUAL(invalidate_free_mr),
	RC_MANUAL(send_through_naks),
	RC_MANUAL(register_under_lkey),
	{}
};
