// SPDX-License-Identifier: GPL-2.0
/* Cases for a device or a kernel that is being made to fail, and for many objects. */

#include <linux/idr.h>
#include <linux/mm.h>

#include "verbs_test.h"

/* Makes the calling thread's nth allocation fail. Returns how much of the last count was left. */
static unsigned int fail_nth(unsigned int nth)
{
#ifdef CONFIG_FAULT_INJECTION
	/* The DMA debugger survives a failure of its own by taking a node from this reserve. */
	if (nth) {
		idr_preload(GFP_KERNEL);
		idr_preload_end();
	}
	swap(nth, current->fail_nth);
#endif
	return nth;
}

/* Every verb of the control path, and no wait for the engine. The argument is for fail_nth(). */
static void life(struct vt *t)
{
	struct vt_end *end;
	struct ib_cq *cq;

	fail_nth(t->arg);
	vt_open_port(t);
	if (t->type == IB_QPT_RC)
		vt_mr(t, 8);
	cq = vt_cq(t, 64);
	end = vt_end(t, (struct vt_shape){ .depth = 8, .buffer = PAGE_SIZE, .cq = cq });
	for (enum ib_qp_state state = IB_QPS_INIT; state <= IB_QPS_RTS; state++)
		vt_move(t, end, state);
	vt_move(t, end, IB_QPS_ERR);
	vt_move(t, end, IB_QPS_RESET);
	vt_move(t, end, IB_QPS_INIT);
	vt_destroy_all(t);
	vt_figure(t, "spare", fail_nth(0));
}

#define NOISY_QPS	8
#define NOISY_DEPTH	8
#define NOISY_LENGTH	10

/* A request's id: its QP, its queue and its place there. */
#define NOISY_ID(qp, is_send, n) (((qp) * 2 + (is_send)) * 1000 + (n))

struct noisy {
	struct vt_end *ends[NOISY_QPS];
	u32 posted[2 * NOISY_QPS], completed[2 * NOISY_QPS];
	u32 successes;
};

static void fill_queues(struct vt *t, struct noisy *noisy)
{
	for (int queue = 0; queue < 2 * NOISY_QPS; queue++) {
		struct vt_end *end = noisy->ends[queue / 2];
		u32 *posted = &noisy->posted[queue];

		while (*posted - noisy->completed[queue] < NOISY_DEPTH) {
			u64 id = NOISY_ID(queue / 2, queue % 2, (*posted)++);

			(queue % 2 ? vt_send : vt_recv)(t, end, id, 0, NOISY_LENGTH);
		}
	}
}

static void poll_noise(struct vt *t, struct noisy *noisy, struct ib_cq *cq)
{
	struct ib_wc wc;

	while (ib_poll_cq(cq, 1, &wc) > 0) {
		u32 queue = wc.wr_id / 1000;
		struct vt_end *end;

		vt_check(t, queue < 2 * NOISY_QPS, "request %llu was never posted", wc.wr_id);
		end = noisy->ends[queue / 2];
		vt_equal(t, wc.wr_id % 1000, noisy->completed[queue]++);
		vt_check(t, wc.qp == end->qp, "request %llu names the wrong QP", wc.wr_id);
		if (wc.status)
			continue;
		noisy->successes++;
		vt_check(t, wc.opcode != IB_WC_RECV || wc.byte_len <= end->header + NOISY_LENGTH,
			 "%u bytes came into a shorter buffer", wc.byte_len);
	}
	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
}

/*
 * The caller has stalled the device, which then makes up CQEs and events from the argument as its
 * seed. Whatever they say, each request completes once and in order.
 */
static void made_up_cqes(struct vt *t)
{
	struct noisy *noisy = vt_alloc(t, sizeof(*noisy));
	struct ib_cq *cqs[] = { vt_cq(t, 1024), vt_cq(t, 1024) };
	char command[64];

	for (int i = 0; i < NOISY_QPS; i += 2) {
		noisy->ends[i] = VT_PAIR(t, .depth = NOISY_DEPTH, .cq = cqs[i / 2 % 2]);
		noisy->ends[i + 1] = noisy->ends[i]->peer;
	}
	for (int round = 0; round < 3; round++) {
		fill_queues(t, noisy);
		snprintf(command, sizeof(command), "noise %u 400", 3 * t->arg + round);
		vt_control(t, command);
		poll_noise(t, noisy, cqs[0]);
		poll_noise(t, noisy, cqs[1]);
	}
	for (int i = 0; i < NOISY_QPS; i++)
		vt_move(t, noisy->ends[i], IB_QPS_ERR);
	poll_noise(t, noisy, cqs[0]);
	poll_noise(t, noisy, cqs[1]);
	for (int queue = 0; queue < 2 * NOISY_QPS; queue++)
		vt_equal(t, noisy->completed[queue], noisy->posted[queue]);
	vt_figure(t, "successes", noisy->successes);
}

