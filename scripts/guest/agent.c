// SPDX-License-Identifier: GPL-2.0
/*
 * Runs shell commands for the host, any number at once, over one virtio-serial port.
 * lab/agent.py is the other end. It is process 1, and in C so that it starts at once.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_JOBS 64
#define CHUNK 32768

enum kind { HELLO, RUN, INPUT, KILL, WANT_INPUT, OUTPUT, ERRORS, EXIT };

struct header {
	uint32_t job;
	uint32_t kind;
	uint32_t length;
};

/* A slot is free once the process has ended and its pipes, which daemons inherit, are closed. */
struct job {
	uint32_t id;
	pid_t pid;
	struct pollfd *pipes; /* By the number that each has in the job. */
};

static struct pollfd watched[2 + 3 * MAX_JOBS];
static struct job jobs[MAX_JOBS];
static int port;

static void transfer(int sending, void *data, size_t length)
{
	while (length) {
		ssize_t done = sending ? write(port, data, length) : read(port, data, length);

		if (done <= 0)
			err(1, "port");
		data += done;
		length -= done;
	}
}

static void tell(uint32_t job, enum kind kind, void *data, uint32_t length)
{
	struct header header = { job, kind, length };

	transfer(1, &header, sizeof(header));
	transfer(1, data, length);
}

static void close_pipe(struct pollfd *pipe)
{
	close(pipe->fd);
	pipe->fd = -1;
}

static void start(uint32_t id, const char *command)
{
	struct job *job = jobs;
	int ends[3][2];
	sigset_t none;

	while (job->pid || job->pipes[1].fd >= 0 || job->pipes[2].fd >= 0)
		if (++job == jobs + MAX_JOBS)
			errx(1, "more than %d commands at once", MAX_JOBS);
	for (int fd = 0; fd < 3; fd++)
		if (pipe2(ends[fd], O_CLOEXEC))
			err(1, "pipe");

	job->id = id;
	job->pid = fork();
	if (job->pid < 0)
		err(1, "fork");
	if (!job->pid) {
		sigemptyset(&none);
		sigprocmask(SIG_SETMASK, &none, NULL);
		setsid();
		for (int fd = 0; fd < 3; fd++)
			dup2(ends[fd][fd != 0], fd);
		execl("/usr/bin/bash", "bash", "-c", command, NULL);
		err(127, "bash");
	}
	for (int fd = 0; fd < 3; fd++) {
		close(ends[fd][fd != 0]);
		job->pipes[fd] = (struct pollfd){ ends[fd][fd == 0], fd ? POLLIN : POLLOUT, 0 };
		fcntl(job->pipes[fd].fd, F_SETFL, O_NONBLOCK);
	}
}

/* The host sends at most PIPE_BUF bytes for each WANT_INPUT, so the pipe has room for them. */
static void feed(struct job *job, const char *data, size_t length)
{
	if (length && write(job->pipes[0].fd, data, length) > 0)
		job->pipes[0].events = POLLOUT;
	else
		close_pipe(&job->pipes[0]);
}

static void obey(void)
{
	struct header header;
	char *data;

	transfer(0, &header, sizeof(header));
	data = calloc(header.length + 1, 1);
	if (!data)
		err(1, "calloc");
	transfer(0, data, header.length);

	if (header.kind == RUN)
		start(header.job, data);
	for (struct job *job = jobs; job < jobs + MAX_JOBS; job++) {
		if (!job->pid || job->id != header.job)
			continue;
		if (header.kind == INPUT)
			feed(job, data, header.length);
		/* A job that has not reached setsid() has no group yet. */
		if (header.kind == KILL && kill(-job->pid, data[0]))
			kill(job->pid, data[0]);
	}
	free(data);
}

static void forward(struct job *job, int fd)
{
	char data[CHUNK];
	ssize_t length = read(job->pipes[fd].fd, data, sizeof(data));

	if (length > 0)
		tell(job->id, fd == 1 ? OUTPUT : ERRORS, data, length);
	else if (!length || errno != EAGAIN)
		close_pipe(&job->pipes[fd]);
}

static void finish(struct job *job, int status)
{
	uint8_t code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);

	/* Only what a pipe can hold now: a daemon may go on writing for ever. */
	for (int fd = 1; fd < 3; fd++)
		for (int left = fcntl(job->pipes[fd].fd, F_GETPIPE_SZ); left > 0; left -= CHUNK)
			forward(job, fd);
	close_pipe(&job->pipes[0]);
	job->pid = 0;
	tell(job->id, EXIT, &code, 1);
}

static void reap(int signals)
{
	struct signalfd_siginfo info;
	int status;
	pid_t pid;

	if (read(signals, &info, sizeof(info)) < 0)
		err(1, "signalfd");
	while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
		for (struct job *job = jobs; job < jobs + MAX_JOBS; job++)
			if (job->pid == pid)
				finish(job, status);
}

static void serve(struct job *job)
{
	struct pollfd *input = &job->pipes[0];

	if (input->revents & POLLERR) {
		close_pipe(input);
	} else if (input->revents & POLLOUT) {
		input->events = 0;
		tell(job->id, WANT_INPUT, NULL, 0);
	}
	for (int fd = 1; fd < 3; fd++)
		if (job->pipes[fd].revents)
			forward(job, fd);
}

int main(int argc, char **argv)
{
	sigset_t blocked;

	if (argc != 2)
		errx(2, "usage: agent PORT");
	port = open(argv[1], O_RDWR | O_CLOEXEC);
	if (port < 0)
		err(1, "%s", argv[1]);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGCHLD);
	sigaddset(&blocked, SIGPIPE);
	sigprocmask(SIG_BLOCK, &blocked, NULL);

	watched[0] = (struct pollfd){ port, POLLIN, 0 };
	watched[1] = (struct pollfd){ signalfd(-1, &blocked, SFD_CLOEXEC), POLLIN, 0 };
	for (int slot = 0; slot < MAX_JOBS; slot++) {
		jobs[slot].pipes = &watched[2 + 3 * slot];
		for (int fd = 0; fd < 3; fd++)
			jobs[slot].pipes[fd].fd = -1;
	}

	tell(0, HELLO, NULL, 0);
	while (poll(watched, 2 + 3 * MAX_JOBS, -1) >= 0 || errno == EINTR) {
		for (struct job *job = jobs; job < jobs + MAX_JOBS; job++)
			serve(job);
		if (watched[1].revents)
			reap(watched[1].fd);
		if (watched[0].revents)
			obey();
	}
	err(1, "poll");
}
