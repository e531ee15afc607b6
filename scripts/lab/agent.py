# SPDX-License-Identifier: GPL-2.0
"""The host's end of guest/agent.c: shell commands that run in a VM."""

import contextlib
import enum
import itertools
import os
import re
import select
import signal
import socket
import struct
import threading
from collections.abc import Callable

from .cache import Failure

HEADER = struct.Struct("<III")
TIMEOUT = 120.0


class Kind(enum.IntEnum):
    HELLO = 0
    RUN = 1
    INPUT = 2
    KILL = 3
    WANT_INPUT = 4
    OUTPUT = 5
    ERRORS = 6
    EXIT = 7


Sink = Callable[[Kind, bytes], None]


class Job:
    """One command. Its output and errors go to `sink`, or else are kept together."""

    def __init__(self, agent: "Agent", number: int, command: str, sink: Sink | None) -> None:
        self.command = command
        self.status: int | None = None
        self._agent = agent
        self._number = number
        self._sink = sink
        self._output = bytearray()
        self._wants_input = False

    @property
    def output(self) -> str:
        return self._output.decode(errors="replace")

    def receive(self, kind: Kind, data: bytes) -> None:
        if kind is Kind.EXIT:
            self.status = data[0]
        elif kind is Kind.WANT_INPUT:
            self._wants_input = True
        elif self._sink:
            self._sink(kind, data)
        else:
            self._output += data

    def _failure(self, what: str) -> Failure:
        return Failure(f"{self._agent.name}: `{self.command}` {what}\n{self.output}")

    def _until(self, done: Callable[[], object], timeout: float | None) -> None:
        if not self._agent.wait_for(lambda: self.status is not None or done(), timeout):
            raise self._failure(f"is still running after {timeout} s")

    def wait(self, timeout: float | None = TIMEOUT, check: bool = True) -> str:
        """Returns the output of the ended command, which with `check` must have succeeded."""
        self._until(lambda: False, timeout)
        if check and self.status != 0:
            raise self._failure(f"ended with status {self.status}")
        return self.output

    def expect(self, pattern: str, timeout: float = TIMEOUT) -> re.Match[str]:
        """Waits until the output matches a regular expression."""
        self._until(lambda: re.search(pattern, self.output), timeout)
        if found := re.search(pattern, self.output):
            return found
        raise self._failure(f"ended with status {self.status} and never printed {pattern!r}")

    def take_line(self, timeout: float = TIMEOUT) -> bytes:
        """Waits for a whole line, and removes it from the output."""
        self._until(lambda: b"\n" in self._output, timeout)
        if not (end := self._output.find(b"\n") + 1):
            raise self._failure(f"ended with status {self.status}")
        line = bytes(self._output[:end])
        del self._output[:end]
        return line

    def write(self, data: bytes) -> None:
        """Adds to the command's input. Empty `data` closes the input."""
        for start in range(0, max(len(data), 1), select.PIPE_BUF):
            self._until(lambda: self._wants_input, None)
            self._wants_input = False
            self._agent.send(self._number, Kind.INPUT, data[start : start + select.PIPE_BUF])

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signals the command's process group."""
        self._agent.send(self._number, Kind.KILL, bytes([number]))


class Agent:
    """The connection to one guest. `last_words` explains a guest that has gone silent."""

    def __init__(self, name: str, port: socket.socket, last_words: Callable[[], str]) -> None:
        self.name = name
        self.jobs: dict[int, Job] = {}
        """The commands that are running."""
        self.alive = True
        self._port = port
        self._last_words = last_words
        self._greeted = False
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, struct.error), self._port.makefile("rb") as stream:
            while True:
                number, kind, length = HEADER.unpack(stream.read(HEADER.size))
                data = stream.read(length)
                with self._changed:
                    self._greeted = True
                    if job := self.jobs.get(number):
                        job.receive(Kind(kind), data)
                        if job.status is not None:
                            del self.jobs[number]
                    self._changed.notify_all()
        with self._changed:
            self.alive = False
            self._changed.notify_all()

    def _stopped(self) -> Failure:
        return Failure(f"{self.name} has stopped\n{self._last_words()}")

    def wait_for(self, done: Callable[[], object], timeout: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: done() or not self.alive, timeout)
            if not done() and not self.alive:
                raise self._stopped()
            return bool(done())

    def wait_for_boot(self, timeout: float) -> None:
        if not self.wait_for(lambda: self._greeted, timeout):
            raise Failure(f"{self.name} did not boot in {timeout} s\n{self._last_words()}")

    def send(self, number: int, kind: Kind, data: bytes) -> None:
        try:
            with self._sending:
                self._port.sendall(HEADER.pack(number, kind, len(data)) + data)
        except OSError as error:
            raise self._stopped() from error

    def start(self, command: str, preamble: str, sink: Sink | None) -> Job:
        number = next(self._numbers)
        job = self.jobs[number] = Job(self, number, command, sink)
        self.send(number, Kind.RUN, os.fsencode(preamble + command))
        return job
