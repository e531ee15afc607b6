// SPDX-License-Identifier: GPL-2.0
/*
 * uverbs-shell: calls verbs with arguments that rdma-core would not pass on, or has no call for.
 *
 * A line of input is a command and its NAME=VALUE arguments. Its answer is a line of JSON, whose
 * "errno" is 0 on success. uverbs-table.h lists the verbs. Each also takes:
 *
 *   in=HEX                  the driver's part of the request
 *   out=SIZE                the room for the driver's part of the response, answered as "out"
 *   unwritable=core|driver  that part of the response goes to memory that cannot be written
 *
 * Any command takes fail_nth=N, which fails the kernel's Nth allocation or user copy on its way.
 * The answer's "injected" says whether there were that many.
 *
 * tests/uverbs.py drives it, and knows the driver's ABI.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <stdbool.h>

#include "uverbs-memory.h"
#include "uverbs-system.h"
#include "uverbs-table.h"

#define END(array) (*(&(array) + 1))

/* An address below mmap_min_addr, which nothing is mapped at. */
#define UNWRITABLE ((void *)64)

static int device = -1;
static void *doorbells;

static void read_fields(const struct layout *layout, uint8_t *message)
{
	for (const struct field *field = layout->fields; field->name; field++) {
		uint64_t value;

		if (field->size > sizeof(value)) {
			bytes(field->name, message + field->offset, field->size);
		} else {
			value = number(field->name);
			memcpy(message + field->offset, &value, field->size);
		}
	}
}

static void put_fields(const struct layout *layout, const uint8_t *message)
{
	for (const struct field *field = layout->fields; field->name; field++) {
		uint64_t value = 0;

		if (field->size > sizeof(value)) {
			put_bytes(field->name, message + field->offset, field->size);
		} else {
			memcpy(&value, message + field->offset, field->size);
			put_number(field->name, value);
		}
	}
}

/* Adds the driver's parts to a call, and makes it. */
static int invoke(struct uverbs_call *call, uint16_t object, uint16_t method, bool unwritable)
{
	size_t out_size = number("out");
	uint8_t in[1024], out[1024];

	if (out_size > sizeof(out))
		errx(2, "out is %zu at most", sizeof(out));
	/* Shows what the driver leaves unwritten. */
	memset(out, 0xee, out_size);
	uverbs_input(call, UVERBS_ATTR_UHW_IN, in, bytes("in", in, sizeof(in)));
	uverbs_output(call, UVERBS_ATTR_UHW_OUT, unwritable ? UNWRITABLE : out, out_size);
	if (uverbs_invoke(device, call, object, method))
		return -1;
	put_bytes("out", out, out_size);
	return 0;
}

static int run_command(const struct command *command)
{
	uint8_t request[1024] = {}, response[1024] = {};
	const char *unwritable = text("unwritable");
	struct uverbs_call call = {};

	read_fields(&command->request, request);
	uverbs_input(&call, UVERBS_ATTR_WRITE_CMD, &command->number, sizeof(command->number));
	uverbs_input(&call, UVERBS_ATTR_CORE_IN, request, command->request.size);
	uverbs_output(&call, UVERBS_ATTR_CORE_OUT,
		      strcmp(unwritable, "core") ? response : UNWRITABLE, command->response.size);
	if (invoke(&call, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE,
		   !strcmp(unwritable, "driver")))
		return -1;
	put_fields(&command->response, response);
	return 0;
}

static int run_method(const struct method *method)
{
	const struct attribute *list = method->attributes;
	const char *unwritable = text("unwritable");
	uint64_t values[UVERBS_MAX_ATTRS];
	struct uverbs_call call = {};

	for (int i = 0; list[i].name; i++) {
		values[i] = number(list[i].name);
		if (list[i].direction == IN)
			uverbs_input(&call, list[i].id, &values[i], list[i].size);
		else if (list[i].direction == OUT)
			uverbs_output(&call, list[i].id,
				      strcmp(unwritable, "core") ? &values[i] : UNWRITABLE,
				      list[i].size);
		else
			uverbs_handle(&call, list[i].id, values[i]);
	}
	if (invoke(&call, method->object, method->number, !strcmp(unwritable, "driver")))
		return -1;
	for (int i = 0; list[i].name; i++) {
		if (list[i].direction == OUT)
			put_number(list[i].name, values[i]);
		else if (list[i].direction == NEW_HANDLE)
			put_number(list[i].name, call.attrs[i].data);
	}
	return 0;
}

static int open_device(void)
{
	device = uverbs_open(text("device"));
	return device < 0 ? -1 : 0;
}

/* Closes all files. The kernel has destroyed what was left by the time that this returns. */
static int close_device(void)
{
	if (doorbells && munmap(doorbells, PAGE))
		return -1;
	doorbells = NULL;
	return close_range(STDERR_FILENO + 1, FAIL_NTH_FD - 1, 0);
}

static int map_doorbells(void)
{
	size_t size = number("size") ?: PAGE;
	void *page = mmap(NULL, size, PROT_WRITE | number("prot"),
			  number("private") ? MAP_PRIVATE : MAP_SHARED, device, number("offset"));

	if (page == MAP_FAILED)
		return -1;
	if (doorbells)
		munmap(doorbells, PAGE);
	doorbells = page;
	put_number("address", (uintptr_t)page);
	return 0;
}

/* Reads from the context's file of events, or from a completion channel. */
static int read_event(void)
{
	struct pollfd file = { .fd = number("fd"), .events = POLLIN };
	struct ib_uverbs_async_event_desc event = {};

	errno = ETIMEDOUT;
	if (poll(&file, 1, number("ms")) <= 0 || read(file.fd, &event, sizeof(event)) < 0)
		return -1;
	put_number("element", event.element);
	put_number("type", event.event_type);
	return 0;
}

static const struct helper {
	const char *name;
	int (*run)(void);
} helpers[] = {
	{ "open", open_device }, { "close", close_device }, { "map_doorbells", map_doorbells },
	{ "read_event", read_event }, { "map", map }, { "map_huge", map_huge },
	{ "udmabuf", map_dmabuf }, { "physical", physical }, { "move", move }, { "poke", poke },
	{ "peek", peek }, { "fill", fill }, { "compare", compare }, { "await", await },
	{ "store", store }, { "run_on", run_on }, { "read", read_file }, { "write", write_file },
	{ "become", become }, { "cpu_time", cpu_time }, { "link", set_link },
};

static int run(const char *name)
{
	for (const struct helper *helper = helpers; helper < END(helpers); helper++)
		if (!strcmp(name, helper->name))
			return helper->run();
	for (const struct command *command = commands; command < END(commands); command++)
		if (!strcmp(name, command->name))
			return run_command(command);
	for (const struct method *method = methods; method < END(methods); method++)
		if (!strcmp(name, method->name))
			return run_method(method);
	errx(2, "there is no command %s", name);
}

int main(void)
{
	char *line = NULL;
	size_t room = 0;

	while (getline(&line, &room, stdin) > 0) {
		const char *name = split(line);
		uint64_t nth;
		int error;

		if (!name)
			continue;
		putchar('{');
		nth = number("fail_nth");
		if (nth)
			start_failing(nth);
		error = run(name) ? errno : 0;
		if (nth)
			stop_failing();
		expect_all_taken(name);
		printf("\"errno\":%d}\n", error);
		fflush(stdout);
	}
	return 0;
}
