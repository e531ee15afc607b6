/* SPDX-License-Identifier: GPL-2.0 */
/* The commands of uverbs-shell that work on its memory. Each returns 0, or -1 with errno set. */
#ifndef UVERBS_MEMORY_H
#define UVERBS_MEMORY_H

#include <fcntl.h>
#include <linux/mman.h>
#include <linux/udmabuf.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "uverbs-line.h"

#define PAGE 4096UL
#define HUGE_PAGE (512 * PAGE)

static uint8_t *anonymous(void *at, size_t size, int flags)
{
	void *memory = mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags,
			    -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

static uint64_t physical_address(const uint8_t *page)
{
	int fd = open("/proc/self/pagemap", O_RDONLY);
	uint64_t entry;

	if (pread(fd, &entry, sizeof(entry), (uintptr_t)page / PAGE * sizeof(entry)) < 0)
		err(1, "pagemap");
	close(fd);
	return (entry & ((1ULL << 55) - 1)) * PAGE;
}

/* The first two pages are never adjacent, so that a driver's choice of page size repeats. */
static int map(void)
{
	size_t size = number("size");
	uint8_t *memory = anonymous(NULL, size, MAP_POPULATE);

	if (size > PAGE && physical_address(memory) + PAGE == physical_address(memory + PAGE) &&
	    mremap(anonymous(NULL, PAGE, MAP_POPULATE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED,
		   memory) == MAP_FAILED)
		return -1;
	put_number("address", (uintptr_t)memory);
	return 0;
}

static int map_huge(void)
{
	size_t size = number("size");
	uint8_t *memory = anonymous(NULL, size + HUGE_PAGE, 0);

	memory += -(uintptr_t)memory % HUGE_PAGE;
	put_number("address", (uintptr_t)memory);
	if (madvise(memory, size, MADV_POPULATE_WRITE))
		return -1;
	return madvise(memory, size, MADV_COLLAPSE);
}

static int map_dmabuf(void)
{
	struct udmabuf_create request = {
		.memfd = memfd_create("buffer", MFD_ALLOW_SEALING),
		.size = number("size"),
	};
	int device = open("/dev/udmabuf", O_RDWR), fd;
	void *memory;

	if (device < 0 || ftruncate(request.memfd, request.size) ||
	    fcntl(request.memfd, F_ADD_SEALS, F_SEAL_SHRINK))
		return -1;
	fd = ioctl(device, UDMABUF_CREATE, &request);
	if (fd < 0)
		return -1;
	memory = mmap(NULL, request.size, PROT_READ | PROT_WRITE, MAP_SHARED, request.memfd, 0);
	put_number("fd", fd);
	put_number("address", (uintptr_t)memory);
	return memory == MAP_FAILED ? -1 : 0;
}

static int physical(void)
{
	put_number("physical", physical_address(pointer("address")));
	return 0;
}

/* Gives pages another address. They stay where they are in physical memory. */
static int move(void)
{
	size_t size = number("size");

	return mremap(pointer("address"), size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
		      pointer("to")) == MAP_FAILED ? -1 : 0;
}

static int poke(void)
{
	bytes("data", pointer("address"), PAGE);
	return 0;
}

static int peek(void)
{
	put_bytes("data", pointer("address"), number("size"));
	return 0;
}

/* Writes bytes that are never zero, and that no other call writes. */
static int fill(void)
{
	uint8_t *memory = pointer("address");
	size_t size = number("size");
	static uint64_t state;

	for (size_t i = 0; i < size; i += sizeof(state)) {
		uint64_t word;

		state = state * 6364136223846793005 + 1442695040888963407;
		word = (state ^ state >> 32) | 0x0101010101010101;
		memcpy(memory + i, &word, size - i < sizeof(word) ? size - i : sizeof(word));
	}
	return 0;
}

static int compare(void)
{
	put_number("equal", !memcmp(pointer("address"), pointer("other"), number("size")));
	return 0;
}

/* Waits for the device to write a byte that is not zero. */
static int await(void)
{
	uint8_t *flag = pointer("address");

	for (int waits = 0; waits < 20000; waits++) {
		if (__atomic_load_n(flag, __ATOMIC_ACQUIRE))
			return 0;
		usleep(1000);
	}
	errno = ETIMEDOUT;
	return -1;
}

/* One store of 64 bits, as a doorbell needs. With "repeat" it goes on until the next line. */
static int store(void)
{
	uint64_t *to = (uint64_t *)pointer("address"), value = number("value");
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };
	uint64_t repeat = number("repeat");

	do {
		__atomic_store_n(to, value, __ATOMIC_SEQ_CST);
	} while (repeat && !poll(&input, 1, 1));
	return 0;
}

#endif
