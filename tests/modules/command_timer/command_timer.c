// SPDX-License-Identifier: GPL-2.0
/*
 * Adds up the time that processes spend in mana.ko's command channel. It depends on how soon the
 * host runs the device model, so the benchmark takes it out of both drivers' figures.
 */

#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/timekeeping.h>

static unsigned long long total_ns;
module_param(total_ns, ullong, 0444);
MODULE_PARM_DESC(total_ns, "Time in mana_gd_send_request() so far; right on one CPU only");

static int enter(struct kretprobe_instance *call, struct pt_regs *regs)
{
	*(u64 *)call->data = ktime_get_mono_fast_ns();
	/* Leaves out the statistics that mana.ko polls for. */
	return !!(current->flags & PF_KTHREAD);
}

static int leave(struct kretprobe_instance *call, struct pt_regs *regs)
{
	total_ns += ktime_get_mono_fast_ns() - *(u64 *)call->data;
	return 0;
}

static struct kretprobe probe = {
	.kp.symbol_name = "mana:mana_gd_send_request",
	.entry_handler = enter,
	.handler = leave,
	.data_size = sizeof(u64),
};

static int __init command_timer_init(void)
{
	return register_kretprobe(&probe);
}

static void __exit command_timer_exit(void)
{
	unregister_kretprobe(&probe);
}

module_init(command_timer_init);
module_exit(command_timer_exit);
MODULE_DESCRIPTION("Times the MANA command channel");
MODULE_LICENSE("GPL");