static void count_overrun(struct ib_event *event, void *context)
{
	struct vt_cq *cq = context;

	if (event->event == IB_EVENT_CQ_ERR) {
		atomic_add(1000, &cq->events);
		wake_up(&cq->wait);
	}
}

/* The argument is the id that the device will give to the next CQ. */
static void cq_overrun(struct vt *t)
{
	struct ib_cq *cq = vt_cq(t, 64);
	struct vt_end *a = VT_PAIR(t, .depth = 8, .cq = cq);
	char command[64];
	struct ib_wc wc;
	struct vt_wr w;

	cq->event_handler = count_overrun;
	vt_recv(t, a, 1, 0, 8);
	snprintf(command, sizeof(command), "cqe %d 0 rq 00 %d", t->arg, cq->cqe + 1);
	vt_control(t, command);
	vt_equal(t, ib_poll_cq(cq, 1, &wc), 0);
	vt_await_event(t, cq, 999);

	/* Its QPs fail, and it can serve new ones. */
	vt_expect(t, cq, a, 1, IB_WC_WR_FLUSH_ERR);
	vt_equal(t, vt_state(t, a), IB_QPS_ERR);
	vt_equal(t, vt_state(t, a->peer), IB_QPS_ERR);
	a = VT_PAIR(t, .depth = 8, .cq = cq);
	vt_recv(t, a->peer, 2, 0, 8);
	vt_send_wr(&w, a, 3, 0, 8);
	w.wr.send_flags = 0;
	vt_post(t, a, &w, 1);
	vt_received(t, a->peer, 2, 8);
	vt_settle();
	vt_equal(t, vt_events(cq), 1000);
}

static u64 cpu_ns(void)
{
	/* Brings the scheduler's sum up to date. */
	schedule_timeout_idle(1);
	return current->se.sum_exec_runtime;
}

/* The pages on each CPU's own list are free too, and can be tens of megabytes. */
static long free_pages_now(void)
{
	struct zone *zones = NODE_DATA(0)->node_zones;
	long pages = 0;
	int cpu;

	for (struct zone *zone = zones; zone < zones + MAX_NR_ZONES; zone++) {
		if (!populated_zone(zone))
			continue;
		pages += zone_page_state_snapshot(zone, NR_FREE_PAGES);
		for_each_online_cpu(cpu)
			pages += per_cpu_ptr(zone->per_cpu_pageset, cpu)->count;
	}
	return pages;
}

/* As many QPs and CQs as the argument says, and five times as many MRs. */
static void many_objects(struct vt *t)
{
	struct vt_shape shape = { .depth = 16, .buffer = PAGE_SIZE };
	long free = free_pages_now();
	struct vt_end *first = NULL, *end = NULL;
	u64 start = cpu_ns();

	for (int i = 0; i < t->arg; i++) {
		shape.cq = vt_cq(t, 64);
		end = vt_end(t, shape);
		first = first ?: end;
		for (int j = 0; j < 5; j++)
			vt_mr(t, 8);
	}
	vt_figure(t, "create_ns", cpu_ns() - start);
	vt_figure(t, "bytes", (free - free_pages_now()) * PAGE_SIZE);
	vt_connect(t, first, end);
	vt_exchange(t, first, 1, 100);

	start = cpu_ns();
	vt_destroy_all(t);
	vt_figure(t, "destroy_ns", cpu_ns() - start);
}

/* A consumer with as many QPs as the argument says, which ignores their failure. */
static void hold_qps(struct vt *t)
{
	struct vt_shape shape = { .depth = 4, .buffer = PAGE_SIZE, .cq = vt_cq(t, 64) };

	for (int i = 0; i < t->arg; i++)
		vt_move(t, vt_end(t, shape), IB_QPS_INIT);
	vt_await_removal();
}

const struct vt_case vt_fault_cases[] = {
	UD_MANUAL(life), RC_MANUAL(life),
	UD_MANUAL(made_up_cqes), RC_MANUAL(made_up_cqes),
	UD_MANUAL(cq_overrun), RC_MANUAL(cq_overrun),
	RC_MANUAL(many_objects),
	UD_MANUAL(hold_qps),
	{}
};
