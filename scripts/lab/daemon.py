# SPDX-License-Identifier: GPL-2.0
"""The programs behind a VM. Each runs in the root, without a network, and dies with its parent."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from . import root
from .cache import Command, Failure

START_SECONDS = 60
STOP_SECONDS = 10


class Daemon:
    def __init__(
        self, command: Command, binds: Mapping[Path, Path], log: Path, terminal: bool = False
    ) -> None:
        self.name = Path(command[0]).name
        self.log = log
        bwrap, *options = root.enter(command, binds=binds)
        reader, writer = os.pipe()
        with log.open("w") as output, open(reader) as info:
            # As process 1 the program is bwrap's own child, so no process outlives bwrap.
            self._process = subprocess.Popen(
                [bwrap, "--as-pid-1", "--info-fd", str(writer), *options],
                stdin=None if terminal else subprocess.DEVNULL,
                stdout=None if terminal else output,
                stderr=output,
                pass_fds=[writer],
                start_new_session=True,
            )
            os.close(writer)
            report = info.read()
        if not report:
            raise Failure(f"bwrap could not start {self.name}: {log.read_text()}")
        self._pid: int = json.loads(report)["child-pid"]

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def wait_until(self, ready: Callable[[], bool], action: str = "start") -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.status is not None or time.monotonic() > deadline:
                raise Failure(f"{self.name} did not {action}:\n{self.log.read_text()}")
            time.sleep(0.01)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No thread of the program runs inside the block."""
        os.kill(self._pid, signal.SIGSTOP)
        try:
            self.wait_until(self._is_paused, "pause")
            yield
        finally:
            os.kill(self._pid, signal.SIGCONT)

    def _is_paused(self) -> bool:
        # A thread may end before it stops.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            threads = Path(f"/proc/{self._pid}/task").iterdir()
            return all("State:\tT" in (thread / "status").read_text() for thread in threads)
        return False

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)

    def stop(self, number: int = signal.SIGKILL) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)
            self.wait()
