"""Which parameters train: a part of checkpoints, since a run may freeze and unfreeze them."""

from collections.abc import Mapping
from typing import Any

from olmo_resume.distributed.sharding import ShardedModel


class Trainable:
    """Saves only what has changed since the model was built, so its code decides the rest."""

    optional = True

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._as_built = model, model.trainable

    def reset(self) -> None:
        self._model.set_trainable(self._as_built)

    def state_dict(self) -> dict[str, Any]:
        now = self._model.trainable
        return {"changed": {name: now[name] for name in now if now[name] != self._as_built[name]}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._model.set_trainable(self._as_built | state["changed"])
