// SPDX-License-Identifier: GPL-2.0
/* The C side of the compat layer. */

#include "bindings.h"

void compat_helper_dma_rmb(void)
{
	dma_rmb();
}

/* A mana.ko without child CQs drops throttle events, and does not count them. */
u64 compat_helper_eq_throttles(struct gdma_queue *eq)
{
#ifdef GDMA_EQ_MAX_CHILD_CQ
	return u64_stats_read(&eq->eq.stats.throttle_count);
#else
	return 0;
#endif
}

void compat_helper_eq_set_child(struct gdma_queue *eq, struct gdma_queue *cq)
{
#ifdef GDMA_EQ_MAX_CHILD_CQ
	rcu_assign_pointer(eq->eq.child_cq[0], cq);
#endif
}

/*
 * Returns the context of a CQ from the CQ table, or NULL. A mana.ko without child CQs frees its
 * own CQs with no RCU grace period, so @cq may be gone.
 */
void *compat_helper_cq_context(struct gdma_queue *cq)
{
	void *context;

	return get_kernel_nofault(context, &cq->cq.context) ? NULL : context;
}
