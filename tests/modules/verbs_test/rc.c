// SPDX-License-Identifier: GPL-2.0
/* The operations of RC alone, their order, and the wrap of their sequence numbers. */

#include <linux/prandom.h>

#include "verbs_test.h"

#define IMMEDIATE 0x01020304

static const u32 sizes[] = { 0, 1, 1023, 1024, 1025, 5000, SZ_16K };

static void send_with_immediate(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct ib_wc wc;
		struct vt_wr w;

		vt_fill(a->buf, 0, sizes[i], i);
		vt_recv(t, b, i, 0, sizes[i]);
		vt_send_wr(&w, a, i, 0, sizes[i]);
		w.wr.opcode = IB_WR_SEND_WITH_IMM;
		w.wr.ex.imm_data = cpu_to_be32(IMMEDIATE + i);
		vt_post(t, a, &w, 1);
		vt_sent(t, a, i, IB_WC_SEND);
		wc = vt_received(t, b, i, sizes[i]);
		vt_equal(t, wc.wc_flags & (IB_WC_WITH_IMM | IB_WC_WITH_INVALIDATE), IB_WC_WITH_IMM);
		vt_equal(t, be32_to_cpu(wc.ex.imm_data), IMMEDIATE + i);
		vt_verify(t, b->buf, 0, sizes[i], i);
	}
}

static void write(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	struct vt_wr w;

	vt_recv(t, b, 99, 0, 8);
	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		vt_fill(a->buf, 7, sizes[i], i);
		vt_rdma_wr(&w, a, IB_WR_RDMA_WRITE, i, 7, sizes[i], mr, 4093);
		vt_post(t, a, &w, 1);
		vt_sent(t, a, i, IB_WC_RDMA_WRITE);
		vt_untouched(t, b->buf, 0, 4093);
		vt_verify(t, b->buf, 4093, sizes[i], i);
		vt_untouched(t, b->buf, 4093 + sizes[i], 100);
	}
	vt_quiet(t, b->qp->recv_cq);
}

static void write_with_immediate(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct ib_wc wc;
		struct vt_wr w;

		vt_fill(a->buf, 0, sizes[i], i);
		vt_recv(t, b, i, 0, 0);
		vt_rdma_wr(&w, a, IB_WR_RDMA_WRITE_WITH_IMM, i, 0, sizes[i], mr, 100);
		w.wr.ex.imm_data = cpu_to_be32(IMMEDIATE + i);
		vt_post(t, a, &w, 1);
		vt_sent(t, a, i, IB_WC_RDMA_WRITE);
		wc = vt_expect(t, b->qp->recv_cq, b, i, IB_WC_SUCCESS);
		vt_equal(t, wc.opcode, IB_WC_RECV_RDMA_WITH_IMM);
		vt_equal(t, wc.byte_len, sizes[i]);
		vt_equal(t, wc.wc_flags & IB_WC_WITH_IMM, IB_WC_WITH_IMM);
		vt_equal(t, be32_to_cpu(wc.ex.imm_data), IMMEDIATE + i);
		vt_verify(t, b->buf, 100, sizes[i], i);
	}
}

static void read(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	struct vt_wr w;

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		vt_fill(b->buf, 4093, sizes[i], i);
		vt_rdma_wr(&w, a, IB_WR_RDMA_READ, i, 7, sizes[i], mr, 4093);
		vt_post(t, a, &w, 1);
		vt_equal(t, vt_sent(t, a, i, IB_WC_RDMA_READ).byte_len, sizes[i]);
		vt_untouched(t, a->buf, 0, 7);
		vt_verify(t, a->buf, 7, sizes[i], i);
		vt_untouched(t, a->buf, 7 + sizes[i], 100);
	}
}

/* A whole queue of READs of the most SGEs: far more than may be in flight at once. */
static void full_queue_of_reads(struct vt *t)
{
	u32 count = min(t->dev->attrs.max_sge_rd, t->dev->attrs.max_send_sge);
	struct vt_end *a = VT_PAIR(t, .send_sges = count), *b = a->peer;
	struct ib_sge *sges = vt_alloc(t, 64 * count * sizeof(*sges));
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, 64);

	vt_check(t, count, "max_sge_rd is 0");
	for (u32 seed = 0; seed < 3; seed++) {
		vt_fill(b->buf, 0, 64 * count * 8, seed);
		for (u32 i = 0; i < 64 * count; i++)
			sges[i] = vt_sge(a, 16 * i, 8);
		for (u32 n = 0; n < 64; n++) {
			vt_rdma_wr(&w[n], a, IB_WR_RDMA_READ, n, 0, 0, mr, n * count * 8);
			w[n].wr.sg_list = &sges[n * count];
			w[n].wr.num_sge = count;
		}
		vt_post(t, a, w, 64);
		for (u32 n = 0; n < 64; n++)
			vt_sent(t, a, n, IB_WC_RDMA_READ);
		for (u32 i = 0; i < 64 * count; i++)
			vt_verify(t, a->buf, 16 * i, 8, seed + 8 * i);
	}
}

