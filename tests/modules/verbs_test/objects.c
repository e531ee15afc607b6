// SPDX-License-Identifier: GPL-2.0
/* Makes the verbs objects of a case, and has them destroyed when it ends. */

#include <rdma/ib_cache.h>

#include "verbs_test.h"

/* What a new buffer holds. */
#define BLANK 0xee

static void put_gid(void *gid)
{
	rdma_put_gid_attr(gid);
}

static void destroy_pd(void *pd)
{
	ib_dealloc_pd(pd);
}

static bool is_ipv4(const struct ib_gid_attr *gid)
{
	return rdma_gid_attr_network_type(gid) == RDMA_NETWORK_IPV4;
}

static const struct ib_gid_attr *find_gid(struct ib_device *dev)
{
	for (int i = 0; i < ib_port_immutable_read(dev, VT_PORT)->gid_tbl_len; i++) {
		const struct ib_gid_attr *gid = rdma_get_gid_attr(dev, VT_PORT, i);

		if (IS_ERR(gid))
			continue;
		if (is_ipv4(gid))
			return gid;
		rdma_put_gid_attr(gid);
	}
	return ERR_PTR(-EADDRNOTAVAIL);
}

void vt_open_port(struct vt *t)
{
	struct ib_gid_attr *gid = vt_made(t, (void *)find_gid(t->dev));

	vt_defer(t, put_gid, gid);
	t->path.type = RDMA_AH_ATTR_TYPE_ROCE;
	rdma_ah_set_port_num(&t->path, VT_PORT);
	rdma_ah_set_grh(&t->path, &gid->gid, 0, gid->index, 64, 0);
	vt_ok(t, rdma_read_gid_l2_fields(gid, NULL, t->path.roce.dmac));

	t->pd = vt_made(t, ib_alloc_pd(t->dev, 0));
	vt_defer(t, destroy_pd, t->pd);
}

static void free_buf(void *object)
{
	struct vt_buf *buf = object;

	free_pages_exact(buf->bytes, buf->size);
}

static void unmap_buf(void *object)
{
	struct vt_buf *buf = object;

	ib_dma_unmap_single(buf->dev, buf->dma, buf->size, DMA_BIDIRECTIONAL);
}

struct vt_buf *vt_buf(struct vt *t, size_t size)
{
	struct vt_buf *buf = vt_alloc(t, sizeof(*buf));

	buf->dev = t->dev;
	buf->size = size;
	buf->bytes = vt_made(t, alloc_pages_exact(size, GFP_KERNEL));
	vt_defer(t, free_buf, buf);
	memset(buf->bytes, BLANK, size);
	buf->dma = ib_dma_map_single(t->dev, buf->bytes, size, DMA_BIDIRECTIONAL);
	vt_ok(t, ib_dma_mapping_error(t->dev, buf->dma));
	vt_defer(t, unmap_buf, buf);
	return buf;
}

/* The pattern of seed + n is that of seed, n bytes on. It does not repeat page by page. */
static u8 pattern(u32 position)
{
	return hash_32(position, 8);
}

static void sync_for_cpu(struct vt_buf *buf, size_t offset, size_t length)
{
	if (length && buf->dev->dma_device)
		dma_sync_single_range_for_cpu(buf->dev->dma_device, buf->dma, offset, length,
					      DMA_BIDIRECTIONAL);
}

void vt_fill(struct vt_buf *buf, size_t offset, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		buf->bytes[offset + i] = pattern(seed + i);
	if (length && buf->dev->dma_device)
		dma_sync_single_range_for_device(buf->dev->dma_device, buf->dma, offset, length,
						 DMA_BIDIRECTIONAL);
}

void vt_verify(struct vt *t, struct vt_buf *buf, size_t offset, size_t length, u32 seed)
{
	size_t i = 0;

	sync_for_cpu(buf, offset, length);
	while (i < length && buf->bytes[offset + i] == pattern(seed + i))
		i++;
	vt_check(t, i == length, "byte %zu of the %zu at offset %zu is wrong", i, length, offset);
}

