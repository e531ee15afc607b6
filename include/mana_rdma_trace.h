/* SPDX-License-Identifier: GPL-2.0 */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM mana_rdma

#if !defined(MANA_RDMA_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define MANA_RDMA_TRACE_H

#include <linux/device.h>
#include <linux/tracepoint.h>

TRACE_EVENT(mana_rdma_command,
	    TP_PROTO(struct device *dev, const char *name, u32 status, int error),
	    TP_ARGS(dev, name, status, error),
	    TP_STRUCT__entry(__string(device, dev_name(dev))
			     __string(command, name)
			     __field(u32, status)
			     __field(int, error)),
	    TP_fast_assign(__assign_str(device);
			   __assign_str(command);
			   __entry->status = status;
			   __entry->error = error;),
	    TP_printk("%s %s status=0x%x error=%d", __get_str(device), __get_str(command),
		      __entry->status, __entry->error));

TRACE_EVENT(mana_rdma_error_completion,
	    TP_PROTO(struct device *dev, u32 qpn, u32 vendor_error),
	    TP_ARGS(dev, qpn, vendor_error),
	    TP_STRUCT__entry(__string(device, dev_name(dev))
			     __field(u32, qpn)
			     __field(u32, vendor_error)),
	    TP_fast_assign(__assign_str(device);
			   __entry->qpn = qpn;
			   __entry->vendor_error = vendor_error;),
	    TP_printk("%s qpn=%u vendor_error=0x%x", __get_str(device), __entry->qpn,
		      __entry->vendor_error));

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE mana_rdma_trace
#include <trace/define_trace.h>