/* The SEND must carry what the READ fetched, also with a registration between the two. */
static void fence(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE), *spare = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, 3);

	for (u32 between = 0; between < 2; between++) {
		struct vt_wr *send = &w[1 + between];

		vt_fill(b->buf, 0, SZ_8K, between);
		vt_recv(t, b, 0, SZ_16K, SZ_8K);
		vt_rdma_wr(&w[0], a, IB_WR_RDMA_READ, 0, 0, SZ_8K, mr, 0);
		w[0].wr.send_flags = 0;
		vt_map(t, spare, a->buf, 0, 64);
		vt_reg_wr(&w[1], 1, spare, VT_REMOTE);
		w[1].wr.send_flags = 0;
		vt_send_wr(send, a, 2, 0, SZ_8K);
		send->wr.send_flags |= IB_SEND_FENCE;
		vt_post(t, a, w, 2 + between);
		vt_sent(t, a, 2, IB_WC_SEND);
		vt_received(t, b, 0, SZ_8K);
		vt_verify(t, b->buf, SZ_16K, SZ_8K, between);
	}
}

/* A fenced invalidation must wait for the READ that lands in its MR. */
static void fenced_invalidate(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *remote = vt_expose(t, b, VT_REMOTE), *local = vt_expose(t, a, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, 2);

	vt_fill(b->buf, 0, SZ_32K, 1);
	vt_rdma_wr(&w[0], a, IB_WR_RDMA_READ, 0, 0, SZ_32K, remote, 0);
	w[0].sge.addr = local->iova;
	w[0].sge.lkey = local->lkey;
	vt_invalidate_wr(&w[1], 1, local->rkey);
	w[1].wr.send_flags |= IB_SEND_FENCE;
	vt_post(t, a, w, 2);
	vt_sent(t, a, 0, IB_WC_RDMA_READ);
	vt_sent(t, a, 1, IB_WC_LOCAL_INV);
	vt_verify(t, a->buf, 0, SZ_32K, 1);
}

/* The invalidation may be done long before the SEND, but cannot complete before it. */
static void invalidation_behind_blocked_send(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, 2);

	vt_send_wr(&w[0], a, 0, 0, 8);
	vt_invalidate_wr(&w[1], 1, mr->rkey);
	vt_post(t, a, w, 2);
	vt_quiet(t, a->qp->send_cq);
	vt_recv(t, a->peer, 0, 0, 8);
	vt_sent(t, a, 0, IB_WC_SEND);
	vt_sent(t, a, 1, IB_WC_LOCAL_INV);
}

/* An unsignalled request's slot comes back with the next completion, from either queue. */
static void unsignalled_before_registration(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 8), *b = a->peer;
	struct ib_mr *remote = vt_expose(t, b, VT_REMOTE), *mr = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, 8);

	for (u32 round = 0; round < 10; round++) {
		vt_fill(a->buf, 0, 7 * 100, round);
		for (int i = 0; i < 7; i++) {
			vt_rdma_wr(&w[i], a, IB_WR_RDMA_WRITE, i, i * 100, 100, remote, i * 100);
			w[i].wr.send_flags = 0;
		}
		if (round % 2) {
			vt_invalidate_wr(&w[7], 7, mr->rkey);
		} else {
			vt_map(t, mr, a->buf, 0, 64);
			vt_reg_wr(&w[7], 7, mr, VT_REMOTE);
		}
		vt_post(t, a, w, 8);
		vt_sent(t, a, 7, round % 2 ? IB_WC_LOCAL_INV : IB_WC_REG_MR);
		vt_verify(t, b->buf, 0, 7 * 100, round);
	}
}

#define MIX 24

