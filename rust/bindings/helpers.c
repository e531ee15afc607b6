// SPDX-License-Identifier: GPL-2.0
/* Inline functions, macros and fields of large structs, made reachable from Rust. */

#include "bindings.h"

#define CREATE_TRACE_POINTS
#include "mana_rdma_trace.h"

struct ib_device *rdma_helper_alloc_device(size_t size)
{
	return _ib_alloc_device(size, &init_net);
}

int rdma_helper_no_udata_io(struct ib_udata *udata)
{
	return ib_no_udata_io(udata);
}

/* An object joins its file's list once its handle has reached the program. */
bool rdma_helper_program_has(const struct ib_mr *mr)
{
	return mr->uobject && !list_empty(&mr->uobject->list);
}

int rdma_helper_mmap_page(struct ib_ucontext *context, struct vm_area_struct *vma,
			  phys_addr_t address)
{
	if (vma->vm_pgoff)
		return -EINVAL;

	return rdma_user_mmap_io(context, vma, PHYS_PFN(address), PAGE_SIZE,
				 pgprot_writecombine(vma->vm_page_prot), NULL);
}

void *rdma_helper_detail_start(struct sk_buff *message)
{
	return nla_nest_start(message, RDMA_NLDEV_ATTR_DRIVER);
}

void rdma_helper_detail_end(struct sk_buff *message, void *table)
{
	nla_nest_end(message, table);
}

struct ib_umem *rdma_helper_umem_get(struct ib_device *device, unsigned long address, size_t size,
				     int access)
{
	/* The core takes a program for granted. */
	if (!current->mm)
		return ERR_PTR(-EFAULT);

	return ib_umem_get_va(device, address, size, access);
}

unsigned long rdma_helper_umem_offset(struct ib_umem *umem, unsigned long page_size)
{
	return ib_umem_dma_offset(umem, page_size);
}

void rdma_helper_umem_iter_start(struct ib_block_iter *iter, struct ib_umem *umem,
				 unsigned long page_size)
{
	__rdma_umem_block_iter_start(iter, umem, page_size);
}

#ifdef MANA_RDMA_KUNIT
u32 rdma_helper_inc_rkey(u32 key)
{
	return ib_inc_rkey(key);
}
#endif

u16 rdma_helper_udp_sport(u32 flow_label)
{
	return rdma_flow_label_to_udp_sport(flow_label);
}

u32 rdma_helper_flow_label(u32 local_qpn, u32 remote_qpn)
{
	return rdma_calc_flow_label(local_qpn, remote_qpn);
}

enum rdma_network_type rdma_helper_gid_network(const struct ib_gid_attr *attr)
{
	return rdma_gid_attr_network_type(attr);
}

enum ib_mtu rdma_helper_netdev_mtu(const struct net_device *netdev, bool roce)
{
	int mtu = READ_ONCE(netdev->mtu);

	return roce ? iboe_get_mtu(mtu) : ib_mtu_int_to_enum(mtu);
}

bool rdma_helper_netdev_is_up(const struct net_device *netdev)
{
	return ib_get_curr_port_state((struct net_device *)netdev) == IB_PORT_ACTIVE;
}

const u8 *rdma_helper_netdev_address(const struct net_device *netdev)
{
	return netdev->dev_addr;
}

struct net_device *rdma_helper_netdev_top(struct net_device *netdev)
{
	return netdev_master_upper_dev_get(netdev) ?: netdev;
}

struct net_device *rdma_helper_netdev_of_event(void *info)
{
	return netdev_notifier_info_to_dev(info);
}

int rdma_helper_notifier_error(int error)
{
	return notifier_from_errno(error);
}

/* The core reports the link state of every netdev but a bond. */
void rdma_helper_report_bond_state(struct ib_device *device, struct net_device *netdev)
{
	if (netif_is_lag_master(netdev) && ib_device_try_get(device)) {
		ib_dispatch_port_state_event(device, netdev);
		ib_device_put(device);
	}
}

struct net_device *mana_helper_netdev(struct gdma_context *gc, u32 index)
{
	struct mana_context *ethernet = gc->mana.driver_data;

	return index < mana_helper_port_count(gc) ? ethernet->ports[index] : NULL;
}

u32 mana_helper_port_count(struct gdma_context *gc)
{
	struct mana_context *ethernet = gc->mana.driver_data;

	return ethernet ? ethernet->num_ports : 0;
}

struct mana_port_context *mana_helper_port(struct net_device *netdev)
{
	return netdev_priv(netdev);
}

u64 mana_helper_vport_handle(struct mana_port_context *port)
{
	return port->port_handle;
}

u32 mana_helper_vport_offset(struct mana_port_context *port)
{
	return port->tx_vp_offset;
}

/* ethtool can leave a port with fewer event queues than vectors, and firmware with none. */
u32 mana_helper_vport_eq(struct mana_port_context *port, u32 vector)
{
	u32 count = READ_ONCE(port->num_queues);

	return count ? port->eqs[vector % count].eq->id : INVALID_QUEUE_ID;
}

void mana_helper_trace_command(struct device *dev, const char *name, u32 status, int error)
{
	trace_mana_rdma_command(dev, name, status, error);
}

void mana_helper_trace_error(struct device *dev, u32 qpn, u32 vendor_error)
{
	trace_mana_rdma_error_completion(dev, qpn, vendor_error);
}
