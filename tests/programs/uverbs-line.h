/* SPDX-License-Identifier: GPL-2.0 */
/* The arguments of one line of uverbs-shell, and the members of its answer. */
#ifndef UVERBS_LINE_H
#define UVERBS_LINE_H

#include <err.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ARGUMENTS 32

/* Each is NAME=VALUE, or NULL once it has been taken. */
static char *arguments[MAX_ARGUMENTS];

/* Returns the line's first word, and keeps the others. */
static const char *split(char *line)
{
	const char *first = strtok(line, " \r\n");

	for (int i = 0; i < MAX_ARGUMENTS; i++)
		arguments[i] = strtok(NULL, " \r\n");
	if (strtok(NULL, " \r\n"))
		errx(2, "a line may have %d arguments", MAX_ARGUMENTS);
	return first;
}

static void expect_all_taken(const char *command)
{
	for (int i = 0; i < MAX_ARGUMENTS; i++)
		if (arguments[i])
			errx(2, "%s has no argument %s", command, arguments[i]);
}

/* An argument that is left out is empty, or zero. */
static const char *text(const char *name)
{
	size_t length = strlen(name);

	for (int i = 0; i < MAX_ARGUMENTS; i++) {
		const char *word = arguments[i];

		if (word && !strncmp(word, name, length) && word[length] == '=') {
			arguments[i] = NULL;
			return word + length + 1;
		}
	}
	return "";
}

static uint64_t number(const char *name)
{
	const char *digits = text(name);
	char *end;
	uint64_t value = strtoull(digits, &end, 0);

	if (*end)
		errx(2, "%s=%s is not an integer", name, digits);
	return value;
}

static uint8_t *pointer(const char *name)
{
	return (uint8_t *)number(name);
}

/* Decodes an argument in hexadecimal, and returns its size. */
static size_t bytes(const char *name, uint8_t *to, size_t room)
{
	const char *digits = text(name);
	size_t size = strlen(digits) / 2;

	if (size > room || strspn(digits, "0123456789abcdef") != 2 * size)
		errx(2, "%s takes up to %zu pairs of hexadecimal digits", name, room);
	for (size_t i = 0; i < size; i++) {
		char pair[] = { digits[2 * i], digits[2 * i + 1], 0 };

		to[i] = strtoul(pair, NULL, 16);
	}
	return size;
}

static void put_number(const char *name, uint64_t value)
{
	printf("\"%s\":%llu,", name, (unsigned long long)value);
}

static void put_bytes(const char *name, const uint8_t *from, size_t size)
{
	printf("\"%s\":\"", name);
	for (size_t i = 0; i < size; i++)
		printf("%02x", from[i]);
	printf("\",");
}

#endif
