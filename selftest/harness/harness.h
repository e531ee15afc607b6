/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Runs test cases as a kernel consumer of any RoCE provider. The self-test and the project's
 * verbs_test module share it.
 *
 * A case runs in a thread of its own, which the first failed check ends. Whatever the case
 * made through these helpers is then destroyed, newest first. So nothing that a handler or
 * the device can reach may live on a case's stack.
 */
#ifndef VT_HARNESS_H
#define VT_HARNESS_H

#include <linux/delay.h>
#include <linux/seq_buf.h>
#include <linux/sizes.h>
#include <rdma/ib_verbs.h>

#define VT_QKEY		0x1234abcd
#define VT_TIMEOUT	(20 * HZ)
#define VT_REMOTE	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)

struct vt;

struct vt_case {
	const char *name;
	void (*run)(struct vt *t);
	enum ib_qp_type type;
	/* Needs an argument or a prepared device, or takes long: not listed in "cases". */
	bool manual;
};

#define RC_CASE(fn)	{ "rc_" #fn, fn, IB_QPT_RC }
#define UD_CASE(fn)	{ "ud_" #fn, fn, IB_QPT_UD }
#define RC_MANUAL(fn)	{ "rc_" #fn, fn, IB_QPT_RC, true }
#define UD_MANUAL(fn)	{ "ud_" #fn, fn, IB_QPT_UD, true }

struct vt {
	const struct vt_case *test;
	enum ib_qp_type type;
	int arg;
	struct ib_device *dev;
	u32 port;
	/* Negative for the port's first IPv4 address. */
	int gid_index;
	struct ib_pd *pd;
	/* The address vector for the port's own address. */
	struct rdma_ah_attr path;
	struct list_head deferred;
	struct seq_buf *log;
	struct completion ended;
	/* While the case has interrupts off: the time at which they go on again. Else zero. */
	u64 hold_end_ns;
	bool failed;
};

/* runner.c */

int vt_register(const struct vt_case *const *suites, void (*forget)(struct ib_device *dev));
void vt_unregister(void);
int vt_run(const char *request);
ssize_t vt_read_log(char *text, size_t size);

__printf(5, 6)
void vt_check_at(struct vt *t, bool ok, const char *file, int line, const char *fmt, ...);
void vt_equal_at(struct vt *t, s64 got, s64 want, const char *file, int line, const char *what);
void *vt_made_at(struct vt *t, void *object, const char *file, int line, const char *what);

#define vt_check(t, ok, ...)	vt_check_at(t, ok, __FILE_NAME__, __LINE__, __VA_ARGS__)
#define vt_equal(t, got, want)	vt_equal_at(t, got, want, __FILE_NAME__, __LINE__, #got)
#define vt_ok(t, call)		vt_equal_at(t, call, 0, __FILE_NAME__, __LINE__, #call)
#define vt_made(t, call)	vt_made_at(t, call, __FILE_NAME__, __LINE__, #call)

void vt_figure(struct vt *t, const char *name, s64 value);
void vt_defer(struct vt *t, void (*destroy)(void *object), void *object);
void vt_destroy(struct vt *t, void *object);
void vt_destroy_all(struct vt *t);
void *vt_alloc(struct vt *t, size_t size);
void vt_hold_interrupts(struct vt *t, int cpu);
void vt_release_interrupts(struct vt *t);
void vt_await_removal(void);

/* objects.c */

struct vt_buf {
	struct ib_device *dev;
	u8 *bytes;
	u64 dma;
	size_t size;
};

/* A CQ that the case polls itself. Its handler only counts. */
struct vt_cq {
	struct ib_cq *cq;
	atomic_t events;
	u64 event_ns;
	int event_cpu;
	wait_queue_head_t wait;
};

/* How to make a pair of QPs. Zero gives the default. */
struct vt_shape {
	u32 depth;
	u32 send_sges;
	u32 recv_sges;
	size_t buffer;
	u32 psn;
	bool signal_all;
	/* Give up at the first RNR NAK or timeout. */
	bool impatient;
	/* Serves all four queues. By default each has a CQ of its own. */
	struct ib_cq *cq;
};

