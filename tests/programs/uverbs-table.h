/* SPDX-License-Identifier: GPL-2.0 */
/* The verbs of uverbs-shell, with the fields that a line may set and that its answer has. */
#ifndef UVERBS_TABLE_H
#define UVERBS_TABLE_H

#include <stddef.h>

#include "uverbs.h"

struct field {
	const char *name;
	size_t offset, size;
};

struct layout {
	size_t size;
	struct field fields[28];
};

/* A command of the write interface. */
struct command {
	const char *name;
	uint64_t number;
	struct layout request, response;
};

enum direction { IN, OUT, HANDLE, NEW_HANDLE };

struct attribute {
	const char *name;
	uint16_t id;
	enum direction direction;
	size_t size;
};

/* A method of the ioctl interface. */
struct method {
	const char *name;
	uint16_t object, number;
	struct attribute attributes[UVERBS_MAX_ATTRS];
};

/* The kernel's structure, with room for its list. */
struct ib_uverbs_create_table {
	uint32_t comp_mask, log_ind_tbl_size, wq_handles[128];
};

#define SIZE(type) sizeof(struct ib_uverbs_##type)
#define PLACE(name, place) { name, (size_t)&(place), sizeof(place) }
#define FIELD(type, member) PLACE(#member, ((struct ib_uverbs_##type *)0)[0].member)
#define EXTENDED(name) (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)

