/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's uverbs interface, without rdma-core in between. */
#ifndef UVERBS_H
#define UVERBS_H

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#define UVERBS_MAX_ATTRS 12

struct uverbs_call {
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attrs[UVERBS_MAX_ATTRS];
};

/* Opens the character device of the RDMA device with this name. */
static inline int uverbs_open(const char *device)
{
	char name[IB_DEVICE_NAME_MAX + 1], path[64];
	unsigned int number;
	glob_t found = {};
	int fd = -1;

	glob("/sys/class/infiniband_verbs/uverbs*/ibdev", 0, NULL, &found);
	errno = ENODEV;
	for (size_t i = 0; i < found.gl_pathc && fd < 0; i++) {
		FILE *file = fopen(found.gl_pathv[i], "r");

		if (!file)
			continue;
		if (fscanf(file, "%64s", name) == 1 && !strcmp(name, device) &&
		    sscanf(found.gl_pathv[i], "%*[^0-9]%u", &number) == 1) {
			snprintf(path, sizeof(path), "/dev/infiniband/uverbs%u", number);
			fd = open(path, O_RDWR);
		}
		fclose(file);
	}
	globfree(&found);
	return fd;
}

/* Adds an object's handle. The kernel writes that of a new object to the result's data. */
static inline struct ib_uverbs_attr *uverbs_handle(struct uverbs_call *call, uint16_t id,
						   uint64_t handle)
{
	struct ib_uverbs_attr *attr = &call->attrs[call->header.num_attrs++];

	attr->attr_id = id;
	attr->flags = UVERBS_ATTR_F_MANDATORY;
	attr->data = handle;
	return attr;
}

static inline void uverbs_output(struct uverbs_call *call, uint16_t id, void *to, size_t size)
{
	if (size)
		uverbs_handle(call, id, (uintptr_t)to)->len = size;
}

static inline void uverbs_input(struct uverbs_call *call, uint16_t id, const void *from,
				size_t size)
{
	uint64_t data = size > sizeof(data) ? (uintptr_t)from : 0;

	if (size <= sizeof(data))
		memcpy(&data, from, size);
	if (size)
		uverbs_handle(call, id, data)->len = size;
}

/* Returns 0, or -1 with errno set. */
static inline int uverbs_invoke(int fd, struct uverbs_call *call, uint16_t object, uint16_t method)
{
	call->header.length = sizeof(call->header) + call->header.num_attrs * sizeof(*call->attrs);
	call->header.object_id = object;
	call->header.method_id = method;
	call->header.driver_id = RDMA_DRIVER_MANA;
	return ioctl(fd, RDMA_VERBS_IOCTL, call);
}

#endif