struct vt_end {
	struct ib_qp *qp;
	struct ib_qp_cap cap;
	struct vt_buf *buf;
	struct vt_end *peer;
	struct vt_shape shape;
	struct ib_ah *ah;
	atomic_t fatal_events;
	/* The bytes in front of each received message: the GRH on UD. */
	u32 header;
};

void vt_open_port(struct vt *t);
struct vt_buf *vt_buf(struct vt *t, size_t size);
void vt_fill(struct vt_buf *buf, size_t offset, size_t length, u32 seed);
void vt_verify(struct vt *t, struct vt_buf *buf, size_t offset, size_t length, u32 seed);
void vt_untouched(struct vt *t, struct vt_buf *buf, size_t offset, size_t length);
struct ib_cq *vt_handled_cq(struct vt *t, u32 entries, int vector, ib_comp_handler handler,
			    void *context);
struct ib_cq *vt_cq(struct vt *t, u32 entries);
struct ib_cq *vt_core_cq(struct vt *t, u32 entries, int vector, enum ib_poll_context context);
struct vt_end *vt_end(struct vt *t, struct vt_shape shape);
int vt_transition(struct vt *t, struct vt_end *end, enum ib_qp_state to, struct ib_qp_attr *attr);
void vt_move(struct vt *t, struct vt_end *end, enum ib_qp_state to);
enum ib_qp_state vt_state(struct vt *t, struct vt_end *end);
void vt_connect(struct vt *t, struct vt_end *a, struct vt_end *b);
struct vt_end *vt_pair(struct vt *t, struct vt_shape shape);
struct ib_mr *vt_mr(struct vt *t, u32 pages);
void vt_map(struct vt *t, struct ib_mr *mr, struct vt_buf *buf, size_t offset, size_t length);
struct ib_mr *vt_expose(struct vt *t, struct vt_end *end, int access);

/* A connected pair: the result is one end, and its peer the other. */
#define VT_PAIR(t, ...) vt_pair(t, (struct vt_shape){ __VA_ARGS__ })

/* work.c */

struct vt_wr {
	union {
		struct ib_send_wr wr;
		struct ib_rdma_wr rdma;
		struct ib_ud_wr ud;
		struct ib_reg_wr reg;
		struct ib_recv_wr recv;
	};
	struct ib_sge sge;
};

struct ib_sge vt_sge(struct vt_end *end, size_t offset, u32 length);
void vt_send_wr(struct vt_wr *w, struct vt_end *end, u64 id, size_t offset, u32 length);
void vt_recv_wr(struct vt_wr *w, struct vt_end *end, u64 id, size_t offset, u32 length);
void vt_rdma_wr(struct vt_wr *w, struct vt_end *end, enum ib_wr_opcode opcode, u64 id,
		size_t offset, u32 length, struct ib_mr *mr, u64 mr_offset);
void vt_reg_wr(struct vt_wr *w, u64 id, struct ib_mr *mr, int access);
void vt_invalidate_wr(struct vt_wr *w, u64 id, u32 key);
struct vt_wr *vt_wrs(struct vt *t, u32 count);
struct ib_send_wr *vt_send_list(struct vt_wr *w, u32 count);
struct ib_recv_wr *vt_recv_list(struct vt_wr *w, u32 count);
void vt_post(struct vt *t, struct vt_end *end, struct vt_wr *w, u32 count);
void vt_send(struct vt *t, struct vt_end *end, u64 id, size_t offset, u32 length);
void vt_recv(struct vt *t, struct vt_end *end, u64 id, size_t offset, u32 length);
int vt_poll(struct vt *t, struct ib_cq *cq, int budget, struct ib_wc *wc);
struct ib_wc vt_expect(struct vt *t, struct ib_cq *cq, struct vt_end *end, u64 id,
		       enum ib_wc_status status);
struct ib_wc vt_sent(struct vt *t, struct vt_end *end, u64 id, enum ib_wc_opcode opcode);
struct ib_wc vt_received(struct vt *t, struct vt_end *end, u64 id, u32 length);
void vt_exchange(struct vt *t, struct vt_end *from, u32 seed, u32 length);
void vt_settle(void);
void vt_quiet(struct vt *t, struct ib_cq *cq);
int vt_events(struct ib_cq *cq);
void vt_await_event(struct vt *t, struct ib_cq *cq, int seen);

#endif
