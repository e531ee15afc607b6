// SPDX-License-Identifier: GPL-2.0
/* The work requests of a storage protocol, between a host QP and a target QP on one port. */

#include "harness/harness.h"

#define PAGES		4
/* An I/O starts and ends inside a page. */
#define MARGIN		100
#define IO_SIZE		(PAGES * PAGE_SIZE - 2 * MARGIN)

/* mana.ko gives an EQ 2,048 entries. Each read of the burst raises four events. */
#define BURST_PAIRS	32
#define BURST_ROUNDS	17
#define BURST_SIZE	256

static void messages(struct vt *t)
{
	struct vt_end *host = VT_PAIR(t);

	for (u32 length = 1; length <= SZ_32K; length *= 2) {
		vt_exchange(t, host, length, length);
		vt_exchange(t, host->peer, length + 1, length);
	}
}

/* The piece of an I/O that is in one page. The pages are in reverse order. */
static size_t piece(u32 page, u32 *length)
{
	u32 from = page ? 0 : MARGIN;

	*length = PAGE_SIZE - from - (page == PAGES - 1 ? MARGIN : 0);
	return (PAGES - 1 - page) * PAGE_SIZE + from;
}

static void map_pieces(struct vt *t, struct ib_mr *mr, struct vt_buf *buf)
{
	struct scatterlist sg[PAGES];

	sg_init_table(sg, PAGES);
	for (u32 page = 0, length; page < PAGES; page++) {
		size_t offset = piece(page, &length);

		sg_set_buf(&sg[page], buf->bytes + offset, length);
		sg_dma_address(&sg[page]) = buf->dma + offset;
		sg_dma_len(&sg[page]) = length;
	}
	vt_equal(t, ib_map_mr_sg(mr, sg, PAGES, NULL, PAGE_SIZE), PAGES);
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
}

/* The host registers the MR, and sends a command in the same list. */
static void post_command(struct vt *t, struct vt_end *host, struct ib_mr *mr)
{
	struct vt_wr w[2];

	vt_recv(t, host, 1, 0, 0);
	vt_recv(t, host->peer, 1, 0, 0);
	vt_reg_wr(&w[0], 0, mr, VT_REMOTE);
	w[0].wr.send_flags = 0;
	vt_send_wr(&w[1], host, 1, 0, 0);
	vt_post(t, host, w, 2);
}

static void take_command(struct vt *t, struct vt_end *host)
{
	vt_received(t, host->peer, 1, 0);
	vt_sent(t, host, 1, IB_WC_SEND);
}

/* The target writes the data of a read, and invalidates the MR with its response. */
static void post_data(struct vt *t, struct vt_end *target, struct ib_mr *mr, size_t offset,
		      u32 length)
{
	struct vt_wr w[2];

	vt_rdma_wr(&w[0], target, IB_WR_RDMA_WRITE, 0, offset, length, mr, 0);
	w[0].wr.send_flags = 0;
	vt_send_wr(&w[1], target, 1, 0, 0);
	w[1].wr.opcode = IB_WR_SEND_WITH_INV;
	w[1].wr.ex.invalidate_rkey = mr->rkey;
	vt_post(t, target, w, 2);
}

static void take_data(struct vt *t, struct vt_end *host, struct ib_mr *mr)
{
	struct ib_wc wc = vt_received(t, host, 1, 0);

	vt_check(t, wc.wc_flags & IB_WC_WITH_INVALIDATE && wc.ex.invalidate_rkey == mr->rkey,
		 "the response did not invalidate the MR");
	vt_sent(t, host->peer, 1, IB_WC_SEND);
}

static void read_io(struct vt *t, struct vt_end *host, struct ib_mr *mr, u32 seed)
{
	vt_fill(host->peer->buf, 0, IO_SIZE, seed);
	map_pieces(t, mr, host->buf);
	post_command(t, host, mr);
	take_command(t, host);
	post_data(t, host->peer, mr, 0, IO_SIZE);
	take_data(t, host, mr);
	for (u32 page = 0, length; page < PAGES; page++, seed += length) {
		size_t offset = piece(page, &length);

		vt_verify(t, host->buf, offset, length, seed);
	}
}

/* The target reads the data. Its response invalidates nothing, so the host does that. */
static void write_io(struct vt *t, struct vt_end *host, struct ib_mr *mr, u32 seed)
{
	struct vt_end *target = host->peer;
	struct vt_wr w;

	for (u32 page = 0, done = 0, length; page < PAGES; page++, done += length) {
		size_t offset = piece(page, &length);

		vt_fill(host->buf, offset, length, seed + done);
	}
	map_pieces(t, mr, host->buf);
	post_command(t, host, mr);
	take_command(t, host);
	vt_rdma_wr(&w, target, IB_WR_RDMA_READ, 2, 0, IO_SIZE, mr, 0);
	vt_post(t, target, &w, 1);
	vt_sent(t, target, 2, IB_WC_RDMA_READ);
	vt_verify(t, target->buf, 0, IO_SIZE, seed);
	vt_send(t, target, 1, 0, 0);
	vt_received(t, host, 1, 0);
	vt_sent(t, target, 1, IB_WC_SEND);
	vt_invalidate_wr(&w, 3, mr->rkey);
	vt_post(t, host, &w, 1);
	vt_sent(t, host, 3, IB_WC_LOCAL_INV);
}

