// SPDX-License-Identifier: GPL-2.0
/*
 * What a user's verbs objects cost, for the benchmark. Under --icount a nanosecond is one
 * instruction. All times leave out what command_timer.ko has counted.
 */

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define USAGE "usage: object-cost DEVICE GID_INDEX WORK COUNT"
#define COMMAND_TIMER "/sys/module/command_timer/parameters/total_ns"
#define LARGE (256UL << 20)

static const char *device_name;
static int gid_index;
static union ibv_gid gid;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *shared_cq;
static void *memory;
static size_t memory_size;

static void *made(void *object, const char *what)
{
	if (!object || object == MAP_FAILED)
		err(1, "%s", what);
	return object;
}

static void done(int error, const char *what)
{
	if (error)
		errx(1, "%s: %s", what, strerror(error < 0 ? errno : error));
}

static long long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static struct ibv_cq *new_cq(void)
{
	return made(ibv_create_cq(context, 256, NULL, NULL, 0), "ibv_create_cq");
}

static struct ibv_qp *new_qp(struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = 64,
		.cap.max_recv_wr = 64,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
	};

	return made(ibv_create_qp(pd, &attr), "ibv_create_qp");
}

static void open_device(void)
{
	struct ibv_device **device = made(ibv_get_device_list(NULL), "ibv_get_device_list");

	while (*device && strcmp(ibv_get_device_name(*device), device_name))
		device++;
	if (!*device)
		errx(1, "there is no device %s", device_name);
	context = made(ibv_open_device(*device), "ibv_open_device");
	done(ibv_query_gid(context, 1, gid_index, &gid), "ibv_query_gid");
	pd = made(ibv_alloc_pd(context), "ibv_alloc_pd");
	shared_cq = new_cq();
}

/* The cost depends on where the pages lie, so every run maps the same ones, from a file. */
static void map_file(const char *path, size_t size)
{
	int fd = open(path, O_RDWR | O_CREAT, 0600);

	if (fd < 0 || ftruncate(fd, size))
		err(1, "%s", path);
	memory_size = size;
	memory = made(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0),
		      path);
}

static void reg_mr(void)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

	done(ibv_dereg_mr(made(ibv_reg_mr(pd, memory, memory_size, access), "ibv_reg_mr")),
	     "ibv_dereg_mr");
}

static void create_cq(void)
{
	done(ibv_destroy_cq(new_cq()), "ibv_destroy_cq");
}

static void create_qp(void)
{
	done(ibv_destroy_qp(new_qp(shared_cq)), "ibv_destroy_qp");
}

static void connect_qp(void)
{
	struct ibv_qp *qp = new_qp(shared_cq);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = {
			.is_global = 1,
			.port_num = 1,
			.grh = { .dgid = gid, .sgid_index = gid_index, .hop_limit = 64 },
		},
	};

	done(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			   IBV_QP_ACCESS_FLAGS), "the move to INIT");
	attr.qp_state = IBV_QPS_RTR;
	done(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
			   IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			   IBV_QP_MIN_RNR_TIMER), "the move to RTR");
	attr.qp_state = IBV_QPS_RTS;
	done(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			   IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
	     "the move to RTS");
	done(ibv_destroy_qp(qp), "ibv_destroy_qp");
}

static long long command_time(void)
{
	FILE *file = made(fopen(COMMAND_TIMER, "r"), COMMAND_TIMER);
	char line[32];

	made(fgets(line, sizeof(line), file), COMMAND_TIMER);
	fclose(file);
	return atoll(line);
}

/* Prints the time of each round on a line of its own. */
static void repeat(void (*work)(void), int count)
{
	long long *samples = made(calloc(count + 1, sizeof(*samples)), "calloc");

	open_device();
	for (int i = 0; i < count; i++) {
		long long commands = command_time();
		long long before = now(), start = now();

		work();
		samples[i] = now() - start - (start - before);
		samples[i] -= command_time() - commands;
	}
	for (int i = 0; i < count; i++)
		printf("%lld\n", samples[i]);
}

