"""The callbacks that a config names, and their places in a checkpoint."""

import copy
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from olmo_resume.config import TrainConfig
from olmo_resume.config.imports import instantiate
from olmo_resume.distributed.world import World
from olmo_resume.errors import UserError
from olmo_resume.trainer.callbacks.base import Callback, Step


class CallbackState:
    """A user's callback as a part of checkpoints. One that predates the callback resets it."""

    optional = True

    def __init__(self, callback: Callback) -> None:
        self.callback, self.version = callback, callback.version
        self.migrate = getattr(callback, "migrate", None)
        self._initial = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        state = self.callback.state_dict()
        try:
            loaded = json.loads(json.dumps(state))
            if loaded == state or repr(loaded) == repr(state):  # NaN is not equal to itself.
                return loaded
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"{type(self.callback).__name__}.state_dict() would not come back from a checkpoint as "
            "it is. Use only numbers, text, None, lists, and dicts whose keys are text."
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.callback.load_state_dict(copy.deepcopy(state))

    def reset(self) -> None:
        self.load_state_dict(self._initial)


class AgreeOnRequests(Callback):
    """Follows the users' callbacks, which may ask for a save or a stop on one rank alone."""

    def __init__(self, world: World) -> None:
        self._world = world

    def after_step(self, step: Step) -> None:
        if self._world.any(bool(step.requests)):
            step.requests = [each for found in self._world.gather(step.requests) for each in found]


def build_custom(config: TrainConfig, world: World) -> dict[str, CallbackState]:
    """By their names in a checkpoint, so that reordering the list moves no state."""
    parts, seen = {}, Counter[str]()
    with world.together():
        for number, entry in enumerate(config.callbacks):
            seen[entry.name] += 1
            name = f"callback {entry.name}" + (f" #{n}" if (n := seen[entry.name]) > 1 else "")
            parts[name] = CallbackState(instantiate(entry, Callback, f"callbacks.{number}"))
    return parts
