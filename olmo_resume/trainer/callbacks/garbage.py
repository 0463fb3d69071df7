"""Collects garbage on all ranks at once, so that they do not take turns holding each other up."""

import gc

from olmo_resume.trainer.callbacks.base import Callback, Step

_STEPS_BETWEEN_FULL_COLLECTIONS = 1000


class GarbageCollector(Callback):
    def __init__(self, interval: int | None) -> None:
        self._interval = interval

    def on_start(self, number: int) -> None:
        if self._interval is not None:
            gc.disable()

    def after_step(self, step: Step) -> None:
        if self._interval is not None and step.number % self._interval == 0:
            gc.collect(1)
        if step.number % _STEPS_BETWEEN_FULL_COLLECTIONS == 0:
            gc.collect()
