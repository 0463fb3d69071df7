"""Tells a loss spike from noise, and a blip from a spike that stays.

Loss and gradient norm are judged as logarithms. The level is a median of recent steps, and the
noise a median of the differences between neighbours, which the ordinary fall of the loss hardly
touches. While an episode is open, both stay as they were before it.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple, TypedDict

from olmo_resume.config import SpikesConfig
from olmo_resume.engine.stateful import StatefulFields

_STEPS_BEFORE_JUDGING = 16
_STEPS_IN_LEVEL = 9
_CALM_STEPS_TO_CLOSE = 2
_MEDIAN_STEP_TO_SIGMA = 1.4826 / math.sqrt(2)
# A large batch has so little noise that harmless wobbles would count without these.
_LEAST_LOSS_NOISE, _LEAST_NORM_NOISE = 0.01, 0.15

Finding = Literal["onset", "blip", "sustained"]


class Episode(TypedDict):
    onset: int
    first_batch: int
    fell: bool  # The loss dropped as the gradient jumped: degenerate data, learnt at once.
    steps: list[list[float]]  # The logarithms of each finite loss and norm.
    length: int
    cause: dict[str, Any]  # As diagnosed at the onset.
    reported: bool  # As sustained.


class Scores(NamedTuple):
    """How far a step lies above the level, in units of the noise."""

    loss: float
    norm: float


def noise_of(values: list[float], least: float) -> float:
    return max(_MEDIAN_STEP_TO_SIGMA * median(abs(b - a) for a, b in pairwise(values)), least)


def _logs(loss: float, norm: float) -> list[float] | None:
    if not (math.isfinite(loss) and math.isfinite(norm)):
        return None
    return [math.log(max(loss, 1e-30)), math.log(max(norm, 1e-30))]


@dataclass
class Detector(StatefulFields):
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    episode: Episode | None = None

    def scores(self, config: SpikesConfig, loss: float, norm: float) -> Scores:
        logs = _logs(loss, norm)
        return Scores(math.inf, math.inf) if logs is None else self._scores(config, logs)

    def is_outlier(self, config: SpikesConfig, loss: float, norm: float) -> bool:
        return max(self.scores(config, loss, norm)) > config.threshold

    def loss_noise(self) -> float:
        return noise_of(self.losses, _LEAST_LOSS_NOISE) if self.losses[1:] else _LEAST_LOSS_NOISE

    def observe(
        self, config: SpikesConfig, step: int, batch: int, loss: float, norm: float
    ) -> list[Finding]:
        """Take in one step. After "sustained" the episode stays open until `accept` closes it."""
        logs = _logs(loss, norm)
        scores = self.scores(config, loss, norm)
        findings: list[Finding] = []
        if self.episode is None:
            if logs is not None and max(scores) <= config.threshold:
                self._remember(config, [logs])
                return findings
            fell = scores.loss < -config.threshold
            self.episode = Episode(
                onset=step,
                first_batch=batch,
                fell=fell,
                steps=[],
                length=0,
                cause={},
                reported=False,
            )
            findings.append("onset")
        episode = self.episode
        episode["length"] += 1
        if logs is None:
            return [*findings, "sustained"]
        episode["steps"].append(logs)
        recent = [self._scores(config, each) for each in episode["steps"][-3:]]
        astray = [
            each.loss > config.threshold / 2 or (episode["fell"] and each.loss < -config.threshold)
            for each in recent
        ]
        calm = [
            not off and s.norm <= config.threshold for off, s in zip(astray, recent, strict=True)
        ]
        if calm[-_CALM_STEPS_TO_CLOSE:] == [True] * _CALM_STEPS_TO_CLOSE:
            self._close(config, episode["steps"][-_CALM_STEPS_TO_CLOSE:])
            findings.append("blip")
        elif episode["length"] >= config.patience and 2 * sum(astray) > len(astray):
            findings.append("sustained")
        elif episode["length"] >= config.patience and not any(astray):
            self._close(config, episode["steps"])  # The norm has moved, and the loss is unharmed.
            findings.append("blip")
        return findings

    def shift_to(self, loss: float, norm: float) -> None:
        """Other data has its own level: raise the history to that of its first step."""
        if self.losses and self.episode is None and (logs := _logs(loss, norm)):
            for history, value in zip((self.losses, self.norms), logs, strict=True):
                level = min(median(history[-_STEPS_IN_LEVEL:]), median(history))
                history[:] = [each + max(value - level, 0.0) for each in history]

    def accept(self, config: SpikesConfig) -> None:
        """Take the open episode for the new normal."""
        steps = self.episode["steps"] if self.episode else []
        self.losses, self.norms = [], []
        self._close(config, steps)

    def _close(self, config: SpikesConfig, steps: list[list[float]]) -> None:
        self.episode = None
        self._remember(config, steps)

    def _remember(self, config: SpikesConfig, steps: list[list[float]]) -> None:
        self.losses = [*self.losses, *(loss for loss, _ in steps)][-config.window :]
        self.norms = [*self.norms, *(norm for _, norm in steps)][-config.window :]

    def _scores(self, config: SpikesConfig, logs: list[float]) -> Scores:
        if len(self.losses) < min(config.window, _STEPS_BEFORE_JUDGING):
            return Scores(0.0, 0.0)
        # The whole window's median catches a loss that creeps up too slowly for the recent one.
        loss_level = min(median(self.losses[-_STEPS_IN_LEVEL:]), median(self.losses))
        norm_level = median(self.norms[-_STEPS_IN_LEVEL:])
        return Scores(
            (logs[0] - loss_level) / self.loss_noise(),
            (logs[1] - norm_level) / noise_of(self.norms, _LEAST_NORM_NOISE),
        )
