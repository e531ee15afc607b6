// SPDX-License-Identifier: GPL-2.0
/*
 * ledger DISK PART: writes and reads back numbered blocks, in four lanes, until I/O fails or
 * SIGTERM comes. Prints a dot for every 8, and at the end a number for the run, and how many
 * writes of each lane were acknowledged.
 *
 * ledger DISK PART RUN COUNT...: checks that the disk holds those writes. Parts do not overlap.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define LANES 4
#define SLOTS 32
/* Too long to travel inside an NVMe command. */
#define BLOCK 16384

struct lane {
	uint64_t *block, *found;
	pthread_t thread;
	uint64_t acknowledged;
};

static struct lane lanes[LANES];
static sig_atomic_t stopped;
/* The run tells its blocks from those of earlier ones. */
static int disk, part, run;

/* Makes the lane's block with this number, and returns its place on the disk. */
static off_t compose(struct lane *lane, uint64_t number)
{
	for (size_t i = 0; i < BLOCK / 8; i++)
		lane->block[i] = (uint64_t)run << 42 | number << 14 | (lane - lanes) << 12 | i;
	return ((part * LANES + (lane - lanes)) * SLOTS + number % SLOTS) * BLOCK;
}

static void verify(struct lane *lane, uint64_t number)
{
	if (memcmp(lane->block, lane->found, BLOCK))
		errx(1, "block %lu of lane %td is wrong", number, lane - lanes);
}

/* In microseconds. */
static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void *keep_writing(void *context)
{
	struct lane *lane = context;

	while (!__atomic_load_n(&stopped, __ATOMIC_RELAXED)) {
		off_t place = compose(lane, lane->acknowledged);
		uint64_t start = now();

		if (pwrite(disk, lane->block, BLOCK, place) != BLOCK)
			break;
		lane->acknowledged++;
		if (pread(disk, lane->found, BLOCK, place) != BLOCK)
			break;
		verify(lane, lane->acknowledged - 1);
		if (lane->acknowledged % 8 == 0)
			dprintf(STDOUT_FILENO, ".");
		/* Leaves an emulated CPU to the rest of the test. */
		usleep(MIN(now() - start, 200000));
	}
	return NULL;
}

/* The slot of the one write that was not acknowledged may hold anything. */
static void check(struct lane *lane, uint64_t count)
{
	for (uint64_t number = count < SLOTS ? 0 : count - SLOTS + 1; number < count; number++) {
		if (pread(disk, lane->found, BLOCK, compose(lane, number)) != BLOCK)
			err(1, "reading");
		verify(lane, number);
	}
}

static void stop(int number)
{
	__atomic_store_n(&stopped, number, __ATOMIC_RELAXED);
}

int main(int argc, char **argv)
{
	if (argc != 3 && argc != 4 + LANES)
		errx(2, "usage: ledger DISK PART [RUN COUNT COUNT COUNT COUNT]");
	disk = open(argv[1], O_RDWR | O_DIRECT);
	if (disk < 0)
		err(1, "%s", argv[1]);
	for (int i = 0; i < LANES; i++) {
		lanes[i].block = aligned_alloc(4096, 2 * BLOCK);
		if (!lanes[i].block)
			err(1, "allocating");
		lanes[i].found = lanes[i].block + BLOCK / 8;
	}
	part = atoi(argv[2]);
	run = argc > 3 ? atoi(argv[3]) : getpid();
	if (argc > 3) {
		for (int i = 0; i < LANES; i++)
			check(&lanes[i], strtoull(argv[4 + i], NULL, 10));
		return 0;
	}

	signal(SIGTERM, stop);
	for (int i = 0; i < LANES; i++)
		if (pthread_create(&lanes[i].thread, NULL, keep_writing, &lanes[i]))
			errx(1, "no thread for lane %d", i);
	for (int i = 0; i < LANES; i++)
		pthread_join(lanes[i].thread, NULL);
	printf(" %d", run);
	for (int i = 0; i < LANES; i++)
		printf(" %lu", lanes[i].acknowledged);
	return 0;
}
