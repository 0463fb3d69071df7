"""Notices that a run has been asked to save or stop. Imports no torch, which takes seconds."""

from __future__ import annotations

import atexit
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from olmo_resume.errors import UserError
from olmo_resume.launch import attempt

if TYPE_CHECKING:
    from olmo_resume.config import TrainConfig

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
END_MARGIN_SECONDS = 300.0
_SECONDS_TO_REQUEUE = 60.0


@dataclass(frozen=True)
class Request:
    """A reason to save. A "preempted" run should be started again, a "stopped" one should not.

    A "paused" one goes on at once, on other nodes.
    """

    save_only: bool
    state: Literal["paused", "preempted", "stopped"]
    reason: str
    needs_disk: bool = True  # If not, a snapshot will do for the save.


_FILES = {
    "STOP": Request(False, "stopped", "the file STOP is in the run folder"),
    "SAVE": Request(True, "stopped", "the file SAVE is in the run folder"),
}


def _seconds_in(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"{variable} is {text!r}, which is not a number of seconds. Fix or unset it.")


def _slurm_deadline(now: float) -> float:
    """The Unix time by which the last save should begin."""
    if not (end := _seconds_in("SLURM_JOB_END_TIME")):
        return math.inf
    margin = _seconds_in("OLMO_RESUME_END_MARGIN_SECONDS")
    if margin is None:
        margin = min(END_MARGIN_SECONDS, (end - now) / 4)  # A short job still gets to train.
    return end - margin


class StopWatcher:
    """Collects this rank's reasons to stop. The trainer makes the ranks agree on one.

    From its construction on, a signal only leaves a note, however often it comes: nothing is
    raised in the middle of an import, a collective or a save.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._signalled: Request | None = None
        self._paused: Request | None = None
        self._folder: Path | None = None
        self._time_limit_at = self._slurm_deadline = math.inf
        self._polled_at: float | None = None
        self._step_seconds = 0.0
        self._answered: dict[str, int] = {}  # Modification times of files that we cannot remove.
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    signal.signal(number, self._note)
                    # Python restores the default action as it exits, which can take seconds.
                    atexit.register(signal.signal, number, signal.SIG_IGN)
            if attempt.current():
                signal.signal(attempt.PAUSE, self._note_pause)
                attempt.report_listening()

    def _note_pause(self, _number: int, _frame: object) -> None:
        self._paused = Request(False, "paused", "the job's nodes are changing", needs_disk=False)

    def _note(self, number: int, _frame: object) -> None:
        if self._signalled is not None:
            return
        name, by_hand = signal.Signals(number).name, number == signal.SIGINT
        self._signalled = Request(False, "stopped" if by_hand else "preempted", f"received {name}")
        if by_hand and os.environ.get("LOCAL_RANK", "0") == "0":
            with suppress(OSError):  # Not through logging, whose stream may be in mid-write.
                os.write(2, b"\nStopping after this step, with a save. Ctrl-\\ quits without.\n")

    def configure(self, config: TrainConfig, folder: Path, rank: int) -> None:
        """Start the clocks. Rank 0 alone looks for files, to spare a shared file system."""
        began = attempt.began()  # A recovery is no new job.
        start = began.time if began else self._clock()
        self._folder = Path(folder) if rank == 0 else None
        self._slurm_deadline = _slurm_deadline(start)
        if config.time_limit is not None:
            self._time_limit_at = start + config.time_limit

    def note_step(self) -> None:
        """A step has run since the last `request`. The next is taken to need as long."""
        if self._polled_at is not None:
            self._step_seconds = self._clock() - self._polled_at

    def request(self) -> Request | None:
        """The strongest reason so far."""
        now = self._polled_at = self._clock()
        if self._is_present("STOP"):
            return _FILES["STOP"]
        if self._signalled is not None:
            return self._signalled
        if now >= self._time_limit_at:
            return Request(False, "preempted", "time_limit was reached")
        if now + self._step_seconds >= self._slurm_deadline:
            return Request(False, "preempted", "the Slurm job's time limit is near")
        return _FILES["SAVE"] if self._is_present("SAVE") else self._paused

    def seconds_to_spare(self) -> float | None:
        """How long a job that has saved may go on before Slurm ends it, less time to requeue."""
        end = _seconds_in("SLURM_JOB_END_TIME")
        return max(end - self._clock() - _SECONDS_TO_REQUEUE, 0.0) if end else None

    def acknowledge(self, request: Request) -> None:
        """Remove the files that this request answers. Any save answers SAVE."""
        if not request.needs_disk:
            return
        for name in ("STOP", "SAVE") if request == _FILES["STOP"] else ("SAVE",):
            if self._folder is None or (modified := self._modified(name)) is None:
                continue
            try:
                (self._folder / name).unlink(missing_ok=True)
            except OSError as error:
                self._answered[name] = modified
                log.warning("Cannot remove %s (%s). Remove it by hand.", name, error)

    def _is_present(self, name: str) -> bool:
        return self._modified(name) not in (None, self._answered.get(name))

    def _modified(self, name: str) -> int | None:
        try:
            return (self._folder / name).stat().st_mtime_ns if self._folder else None
        except OSError:
            return None
