"""Holds a step's microbatches to the same sharding units, called in the same order.

Each call of a unit is a collective, so a rank that strayed would hang the job or mix up the sums.
The order may change from one step to the next. Only then do the ranks have to compare notes.
"""

import itertools
import math
import time

from olmo_resume.distributed.world import World
from olmo_resume.errors import UserError

END = "<end>"
_SECONDS_FOR_ALL_TO_STRAY = 20.0
_numbers = itertools.count()


class CallOrder:
    def __init__(self, world: World) -> None:
        self.ranks, self._store = world.size, world.store
        self._model, self._rounds = next(_numbers), 0
        self._order: list[str] = []
        self._place = 0
        self._may_change = True
        self._is_known = False

    def begin_round(self, *, first_of_step: bool) -> None:
        self._rounds += 1
        self._place, self._may_change, self._is_known = 0, first_of_step, bool(self._order)

    def note(self, name: str) -> None:
        """Call it before the unit's collective, and with `END` after the model's forward pass."""
        expected = self._order[self._place : self._place + 1]
        if expected != [name]:
            others = expected or [END]
            if self._may_change:
                others = self._calls_elsewhere(name, others)
            if others:
                units = " or ".join(sorted({name, *others} - {END}))
                raise UserError(
                    f"The sharding unit {units} is called by only some microbatches of a step, or "
                    "in another order. Leave it out of the units (ExactRun.shard's `units`, or "
                    "the model's `sharding_units()`): it is then gathered with the module around "
                    "it, and may be called as often or as seldom as it likes."
                )
            self._order[self._place :] = [name]
        self._place += 1

    def _calls_elsewhere(self, name: str, expected: list[str]) -> list[str]:
        """Through the store, since a rank that kept to the order is already in its collective."""
        if self.ranks == 1:
            return []
        key = f"calls/{self._model}/{self._rounds}/{self._place}"
        self._store.append(key, f"{name}\n")  # type: ignore[attr-defined]
        deadline = time.monotonic() + (_SECONDS_FOR_ALL_TO_STRAY if self._is_known else math.inf)
        while len(names := self._store.get(key).decode().splitlines()) < self.ranks:
            if time.monotonic() > deadline:
                return expected
            time.sleep(0.005)
        return sorted(set(names) - {name})
