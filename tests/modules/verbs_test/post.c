// SPDX-License-Identifier: GPL-2.0
/* Posting sends and receives: what RC and UD have in common, and what UD alone has. */

#include <linux/ip.h>
#include <linux/workqueue.h>

#include "verbs_test.h"

static void send_sizes(struct vt *t)
{
	static const u32 sizes[] = { 0, 1, 3, 64, 1023, 1024, 1025, 4096, SZ_32K };
	struct vt_end *a = VT_PAIR(t);

	for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
		/* A datagram is one packet. */
		if (t->type == IB_QPT_UD && sizes[i] > 1024)
			break;
		vt_exchange(t, a, i, sizes[i]);
		vt_exchange(t, a->peer, 100 + i, sizes[i]);
	}
	vt_quiet(t, a->qp->send_cq);
	vt_quiet(t, a->qp->recv_cq);
}

/* What ib_mad reads to answer a datagram. */
static void source_address(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	union rdma_network_hdr *header = (void *)b->buf->bytes;
	struct ib_wc wc;

	vt_fill(a->buf, 0, 8, 1);
	vt_recv(t, b, 1, 0, 8);
	vt_send(t, a, 1, 0, 8);
	wc = vt_received(t, b, 1, 8);
	vt_verify(t, b->buf, b->header, 8, 1);
	vt_equal(t, wc.src_qp, a->qp->qp_num);
	vt_equal(t, wc.pkey_index, 0);
	vt_equal(t, wc.wc_flags & (IB_WC_GRH | IB_WC_WITH_IMM), IB_WC_GRH);
	ib_dma_sync_single_for_cpu(t->dev, b->buf->dma, b->header, DMA_BIDIRECTIONAL);
	vt_equal(t, ib_get_rdma_header_version(header), 4);
	vt_ok(t, memcmp(&header->roce4grh.saddr, &t->path.grh.dgid.raw[12], 4));
}

static void wrong_qkey(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr w;

	vt_recv(t, b, 1, 0, 16);
	vt_send_wr(&w, a, 1, 0, 8);
	w.ud.remote_qkey = VT_QKEY + 1;
	vt_post(t, a, &w, 1);
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_send(t, a, 2, 0, 16);
	vt_received(t, b, 1, 16);
}

#define PIECE 8
#define STRIDE 64

/* Every count of SGEs on both sides, so that requests of every size meet the ring's end. */
static void scatter_gather(struct vt *t)
{
	u32 sends = t->dev->attrs.max_send_sge, recvs = t->dev->attrs.max_recv_sge;
	struct vt_end *a = VT_PAIR(t, .depth = 4, .send_sges = sends, .recv_sges = recvs);
	struct ib_sge *sges = vt_alloc(t, max(sends, recvs) * sizeof(*sges));
	struct vt_end *b = a->peer;

	for (u32 round = 0; round < 150; round++) {
		u32 gather = round % sends + 1, scatter = round % recvs + 1;
		u32 length = gather * scatter, seed = round << 12;
		struct vt_wr w;

		vt_recv_wr(&w, b, round, 0, gather);
		sges[0] = w.sge;
		for (u32 i = 1; i < scatter; i++)
			sges[i] = vt_sge(b, b->header + i * STRIDE, gather);
		w.recv.sg_list = sges;
		w.recv.num_sge = scatter;
		vt_ok(t, ib_post_recv(b->qp, &w.recv, NULL));

		for (u32 i = 0; i < gather; i++) {
			sges[i] = vt_sge(a, (gather - i) * STRIDE, scatter);
			vt_fill(a->buf, (gather - i) * STRIDE, scatter, seed + i * scatter);
		}
		vt_send_wr(&w, a, round, 0, 0);
		w.wr.sg_list = sges;
		w.wr.num_sge = gather;
		vt_post(t, a, &w, 1);

		vt_sent(t, a, round, IB_WC_SEND);
		vt_received(t, b, round, length);
		for (u32 i = 0; i < scatter; i++)
			vt_verify(t, b->buf, b->header + i * STRIDE, gather, seed + i * gather);
	}
}

