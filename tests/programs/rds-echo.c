// SPDX-License-Identifier: GPL-2.0
/*
 * Checked traffic over RDS's RDMA transport. The server echoes each datagram. If one comes with
 * a memory key, it first reads that memory by RDMA, inverts it and writes it back.
 */

#include <arpa/inet.h>
#include <err.h>
#include <linux/rds.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define USAGE "usage: rds-echo OWN_ADDRESS [SERVER_ADDRESS]"
#define SERVER_PORT 4000
#define LARGEST (512 << 10)
#define WINDOW 16

static int sock;
static uint8_t message[LARGEST];
static alignas(4096) uint8_t region[LARGEST];

static struct sockaddr_in endpoint(const char *text, int port)
{
	struct sockaddr_in result = { .sin_family = AF_INET, .sin_port = htons(port) };

	if (inet_pton(AF_INET, text, &result.sin_addr) != 1)
		errx(2, "%s is not an IPv4 address", text);
	return result;
}

static void set_option(int level, int name, int value)
{
	if (setsockopt(sock, level, name, &value, sizeof(value)))
		err(1, "socket option %d", name);
}

static void open_socket(struct sockaddr_in own)
{
	sock = socket(AF_RDS, SOCK_SEQPACKET, 0);
	if (sock < 0)
		err(1, "socket");
	/* Otherwise RDS may fall back on TCP. */
	set_option(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB);
	set_option(SOL_SOCKET, SO_SNDBUFFORCE, 2 * WINDOW * LARGEST);
	set_option(SOL_SOCKET, SO_RCVBUFFORCE, 2 * WINDOW * LARGEST);
	if (bind(sock, (struct sockaddr *)&own, sizeof(own)))
		err(1, "bind");
}

/* Sends the start of `message`, with a control message if `size` is not 0. */
static void transmit(struct sockaddr_in *to, size_t length, int type, void *data, size_t size)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(struct rds_rdma_args))];
	} control = { .header = { CMSG_LEN(size), SOL_RDS, type } };
	struct iovec iov = { message, length };
	struct msghdr header = {
		.msg_name = to,
		.msg_namelen = sizeof(*to),
		.msg_iov = &iov,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = size ? CMSG_SPACE(size) : 0,
	};

	if (size)
		memcpy(CMSG_DATA(&control.header), data, size);
	if (sendmsg(sock, &header, 0) != (ssize_t)length)
		err(1, "sending %zu bytes", length);
}

/* Receives into `message`. A control message of that type goes to `data`. */
static size_t receive(struct sockaddr_in *from, int type, void *data, size_t size)
{
	struct cmsghdr control[8];
	struct iovec iov = { message, sizeof(message) };
	struct msghdr header = {
		.msg_name = from,
		.msg_namelen = from ? sizeof(*from) : 0,
		.msg_iov = &iov,
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = sizeof(control),
	};
	ssize_t length = recvmsg(sock, &header, 0);
	struct cmsghdr *first = CMSG_FIRSTHDR(&header);

	if (length < 0)
		err(1, "recvmsg");
	if (first && first->cmsg_type == type)
		memcpy(data, CMSG_DATA(first), size);
	return length;
}

/* Moves `region` from or to the client's memory, and waits until that is done. */
static void rdma(struct sockaddr_in *client, rds_rdma_cookie_t cookie, size_t length, bool write)
{
	struct rds_iovec local = { (uintptr_t)region, length };
	struct rds_rdma_args args = {
		.cookie = cookie,
		.remote_vec = { 0, length },
		.local_vec_addr = (uintptr_t)&local,
		.nr_local = 1,
		.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_FENCE | (write ? RDS_RDMA_READWRITE : 0),
	};
	struct rds_rdma_notify notice = { .status = -1 };

	transmit(client, 1, RDS_CMSG_RDMA_ARGS, &args, sizeof(args));
	receive(NULL, RDS_CMSG_RDMA_STATUS, &notice, sizeof(notice));
	if (notice.status != RDS_RDMA_SUCCESS)
		errx(1, "an RDMA of %zu bytes ended with status %d", length, notice.status);
}

static void serve(void)
{
	puts("listening");
	fflush(stdout);
	for (;;) {
		rds_rdma_cookie_t cookie = 0;
		struct sockaddr_in client;
		size_t length = receive(&client, RDS_CMSG_RDMA_DEST, &cookie, sizeof(cookie));

		if (cookie) {
			uint32_t size;

			memcpy(&size, message, sizeof(size));
			if (size > sizeof(region))
				errx(1, "the client's memory is too large");
			rdma(&client, cookie, size, false);
			for (size_t i = 0; i < size; i++)
				region[i] = ~region[i];
			rdma(&client, cookie, size, true);
		}
		transmit(&client, length, 0, NULL, 0);
	}
}

static uint8_t pattern(uint32_t seed, size_t position)
{
	return (uint32_t)((seed + position) * 2654435761U) >> 24;
}

static void fill(uint8_t *bytes, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(seed, i);
}

static void verify(const uint8_t *bytes, size_t length, uint32_t seed, uint8_t flip)
{
	for (size_t i = 0; i < length; i++)
		if ((bytes[i] ^ flip) != pattern(seed, i))
			errx(1, "byte %zu of %zu is wrong", i, length);
}

static void check_datagrams(struct sockaddr_in *server, size_t length, uint32_t count)
{
	for (uint32_t seed = 0; seed < count; seed++) {
		fill(message, length, seed);
		transmit(server, length, 0, NULL, 0);
	}
	for (uint32_t seed = 0; seed < count; seed++) {
		if (receive(NULL, -1, NULL, 0) != length)
			errx(1, "a datagram of %zu bytes came back with another length", length);
		verify(message, length, seed, 0);
	}
}

static void check_rdma(struct sockaddr_in *server, uint32_t length)
{
	rds_rdma_cookie_t cookie;
	struct rds_get_mr_args map = {
		.vec = { (uintptr_t)region, length },
		.cookie_addr = (uintptr_t)&cookie,
		.flags = RDS_RDMA_READWRITE,
	};
	struct rds_free_mr_args unmap = { .flags = RDS_RDMA_INVALIDATE };

	fill(region, length, length);
	memcpy(message, &length, sizeof(length));
	transmit(server, sizeof(length), RDS_CMSG_RDMA_MAP, &map, sizeof(map));
	/* Each RDMA brings a datagram of one byte along. The echo comes last. */
	while (receive(NULL, -1, NULL, 0) != sizeof(length))
		;
	verify(region, length, length, 0xff);
	unmap.cookie = cookie;
	if (setsockopt(sock, SOL_RDS, RDS_FREE_MR, &unmap, sizeof(unmap)))
		err(1, "RDS_FREE_MR");
}

int main(int argc, char **argv)
{
	static const uint32_t lengths[] = { 1, 100, 4095, 4096, 4097, 65536, LARGEST };
	struct sockaddr_in server;
	int datagrams = 0, regions = 0;

	if (argc != 2 && argc != 3)
		errx(2, USAGE);
	open_socket(endpoint(argv[1], argc == 2 ? SERVER_PORT : 0));
	if (argc == 2)
		serve();

	server = endpoint(argv[2], SERVER_PORT);
	for (size_t i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
		uint32_t count = lengths[i] < LARGEST ? WINDOW : 2;

		check_datagrams(&server, lengths[i], count);
		datagrams += count;
		check_rdma(&server, lengths[i]);
		regions++;
	}
	printf("%d datagrams and %d regions verified\n", datagrams, regions);
	return 0;
}
