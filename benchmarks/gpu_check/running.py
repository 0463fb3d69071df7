"""Runs a group of parts side by side, until they end or their time does."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.parts import Part

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    exit_code: int | None  # None if it ran out of time.

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def result(self) -> str:
        if self.exit_code is None:
            return "FAILED (out of time)"
        return "passed" if self.passed else f"FAILED (exit {self.exit_code})"


def run(parts: Sequence[Part], deadline: float, logs: Path) -> Iterator[Outcome]:
    """Yield each outcome as it comes. `deadline` is by `time.monotonic`."""
    began, running = time.monotonic(), {}
    try:
        for part in parts:
            running[part.name] = _start(part, logs / f"{part.name}.log")
        while running:
            now = time.monotonic()
            for name, process in list(running.items()):
                if (code := process.poll()) is not None or now > deadline:
                    _end(running.pop(name))
                    yield Outcome(name, now - began, code)
            time.sleep(_POLL_SECONDS)
    finally:
        for process in running.values():
            _end(process)


def _start(part: Part, log: Path) -> subprocess.Popen:
    with log.open("wb") as file:
        return subprocess.Popen(
            [sys.executable, "-m", *part.arguments],
            env=os.environ | part.environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )


def _end(process: subprocess.Popen) -> None:
    """Its ranks too: one that stayed would hold the GPU's memory against the next parts."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
