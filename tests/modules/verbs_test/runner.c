// SPDX-License-Identifier: GPL-2.0
/*
 * Runs cases on request. In /sys/kernel/debug/verbs_test:
 *
 *   cases  lists the cases that need no preparation
 *   run    takes "DEVICE CASE [ARGUMENT]"; the write fails if the case does
 *   log    holds the last case's figures, and why it failed
 */

#include <linux/debugfs.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/umh.h>

#include "verbs_test.h"

static char *control;
module_param(control, charp, 0444);
MODULE_PARM_DESC(control, "Program that passes a command to the device model");

static const struct vt_case *const suites[] = {
	vt_cq_cases, vt_notify_cases, vt_post_cases, vt_state_cases, vt_rc_cases, vt_mr_cases,
	vt_error_cases, vt_bench_cases, vt_meter_cases, vt_dim_cases, vt_fault_cases,
	vt_race_cases, vt_flush_cases, vt_unsettled_cases,
};

struct device_entry {
	struct list_head node;
	struct ib_device *dev;
};

struct deferred {
	struct list_head node;
	void (*destroy)(void *object);
	void *object;
};

/* Guards the devices and the log, and is held while a case runs. */
static DEFINE_MUTEX(lock);
static LIST_HEAD(devices);
static char log_text[SZ_4K];
static struct seq_buf log;
static struct dentry *directory;
static DECLARE_COMPLETION(removal);

void vt_check_at(struct vt *t, bool ok, const char *file, int line, const char *fmt, ...)
{
	struct va_format message = { .fmt = fmt };
	va_list args;

	if (ok)
		return;
	va_start(args, fmt);
	message.va = &args;
	seq_buf_printf(t->log, "%s:%d: %pV\n", file, line, &message);
	va_end(args);
	t->failed = true;
	kthread_complete_and_exit(&t->ended, 0);
}

void vt_equal_at(struct vt *t, s64 got, s64 want, const char *file, int line, const char *what)
{
	vt_check_at(t, got == want, file, line, "%s is %lld, not %lld", what, got, want);
}

void *vt_made_at(struct vt *t, void *object, const char *file, int line, const char *what)
{
	vt_check_at(t, !IS_ERR_OR_NULL(object), file, line, "%s gave %pe", what, object);
	return object;
}

void vt_figure(struct vt *t, const char *name, s64 value)
{
	seq_buf_printf(t->log, "%s=%lld\n", name, value);
}

void vt_defer(struct vt *t, void (*destroy)(void *object), void *object)
{
	struct deferred *entry = kmalloc_obj(*entry, GFP_KERNEL | __GFP_NOFAIL);

	entry->destroy = destroy;
	entry->object = object;
	list_add(&entry->node, &t->deferred);
}

static void run_deferred(struct deferred *entry)
{
	list_del(&entry->node);
	entry->destroy(entry->object);
	kfree(entry);
}

/* Destroys an object now, ahead of its turn. */
void vt_destroy(struct vt *t, void *object)
{
	struct deferred *entry;

	list_for_each_entry(entry, &t->deferred, node) {
		if (entry->object == object) {
			run_deferred(entry);
			return;
		}
	}
	vt_check(t, false, "the case does not own this object");
}

/* Destroys all that is left, newest first. */
void vt_destroy_all(struct vt *t)
{
	while (!list_empty(&t->deferred))
		run_deferred(list_first_entry(&t->deferred, struct deferred, node));
}

static void free_memory(void *memory)
{
	kvfree(memory);
}

void *vt_alloc(struct vt *t, size_t size)
{
	void *memory = vt_made(t, kvzalloc(size, GFP_KERNEL));

	vt_defer(t, free_memory, memory);
	return memory;
}

/* Asks for what no verb can do. Without a control program the device just runs on. */
void vt_control(struct vt *t, const char *request)
{
	/* The kernel starts a program without the three standard files. */
	static const char script[] = "exec \"$0\" \"$1\" </dev/null >/dev/null 2>&1";
	static const char * const envp[] = { "PATH=/usr/bin", NULL };
	const char *argv[6] = { "/bin/sh", "-c", script, control, request };

	if (control)
		vt_ok(t, call_usermodehelper(argv[0], (char **)argv, (char **)envp, UMH_WAIT_PROC));
}

