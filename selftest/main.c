// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel consumer that mana-rdma-selftest loads for the length of its run.
 *
 * Writing a request to the parameter "run" runs a case. Reading it gives that case's log.
 * Unlike a file in debugfs, a parameter stays writable under Secure Boot.
 */

#include <linux/module.h>

#include "harness/harness.h"

extern const struct vt_case storage_cases[], ledger_cases[];

static const struct vt_case *const suites[] = { storage_cases, ledger_cases, NULL };
static bool registered;

static int run_case(const char *request, const struct kernel_param *parameter)
{
	return registered ? vt_run(request) : -EAGAIN;
}

static int read_log(char *text, const struct kernel_param *parameter)
{
	return registered ? vt_read_log(text, PAGE_SIZE) : -EAGAIN;
}

static const struct kernel_param_ops run_ops = { .set = run_case, .get = read_log };
module_param_cb(run, &run_ops, NULL, 0600);
MODULE_PARM_DESC(run, "Takes DEVICE CASE ARGUMENT PORT GID_INDEX, and gives the case's log");

/* The parameter can be reached before the module's init, and after its exit. */
static void set_registered(bool value)
{
	kernel_param_lock(THIS_MODULE);
	registered = value;
	kernel_param_unlock(THIS_MODULE);
}

static int __init selftest_init(void)
{
	int err = vt_register(suites, NULL);

	set_registered(!err);
	return err;
}

static void __exit selftest_exit(void)
{
	set_registered(false);
	vt_unregister();
}

module_init(selftest_init);
module_exit(selftest_exit);
MODULE_DESCRIPTION("Kernel RC traffic and device probes for mana-rdma-selftest");
MODULE_LICENSE("GPL");
