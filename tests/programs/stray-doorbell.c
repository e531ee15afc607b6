// SPDX-License-Identifier: GPL-2.0
/* Rings the doorbell of a queue that does not exist, which the model must call a violation. */
#include <err.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	uint64_t *page;

	if (!context)
		errx(1, "there is no RDMA device");
	page = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, context->cmd_fd, 0);
	if (page == MAP_FAILED)
		err(1, "mmap");
	__atomic_store_n(page, 0x100abcdec, __ATOMIC_SEQ_CST);
	return 0;
}
