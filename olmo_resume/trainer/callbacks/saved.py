"""The callbacks that a config names, as parts of a checkpoint."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.imports import instantiate
from olmo_resume.distributed.packing import Packed
from olmo_resume.distributed.world import World
from olmo_resume.engine.engine import Engine
from olmo_resume.engine.user_part import UserPart
from olmo_resume.trainer.callbacks.base import Callback

# Under this key a checkpoint's environment lists the callbacks without which it is another run.
TRAINING_CALLBACKS = "training_callbacks"


class CallbackState(UserPart):
    """A checkpoint that predates the callback resets it."""

    optional = True

    def __init__(self, callback: Callback, name: str) -> None:
        super().__init__(callback, name)
        self.callback = callback
        self._initial: Packed | None = None

    def defines(self, hook: str) -> bool:
        return getattr(type(self.callback), hook) is not getattr(Callback, hook)

    @property
    def changes_training(self) -> bool:
        stated = self.callback.changes_training
        inferred = self.defines("edit_batch") or self.defines("before_update")
        return inferred if stated is None else stated

    def show_model(self, engine: Engine[Any]) -> None:
        """A stage may build the model anew. The callback's state is then kept as it is."""
        self.attach(engine.world, engine.mesh)
        if self._initial is None:
            self.callback.on_model(engine.model.module)
            self._initial = self.copy_to_host()
        elif self.defines("on_model"):
            held = self.copy_to_host()
            self.callback.on_model(engine.model.module)
            self.load_copy(held)

    def reset(self) -> None:
        assert self._initial is not None
        self.load_copy(self._initial)


def build_custom(config: TrainConfig, world: World) -> dict[str, CallbackState]:
    """By their names in a checkpoint, so that reordering the list moves no state."""
    parts, seen = {}, Counter[str]()
    with world.together():
        for number, entry in enumerate(config.callbacks):
            seen[entry.name] += 1
            name = f"callback {entry.name}" + (f" #{n}" if (n := seen[entry.name]) > 1 else "")
            parts[name] = CallbackState(instantiate(entry, Callback, f"callbacks.{number}"), name)
    return parts


def describe_custom(config: TrainConfig, parts: Iterable[CallbackState]) -> dict[str, Any]:
    entries = zip(config_to_dict(config)["callbacks"], parts, strict=True)
    found = [entry for entry, part in entries if part.changes_training]
    return {TRAINING_CALLBACKS: found} if found else {}