struct mix {
	struct rnd_state random;
	struct vt_end *a;
	struct ib_mr *remote;
	/* One for each place in the list, so that none is mapped twice before it completes. */
	struct ib_mr *mrs[MIX];
	bool valid[MIX];
	struct vt_wr w[MIX];
	enum ib_wc_opcode opcodes[MIX];
};

static enum ib_wc_opcode random_request(struct vt *t, struct mix *m, u32 i)
{
	u32 length = prandom_u32_state(&m->random) % 3000;
	struct vt_wr *w = &m->w[i];

	switch (prandom_u32_state(&m->random) % 5) {
	case 0:
		vt_recv(t, m->a->peer, i, 0, length);
		vt_send_wr(w, m->a, i, 0, length);
		return IB_WC_SEND;
	case 1:
		vt_rdma_wr(w, m->a, IB_WR_RDMA_WRITE, i, 0, length, m->remote, SZ_4K);
		return IB_WC_RDMA_WRITE;
	case 2:
		vt_rdma_wr(w, m->a, IB_WR_RDMA_READ, i, SZ_4K, length, m->remote, SZ_8K);
		return IB_WC_RDMA_READ;
	}
	m->valid[i] = !m->valid[i];
	if (!m->valid[i]) {
		vt_invalidate_wr(w, i, m->mrs[i]->rkey);
		return IB_WC_LOCAL_INV;
	}
	vt_map(t, m->mrs[i], m->a->buf, 0, 64);
	vt_reg_wr(w, i, m->mrs[i], VT_REMOTE);
	return IB_WC_REG_MR;
}

static void random_round(struct vt *t, struct mix *m)
{
	for (u32 i = 0; i < MIX; i++) {
		u32 dice = prandom_u32_state(&m->random);

		m->opcodes[i] = random_request(t, m, i);
		if (dice % 2 && i + 1 < MIX)
			m->w[i].wr.send_flags = 0;
		if (dice % 7 == 0)
			m->w[i].wr.send_flags |= IB_SEND_FENCE;
	}
	for (u32 i = 0, count; i < MIX; i += count) {
		count = prandom_u32_state(&m->random) % (MIX - i) + 1;
		vt_post(t, m->a, &m->w[i], count);
	}
	for (u32 i = 0; i < MIX; i++) {
		if (m->w[i].wr.send_flags & IB_SEND_SIGNALED)
			vt_sent(t, m->a, i, m->opcodes[i]);
		if (m->opcodes[i] == IB_WC_SEND)
			vt_received(t, m->a->peer, i, m->w[i].sge.length);
	}
}

/* Random lists of every operation complete in posting order. The argument is the seed. */
static void random_lists(struct vt *t)
{
	struct mix *m = vt_alloc(t, sizeof(*m));

	prandom_seed_state(&m->random, t->arg);
	for (int i = 0; i < MIX; i++)
		m->mrs[i] = vt_mr(t, 1);
	/* The PSN wraps part of the way through. */
	m->a = VT_PAIR(t, .depth = MIX, .psn = 0xffff00);
	m->remote = vt_expose(t, m->a->peer, VT_REMOTE);
	for (int round = 0; round < 40; round++)
		random_round(t, m);
	vt_quiet(t, m->a->qp->send_cq);
}

/* The wrap falls before, inside and after a message of three packets, for each operation. */
static void psn_wrap_inside_message(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	struct vt_wr w;

	for (u32 before = 1; before <= 9; before++) {
		vt_move(t, a, IB_QPS_RESET);
		vt_move(t, b, IB_QPS_RESET);
		a->shape.psn = BIT(24) - before;
		b->shape.psn = a->shape.psn;
		vt_connect(t, a, b);

		vt_exchange(t, a, before, 3000);
		vt_rdma_wr(&w, a, IB_WR_RDMA_WRITE, 1, 0, 3000, mr, SZ_4K);
		vt_post(t, a, &w, 1);
		vt_sent(t, a, 1, IB_WC_RDMA_WRITE);
		vt_rdma_wr(&w, a, IB_WR_RDMA_READ, 2, SZ_8K, 3000, mr, SZ_4K);
		vt_post(t, a, &w, 1);
		vt_sent(t, a, 2, IB_WC_RDMA_READ);
		vt_verify(t, a->buf, SZ_8K, 3000, before);
		vt_exchange(t, a, 100, 8);
	}
}

#define LAP 256

