// SPDX-License-Identifier: GPL-2.0
/* The DMA MR, and fast registration. */

#include "verbs_test.h"

/* ib_core calls get_dma_mr for every PD. Its key must open nothing to the peer. */
static void dma_key_is_local(struct vt *t)
{
	static const enum ib_wr_opcode opcodes[] = { IB_WR_RDMA_WRITE, IB_WR_RDMA_READ };

	for (int i = 0; i < ARRAY_SIZE(opcodes); i++) {
		struct vt_end *a = VT_PAIR(t), *b = a->peer;
		struct vt_wr w;

		vt_fill(a->buf, 0, 64, 1);
		vt_send_wr(&w, a, 1, 0, 64);
		w.wr.opcode = opcodes[i];
		w.rdma.remote_addr = b->buf->dma;
		w.rdma.rkey = t->pd->local_dma_lkey;
		vt_post(t, a, &w, 1);
		vt_expect(t, a->qp->send_cq, a, 1, IB_WC_REM_ACCESS_ERR);
		vt_verify(t, a->buf, 0, 64, 1);
		vt_untouched(t, b->buf, 0, 64);
	}
}

static void no_global_rkey(struct vt *t)
{
	struct ib_pd *pd = ib_alloc_pd(t->dev, IB_PD_UNSAFE_GLOBAL_RKEY);

	if (!IS_ERR(pd))
		ib_dealloc_pd(pd);
	vt_check(t, IS_ERR(pd), "all of memory was opened to remote access");
}

static int try_alloc_mr(struct vt *t, enum ib_mr_type type, u32 pages)
{
	struct ib_mr *mr = ib_alloc_mr(t->pd, type, pages);

	return IS_ERR(mr) ? PTR_ERR(mr) : ib_dereg_mr(mr);
}

/* What nvme-rdma, nvmet-rdma, xprtrdma and RDS look for. */
static void advertised(struct vt *t)
{
	const struct ib_device_attr *attrs = &t->dev->attrs;

	vt_check(t, attrs->device_cap_flags & IB_DEVICE_MEM_MGT_EXTENSIONS, "no fast registration");
	vt_check(t, attrs->max_fast_reg_page_list_len >= 257, "too few pages for 1 MiB");
	vt_check(t, attrs->max_send_sge >= 3 && attrs->max_sge_rd >= 1, "too few SGEs");
	vt_check(t, attrs->max_mr < BIT(24), "more MRs than a key can index");
}

static void mr_limits(struct vt *t)
{
	vt_equal(t, try_alloc_mr(t, IB_MR_TYPE_MEM_REG, 1), 0);
	vt_check(t, try_alloc_mr(t, IB_MR_TYPE_SG_GAPS, 1), "an MR with gaps was granted");
	vt_equal(t, try_alloc_mr(t, IB_MR_TYPE_MEM_REG, 257), 0);
	vt_equal(t, try_alloc_mr(t, IB_MR_TYPE_MEM_REG,
				 t->dev->attrs.max_fast_reg_page_list_len + 1), -EINVAL);
}

static void reg(struct vt *t, struct vt_end *end, struct ib_mr *mr, int access)
{
	struct vt_wr w;

	vt_reg_wr(&w, 10, mr, access);
	vt_post(t, end, &w, 1);
	vt_sent(t, end, 10, IB_WC_REG_MR);
}

static void invalidate(struct vt *t, struct vt_end *end, struct ib_mr *mr)
{
	struct vt_wr w;

	vt_invalidate_wr(&w, 11, mr->rkey);
	vt_post(t, end, &w, 1);
	vt_sent(t, end, 11, IB_WC_LOCAL_INV);
}

/* Writes from the start of the buffer, and expects that status. */
static void write_to(struct vt *t, struct vt_end *a, u32 rkey, u64 address, u32 length,
		     enum ib_wc_status status)
{
	struct vt_wr w;

	vt_send_wr(&w, a, 12, 0, length);
	w.wr.opcode = IB_WR_RDMA_WRITE;
	w.rdma.rkey = rkey;
	w.rdma.remote_addr = address;
	vt_post(t, a, &w, 1);
	vt_expect(t, a->qp->send_cq, a, 12, status);
}

static void set_piece(struct scatterlist *sg, struct vt_buf *buf, size_t offset, u32 length)
{
	sg_set_buf(sg, buf->bytes + offset, length);
	sg_dma_address(sg) = buf->dma + offset;
	sg_dma_len(sg) = length;
}

