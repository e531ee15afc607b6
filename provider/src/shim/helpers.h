/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* bindgen's input: libibverbs' provider interface, and the parts of libc that the shim calls. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include <infiniband/driver.h>

void provider_register(const struct verbs_device_ops *ops);
int provider_get_context(struct verbs_context *context);
int provider_reg_dmabuf_mr(struct ibv_pd *pd, __u64 offset, size_t length, __u64 iova, int fd,
			   int access, struct verbs_mr *mr);
int provider_destroy_further_cq(struct ibv_cq *cq, __u32 handle);