static struct vt_end *io_pair(struct vt *t)
{
	return VT_PAIR(t, .depth = 8, .buffer = PAGES * PAGE_SIZE);
}

/* There are more I/Os than a key has tags. */
static void fast_registration(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, PAGES);
	struct vt_end *host = io_pair(t);

	for (u32 io = 0; io < 260; io += 2) {
		read_io(t, host, mr, io);
		write_io(t, host, mr, io + 1);
	}
}

/* The target has no access after a remote invalidation, or after a local one. */
static void invalidation(struct vt *t)
{
	for (int local = 0; local < 2; local++) {
		struct ib_mr *mr = vt_mr(t, PAGES);
		struct vt_end *host = io_pair(t), *target = host->peer;
		struct vt_wr w;

		(local ? write_io : read_io)(t, host, mr, 1);
		vt_rdma_wr(&w, target, IB_WR_RDMA_WRITE, 4, 0, 8, mr, 0);
		vt_post(t, target, &w, 1);
		vt_expect(t, target->qp->send_cq, target, 4, IB_WC_REM_ACCESS_ERR);
	}
}

static void arm(struct vt *t, struct vt_end *end)
{
	vt_ok(t, ib_req_notify_cq(end->qp->send_cq, IB_CQ_NEXT_COMP));
	vt_ok(t, ib_req_notify_cq(end->qp->recv_cq, IB_CQ_NEXT_COMP));
}

/* Returns the CPU that handles the events of the CQs' vector. */
static int interrupted_cpu(struct vt *t, struct vt_end *end)
{
	struct ib_cq *cq = end->qp->send_cq;

	arm(t, end);
	vt_exchange(t, end, 0, 8);
	vt_await_event(t, cq, 0);
	return READ_ONCE(((struct vt_cq *)cq->cq_context)->event_cpu);
}

static void burst_round(struct vt *t, struct vt_end **hosts, struct ib_mr **mrs, size_t offset)
{
	for (int i = 0; i < BURST_PAIRS; i++) {
		arm(t, hosts[i]);
		arm(t, hosts[i]->peer);
		vt_map(t, mrs[i], hosts[i]->buf, offset, BURST_SIZE);
		post_command(t, hosts[i], mrs[i]);
	}
	for (int i = 0; i < BURST_PAIRS; i++) {
		take_command(t, hosts[i]);
		post_data(t, hosts[i]->peer, mrs[i], offset, BURST_SIZE);
	}
	for (int i = 0; i < BURST_PAIRS; i++)
		take_data(t, hosts[i], mrs[i]);
}

/*
 * Reads fill an EQ while its CPU has interrupts off. The witness gets its only completion once
 * the EQ is full, so its event depends on how the device and the driver handle throttling.
 * Every other CQ on that EQ waits meanwhile, so the device must have no other user.
 */
static void burst(struct vt *t)
{
	struct vt_end *witness = io_pair(t), *hosts[BURST_PAIRS];
	struct vt_cq *waiting = witness->qp->recv_cq->cq_context;
	struct ib_mr *mrs[BURST_PAIRS];
	int cpu = interrupted_cpu(t, io_pair(t));

	for (int i = 0; i < BURST_PAIRS; i++) {
		mrs[i] = vt_mr(t, 1);
		hosts[i] = io_pair(t);
		vt_fill(hosts[i]->peer->buf, 0, BURST_ROUNDS * BURST_SIZE, i);
	}
	arm(t, witness);

	vt_hold_interrupts(t, cpu);
	for (int round = 0; round < BURST_ROUNDS; round++)
		burst_round(t, hosts, mrs, round * BURST_SIZE);
	vt_recv(t, witness, 1, 0, 0);
	vt_send(t, witness->peer, 1, 0, 0);
	vt_sent(t, witness->peer, 1, IB_WC_SEND);
	vt_release_interrupts(t);

	for (int i = 0; i < BURST_PAIRS; i++)
		vt_verify(t, hosts[i]->buf, 0, BURST_ROUNDS * BURST_SIZE, i);
	vt_check(t, wait_event_timeout(waiting->wait, atomic_read(&waiting->events), VT_TIMEOUT),
		 "a completion event was lost");
}

const struct vt_case storage_cases[] = {
	RC_CASE(messages),
	RC_CASE(fast_registration),
	RC_CASE(invalidation),
	RC_CASE(burst),
	{}
};
