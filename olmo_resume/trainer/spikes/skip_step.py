"""The rule of OLMo-core's SkipStepAdamW, for any optimizer, with its history in checkpoints."""

from dataclasses import dataclass, field

import numpy as np

from olmo_resume.config import TrainConfig
from olmo_resume.config.sections import SkipStepConfig
from olmo_resume.data.loader import StepData
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.stateful import StatefulFields
from olmo_resume.trainer.callbacks.base import Callback, Verdict


@dataclass
class SkipHistory(StatefulFields):
    """The latest steps' values, oldest first. Those of skipped steps count too."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)

    optional = True  # Without one, the history begins empty.

    def observe(self, settings: SkipStepConfig, loss: float, grad_norm: float | None) -> bool:
        """Add a step, and say whether its update is to be made."""
        length = settings.rolling_interval_length
        self.losses = [*self.losses[-length:], loss]
        self.grad_norms = [] if grad_norm is None else [*self.grad_norms[-length:], grad_norm]
        judged = [v for v in (self.losses, self.grad_norms) if len(v) >= max(2, length // 2)]
        return all(_last_is_usual(values, settings.sigma_factor) for values in judged)


def _last_is_usual(values: list[float], sigmas: float) -> bool:
    *earlier, last = values
    if len(earlier) < 2:  # One value has no deviation, and OLMo-core then skips.
        return False
    return bool(last - np.mean(earlier) <= sigmas * np.std(earlier, ddof=1))


@dataclass
class SkipStep(Callback):
    config: TrainConfig
    history: SkipHistory

    def review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        config = self.config
        if (settings := config.optimizer.skip_step) is None:
            self.history.reset()
            return Verdict.UPDATE, measured
        # OLMo-core measures the gradient's norm only to clip it.
        norm = None if config.max_grad_norm is None else measured.total_norm
        usual = self.history.observe(settings, measured.loss, norm)
        return Verdict.UPDATE if usual else Verdict.DROP_UPDATE, measured
