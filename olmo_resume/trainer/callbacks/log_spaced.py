"""Saves that are dense early in a run and sparse later, for studies of how a model learns."""

import math

from olmo_resume.trainer.callbacks.base import Callback, Step


class LogSpacedSaves(Callback):
    """Saves and keeps the steps nearest to each power of `factor`, up to step `until`."""

    changes_training = False

    def __init__(self, factor: float = 2, until: int | None = None) -> None:
        if not 1 < factor < math.inf:
            raise ValueError(f"factor must be above 1, not {factor}")
        if until is not None and until < 1:
            raise ValueError(f"until must be a step's number, not {until}")
        self.factor, self.until = factor, until

    def is_due(self, number: int) -> bool:
        power = math.floor(math.log(number, self.factor))
        due = number in (round(self.factor**power), round(self.factor ** (power + 1)))
        return due and number <= (self.until or number)

    def after_step(self, step: Step) -> None:
        if self.is_due(step.number):
            step.request_save(keep=True)