void vt_untouched(struct vt *t, struct vt_buf *buf, size_t offset, size_t length)
{
	sync_for_cpu(buf, offset, length);
	vt_check(t, !memchr_inv(buf->bytes + offset, BLANK, length),
		 "the %zu bytes at offset %zu were written to", length, offset);
}

static void count_event(struct ib_cq *ibcq, void *context)
{
	struct vt_cq *cq = context;

	WRITE_ONCE(cq->event_ns, ktime_get_ns());
	atomic_inc_return(&cq->events);
	wake_up(&cq->wait);
}

static void destroy_cq(void *cq)
{
	ib_destroy_cq(cq);
}

struct ib_cq *vt_handled_cq(struct vt *t, u32 entries, int vector, ib_comp_handler handler,
			    void *context)
{
	struct ib_cq_init_attr attr = { .cqe = entries, .comp_vector = vector };
	struct ib_cq *cq = vt_made(t, ib_create_cq(t->dev, handler, NULL, context, &attr));

	vt_defer(t, destroy_cq, cq);
	return cq;
}

struct ib_cq *vt_cq(struct vt *t, u32 entries)
{
	struct vt_cq *cq = vt_alloc(t, sizeof(*cq));

	init_waitqueue_head(&cq->wait);
	cq->cq = vt_handled_cq(t, entries, 0, count_event, cq);
	return cq->cq;
}

static void free_core_cq(void *cq)
{
	ib_free_cq(cq);
}

/* A CQ that ib_core polls. Its requests carry an ib_cqe in place of an id. */
struct ib_cq *vt_core_cq(struct vt *t, u32 entries, int vector, enum ib_poll_context context)
{
	struct ib_cq *cq = vt_made(t, ib_alloc_cq(t->dev, NULL, entries, vector, context));

	vt_defer(t, free_core_cq, cq);
	return cq;
}

static void destroy_qp(void *qp)
{
	WARN_ON(ib_destroy_qp(qp));
}

static void destroy_ah(void *ah)
{
	rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE);
}

/* A QP in RESET, with its buffer. */
struct vt_end *vt_end(struct vt *t, struct vt_shape shape)
{
	struct vt_end *end = vt_alloc(t, sizeof(*end));
	u32 depth = shape.depth ?: 64;
	/* A provider may grant up to twice the depth that was asked for. */
	u32 entries = min(2 * depth, t->dev->attrs.max_cqe);
	struct ib_qp_init_attr attr = {
		.qp_type = t->type,
		.port_num = VT_PORT,
		.sq_sig_type = shape.signal_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR,
		.send_cq = shape.cq ?: vt_cq(t, entries),
		.recv_cq = shape.cq ?: vt_cq(t, entries),
		.cap = {
			.max_send_wr = depth,
			.max_recv_wr = depth,
			.max_send_sge = shape.send_sges ?: 1,
			.max_recv_sge = shape.recv_sges ?: 1,
		},
	};

	end->shape = shape;
	end->buf = vt_buf(t, shape.buffer ?: SZ_32K);
	if (t->type == IB_QPT_UD) {
		end->header = sizeof(struct ib_grh);
		end->ah = vt_made(t, rdma_create_ah(t->pd, &t->path, RDMA_CREATE_AH_SLEEPABLE));
		vt_defer(t, destroy_ah, end->ah);
	}
	end->qp = vt_made(t, ib_create_qp(t->pd, &attr));
	vt_defer(t, destroy_qp, end->qp);
	end->cap = attr.cap;
	end->peer = end;
	vt_check(t, attr.cap.max_send_wr >= depth && attr.cap.max_recv_wr >= depth,
		 "the queues are shallower than the %u asked for", depth);
	return end;
}