/* No request may overwrite another while the device has read none of them. */
static void full_queue_of_most_sges(struct vt *t)
{
	u32 sges = t->dev->attrs.max_send_sge, length = sges * PIECE, slot = length + STRIDE;
	struct vt_end *a = VT_PAIR(t, .send_sges = sges, .buffer = SZ_128K), *b = a->peer;
	u32 depth = min(a->cap.max_send_wr, b->cap.max_recv_wr);
	struct ib_sge *list = vt_alloc(t, sges * sizeof(*list));

	vt_fill(a->buf, 0, depth * length, 0);
	for (u32 n = 0; n < depth; n++)
		vt_recv(t, b, n, n * slot, length);
	vt_control(t, "stall");
	for (u32 n = 0; n < depth; n++) {
		struct vt_wr w;
		int err;

		for (u32 i = 0; i < sges; i++)
			list[i] = vt_sge(a, n * length + i * PIECE, PIECE);
		vt_send_wr(&w, a, n, 0, 0);
		w.wr.sg_list = list;
		w.wr.num_sge = sges;
		err = ib_post_send(a->qp, &w.wr, NULL);
		if (err)
			vt_control(t, "resume");
		vt_check(t, !err, "request %u of %u gave %d", n, depth, err);
	}
	vt_control(t, "resume");
	for (u32 n = 0; n < depth; n++) {
		vt_sent(t, a, n, IB_WC_SEND);
		vt_received(t, b, n, length);
		vt_verify(t, b->buf, n * slot + b->header, length, n * length);
	}
}

/* Each round fills the queue, so it can be posted only if all the slots have come back. */
static void signal_every_eighth(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 32), *b = a->peer;

	for (u64 first = 0; first < 10 * 32; first += 32) {
		for (u64 id = first; id < first + 32; id++) {
			struct vt_wr w;

			vt_recv(t, b, id, 0, 8);
			vt_send_wr(&w, a, id, 0, 8);
			if (id % 8 != 7)
				w.wr.send_flags = 0;
			vt_post(t, a, &w, 1);
		}
		for (u64 id = first; id < first + 32; id++) {
			vt_received(t, b, id, 8);
			if (id % 8 == 7)
				vt_sent(t, a, id, IB_WC_SEND);
		}
	}
	vt_quiet(t, a->qp->send_cq);
}

static void signal_all(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .signal_all = true);
	struct vt_wr w;

	for (int id = 0; id < 4; id++) {
		vt_recv(t, a->peer, id, 0, 8);
		vt_send_wr(&w, a, id, 0, 8);
		w.wr.send_flags = 0;
		vt_post(t, a, &w, 1);
		vt_sent(t, a, id, IB_WC_SEND);
	}
}

#define LIST 5

static void send_list_fails_at(struct vt *t, struct vt_end *a, struct vt_wr *w, int at)
{
	const struct ib_send_wr *bad = NULL;

	for (int i = 0; i < at; i++)
		vt_recv(t, a->peer, i, 0, 8);
	vt_equal(t, ib_post_send(a->qp, vt_send_list(w, LIST), &bad), -EINVAL);
	vt_check(t, bad == &w[at].wr, "bad_wr is not request %d", at);
	for (int i = 0; i < at; i++) {
		vt_sent(t, a, i, IB_WC_SEND);
		vt_received(t, a->peer, i, 8);
	}
	/* This would meet a later request of the list, had one run. */
	vt_exchange(t, a, 100, 16);
}