/* The caches behind the provider library's mmap() calls, which no driver has a part in. */
static bool serves_mappings(const char *cache)
{
	return strstr(cache, "vm_area") || strstr(cache, "anon_vma") || strstr(cache, "maple_node");
}

/* The bytes in slab objects and vmalloc areas. Shrinking makes the slab counts exact. */
static long long kernel_bytes(void)
{
	long long total = 0, count, size;
	char line[256];
	glob_t caches;
	FILE *file;

	/* Lets RCU free what it still holds. */
	usleep(200000);
	if (glob("/sys/kernel/slab/*/shrink", 0, NULL, &caches))
		errx(1, "the kernel lists no slab caches");
	for (size_t i = 0; i < caches.gl_pathc; i++) {
		file = made(fopen(caches.gl_pathv[i], "w"), caches.gl_pathv[i]);
		fputs("1", file);
		done(fclose(file), caches.gl_pathv[i]);
	}
	globfree(&caches);

	file = made(fopen("/proc/slabinfo", "r"), "/proc/slabinfo");
	while (fgets(line, sizeof(line), file))
		if (!serves_mappings(line) && sscanf(line, "%*s %lld %*d %lld", &count, &size) == 2)
			total += count * size;
	fclose(file);
	file = made(fopen("/proc/meminfo", "r"), "/proc/meminfo");
	while (fgets(line, sizeof(line), file))
		if (sscanf(line, "VmallocUsed: %lld", &size) == 1)
			total += size * 1024;
	fclose(file);
	return total;
}

/* Prints the kernel memory of so many QPs and CQs, then the time that their process takes to go. */
static void crowd(int count)
{
	long long exited;
	int channel[2], status;

	done(pipe(channel), "pipe");
	if (!fork()) {
		long long before;

		open_device();
		/* The first look allocates the inodes of the files that it reads. */
		kernel_bytes();
		before = kernel_bytes();
		for (int i = 0; i < count; i++)
			new_qp(new_cq());
		printf("%lld\n", kernel_bytes() - before);
		exited = now() - command_time();
		exit(write(channel[1], &exited, sizeof(exited)) < 0);
	}
	close(channel[1]);
	if (read(channel[0], &exited, sizeof(exited)) <= 0 || wait(&status) < 0 || status)
		errx(1, "the process with the objects failed");
	printf("%lld\n", now() - command_time() - exited);
}

static int number(const char *text)
{
	char *end;
	long value = strtol(text, &end, 10);

	if (end == text || *end || value < 0 || value > 1000000)
		errx(2, "expected a count from 0 to 1000000, not '%s'", text);
	return value;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*work)(void);
		const char *file;
		size_t size;
	} works[] = {
		{ "reg_mr_4k", reg_mr, "/tmp/object-cost.4k", 4096 },
		{ "reg_mr_256m", reg_mr, "/tmp/object-cost.256m", LARGE },
		{ "reg_mr_huge", reg_mr, "/dev/hugepages/object-cost", LARGE },
		{ "create_cq", create_cq, NULL, 0 },
		{ "create_qp", create_qp, NULL, 0 },
		{ "connect_qp", connect_qp, NULL, 0 },
	};
	int count;

	if (argc != 5)
		errx(2, USAGE);
	device_name = argv[1];
	gid_index = number(argv[2]);
	count = number(argv[4]);
	if (!strcmp(argv[3], "crowd")) {
		crowd(count);
		return 0;
	}
	for (size_t i = 0; i < sizeof(works) / sizeof(*works); i++) {
		if (strcmp(argv[3], works[i].name))
			continue;
		if (works[i].file)
			map_file(works[i].file, works[i].size);
		repeat(works[i].work, count);
		return 0;
	}
	errx(2, "there is no work called %s", argv[3]);
}
