// SPDX-License-Identifier: GPL-2.0
/*
 * The directory ports/N/counters, without which node_exporter skips every RDMA device.
 *
 * ib_core would fill it from a performance management agent, with a zero for each counter that the
 * device lacks. This one has only the counters that the provider names, in the `priv` of an
 * rdma_stat_desc.
 */

#include <rdma/ib_sysfs.h>

#include "bindings.h"

static ssize_t show(struct ib_device *device, u32 port, const char *name, u32 unit, char *text)
{
	struct rdma_hw_stats *stats = device->ops.alloc_hw_port_stats(device, port);
	ssize_t result = -EOPNOTSUPP;

	if (!stats)
		return -ENOMEM;
	for (int index = 0; index < stats->num_counters; index++) {
		const char *standard = stats->descs[index].priv;

		if (!standard || strcmp(standard, name))
			continue;
		result = device->ops.get_hw_stats(device, stats, port, index);
		if (result >= 0)
			result = sysfs_emit(text, "%llu\n", div_u64(stats->value[index], unit));
	}
	rdma_free_hw_stats_struct(stats);
	return result;
}

/* InfiniBand counts data in words of four bytes. */
static ssize_t show_data(struct ib_device *device, u32 port, struct ib_port_attribute *attribute,
			 char *text)
{
	return show(device, port, attribute->attr.name, 4, text);
}

static ssize_t show_packets(struct ib_device *device, u32 port,
			    struct ib_port_attribute *attribute, char *text)
{
	return show(device, port, attribute->attr.name, 1, text);
}

static struct ib_port_attribute counters[] = {
	__ATTR(port_xmit_data, 0444, show_data, NULL),
	__ATTR(port_rcv_data, 0444, show_data, NULL),
	__ATTR(port_xmit_packets, 0444, show_packets, NULL),
	__ATTR(port_rcv_packets, 0444, show_packets, NULL),
};

static struct attribute *attributes[] = {
	&counters[0].attr, &counters[1].attr, &counters[2].attr, &counters[3].attr, NULL,
};

static const struct attribute_group full = { .name = "counters", .attrs = attributes };
static const struct attribute_group empty = {
	.name = "counters",
	.attrs = &attributes[ARRAY_SIZE(counters)],
};

static const struct attribute_group *groups[][2] = { { &empty }, { &full } };

const struct attribute_group **rdma_helper_port_groups(bool has_counters)
{
	return groups[has_counters];
}