static void bad_send_in_list(struct vt *t)
{
	struct ib_sge *sges = vt_alloc(t, (t->dev->attrs.max_send_sge + 1) * sizeof(*sges));
	struct vt_wr *w = vt_wrs(t, LIST);
	struct vt_end *a = VT_PAIR(t);

	for (int at = 0; at < LIST; at++) {
		for (int i = 0; i < LIST; i++)
			vt_send_wr(&w[i], a, i, 0, 8);
		w[at].wr.opcode = t->type == IB_QPT_UD ? IB_WR_RDMA_READ : IB_WR_LSO;
		send_list_fails_at(t, a, w, at);

		w[at].wr.opcode = IB_WR_SEND;
		w[at].wr.sg_list = sges;
		w[at].wr.num_sge = t->dev->attrs.max_send_sge + 1;
		send_list_fails_at(t, a, w, at);
	}
}

static void bad_receive_in_list(struct vt *t)
{
	struct ib_sge *sges = vt_alloc(t, (t->dev->attrs.max_recv_sge + 1) * sizeof(*sges));
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, LIST);

	for (int at = 0; at < LIST; at++) {
		const struct ib_recv_wr *bad = NULL;

		for (int i = 0; i < LIST; i++)
			vt_recv_wr(&w[i], b, i, 0, 8);
		w[at].recv.sg_list = sges;
		w[at].recv.num_sge = t->dev->attrs.max_recv_sge + 1;
		vt_equal(t, ib_post_recv(b->qp, vt_recv_list(w, LIST), &bad), -EINVAL);
		vt_check(t, bad == &w[at].recv, "bad_wr is not request %d", at);
		for (int i = 0; i < at; i++) {
			vt_send(t, a, i, 0, 8);
			vt_sent(t, a, i, IB_WC_SEND);
			vt_received(t, b, i, 8);
		}
		vt_exchange(t, a, 100, 16);
	}
}

/* Fills both queues with lists that are one too long, and sees all that fitted complete. */
static void overfill(struct vt *t, struct vt_end *a)
{
	struct vt_end *b = a->peer;
	u32 sends = a->cap.max_send_wr, recvs = b->cap.max_recv_wr;
	struct vt_wr *w = vt_wrs(t, max(sends, recvs) + 1);
	const struct ib_send_wr *bad_send = NULL;
	const struct ib_recv_wr *bad_recv = NULL;

	for (u32 i = 0; i <= recvs; i++)
		vt_recv_wr(&w[i], b, i, 0, 256);
	vt_equal(t, ib_post_recv(b->qp, vt_recv_list(w, recvs + 1), &bad_recv), -ENOMEM);
	vt_check(t, bad_recv == &w[recvs].recv, "bad_wr is not receive %u", recvs);

	for (u32 i = 0; i <= sends; i++)
		vt_send_wr(&w[i], a, i, 0, i % 251);
	vt_equal(t, ib_post_send(a->qp, vt_send_list(w, sends + 1), &bad_send), -ENOMEM);
	vt_check(t, bad_send == &w[sends].wr, "bad_wr is not send %u", sends);

	vt_equal(t, sends, recvs);
	for (u32 i = 0; i < sends; i++) {
		vt_sent(t, a, i, IB_WC_SEND);
		vt_received(t, b, i, i % 251);
	}
	vt_exchange(t, a, 1, 64);
}

static void full_queues(struct vt *t)
{
	overfill(t, VT_PAIR(t, .depth = 1));
	overfill(t, VT_PAIR(t, .depth = 21));
	overfill(t, VT_PAIR(t, .depth = 64));
}

/* Soft-RoCE offers a million requests, which is more than a small VM holds. */
static u32 deepest(struct vt *t)
{
	return min3(t->dev->attrs.max_qp_wr, t->dev->attrs.max_cqe / 2, SZ_32K);
}

static void deepest_queues(struct vt *t)
{
	vt_figure(t, "depth", deepest(t));
	overfill(t, VT_PAIR(t, .depth = deepest(t), .send_sges = t->dev->attrs.max_send_sge,
			    .recv_sges = t->dev->attrs.max_recv_sge));
}

