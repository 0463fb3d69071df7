"""How far a task has come: a bar on a terminal, and a line now and then in a log."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, BinaryIO

from olmo_resume.commands.prepare.inputs import Share

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

FIRST_LINE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 60.0


class Meter:
    """It goes by the position in the input files, as compressed."""

    def __init__(self, total_bytes: int, bar: "Progress | None") -> None:
        self._total, self._bar = max(total_bytes, 1), bar
        self._task = bar.add_task("") if bar else None
        self._before = self._done = 0
        self._open: tuple[Share, BinaryIO] | None = None
        self._first: tuple[float, int, int] | None = None  # The time, bytes and tokens.
        self._due = time.monotonic() + FIRST_LINE_SECONDS

    def follow(self, share: Share, file: BinaryIO, bytes_before: int) -> None:
        self._open, self._before = (share, file), bytes_before

    def show(self, tokens: int) -> None:
        if self._open:
            share, file = self._open
            position = share.stop
            with suppress(OSError, ValueError):  # It is a pipe, or finished.
                position = min(os.lseek(file.fileno(), 0, os.SEEK_CUR), position)
            self._done = self._before + max(position - share.start, 0)
        now = time.monotonic()
        began, first_bytes, first_tokens = self._first = self._first or (now, self._done, tokens)
        text = f"{tokens:,} tokens"
        if now > began:
            text += f", {(tokens - first_tokens) / (now - began):,.0f} a second"
        if self._bar and self._task is not None:
            self._bar.update(self._task, total=self._total, completed=self._done, description=text)
        elif now >= self._due:
            self._due = now + min(max(now - began, FIRST_LINE_SECONDS), LONGEST_PAUSE_SECONDS)
            if self._done > first_bytes:
                seconds = (self._total - self._done) * (now - began) / (self._done - first_bytes)
                text += f", {timedelta(seconds=round(seconds))} left"
            log.info("%d%% read: %s", 100 * self._done // self._total, text)


@contextmanager
def metering(total_bytes: int) -> Iterator[Meter]:
    if not sys.stderr.isatty():
        yield Meter(total_bytes, None)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        yield Meter(total_bytes, bar)
