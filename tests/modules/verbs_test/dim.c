// SPDX-License-Identifier: GPL-2.0
/*
 * What adaptive moderation does to a receiver whose CQ ib_core polls in a softirq. The caller
 * switches it on or off, and gives the VM one CPU and a clock that counts instructions.
 */

#include <linux/kernel_stat.h>
#include <linux/sort.h>

#include "verbs_test.h"

#define DEPTH		512
#define SIGNAL_EVERY	64

struct stream {
	struct ib_cqe cqe;
	struct vt_end *a;
	struct vt_wr send;
	struct vt_wr recv;
	u32 sent;
	u32 received;
	bool failed;
};

static void repost(struct ib_cq *cq, struct ib_wc *wc)
{
	struct stream *s = container_of(wc->wr_cqe, struct stream, cqe);

	if (wc->status != IB_WC_SUCCESS || ib_post_recv(wc->qp, &s->recv.recv, NULL))
		WRITE_ONCE(s->failed, true);
	WRITE_ONCE(s->received, s->received + 1);
}

static struct stream *open_stream(struct vt *t)
{
	struct stream *s = vt_alloc(t, sizeof(*s));
	struct ib_cq *cq = vt_core_cq(t, DEPTH, 0, IB_POLL_SOFTIRQ);
	struct vt_end *b = vt_end(t, (struct vt_shape){ .depth = DEPTH, .cq = cq });

	s->cqe.done = repost;
	s->a = vt_end(t, (struct vt_shape){ .depth = DEPTH });
	vt_connect(t, s->a, b);
	vt_send_wr(&s->send, s->a, 0, 0, 64);
	vt_recv_wr(&s->recv, b, (uintptr_t)&s->cqe, 0, 64);
	for (int i = 0; i < DEPTH; i++)
		vt_ok(t, ib_post_recv(b->qp, &s->recv.recv, NULL));
	vt_figure(t, "adaptive", !!cq->dim);
	return s;
}

static void send_one(struct vt *t, struct stream *s)
{
	bool signal = ++s->sent % SIGNAL_EVERY == 0;
	struct ib_wc wc;

	s->send.wr.send_flags = signal ? IB_SEND_SIGNALED : 0;
	vt_ok(t, ib_post_send(s->a->qp, &s->send.wr, NULL));
	while (signal && ib_poll_cq(s->a->qp->send_cq, 1, &wc) > 0)
		vt_equal(t, wc.status, IB_WC_SUCCESS);
}

/*
 * PAUSE is very slow to emulate. Waiting with it lets the host deliver an interrupt while next
 * to no guest time passes.
 */
static void dawdle(void)
{
	asm volatile(".rept 128; pause; .endr");
}

static void await_backlog(struct vt *t, struct stream *s, u32 allowed)
{
	unsigned long deadline = jiffies + HZ / 10;

	while (s->sent - READ_ONCE(s->received) > allowed && time_before(jiffies, deadline))
		cpu_relax();
	vt_check(t, s->sent - READ_ONCE(s->received) <= allowed, "a completion was lost");
	vt_check(t, !READ_ONCE(s->failed), "a receive failed");
}

static void send_paced(struct vt *t, struct stream *s, u32 count, u32 interval_ns)
{
	u64 due = ktime_get_ns();

	while (count--) {
		await_backlog(t, s, DEPTH / 2);
		send_one(t, s);
		due += interval_ns;
		do
			dawdle();
		while (ktime_get_ns() < due);
	}
}

/* Those of all devices and of the timer, the periodic tick among them. */
static u64 interrupts(void)
{
	return kstat_cpu_irqs_sum(0) + per_cpu(irq_stat, 0).counts[IRQ_COUNT_APIC_TIMER];
}

#define STREAM 1024

/* A quiet receiver gets busy: a message comes every so many nanoseconds, the argument. */
static void dim_stream(struct vt *t)
{
	struct stream *s = open_stream(t);
	u64 before, start;

	send_paced(t, s, 256, 2 * t->arg);
	send_paced(t, s, STREAM, t->arg);
	before = interrupts();
	start = ktime_get_ns();
	send_paced(t, s, STREAM, t->arg);
	vt_figure(t, "elapsed_ns", ktime_get_ns() - start);
	vt_figure(t, "interrupts", interrupts() - before);
	vt_figure(t, "completions", STREAM);
	await_backlog(t, s, 0);
}

static int compare(const void *a, const void *b)
{
	return cmp_int(*(const u64 *)a, *(const u64 *)b);
}

#define SAMPLES 1001

/* The median time from a post to its receive's callback, one message at a time. */
static void dim_latency(struct vt *t)
{
	u64 *samples = vt_alloc(t, SAMPLES * sizeof(*samples));
	struct stream *s = open_stream(t);

	for (int i = 0; i < SAMPLES; i++) {
		u64 start = ktime_get_ns();

		send_one(t, s);
		await_backlog(t, s, 0);
		samples[i] = ktime_get_ns() - start;
	}
	sort(samples, SAMPLES, sizeof(*samples), compare, NULL);
	vt_figure(t, "latency_ns", samples[SAMPLES / 2]);
}

const struct vt_case vt_dim_cases[] = {
	RC_MANUAL(dim_stream),
	RC_MANUAL(dim_latency),
	{}
};
