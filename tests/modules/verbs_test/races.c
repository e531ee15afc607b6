// SPDX-License-Identifier: GPL-2.0
/* Verbs that race with other CPUs. An argument counts the rounds. */

#include "verbs_test.h"

#define DEPTH 256

struct racer {
	struct work_struct work;
	struct race *race;
	u32 index;
	/* How many of its sends were taken, and how many have completed. */
	u32 posted, completed;
	int err;
};

struct race {
	struct vt_end *end;
	atomic_t posted;
	bool stop;
	int count;
	struct racer racers[];
};

/* An RC send is a WRITE of nothing, which needs no receive and no key. */
static void keep_posting(struct work_struct *work)
{
	struct racer *racer = container_of(work, struct racer, work);
	struct race *race = racer->race;
	struct vt_wr w;

	while (!READ_ONCE(race->stop)) {
		int err;

		vt_send_wr(&w, race->end, (u64)racer->index << 32 | racer->posted, 0, 0);
		if (!race->end->ah)
			w.wr.opcode = IB_WR_RDMA_WRITE;
		err = ib_post_send(race->end->qp, &w.wr, NULL);
		if (!err) {
			racer->posted++;
			atomic_inc(&race->posted);
		} else if (err != -ENOMEM) {
			racer->err = err;
		}
		cond_resched();
	}
}

static void stop_race(void *object)
{
	struct race *race = object;

	WRITE_ONCE(race->stop, true);
	for (int i = 0; i < race->count; i++)
		flush_work(&race->racers[i].work);
}

static struct race *start_race(struct vt *t, struct vt_end *end)
{
	int count = num_online_cpus() - 1;
	struct race *race = vt_alloc(t, struct_size(race, racers, count));

	vt_check(t, count, "this needs two CPUs");
	race->end = end;
	race->count = count;
	for (int i = 0; i < count; i++) {
		race->racers[i] = (struct racer){ .race = race, .index = i };
		INIT_WORK(&race->racers[i].work, keep_posting);
		queue_work(system_dfl_wq, &race->racers[i].work);
	}
	vt_defer(t, stop_race, race);
	return race;
}

/* Takes completions until there have been `total`, and checks each poster's order. */
static void collect(struct vt *t, struct race *race, u32 *seen, u32 total)
{
	struct ib_wc wc;

	for (; *seen < total; ++*seen) {
		vt_check(t, vt_poll(t, race->end->qp->send_cq, 1, &wc), "send %u is lost", *seen);
		vt_check(t, !wc.status || wc.status == IB_WC_WR_FLUSH_ERR, "a send ended with '%s'",
			 ib_wc_status_msg(wc.status));
		vt_check(t, wc.wr_id >> 32 < race->count, "%#llx was never posted", wc.wr_id);
		vt_equal(t, (u32)wc.wr_id, race->racers[wc.wr_id >> 32].completed++);
	}
}

static void reconnect(struct vt *t, struct vt_end *end)
{
	vt_move(t, end, IB_QPS_RESET);
	vt_move(t, end->peer, IB_QPS_RESET);
	vt_connect(t, end, end->peer);
}

static void post_against_flush(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = DEPTH);

	for (int round = 0; round < (t->arg ?: 3); round++) {
		struct race *race = start_race(t, a);
		u32 seen = 0;

		collect(t, race, &seen, 1 + round % 16);
		vt_move(t, a, IB_QPS_ERR);
		collect(t, race, &seen, atomic_read(&race->posted) + 8);
		stop_race(race);
		collect(t, race, &seen, atomic_read(&race->posted));
		vt_quiet(t, a->qp->send_cq);
		for (int i = 0; i < race->count; i++)
			vt_ok(t, race->racers[i].err);
		reconnect(t, a);
	}
	vt_exchange(t, a, 1, 100);
}

/* Nothing that was posted around the reset may reach the device or complete afterwards. */
static void post_against_reset(struct vt *t)
{
	struct vt_end *a = VT_PAIR(t, .depth = 16 * DEPTH);

	for (int round = 0; round < (t->arg ?: 3); round++) {
		struct race *race = start_race(t, a);
		u32 seen = 0;

		collect(t, race, &seen, 1 + round % 16);
		vt_move(t, a, IB_QPS_RESET);
		vt_quiet(t, a->qp->send_cq);
		stop_race(race);
		for (int i = 0; i < race->count; i++)
			vt_equal(t, race->racers[i].err ?: -EINVAL, -EINVAL);
		reconnect(t, a);
		vt_exchange(t, a, round, 100);
	}
}

/* A completion handler that stays until its CQ's destroy has had time to return. */
struct lingerer {
	bool entered, destroying, left;
};

static void linger(struct ib_cq *cq, void *context)
{
	struct lingerer *lingerer = context;

	WRITE_ONCE(lingerer->entered, true);
	/* This may be the CPU that the case or the command channel needs. */
	for (int ms = 0; ms < 2000 && !READ_ONCE(lingerer->destroying); ms++)
		mdelay(1);
	mdelay(100);
	WRITE_ONCE(lingerer->left, true);
}

/* Returns whether the destroy began while the handler ran. */
static bool destroy_during_handler(struct vt *t, int vector)
{
	struct lingerer *lingerer = vt_alloc(t, sizeof(*lingerer));
	struct ib_cq *cq = vt_handled_cq(t, 64, vector, linger, lingerer);
	struct vt_end *a = VT_PAIR(t, .cq = cq);
	bool overlaps;

	vt_ok(t, ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	vt_send(t, a, 0, 0, 8);
	for (int ms = 0; ms < 20000 && !READ_ONCE(lingerer->entered); ms++)
		mdelay(1);
	vt_destroy(t, a->qp);
	vt_destroy(t, a->peer->qp);
	overlaps = !READ_ONCE(lingerer->left);
	WRITE_ONCE(lingerer->destroying, true);
	vt_destroy(t, cq);
	vt_check(t, READ_ONCE(lingerer->left), "the destroy did not wait for the handler");
	return overlaps;
}

static void destroy_waits_for_handler(struct vt *t)
{
	int overlaps = 0, cpu;

	for_each_online_cpu(cpu) {
		vt_ok(t, set_cpus_allowed_ptr(current, cpumask_of(cpu)));
		for (int vector = 0; vector < t->dev->num_comp_vectors && !overlaps; vector++)
			overlaps += destroy_during_handler(t, vector);
	}
	vt_figure(t, "overlaps", overlaps);
}

const struct vt_case vt_race_cases[] = {
	UD_MANUAL(post_against_flush), RC_MANUAL(post_against_flush),
	UD_MANUAL(post_against_reset), RC_MANUAL(post_against_reset),
	UD_MANUAL(destroy_waits_for_handler),
	{}
};
