// SPDX-License-Identifier: GPL-2.0
/* Builds and posts work requests, and checks their completions. Sends start out signalled. */

#include "verbs_test.h"

struct ib_sge vt_sge(struct vt_end *end, size_t offset, u32 length)
{
	return (struct ib_sge){
		.addr = end->buf->dma + offset,
		.length = length,
		.lkey = end->qp->pd->local_dma_lkey,
	};
}

static void start_wr(struct vt_wr *w, u64 id, enum ib_wr_opcode opcode)
{
	memset(w, 0, sizeof(*w));
	w->wr.wr_id = id;
	w->wr.opcode = opcode;
	w->wr.send_flags = IB_SEND_SIGNALED;
}

void vt_send_wr(struct vt_wr *w, struct vt_end *end, u64 id, size_t offset, u32 length)
{
	start_wr(w, id, IB_WR_SEND);
	w->sge = vt_sge(end, offset, length);
	w->wr.sg_list = &w->sge;
	w->wr.num_sge = length ? 1 : 0;
	if (end->ah) {
		w->ud.ah = end->ah;
		w->ud.remote_qpn = end->peer->qp->qp_num;
		w->ud.remote_qkey = VT_QKEY;
	}
}

/* The message lands end->header bytes after the offset. */
void vt_recv_wr(struct vt_wr *w, struct vt_end *end, u64 id, size_t offset, u32 length)
{
	w->sge = vt_sge(end, offset, end->header + length);
	w->recv = (struct ib_recv_wr){
		.wr_id = id,
		.sg_list = &w->sge,
		.num_sge = w->sge.length ? 1 : 0,
	};
}

void vt_rdma_wr(struct vt_wr *w, struct vt_end *end, enum ib_wr_opcode opcode, u64 id,
		size_t offset, u32 length, struct ib_mr *mr, u64 mr_offset)
{
	vt_send_wr(w, end, id, offset, length);
	w->wr.opcode = opcode;
	w->rdma.remote_addr = mr->iova + mr_offset;
	w->rdma.rkey = mr->rkey;
}

void vt_reg_wr(struct vt_wr *w, u64 id, struct ib_mr *mr, int access)
{
	start_wr(w, id, IB_WR_REG_MR);
	w->reg.mr = mr;
	w->reg.key = mr->rkey;
	w->reg.access = access;
}

void vt_invalidate_wr(struct vt_wr *w, u64 id, u32 key)
{
	start_wr(w, id, IB_WR_LOCAL_INV);
	w->wr.ex.invalidate_rkey = key;
}

struct vt_wr *vt_wrs(struct vt *t, u32 count)
{
	return vt_alloc(t, array_size(count, sizeof(struct vt_wr)));
}

struct ib_send_wr *vt_send_list(struct vt_wr *w, u32 count)
{
	for (u32 i = 0; i < count; i++)
		w[i].wr.next = i + 1 < count ? &w[i + 1].wr : NULL;
	return &w->wr;
}

struct ib_recv_wr *vt_recv_list(struct vt_wr *w, u32 count)
{
	for (u32 i = 0; i < count; i++)
		w[i].recv.next = i + 1 < count ? &w[i + 1].recv : NULL;
	return &w->recv;
}

void vt_post(struct vt *t, struct vt_end *end, struct vt_wr *w, u32 count)
{
	const struct ib_send_wr *bad = NULL;
	int err = ib_post_send(end->qp, vt_send_list(w, count), &bad);

	vt_check(t, !err, "posting send %llu gave %d", bad ? bad->wr_id : 0, err);
}

void vt_send(struct vt *t, struct vt_end *end, u64 id, size_t offset, u32 length)
{
	struct vt_wr w;

	vt_send_wr(&w, end, id, offset, length);
	vt_post(t, end, &w, 1);
}

void vt_recv(struct vt *t, struct vt_end *end, u64 id, size_t offset, u32 length)
{
	struct vt_wr w;
	int err;

	vt_recv_wr(&w, end, id, offset, length);
	err = ib_post_recv(end->qp, &w.recv, NULL);
	vt_check(t, !err, "posting receive %llu gave %d", id, err);
}

/* Polls until something comes. Returns 0 if nothing does. */
int vt_poll(struct vt *t, struct ib_cq *cq, int budget, struct ib_wc *wc)
{
	unsigned long deadline = jiffies + VT_TIMEOUT;
	int got;

	/* A field that the provider leaves unset must not pass by luck. */
	memset(wc, 0xa5, budget * sizeof(*wc));
	while (!(got = ib_poll_cq(cq, budget, wc)) && time_before(jiffies, deadline))
		usleep_range(100, 200);
	vt_check(t, got >= 0 && got <= budget, "a poll for %d gave %d", budget, got);
	return got;
}

/* Takes the next completion, with a budget of 1. */
struct ib_wc vt_expect(struct vt *t, struct ib_cq *cq, struct vt_end *end, u64 id,
		       enum ib_wc_status status)
{
	struct ib_wc wc;

	vt_check(t, vt_poll(t, cq, 1, &wc), "request %llu never completed", id);
	vt_check(t, wc.wr_id == id && wc.status == status,
		 "expected request %llu with '%s', got %llu with '%s' (vendor error %#x)", id,
		 ib_wc_status_msg(status), wc.wr_id, ib_wc_status_msg(wc.status), wc.vendor_err);
	vt_check(t, wc.qp == end->qp, "the completion of request %llu names the wrong QP", id);
	return wc;
}

struct ib_wc vt_sent(struct vt *t, struct vt_end *end, u64 id, enum ib_wc_opcode opcode)
{
	struct ib_wc wc = vt_expect(t, end->qp->send_cq, end, id, IB_WC_SUCCESS);

	vt_equal(t, wc.opcode, opcode);
	return wc;
}

struct ib_wc vt_received(struct vt *t, struct vt_end *end, u64 id, u32 length)
{
	struct ib_wc wc = vt_expect(t, end->qp->recv_cq, end, id, IB_WC_SUCCESS);

	vt_equal(t, wc.opcode, IB_WC_RECV);
	vt_equal(t, wc.byte_len, end->header + length);
	return wc;
}

/* One checked message, from the start of one buffer to the start of the other. */
void vt_exchange(struct vt *t, struct vt_end *from, u32 seed, u32 length)
{
	struct vt_end *to = from->peer;

	vt_fill(from->buf, 0, length, seed);
	vt_recv(t, to, seed, 0, length);
	vt_send(t, from, seed, 0, length);
	vt_sent(t, from, seed, IB_WC_SEND);
	vt_received(t, to, seed, length);
	vt_verify(t, to->buf, to->header, length, seed);
}

/* Gives what must not happen the time to happen. */
void vt_settle(void)
{
	msleep(20);
}

void vt_quiet(struct vt *t, struct ib_cq *cq)
{
	struct ib_wc wc = {};
	int got;

	vt_settle();
	got = ib_poll_cq(cq, 1, &wc);
	vt_check(t, !got, "request %llu completed unexpectedly with '%s'", wc.wr_id,
		 ib_wc_status_msg(wc.status));
}

int vt_events(struct ib_cq *ibcq)
{
	struct vt_cq *cq = ibcq->cq_context;

	return atomic_read_acquire(&cq->events);
}

void vt_await_event(struct vt *t, struct ib_cq *ibcq, int seen)
{
	struct vt_cq *cq = ibcq->cq_context;

	vt_check(t, wait_event_timeout(cq->wait, vt_events(ibcq) > seen, VT_TIMEOUT),
		 "the handler was not called after event %d", seen);
}
