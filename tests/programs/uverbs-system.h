/* SPDX-License-Identifier: GPL-2.0 */
/* The commands of uverbs-shell about its process and VM. Each returns 0, or -1 with errno set. */
#ifndef UVERBS_SYSTEM_H
#define UVERBS_SYSTEM_H

#include <fcntl.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <time.h>
#include <unistd.h>

#include <linux/ipv6.h>

#include "uverbs-line.h"

/* Above all the files of verbs. */
#define FAIL_NTH_FD 1000

static int run_on(void)
{
	cpu_set_t cpus = {};

	CPU_SET(number("cpu"), &cpus);
	return sched_setaffinity(0, sizeof(cpus), &cpus);
}

/* Gives up all privilege, with a limit on the bytes that may be pinned. */
static int become(void)
{
	rlim_t memlock = number("memlock");

	/* A new user would lose the process its own files in /proc. */
	return setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ memlock, memlock }) ?:
	       setuid(number("uid")) ?: prctl(PR_SET_DUMPABLE, 1);
}

static int cpu_time(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	put_number("ns", time.tv_sec * 1000000000 + time.tv_nsec);
	return 0;
}

static int read_file(void)
{
	int fd = open(text("path"), O_RDONLY);
	static uint8_t data[1 << 14];
	ssize_t size = 0, got;

	if (fd < 0)
		return -1;
	while ((got = read(fd, data + size, sizeof(data) - size)) > 0)
		size += got;
	close(fd);
	put_bytes("data", data, size);
	return got;
}

static int write_file(void)
{
	uint8_t data[256];
	ssize_t size = bytes("data", data, sizeof(data));
	int fd = open(text("path"), O_WRONLY);

	if (fd < 0)
		return -1;
	size = write(fd, data, size);
	close(fd);
	return size < 0 ? -1 : 0;
}

/* Takes eth0 down, or up with the addresses that scripts/guest/init gives to this host. */
static int set_link(void)
{
	struct sockaddr_in v4 = { .sin_family = AF_INET };
	struct ifreq request = { .ifr_name = "eth0" };
	int fd = socket(AF_INET, SOCK_DGRAM, 0), fd6 = socket(AF_INET6, SOCK_DGRAM, 0), result;
	struct in6_ifreq v6 = {
		.ifr6_addr.s6_addr = { 0x20, 0x01, 0x0d, 0xb8, [15] = number("host") },
		.ifr6_prefixlen = 64,
		.ifr6_ifindex = if_nametoindex("eth0"),
	};

	request.ifr_flags = IFF_MULTICAST | (number("up") ? IFF_UP : 0);
	result = ioctl(fd, SIOCSIFFLAGS, &request);
	if (!result && v6.ifr6_addr.s6_addr[15]) {
		v4.sin_addr.s_addr = htonl(0xc0000200 | v6.ifr6_addr.s6_addr[15]);
		memcpy(&request.ifr_addr, &v4, sizeof(v4));
		result = ioctl(fd, SIOCSIFADDR, &request) ?: ioctl(fd6, SIOCSIFADDR, &v6);
	}
	close(fd);
	close(fd6);
	return errno == EEXIST ? 0 : result;
}

/*
 * When the DMA debugger's own allocation is the one to fail, it takes a radix tree node from the
 * CPU's reserve, and switches itself off if there is none. A new IPC id fills that reserve.
 */
static void fill_node_reserve(void)
{
	if (semctl(semget(IPC_PRIVATE, 1, 0600), 0, IPC_RMID))
		err(1, "semaphore");
}

static void start_failing(uint64_t nth)
{
	int fd = open("/proc/self/fail-nth", O_RDWR);

	fill_node_reserve();
	if (fd < 0 || dup2(fd, FAIL_NTH_FD) < 0 || close(fd) ||
	    dprintf(FAIL_NTH_FD, "%llu", (unsigned long long)nth) < 0)
		err(1, "fail-nth");
}

/* Either of these calls may be the one to fail, which also ends the countdown. */
static void stop_failing(void)
{
	char left = '1';

	(void)!pread(FAIL_NTH_FD, &left, 1, 0);
	(void)!write(FAIL_NTH_FD, "0", 1);
	put_number("injected", left == '0');
}

#endif
