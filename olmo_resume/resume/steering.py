"""The values, besides progress and tensors, that decide what later steps do."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from olmo_resume.distributed.digests import as_hex
from olmo_resume.engine.stateful import StatefulFields

FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_SCALE_GROWS = 2000
_STORED_AS = {"earliest_rollback_step": "floor", "one_shots_at_branch": "acted"}


class Rollback(TypedDict):
    """A decision that changes the steps after `to_step`, and no others.

    So any checkpoint at or before that step leads to the same bits, and it does not matter
    which ones a run's stops happened to leave.
    """

    branch: str
    onset: int
    to_step: int
    first_batch: int
    last_batch: int
    lr_factor: float
    lr_steps: int


def recipe_of(settings_digest: str, rollbacks: Sequence[Rollback]) -> str:
    """A digest of all that makes a branch's steps differ from the run's first settings."""
    return as_hex(settings_digest, json.dumps(rollbacks, sort_keys=True))


def skipped_by(rollbacks: Sequence[Rollback]) -> list[tuple[int, int]]:
    """The first and last batch of each range that they pass over."""
    return [(each["first_batch"], each["last_batch"]) for each in rollbacks]


@dataclass
class Steering(StatefulFields):
    version = 2

    microbatch_size: int = 0  # As `auto` chose it; 0 until then.
    one_shots: dict[str, Any] = field(default_factory=dict)  # Those that have acted, and how.
    optimizer_reset: list[int] | None = None  # The step and tokens at which warm-up began again.
    loss_scale: float = FIRST_LOSS_SCALE  # Used by amp_fp16 alone.
    steps_at_loss_scale: int = 0
    lowest_loss: float | None = None  # As a step with this share of targets would log it:
    target_share: float | None = None
    last_batch: int = 0  # The number of the batch that the last step trained on.
    branch: str = ""  # Stands for every change of settings that has led here.
    earliest_rollback_step: int = 0  # That of the last such change.
    one_shots_at_branch: dict[str, Any] = field(default_factory=dict)  # Those in that change.
    rollbacks: list[Rollback] = field(default_factory=list)

    @classmethod
    def from_part(cls, part: Mapping[str, Any]) -> "Steering":
        """For reading a checkpoint of any version. Only a load insists on every field."""
        steering = cls()
        steering.load_state_dict(steering.state_dict() | dict(part))
        return steering

    def state_dict(self) -> dict[str, Any]:
        return {_STORED_AS.get(name, name): value for name, value in super().state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        names = [each.name for each in fields(self)]
        super().load_state_dict({name: state[_STORED_AS.get(name, name)] for name in names})

    def migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return {"target_share": None} | state

    def count_loss(self, loss: float, target_share: float) -> None:
        """In OLMo's mean, a token that is no target counts as a loss of 0."""
        if self.lowest_loss:
            loss = min(
                loss, self.lowest_loss * (target_share / (self.target_share or target_share))
            )
        self.lowest_loss, self.target_share = loss, target_share

    def rollback_target(self, onset: int, steps: int) -> int:
        earlier = (each["to_step"] for each in self.rollbacks)
        return max(self.earliest_rollback_step, onset - max(steps, 1), *earlier)

    def learning_rate_factor(self, step: int) -> float:
        lowered = (r for r in self.rollbacks if 0 < step - r["to_step"] <= r["lr_steps"])
        return min((each["lr_factor"] for each in lowered), default=1.0)

    def batches_past_rollback(self, batch: int) -> int | None:
        """How far this batch lies beyond a rollback's range, if no step has been taken since."""
        ends = [last for _, last in skipped_by(self.rollbacks) if self.last_batch <= last < batch]
        return batch - max(ends) if ends else None

    def halve_loss_scale(self) -> bool:
        """Answer an fp16 overflow. False means that the scale cannot be its cause."""
        if self.loss_scale <= 1:
            return False
        self.loss_scale, self.steps_at_loss_scale = self.loss_scale / 2, 0
        return True

    def count_step_at_loss_scale(self) -> None:
        self.steps_at_loss_scale += 1
        if self.steps_at_loss_scale >= _STEPS_BEFORE_SCALE_GROWS:
            self.loss_scale, self.steps_at_loss_scale = self.loss_scale * 2, 0
