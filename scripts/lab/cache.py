# SPDX-License-Identifier: GPL-2.0
"""Slow build products, kept outside the checkout and keyed by their inputs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(
    os.environ.get("MANA_RDMA_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mana_rdma"
).resolve()

Command = Sequence[str | Path]

QUIET_SECONDS = 5
PROGRESS_SECONDS = 30


class Failure(Exception):
    """A problem that the user can act on. The message names the cause and the cure."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_main(main: Callable[[], int]) -> NoReturn:
    """Exits with the status of `main`. A signal raises SystemExit, so that cleanup runs."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"{Path(sys.argv[0]).name}: {failure}")


def key(*inputs: str) -> str:
    return hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Excludes other processes that use the same cache from the work called `name`."""
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with (CACHE / "locks" / name).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that holds {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_cached(name: str) -> bool:
    return (CACHE / name).is_dir() and (CACHE / f"{name}.done").exists()


def cached(name: str, make: Callable[[Path], None], update: str | None = None) -> Path:
    """Returns the cache directory `name`, which `make` fills unless it has done so before.

    With `update`, `make` works incrementally: it runs again on what the directory holds
    whenever that string changes.
    """
    directory = CACHE / name
    stamp = CACHE / f"{name}.done"
    with locked(name):
        if not (is_cached(name) and stamp.read_text() == (update or "")):
            stamp.unlink(missing_ok=True)
            if update is None and directory.exists():
                shutil.rmtree(directory)
            directory.mkdir(exist_ok=True)
            make(directory)
            stamp.write_text(update or "")
    return directory


def step(title: str, command: Command, quiet: bool = False) -> None:
    """Runs a long command, showing its latest line now and then and its tail if it fails.

    A `quiet` step usually has nothing to do, and shows its title only if it takes a while.
    """
    (CACHE / "logs").mkdir(parents=True, exist_ok=True)
    log = CACHE / "logs" / f"{key(str(PROJECT), title)}.log"
    start = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        if not (quiet and _ends(process, QUIET_SECONDS)):
            say(title)
        while not _ends(process, PROGRESS_SECONDS):
            say(f"  {time.monotonic() - start:5.0f} s  {_tail(log, 1).strip()[:80]}")
    finally:
        process.terminate()
        process.wait()
    if process.returncode != 0:
        raise Failure(f"{title} failed:\n{_tail(log, 60)}\nThe whole output is in {log}")


def _ends(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _tail(log: Path, lines: int) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