/* Returns when the core tells its clients that a device is going. */
void vt_await_removal(void)
{
	wait_for_completion_state(&removal, TASK_IDLE);
}

static int case_thread(void *context)
{
	struct vt *t = context;

	vt_open_port(t);
	t->test->run(t);
	kthread_complete_and_exit(&t->ended, 0);
}

static int run_case(struct ib_device *dev, const struct vt_case *test, int arg)
{
	struct vt t = { .test = test, .type = test->type, .arg = arg, .dev = dev, .log = &log };
	struct task_struct *thread;

	INIT_LIST_HEAD(&t.deferred);
	init_completion(&t.ended);
	reinit_completion(&removal);
	thread = kthread_run(case_thread, &t, "verbs_test");
	if (IS_ERR(thread))
		return PTR_ERR(thread);
	wait_for_completion_state(&t.ended, TASK_IDLE);
	vt_destroy_all(&t);
	return t.failed ? -EIO : 0;
}

static const struct vt_case *find_case(const char *name)
{
	for (int i = 0; i < ARRAY_SIZE(suites); i++)
		for (const struct vt_case *test = suites[i]; test->name; test++)
			if (!strcmp(test->name, name))
				return test;
	return NULL;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *offset)
{
	char line[128] = {}, device[64], name[64];
	const struct vt_case *test;
	struct device_entry *entry;
	int arg = 0;

	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, text, size))
		return -EFAULT;

	guard(mutex)(&lock);
	seq_buf_clear(&log);
	if (sscanf(line, "%63s %63s %i", device, name, &arg) < 2) {
		seq_buf_puts(&log, "expected DEVICE CASE [ARGUMENT]\n");
		return -EINVAL;
	}
	test = find_case(name);
	if (!test) {
		seq_buf_printf(&log, "there is no case %s\n", name);
		return -ENOENT;
	}
	list_for_each_entry(entry, &devices, node)
		if (!strcmp(dev_name(&entry->dev->dev), device))
			return run_case(entry->dev, test, arg) ?: size;
	seq_buf_printf(&log, "there is no device %s\n", device);
	return -ENODEV;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.write = run_write,
};

static int log_show(struct seq_file *file, void *unused)
{
	guard(mutex)(&lock);
	seq_puts(file, seq_buf_str(&log));
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(log);

static int cases_show(struct seq_file *file, void *unused)
{
	for (int i = 0; i < ARRAY_SIZE(suites); i++)
		for (const struct vt_case *test = suites[i]; test->name; test++)
			if (!test->manual)
				seq_printf(file, "%s\n", test->name);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(cases);

static struct ib_client client;

static int add_device(struct ib_device *dev)
{
	struct device_entry *entry = kmalloc_obj(*entry);

	if (!entry)
		return -ENOMEM;
	entry->dev = dev;
	ib_set_client_data(dev, &client, entry);
	guard(mutex)(&lock);
	list_add(&entry->node, &devices);
	return 0;
}

static void remove_device(struct ib_device *dev, void *data)
{
	struct device_entry *entry = data;

	complete(&removal);
	guard(mutex)(&lock);
	vt_meter_detach(dev);
	list_del(&entry->node);
	kfree(entry);
}

static struct ib_client client = {
	.name = KBUILD_MODNAME,
	.add = add_device,
	.remove = remove_device,
};

static int __init verbs_test_init(void)
{
	int err;

	seq_buf_init(&log, log_text, sizeof(log_text));
	err = ib_register_client(&client);
	if (err)
		return err;
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("cases", 0400, directory, NULL, &cases_fops);
	debugfs_create_file("run", 0200, directory, NULL, &run_fops);
	debugfs_create_file("log", 0400, directory, NULL, &log_fops);
	return 0;
}

static void __exit verbs_test_exit(void)
{
	debugfs_remove(directory);
	ib_unregister_client(&client);
}

module_init(verbs_test_init);
module_exit(verbs_test_exit);
MODULE_DESCRIPTION("Tests and measures an RDMA provider through the kernel verbs");
MODULE_LICENSE("GPL");