/* Fills in the usual way into a state, and returns the mask of what that requires. */
int vt_transition(struct vt *t, struct vt_end *end, enum ib_qp_state to, struct ib_qp_attr *attr)
{
	bool rc = t->type == IB_QPT_RC;

	*attr = (struct ib_qp_attr){
		.qp_state = to,
		.port_num = VT_PORT,
		.qkey = VT_QKEY,
		.qp_access_flags = IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE,
		.ah_attr = t->path,
		.path_mtu = IB_MTU_1024,
		.dest_qp_num = end->peer->qp->qp_num,
		.rq_psn = end->shape.psn,
		.sq_psn = end->shape.psn,
		.max_dest_rd_atomic = 4,
		.max_rd_atomic = 4,
		.min_rnr_timer = 14,
		.timeout = end->shape.impatient ? 15 : 18,
		.retry_cnt = end->shape.impatient ? 1 : 7,
		.rnr_retry = end->shape.impatient ? 0 : 7,
	};
	switch (to) {
	case IB_QPS_INIT:
		return IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT |
		       (rc ? IB_QP_ACCESS_FLAGS : IB_QP_QKEY);
	case IB_QPS_RTR:
		return IB_QP_STATE | (rc ? IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN |
		       IB_QP_RQ_PSN | IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER : 0);
	case IB_QPS_RTS:
		return IB_QP_STATE | IB_QP_SQ_PSN | (rc ? IB_QP_TIMEOUT | IB_QP_RETRY_CNT |
		       IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC : 0);
	default:
		return IB_QP_STATE;
	}
}

void vt_move(struct vt *t, struct vt_end *end, enum ib_qp_state to)
{
	struct ib_qp_attr attr;
	int mask = vt_transition(t, end, to, &attr);
	int err = ib_modify_qp(end->qp, &attr, mask);

	vt_check(t, !err, "the move to state %d gave %d", to, err);
}

enum ib_qp_state vt_state(struct vt *t, struct vt_end *end)
{
	struct ib_qp_init_attr init;
	struct ib_qp_attr attr;

	vt_ok(t, ib_query_qp(end->qp, &attr, IB_QP_STATE, &init));
	return attr.qp_state;
}

void vt_connect(struct vt *t, struct vt_end *a, struct vt_end *b)
{
	a->peer = b;
	b->peer = a;
	for (enum ib_qp_state state = IB_QPS_INIT; state <= IB_QPS_RTS; state++) {
		vt_move(t, a, state);
		vt_move(t, b, state);
	}
}

struct vt_end *vt_pair(struct vt *t, struct vt_shape shape)
{
	struct vt_end *a = vt_end(t, shape);
	struct vt_end *b = vt_end(t, shape);

	vt_connect(t, a, b);
	return a;
}

static void destroy_mr(void *mr)
{
	WARN_ON(ib_dereg_mr(mr));
}

struct ib_mr *vt_mr(struct vt *t, u32 pages)
{
	struct ib_mr *mr = vt_made(t, ib_alloc_mr(t->pd, IB_MR_TYPE_MEM_REG, pages));

	vt_defer(t, destroy_mr, mr);
	return mr;
}

/* Gives the MR a new tag and this part of the buffer, ready for a REG_MR. */
void vt_map(struct vt *t, struct ib_mr *mr, struct vt_buf *buf, size_t offset, size_t length)
{
	struct scatterlist sg;

	sg_init_one(&sg, buf->bytes + offset, length);
	sg_dma_address(&sg) = buf->dma + offset;
	sg_dma_len(&sg) = length;
	vt_equal(t, ib_map_mr_sg(mr, &sg, 1, NULL, PAGE_SIZE), 1);
	ib_update_fast_reg_key(mr, ib_inc_rkey(mr->rkey));
}

/* Registers the whole of an end's buffer. */
struct ib_mr *vt_expose(struct vt *t, struct vt_end *end, int access)
{
	struct ib_mr *mr = vt_mr(t, end->buf->size / PAGE_SIZE);
	struct vt_wr w;

	vt_map(t, mr, end->buf, 0, end->buf->size);
	vt_reg_wr(&w, 0, mr, access);
	vt_post(t, end, &w, 1);
	vt_sent(t, end, 0, IB_WC_REG_MR);
	return mr;
}