/* Posts a list of LAP again and again, with only its last request signalled. */
static void repeat(struct vt *t, struct vt_end *a, struct vt_wr *w, u32 total,
		   enum ib_wc_opcode last)
{
	for (int i = 0; i < LAP - 1; i++)
		w[i].wr.send_flags = 0;
	for (u32 done = 0; done < total; done += LAP) {
		w[LAP - 1].wr.wr_id = done;
		vt_post(t, a, w, LAP);
		vt_sent(t, a, done, last);
		cond_resched();
	}
}

/* MANA numbers READs in 16 bits. */
static void rsn_wrap(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = LAP), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	struct vt_wr *w = vt_wrs(t, LAP);

	for (int i = 0; i < LAP; i++)
		vt_rdma_wr(&w[i], a, IB_WR_RDMA_READ, i, i, 1, mr, i);
	repeat(t, a, w, BIT(16) - LAP, IB_WC_RDMA_READ);
	for (u32 seed = 0; seed < 2; seed++) {
		vt_fill(b->buf, 0, LAP, seed);
		repeat(t, a, w, LAP, IB_WC_RDMA_READ);
		vt_verify(t, a->buf, 0, LAP, seed);
	}
}

/* MANA numbers registrations and invalidations in 24 bits. Each WRITE depends on one. */
static void fsn_wrap(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = LAP), *b = a->peer;
	struct ib_mr *remote = vt_expose(t, b, VT_REMOTE), *mr = vt_mr(t, 1);
	struct vt_wr *w = vt_wrs(t, LAP);

	vt_map(t, mr, a->buf, 0, 64);
	for (int i = 0; i < LAP; i += 2) {
		vt_reg_wr(&w[i], i, mr, VT_REMOTE);
		vt_invalidate_wr(&w[i + 1], i + 1, mr->rkey);
	}
	repeat(t, a, w, BIT(24) - LAP, IB_WC_LOCAL_INV);
	for (u32 seed = 0; seed < LAP; seed++) {
		vt_fill(a->buf, 0, 64, seed);
		vt_map(t, mr, a->buf, 0, 64);
		vt_reg_wr(&w[0], 0, mr, VT_REMOTE);
		vt_rdma_wr(&w[1], a, IB_WR_RDMA_WRITE, 1, 0, 64, remote, 0);
		w[1].sge.lkey = mr->lkey;
		vt_invalidate_wr(&w[2], 2, mr->rkey);
		w[2].wr.send_flags |= IB_SEND_FENCE;
		vt_post(t, a, w, 3);
		vt_sent(t, a, 0, IB_WC_REG_MR);
		vt_sent(t, a, 1, IB_WC_RDMA_WRITE);
		vt_sent(t, a, 2, IB_WC_LOCAL_INV);
		vt_verify(t, b->buf, 0, 64, seed);
	}
}

/* For a device that cannot do kernel RC: it must say so, and still carry datagrams. */
static void rc_refused(struct vt *t)
{
	struct ib_cq *cq = vt_cq(t, 16);
	struct ib_qp_init_attr attr = {
		.qp_type = IB_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ib_qp *qp;
	struct ib_mr *mr;

	vt_equal(t, t->dev->attrs.device_cap_flags & IB_DEVICE_MEM_MGT_EXTENSIONS, 0);
	vt_equal(t, t->dev->attrs.max_fast_reg_page_list_len, 0);
	qp = ib_create_qp(t->pd, &attr);
	if (!IS_ERR(qp))
		ib_destroy_qp(qp);
	vt_equal(t, PTR_ERR_OR_ZERO(qp), -EOPNOTSUPP);
	mr = ib_alloc_mr(t->pd, IB_MR_TYPE_MEM_REG, 1);
	if (!IS_ERR(mr))
		ib_dereg_mr(mr);
	vt_equal(t, PTR_ERR_OR_ZERO(mr), -EOPNOTSUPP);
	vt_exchange(t, VT_PAIR(t), 1, 100);
}

const struct vt_case vt_rc_cases[] = {
	RC_CASE(send_with_immediate),
	RC_CASE(write),
	RC_CASE(write_with_immediate),
	RC_CASE(read),
	RC_CASE(full_queue_of_reads),
	RC_CASE(fence),
	RC_CASE(fenced_invalidate),
	RC_CASE(invalidation_behind_blocked_send),
	RC_CASE(unsignalled_before_registration),
	RC_CASE(random_lists),
	RC_CASE(psn_wrap_inside_message),
	RC_CASE(rsn_wrap),
	RC_MANUAL(fsn_wrap),
	UD_MANUAL(rc_refused),
	{}
};