static const struct command commands[] = {
	{
		"query_device", IB_USER_VERBS_CMD_QUERY_DEVICE,
		.request.size = SIZE(query_device),
		.response = { SIZE(query_device_resp), {
			FIELD(query_device_resp, node_guid),
			FIELD(query_device_resp, sys_image_guid),
			FIELD(query_device_resp, page_size_cap),
			FIELD(query_device_resp, device_cap_flags),
			FIELD(query_device_resp, max_qp_wr), FIELD(query_device_resp, max_sge),
			FIELD(query_device_resp, max_cqe), FIELD(query_device_resp, max_mr),
			FIELD(query_device_resp, phys_port_cnt),
		} },
	},
	{
		"query_port", IB_USER_VERBS_CMD_QUERY_PORT,
		.request = { SIZE(query_port), { FIELD(query_port, port_num) } },
		.response = { SIZE(query_port_resp), {
			FIELD(query_port_resp, state), FIELD(query_port_resp, active_mtu),
		} },
	},
	{
		"alloc_pd", IB_USER_VERBS_CMD_ALLOC_PD,
		.request.size = SIZE(alloc_pd),
		.response = { SIZE(alloc_pd_resp), { FIELD(alloc_pd_resp, pd_handle) } },
	},
	{
		"dealloc_pd", IB_USER_VERBS_CMD_DEALLOC_PD,
		.request = { SIZE(dealloc_pd), { FIELD(dealloc_pd, pd_handle) } },
	},
	{
		"reg_mr", IB_USER_VERBS_CMD_REG_MR,
		.request = { SIZE(reg_mr), {
			FIELD(reg_mr, start), FIELD(reg_mr, length), FIELD(reg_mr, hca_va),
			FIELD(reg_mr, pd_handle), FIELD(reg_mr, access_flags),
		} },
		.response = { SIZE(reg_mr_resp), {
			FIELD(reg_mr_resp, mr_handle), FIELD(reg_mr_resp, lkey),
			FIELD(reg_mr_resp, rkey),
		} },
	},
	{
		"dereg_mr", IB_USER_VERBS_CMD_DEREG_MR,
		.request = { SIZE(dereg_mr), { FIELD(dereg_mr, mr_handle) } },
	},
	{
		"alloc_mw", IB_USER_VERBS_CMD_ALLOC_MW,
		.request = { SIZE(alloc_mw), {
			FIELD(alloc_mw, pd_handle), FIELD(alloc_mw, mw_type),
		} },
		.response = { SIZE(alloc_mw_resp), {
			FIELD(alloc_mw_resp, mw_handle), FIELD(alloc_mw_resp, rkey),
		} },
	},
	{
		"dealloc_mw", IB_USER_VERBS_CMD_DEALLOC_MW,
		.request = { SIZE(dealloc_mw), { FIELD(dealloc_mw, mw_handle) } },
	},
	{
		"create_comp_channel", IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
		.request.size = SIZE(create_comp_channel),
		.response = { SIZE(create_comp_channel_resp), {
			FIELD(create_comp_channel_resp, fd),
		} },
	},
	{
		"create_cq", IB_USER_VERBS_CMD_CREATE_CQ,
		.request = { SIZE(create_cq), {
			FIELD(create_cq, user_handle), FIELD(create_cq, cqe),
			FIELD(create_cq, comp_vector), FIELD(create_cq, comp_channel),
		} },
		.response = { SIZE(create_cq_resp), {
			FIELD(create_cq_resp, cq_handle), FIELD(create_cq_resp, cqe),
		} },
	},
	{
		"destroy_cq", IB_USER_VERBS_CMD_DESTROY_CQ,
		.request = { SIZE(destroy_cq), { FIELD(destroy_cq, cq_handle) } },
		.response.size = SIZE(destroy_cq_resp),
	},
	{
		"create_qp", EXTENDED(CREATE_QP),
		.request = { SIZE(ex_create_qp), {
			FIELD(ex_create_qp, user_handle), FIELD(ex_create_qp, pd_handle),
			FIELD(ex_create_qp, send_cq_handle), FIELD(ex_create_qp, recv_cq_handle),
			FIELD(ex_create_qp, max_send_wr), FIELD(ex_create_qp, max_recv_wr),
			FIELD(ex_create_qp, max_send_sge), FIELD(ex_create_qp, max_recv_sge),
			FIELD(ex_create_qp, max_inline_data), FIELD(ex_create_qp, qp_type),
			FIELD(ex_create_qp, comp_mask), FIELD(ex_create_qp, rwq_ind_tbl_handle),
		} },
		.response = { SIZE(ex_create_qp_resp), {
			FIELD(ex_create_qp_resp, base.qp_handle),
			FIELD(ex_create_qp_resp, base.qpn),
			FIELD(ex_create_qp_resp, base.max_send_wr),
			FIELD(ex_create_qp_resp, base.max_recv_wr),
			FIELD(ex_create_qp_resp, base.max_inline_data),
		} },
	},
	{
		"modify_qp", IB_USER_VERBS_CMD_MODIFY_QP,
		.request = { SIZE(modify_qp), {
			FIELD(modify_qp, qp_handle), FIELD(modify_qp, attr_mask),
			FIELD(modify_qp, qp_state), FIELD(modify_qp, path_mtu),
			FIELD(modify_qp, rq_psn), FIELD(modify_qp, sq_psn),
			FIELD(modify_qp, dest_qp_num), FIELD(modify_qp, qp_access_flags),
			FIELD(modify_qp, port_num), FIELD(modify_qp, max_rd_atomic),
			FIELD(modify_qp, max_dest_rd_atomic), FIELD(modify_qp, min_rnr_timer),
			FIELD(modify_qp, timeout), FIELD(modify_qp, retry_cnt),
			FIELD(modify_qp, rnr_retry), FIELD(modify_qp, dest.dgid),
			FIELD(modify_qp, dest.flow_label), FIELD(modify_qp, dest.sgid_index),
			FIELD(modify_qp, dest.hop_limit), FIELD(modify_qp, dest.traffic_class),
			FIELD(modify_qp, dest.is_global), FIELD(modify_qp, dest.port_num),
		} },
	},
	{
		"query_qp", IB_USER_VERBS_CMD_QUERY_QP,
		.request = { SIZE(query_qp), {
			FIELD(query_qp, qp_handle), FIELD(query_qp, attr_mask),
		} },
		.response = { SIZE(query_qp_resp), {
			FIELD(query_qp_resp, qp_state), FIELD(query_qp_resp, path_mtu),
			FIELD(query_qp_resp, rq_psn), FIELD(query_qp_resp, sq_psn),
			FIELD(query_qp_resp, dest_qp_num), FIELD(query_qp_resp, qp_access_flags),
			FIELD(query_qp_resp, port_num), FIELD(query_qp_resp, max_rd_atomic),
			FIELD(query_qp_resp, max_dest_rd_atomic),
			FIELD(query_qp_resp, min_rnr_timer), FIELD(query_qp_resp, timeout),
			FIELD(query_qp_resp, retry_cnt), FIELD(query_qp_resp, rnr_retry),
			FIELD(query_qp_resp, dest.dgid), FIELD(query_qp_resp, dest.flow_label),
			FIELD(query_qp_resp, dest.sgid_index), FIELD(query_qp_resp, dest.hop_limit),
			FIELD(query_qp_resp, dest.traffic_class),
			FIELD(query_qp_resp, dest.is_global), FIELD(query_qp_resp, dest.port_num),
			FIELD(query_qp_resp, max_send_wr), FIELD(query_qp_resp, max_recv_wr),
			FIELD(query_qp_resp, max_send_sge), FIELD(query_qp_resp, max_recv_sge),
			FIELD(query_qp_resp, max_inline_data),
		} },
	},
	{
		"destroy_qp", IB_USER_VERBS_CMD_DESTROY_QP,
		.request = { SIZE(destroy_qp), { FIELD(destroy_qp, qp_handle) } },
		.response.size = SIZE(destroy_qp_resp),
	},
	{
		"create_wq", EXTENDED(CREATE_WQ),
		.request = { SIZE(ex_create_wq), {
			FIELD(ex_create_wq, pd_handle), FIELD(ex_create_wq, cq_handle),
			FIELD(ex_create_wq, max_wr), FIELD(ex_create_wq, max_sge),
		} },
		.response = { SIZE(ex_create_wq_resp), { FIELD(ex_create_wq_resp, wq_handle) } },
	},
	{
		"modify_wq", EXTENDED(MODIFY_WQ),
		.request = { SIZE(ex_modify_wq), {
			FIELD(ex_modify_wq, wq_handle), FIELD(ex_modify_wq, attr_mask),
			FIELD(ex_modify_wq, wq_state),
		} },
	},
	{
		"destroy_wq", EXTENDED(DESTROY_WQ),
		.request = { SIZE(ex_destroy_wq), { FIELD(ex_destroy_wq, wq_handle) } },
		.response.size = SIZE(ex_destroy_wq_resp),
	},
	{
		"create_table", EXTENDED(CREATE_RWQ_IND_TBL),
		.request = { SIZE(create_table), {
			FIELD(create_table, log_ind_tbl_size), FIELD(create_table, wq_handles),
		} },
		.response = { SIZE(ex_create_rwq_ind_table_resp), {
			FIELD(ex_create_rwq_ind_table_resp, ind_tbl_handle),
		} },
	},
	{
		"destroy_table", EXTENDED(DESTROY_RWQ_IND_TBL),
		.request = { SIZE(ex_destroy_rwq_ind_table), {
			FIELD(ex_destroy_rwq_ind_table, ind_tbl_handle),
		} },
	},
};

