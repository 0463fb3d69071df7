"""Which parameters train: a part of checkpoints, since a run may freeze and unfreeze them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from olmo_resume.distributed.sharding import ShardedModel

log = logging.getLogger(__name__)

T = TypeVar("T")


class Trainable:
    """Saves only what has changed since the model was built, so its code decides the rest."""

    optional = True

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._as_built = model, model.trainable
        self.reset()

    def reset(self) -> None:
        self._model.set_trainable(self._as_built)
        # A run that release 0.1.0 began keeps its two faults, or it would be another run.
        self._zeros_for_unused, self._has_warned = False, False
        self._never_updated: list[str] = []

    def state_dict(self) -> dict[str, Any]:
        now = self._model.trainable
        return {
            "changed": {name: now[name] for name in now if now[name] != self._as_built[name]},
            "zeros_for_unused": self._zeros_for_unused,
            "never_updated": self._never_updated,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._model.set_trainable(self._as_built | state["changed"])
        self._zeros_for_unused = state["zeros_for_unused"]
        self._hold(state["never_updated"])

    def withhold(self, unused: Sequence[str]) -> Sequence[str]:
        """Leave no gradient where plain torch has none. Return the names that have lost theirs."""
        if self._zeros_for_unused:
            if unused and not self._has_warned:
                self._has_warned = True
                self._warn(f"{unused[0]} is unused, but decay and momentum still move it")
            unused = []
        self._model.drop_gradients([*unused, *self._never_updated])
        return unused

    def load_around(self, load: Callable[[], T], state: Mapping[str, Any] | None, step: int) -> T:
        """Call `load` for an `ExactRun`'s tensors. With no `state`, release 0.1.0 saved them."""
        if state is not None:
            self.load_state_dict(state)
            return load()
        model, before = self._model, {}
        # There, an optimizer built after a first pass held gathered copies, and moved nothing.
        if step and model.passes and model.passes.ran_outside_a_step:
            trains = model.trainable
            before = {n: s.local.clone() for n, s in model.parameters.items() if trains[n]}
        loaded = load()
        moved = {n for n, old in before.items() if not torch.equal(old, model.parameters[n].local)}
        self._zeros_for_unused = step > 0
        self._hold(sorted(set(before).difference(*model.world.gather(moved))))
        return loaded

    def _hold(self, names: list[str]) -> None:
        self._never_updated = names
        if names:
            self._warn(f"{len(names)} parameter(s), such as {names[0]}, are never updated")

    def _warn(self, fault: str) -> None:
        if self._model.world.rank == 0:
            log.warning(
                "%s, so that this run goes on as release 0.1.0 began it. "
                "A new run trains as plain torch does.",
                fault,
            )
