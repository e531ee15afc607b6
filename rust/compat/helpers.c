// SPDX-License-Identifier: GPL-2.0
/* The C side of the compat layer. */

#include "bindings.h"

void compat_helper_dma_rmb(void)
{
	dma_rmb();
}

/*
 * Returns the context of a CQ from the CQ table, or NULL. An older mana.ko frees its own CQs with
 * no RCU grace period, so @cq may be gone.
 */
void *compat_helper_cq_context(struct gdma_queue *cq)
{
	void *context;

	return get_kernel_nofault(context, &cq->cq.context) ? NULL : context;
}
