# SPDX-License-Identifier: GPL-2.0
"""cargo-fuzz, and its targets in rust/hw/fuzz."""

import functools
from pathlib import Path

from . import root
from .cache import PROJECT, Command, cached, step

# Later releases need a newer compiler than the root has.
VERSION = "0.12.0"
CRATE = Path("rust/hw/fuzz")
TARGETS = sorted(file.stem for file in (PROJECT / CRATE / "fuzz_targets").glob("*.rs"))


@functools.cache
def _tool() -> Path:
    def install(directory: Path) -> None:
        command = ["cargo", "install", "--locked", "--debug", f"cargo-fuzz@{VERSION}"]
        command += ["--target-dir", "/tmp/target", "--root", str(root.inner(directory))]
        step("Installing cargo-fuzz", root.enter(command, network=True))

    return root.inner(cached(f"cargo-fuzz-{VERSION}", install)) / "bin/cargo-fuzz"


def _enter(command: Command) -> Command:
    settings = {"CARGO_TARGET_DIR": str(root.SRC / "build/fuzz")}
    return root.enter(command, env=settings, network=True)


def clippy() -> Command:
    manifest = CRATE / "Cargo.toml"
    return _enter(["cargo", "clippy", "--locked", "--manifest-path", manifest, "--", "-Dwarnings"])


def run(target: str, arguments: list[str]) -> Command:
    """The command that builds `target` and runs it with libFuzzer's `arguments`.

    It starts from an empty corpus, so that a seed decides the whole run.
    """
    # Debian's Rust has no sanitizer runtimes, and the crate has no `unsafe` for them to check.
    options = ["--sanitizer=none", "--release", "--debug-assertions", f"--fuzz-dir={CRATE}"]
    return _enter([_tool(), "run", *options, target, "/tmp", "--", *arguments])
