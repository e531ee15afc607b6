// SPDX-License-Identifier: GPL-2.0
/*
 * Counts a provider's instructions while other consumers use it, by standing in the device's
 * table of data path operations. The sums are right on one CPU only.
 */

#include "verbs_test.h"

enum verb { POST_SEND, POST_RECV, POLL_CQ, REQ_NOTIFY_CQ, MAP_MR_SG, VERBS };

static const char *const names[VERBS] = {
	"post_send", "post_recv", "poll_cq", "req_notify_cq", "map_mr_sg",
};

static struct ib_device *metered;
static typeof(metered->ops) real;
static u64 cost[VERBS];
static u64 empty;

noinline u64 vt_empty_measurement(void)
{
	return vt_stop(vt_start());
}

static __always_inline int charge(enum verb verb, struct vt_stopwatch watch, int result)
{
	cost[verb] += get_cycles() - watch.start - empty;
	local_irq_restore(watch.flags);
	return result;
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	struct vt_stopwatch watch = vt_start();

	return charge(POST_SEND, watch, real.post_send(qp, wr, bad));
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct vt_stopwatch watch = vt_start();

	return charge(POST_RECV, watch, real.post_recv(qp, wr, bad));
}

static int poll_cq(struct ib_cq *cq, int budget, struct ib_wc *wc)
{
	struct vt_stopwatch watch = vt_start();

	return charge(POLL_CQ, watch, real.poll_cq(cq, budget, wc));
}

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	struct vt_stopwatch watch = vt_start();

	return charge(REQ_NOTIFY_CQ, watch, real.req_notify_cq(cq, flags));
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int count, unsigned int *offset)
{
	struct vt_stopwatch watch = vt_start();

	return charge(MAP_MR_SG, watch, real.map_mr_sg(mr, sg, count, offset));
}

static const struct ib_device_ops metering = {
	.post_send = post_send,
	.post_recv = post_recv,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.map_mr_sg = map_mr_sg,
};

static void install(struct ib_device *dev, const struct ib_device_ops *ops)
{
	WRITE_ONCE(dev->ops.post_send, ops->post_send);
	WRITE_ONCE(dev->ops.post_recv, ops->post_recv);
	WRITE_ONCE(dev->ops.poll_cq, ops->poll_cq);
	WRITE_ONCE(dev->ops.req_notify_cq, ops->req_notify_cq);
	WRITE_ONCE(dev->ops.map_mr_sg, ops->map_mr_sg);
}

void vt_meter_detach(struct ib_device *dev)
{
	if (metered != dev)
		return;
	install(dev, &real);
	metered = NULL;
	/* Waits for the callers that are still in this module's code. */
	synchronize_rcu_tasks();
}

static void meter_start(struct vt *t)
{
	vt_check(t, !metered, "the meter is running already");
	vt_check(t, num_online_cpus() == 1, "the meter needs a machine with one CPU");
	vt_check(t, t->dev->ops.map_mr_sg, "the device has no fast registration");
	memset(cost, 0, sizeof(cost));
	empty = vt_empty_measurement();
	real = t->dev->ops;
	metered = t->dev;
	install(t->dev, &metering);
}

static void meter_stop(struct vt *t)
{
	vt_check(t, metered == t->dev, "the meter is not running on this device");
	vt_meter_detach(t->dev);
	for (int verb = 0; verb < VERBS; verb++)
		vt_figure(t, names[verb], cost[verb]);
}

const struct vt_case vt_meter_cases[] = {
	RC_MANUAL(meter_start),
	RC_MANUAL(meter_stop),
	{}
};