/* The pages are in reverse order, and the first and last are partial. */
static void scattered(struct vt *t, u32 pages, u32 page_size)
{
	const u32 head = 100, tail = 200, length = pages * page_size - head - tail;
	struct scatterlist *sg = vt_alloc(t, pages * sizeof(*sg));
	struct ib_mr *mr = vt_mr(t, pages);
	struct vt_end *a = VT_PAIR(t, .buffer = pages * page_size), *b = a->peer;
	u32 seed = pages;

	sg_init_table(sg, pages);
	for (u32 i = 0; i < pages; i++) {
		u32 from = i ? 0 : head, to = page_size - (i + 1 < pages ? 0 : tail);

		set_piece(&sg[i], b->buf, (pages - 1 - i) * page_size + from, to - from);
	}
	vt_equal(t, ib_map_mr_sg(mr, sg, pages, NULL, page_size), pages);
	vt_equal(t, mr->length, length);
	reg(t, b, mr, VT_REMOTE);
	vt_fill(a->buf, 0, length, seed);
	write_to(t, a, mr->rkey, mr->iova, length, IB_WC_SUCCESS);
	for (u32 i = 0; i < pages; seed += sg[i++].length)
		vt_verify(t, b->buf, sg_dma_address(&sg[i]) - b->buf->dma, sg[i].length, seed);
	vt_untouched(t, b->buf, (pages - 1) * page_size, head);
	vt_untouched(t, b->buf, page_size - tail, tail);
}

/* Eight addresses fill 64 bytes, the unit to which MANA pads a page list. */
static void short_page_lists(struct vt *t)
{
	scattered(t, 1, PAGE_SIZE);
	scattered(t, 8, PAGE_SIZE);
	scattered(t, 9, PAGE_SIZE);
}

static void longest_page_list(struct vt *t)
{
	scattered(t, min(t->dev->attrs.max_fast_reg_page_list_len, 512), PAGE_SIZE);
}

static void large_pages(struct vt *t)
{
	vt_check(t, t->dev->attrs.page_size_cap & SZ_64K, "64 KiB pages are not offered");
	scattered(t, 3, SZ_64K);
}

/* Mapping stops at a gap and at the MR's capacity, and says how far it got. */
static void partial_mapping(struct vt *t)
{
	struct vt_buf *buf = vt_buf(t, 8 * PAGE_SIZE);
	struct ib_mr *mr = vt_mr(t, 2);
	struct scatterlist sg[3];

	sg_init_table(sg, 3);
	set_piece(&sg[0], buf, 0, 100);
	set_piece(&sg[1], buf, 2 * PAGE_SIZE, PAGE_SIZE);
	set_piece(&sg[2], buf, 4 * PAGE_SIZE, PAGE_SIZE);
	vt_equal(t, ib_map_mr_sg(mr, sg, 3, NULL, PAGE_SIZE), 1);
	vt_equal(t, mr->length, 100);
	set_piece(&sg[0], buf, 0, PAGE_SIZE);
	vt_equal(t, ib_map_mr_sg(mr, sg, 3, NULL, PAGE_SIZE), 2);
	vt_equal(t, mr->length, 2 * PAGE_SIZE);
}

/* After mapping, RDS sets the iova to 0 and xprtrdma overwrites its top half. */
static void iova_set_after_mapping(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 3);
	struct vt_end *a = VT_PAIR(t), *b = a->peer;

	for (u32 zero = 0; zero < 2; zero++) {
		u32 offset = zero ? 0 : 300;

		vt_map(t, mr, b->buf, offset, SZ_8K);
		mr->iova = zero ? 0 : lower_32_bits(mr->iova) | 0xfedcba98ULL << 32;
		reg(t, b, mr, VT_REMOTE);
		vt_fill(a->buf, 0, 5000, zero);
		write_to(t, a, mr->rkey, mr->iova + 1000, 5000, IB_WC_SUCCESS);
		vt_verify(t, b->buf, offset + 1000, 5000, zero);
		invalidate(t, b, mr);
	}
}

/* As nvme-rdma does for each I/O, for more rounds than there are tags. */
static void tag_rotation(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, 2);

	for (u32 round = 0; round < 260; round++) {
		struct ib_wc wc;

		vt_map(t, mr, b->buf, round % 8 * PAGE_SIZE, 64);
		vt_reg_wr(&w[0], 0, mr, VT_REMOTE);
		w[0].wr.send_flags = 0;
		vt_send_wr(&w[1], b, 1, 0, 0);
		vt_recv(t, a, 1, 0, 0);
		vt_recv(t, b, 3, 0, 0);
		vt_post(t, b, w, 2);
		vt_received(t, a, 1, 0);

		vt_fill(a->buf, 0, 64, round);
		vt_rdma_wr(&w[0], a, IB_WR_RDMA_WRITE, 2, 0, 64, mr, 0);
		w[0].wr.send_flags = 0;
		vt_send_wr(&w[1], a, 3, 0, 0);
		w[1].wr.opcode = IB_WR_SEND_WITH_INV;
		w[1].wr.ex.invalidate_rkey = mr->rkey;
		vt_post(t, a, w, 2);
		wc = vt_received(t, b, 3, 0);
		vt_equal(t, wc.wc_flags & (IB_WC_WITH_IMM | IB_WC_WITH_INVALIDATE),
			 IB_WC_WITH_INVALIDATE);
		vt_equal(t, wc.ex.invalidate_rkey, mr->rkey);
		vt_verify(t, b->buf, round % 8 * PAGE_SIZE, 64, round);
		vt_sent(t, a, 3, IB_WC_SEND);
		vt_sent(t, b, 1, IB_WC_SEND);
	}
}

