// SPDX-License-Identifier: GPL-2.0
/*
 * churn ADDRESS: connects to itself through rdma_cm, sends checked messages and hangs up, for
 * ever. Prints a dot for each connection that went well. One that fails is just given up, since
 * the device may have gone, but a wrong message ends the program.
 */
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

#define MESSAGES 16
#define SIZE 3000

enum { DONE, FAILED, CORRUPT };

static char buffers[MESSAGES][SIZE];

static void need(int success)
{
	if (!success)
		_exit(FAILED);
}

static struct rdma_cm_id *endpoint(const char *address, const char *port, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr attr = { .cap = { MESSAGES, MESSAGES, 1, 1 } };
	struct rdma_cm_id *id;

	need(!rdma_getaddrinfo(address, port, &hints, &found));
	need(!rdma_create_ep(&id, found, NULL, &attr));
	return id;
}

/*
 * Arms only once for each event. rdma_get_send_comp() arms more often, upon which the provider
 * can step past the next entry, and the wait never ends.
 */
static void complete(struct ibv_cq *cq, struct ibv_wc *wc)
{
	void *context;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, wc))) {
		need(!ibv_get_cq_event(cq->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
		need(!ibv_req_notify_cq(cq, 0));
	}
	need(count == 1 && !wc->status);
}

static int send_all(const char *address, const char *port)
{
	struct rdma_cm_id *id = endpoint(address, port, 0);
	struct ibv_mr *mr = rdma_reg_msgs(id, buffers, sizeof(buffers));
	struct ibv_wc wc;

	need(mr && !ibv_req_notify_cq(id->send_cq, 0) && !rdma_connect(id, NULL));
	for (int i = 0; i < MESSAGES; i++) {
		memset(buffers[i], i + 1, SIZE);
		need(!rdma_post_send(id, NULL, buffers[i], SIZE, mr, IBV_SEND_SIGNALED));
		complete(id->send_cq, &wc);
	}
	/* The end of the other process hangs up. */
	return pause();
}

static int receive_all(const char *address, const char *port)
{
	struct rdma_cm_id *listener = endpoint(address, port, RAI_PASSIVE), *id;
	struct ibv_mr *mr;
	struct ibv_wc wc;

	need(!rdma_listen(listener, 1));
	kill(getppid(), SIGUSR1);
	need(!rdma_get_request(listener, &id));
	mr = rdma_reg_msgs(id, buffers, sizeof(buffers));
	for (int i = 0; i < MESSAGES; i++)
		need(mr && !rdma_post_recv(id, NULL, buffers[i], SIZE, mr));
	need(!ibv_req_notify_cq(id->recv_cq, 0) && !rdma_accept(id, NULL));
	for (int i = 0; i < MESSAGES; i++) {
		complete(id->recv_cq, &wc);
		if (wc.byte_len != SIZE || buffers[i][0] != i + 1 ||
		    memcmp(buffers[i], buffers[i] + 1, SIZE - 1))
			return CORRUPT;
	}
	return DONE;
}

static pid_t start(int (*side)(const char *, const char *), const char *address, const char *port)
{
	pid_t pid = fork();

	if (pid < 0)
		err(1, "fork");
	if (!pid)
		_exit(side(address, port));
	return pid;
}

int main(int argc, char **argv)
{
	sigset_t signals;

	if (argc != 2)
		errx(2, "usage: churn ADDRESS");
	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	sigaddset(&signals, SIGCHLD);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	for (unsigned int round = 0;; round++) {
		pid_t sides[2] = {};
		siginfo_t first;
		char port[8];

		snprintf(port, sizeof(port), "%u", 20000 + round % 10000);
		sides[0] = start(receive_all, argv[1], port);
		if (sigwaitinfo(&signals, NULL) == SIGUSR1)
			sides[1] = start(send_all, argv[1], port);
		waitid(P_ALL, 0, &first, WEXITED | WNOWAIT);
		for (int i = 0; i < 2 && sides[i]; i++) {
			kill(sides[i], SIGKILL);
			waitpid(sides[i], NULL, 0);
		}
		while (sigtimedwait(&signals, NULL, &(struct timespec){}) > 0)
			;
		if (first.si_code == CLD_EXITED && first.si_status == CORRUPT)
			errx(1, "a message is wrong");
		if (first.si_code == CLD_EXITED && first.si_status == DONE)
			dprintf(STDOUT_FILENO, ".");
		else
			usleep(100000);
	}
}
