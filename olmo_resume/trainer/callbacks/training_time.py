"""The share of the run's time, over all of its jobs, that went into the steps which it has kept."""

import time
from collections.abc import Callable
from pathlib import Path

from olmo_resume.runs import history
from olmo_resume.runs.failures import TIME, TRAINING_SECONDS, TRAINING_SHARE, number_in
from olmo_resume.trainer.callbacks.base import Callback, Step


class TrainingTime(Callback):
    """The rows carry it from job to job, since no checkpoint may depend on a clock.

    It follows the speedometer, on the ranks that keep a log.
    """

    def __init__(self, folder: Path, run_id: Callable[[], str]) -> None:
        self._folder, self._run_id = folder, run_id
        self._began = time.time()  # Of the run.
        self._step: int | None = None  # The last that `_seconds` counts.
        self._seconds = 0.0

    def before_step(self, number: int) -> None:
        if self._step != number - 1:  # At the job's start, and after a rollback.
            self._go_on_from(number - 1)

    def after_step(self, step: Step) -> None:
        self._step = step.number
        self._seconds += step.logged["throughput/step_seconds"]
        step.log(TRAINING_SECONDS, self._seconds)
        elapsed = max(step.logged[TIME] - self._began, self._seconds)
        step.log(TRAINING_SHARE, self._seconds / elapsed)

    def _go_on_from(self, step: int) -> None:
        row = next(history.read_rows(self._folder, step, step), None)
        seconds, share, at = (number_in(row, k) for k in (TRAINING_SECONDS, TRAINING_SHARE, TIME))
        self._step, self._seconds = step, seconds or 0.0
        if seconds and share and at:
            self._began = at - seconds / share
        elif row is None:  # No step of this folder's is kept, but jobs may have been lost.
            starts = (e for e in history.read_events(self._folder) if e["event"] == "start")
            own = next((e for e in starts if e.get("run_id") == self._run_id()), None)
            self._began = number_in(own, "time") or self._began