/* The SEND gathers through a key that only the request before it makes valid. */
static void register_and_use_in_one_list(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 2);
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct vt_wr *w = vt_wrs(t, 3);

	for (u32 round = 0; round < 4; round++) {
		u32 old_key = mr->rkey, first = round ? 0 : 1;

		vt_fill(a->buf, round * PAGE_SIZE, 5000, round);
		vt_map(t, mr, a->buf, round * PAGE_SIZE, 5000);
		vt_invalidate_wr(&w[0], 0, old_key);
		vt_reg_wr(&w[1], 1, mr, IB_ACCESS_LOCAL_WRITE);
		w[0].wr.send_flags = 0;
		w[1].wr.send_flags = 0;
		vt_send_wr(&w[2], a, 2, 0, 5000);
		w[2].sge.addr = mr->iova;
		w[2].sge.lkey = mr->lkey;
		vt_recv(t, b, 2, 0, 5000);
		vt_post(t, a, w + first, 3 - first);
		vt_sent(t, a, 2, IB_WC_SEND);
		vt_received(t, b, 2, 5000);
		vt_verify(t, b->buf, 0, 5000, round);
	}
}

static void denied(struct vt *t, struct vt_end *a, u32 rkey, u64 address)
{
	vt_fill(a->buf, 0, 64, 1);
	write_to(t, a, rkey, address, 64, IB_WC_REM_ACCESS_ERR);
	vt_untouched(t, a->peer->buf, 0, a->peer->buf->size);
}

static void no_access_before_registration(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t);

	vt_map(t, mr, a->peer->buf, 0, 64);
	denied(t, a, mr->rkey, mr->iova);
}

static void no_access_after_local_invalidate(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE);

	invalidate(t, a->peer, mr);
	denied(t, a, mr->rkey, mr->iova);
}

static void no_access_after_remote_invalidate(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE);
	struct vt_wr w;

	vt_recv(t, a->peer, 1, 0, 0);
	vt_send_wr(&w, a, 1, 0, 0);
	w.wr.opcode = IB_WR_SEND_WITH_INV;
	w.wr.ex.invalidate_rkey = mr->rkey;
	vt_post(t, a, &w, 1);
	vt_sent(t, a, 1, IB_WC_SEND);
	vt_received(t, a->peer, 1, 0);
	denied(t, a, mr->rkey, mr->iova);
}

static void no_access_after_deregistration(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE);
	u64 iova = mr->iova;
	u32 rkey = mr->rkey;

	vt_destroy(t, mr);
	denied(t, a, rkey, iova);
}

static void no_access_with_stale_tag(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t), *b = a->peer;
	struct ib_mr *mr = vt_expose(t, b, VT_REMOTE);
	u32 stale = mr->rkey;

	invalidate(t, b, mr);
	vt_map(t, mr, b->buf, 0, b->buf->size);
	reg(t, b, mr, VT_REMOTE);
	denied(t, a, stale, mr->iova);
}

static void no_access_past_the_end(struct vt *t)
{
	struct ib_mr *mr = vt_mr(t, 1);
	struct vt_end *a = VT_PAIR(t);

	vt_map(t, mr, a->peer->buf, 0, 1000);
	reg(t, a->peer, mr, VT_REMOTE);
	denied(t, a, mr->rkey, mr->iova + 1000 - 63);
}

static void no_write_without_the_right(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE & ~IB_ACCESS_REMOTE_WRITE);

	denied(t, a, mr->rkey, mr->iova);
}

static void no_read_without_the_right(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t);
	struct ib_mr *mr = vt_expose(t, a->peer, VT_REMOTE & ~IB_ACCESS_REMOTE_READ);
	struct vt_wr w;

	vt_fill(a->peer->buf, 0, 64, 1);
	vt_rdma_wr(&w, a, IB_WR_RDMA_READ, 1, 0, 64, mr, 0);
	vt_post(t, a, &w, 1);
	vt_expect(t, a->qp->send_cq, a, 1, IB_WC_REM_ACCESS_ERR);
	vt_untouched(t, a->buf, 0, 64);
}

const struct vt_case vt_mr_cases[] = {
	RC_CASE(dma_key_is_local),
	UD_CASE(no_global_rkey),
	RC_CASE(advertised),
	RC_CASE(mr_limits),
	RC_CASE(short_page_lists),
	RC_CASE(longest_page_list),
	RC_CASE(large_pages),
	RC_CASE(partial_mapping),
	RC_CASE(iova_set_after_mapping),
	RC_CASE(tag_rotation),
	RC_CASE(register_and_use_in_one_list),
	RC_CASE(no_access_before_registration),
	RC_CASE(no_access_after_local_invalidate),
	RC_CASE(no_access_after_remote_invalidate),
	RC_CASE(no_access_after_deregistration),
	RC_CASE(no_access_with_stale_tag),
	RC_CASE(no_access_past_the_end),
	RC_CASE(no_write_without_the_right),
	RC_CASE(no_read_without_the_right),
	{}
};