/* The caller arranges that no more than 32 KiB of contiguous memory can be had. */
static void deepest_queues_fragmented(struct vt *t)
{
	void *block = alloc_pages_exact(SZ_64K, GFP_KERNEL | __GFP_NOWARN);

	if (block)
		free_pages_exact(block, SZ_64K);
	vt_check(t, !block, "memory is not fragmented");
	deepest_queues(t);
}

#define EACH 128

struct poster {
	struct work_struct work;
	struct vt_end *end;
	atomic_t *waiting;
	u32 index;
	int err;
};

static void post_many(struct work_struct *work)
{
	struct poster *p = container_of(work, struct poster, work);
	struct vt_wr w;

	atomic_dec(p->waiting);
	while (atomic_read(p->waiting))
		cond_resched();
	for (u32 i = 0; i < EACH && !p->err; i++) {
		vt_recv_wr(&w, p->end->peer, 2 * i + p->index, 0, 2 * EACH);
		p->err = ib_post_recv(p->end->peer->qp, &w.recv, NULL);
		vt_send_wr(&w, p->end, 2 * i + p->index, 0, 2 * i + p->index);
		p->err = p->err ?: ib_post_send(p->end->qp, &w.wr, NULL);
	}
}

static void two_posters(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 2 * EACH), *b = a->peer;
	struct poster *posters = vt_alloc(t, 2 * sizeof(*posters));
	u32 sent[2] = {}, received[2] = {};
	atomic_t waiting = ATOMIC_INIT(2);

	vt_check(t, num_online_cpus() >= 2, "this needs two CPUs");
	for (int i = 0; i < 2; i++) {
		posters[i] = (struct poster){ .end = a, .waiting = &waiting, .index = i };
		INIT_WORK(&posters[i].work, post_many);
		schedule_work_on(cpumask_nth(i, cpu_online_mask), &posters[i].work);
	}
	flush_work(&posters[0].work);
	flush_work(&posters[1].work);
	vt_ok(t, posters[0].err ?: posters[1].err);

	for (int n = 0; n < 2 * EACH; n++) {
		struct ib_wc send, recv;

		vt_check(t, vt_poll(t, a->qp->send_cq, 1, &send), "only %d sends completed", n);
		vt_check(t, vt_poll(t, b->qp->recv_cq, 1, &recv), "only %d messages came", n);
		vt_ok(t, send.status ?: recv.status);
		vt_equal(t, send.wr_id / 2, sent[send.wr_id % 2]++);
		vt_equal(t, recv.wr_id / 2, received[recv.wr_id % 2]++);
		vt_equal(t, recv.byte_len - b->header, send.wr_id);
	}
}

static void psn_wrap(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .psn = 0xfffffd);

	for (int i = 0; i < 6; i++)
		vt_exchange(t, a, i, 100);
}

const struct vt_case vt_post_cases[] = {
	UD_CASE(send_sizes), RC_CASE(send_sizes),
	UD_CASE(source_address),
	UD_CASE(wrong_qkey),
	UD_CASE(scatter_gather), RC_CASE(scatter_gather),
	UD_CASE(full_queue_of_most_sges), RC_CASE(full_queue_of_most_sges),
	UD_CASE(signal_every_eighth), RC_CASE(signal_every_eighth),
	UD_CASE(signal_all), RC_CASE(signal_all),
	UD_CASE(bad_send_in_list), RC_CASE(bad_send_in_list),
	UD_CASE(bad_receive_in_list), RC_CASE(bad_receive_in_list),
	UD_CASE(full_queues), RC_CASE(full_queues),
	UD_CASE(deepest_queues), RC_CASE(deepest_queues),
	UD_MANUAL(deepest_queues_fragmented), RC_MANUAL(deepest_queues_fragmented),
	UD_CASE(two_posters), RC_CASE(two_posters),
	UD_CASE(psn_wrap), RC_CASE(psn_wrap),
	{}
};