static const struct method methods[] = {
	{ "get_context", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, {
		{ "num_comp_vectors", UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, OUT, 4 },
	} },
	{ "open_events", UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, {
		{ "fd", UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, NEW_HANDLE, 0 },
	} },
	{ "create_cq_method", UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, {
		{ "cq_handle", UVERBS_ATTR_CREATE_CQ_HANDLE, NEW_HANDLE, 0 },
		{ "cqe", UVERBS_ATTR_CREATE_CQ_CQE, IN, 4 },
		{ "user_handle", UVERBS_ATTR_CREATE_CQ_USER_HANDLE, IN, 8 },
		{ "comp_channel", UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, HANDLE, 0 },
		{ "comp_vector", UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, IN, 4 },
		{ "granted", UVERBS_ATTR_CREATE_CQ_RESP_CQE, OUT, 4 },
	} },
	{ "alloc_dm", UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC, {
		{ "dm_handle", UVERBS_ATTR_ALLOC_DM_HANDLE, NEW_HANDLE, 0 },
		{ "length", UVERBS_ATTR_ALLOC_DM_LENGTH, IN, 8 },
		{ "alignment", UVERBS_ATTR_ALLOC_DM_ALIGNMENT, IN, 4 },
	} },
	{ "free_dm", UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE, {
		{ "dm_handle", UVERBS_ATTR_FREE_DM_HANDLE, HANDLE, 0 },
	} },
	{ "reg_dm_mr", UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG, {
		{ "mr_handle", UVERBS_ATTR_REG_DM_MR_HANDLE, NEW_HANDLE, 0 },
		{ "pd_handle", UVERBS_ATTR_REG_DM_MR_PD_HANDLE, HANDLE, 0 },
		{ "dm_handle", UVERBS_ATTR_REG_DM_MR_DM_HANDLE, HANDLE, 0 },
		{ "offset", UVERBS_ATTR_REG_DM_MR_OFFSET, IN, 8 },
		{ "length", UVERBS_ATTR_REG_DM_MR_LENGTH, IN, 8 },
		{ "access_flags", UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS, IN, 4 },
		{ "lkey", UVERBS_ATTR_REG_DM_MR_RESP_LKEY, OUT, 4 },
		{ "rkey", UVERBS_ATTR_REG_DM_MR_RESP_RKEY, OUT, 4 },
	} },
	{ "reg_dmabuf_mr", UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, {
		{ "mr_handle", UVERBS_ATTR_REG_DMABUF_MR_HANDLE, NEW_HANDLE, 0 },
		{ "pd_handle", UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, HANDLE, 0 },
		{ "fd", UVERBS_ATTR_REG_DMABUF_MR_FD, IN, 4 },
		{ "offset", UVERBS_ATTR_REG_DMABUF_MR_OFFSET, IN, 8 },
		{ "length", UVERBS_ATTR_REG_DMABUF_MR_LENGTH, IN, 8 },
		{ "iova", UVERBS_ATTR_REG_DMABUF_MR_IOVA, IN, 8 },
		{ "access_flags", UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, IN, 4 },
		{ "lkey", UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, OUT, 4 },
		{ "rkey", UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, OUT, 4 },
	} },
};

#endif
