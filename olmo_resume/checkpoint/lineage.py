"""The turns that lead to a branch. Lineages share their beginnings, and are searched by halving."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class Lineage(Generic[T]):
    """The turns taken after `step`, and through `earlier` those taken after lower steps.

    A new one is empty. Two that grew from it have the same `key` if they hold the same turns.
    """

    def __init__(self) -> None:
        self.step: float = -math.inf
        self.turns: Mapping[Hashable, T] = {}  # Each with the record that made it.
        self.key = 0
        self.earlier = self._shortcut = self
        self._depth = 0
        self._keys: dict[Hashable, int] = {}

    def then(self, step: int, turns: Mapping[Hashable, T]) -> "Lineage[T]":
        """This lineage, with turns after a later step."""
        new = Lineage[T]()
        new.step = step
        new.turns = turns
        new.earlier = self
        new._depth, new._keys = self._depth + 1, self._keys
        new.key = self._keys.setdefault((self.key, step, frozenset(turns)), len(self._keys) + 1)
        # Two shortcuts of one length join into a longer one, which keeps any search logarithmic.
        near, far = self._shortcut, self._shortcut._shortcut
        joins = self._depth - near._depth == near._depth - far._depth
        new._shortcut = far if joins else self
        return new

    def before(self, step: float) -> "Lineage[T]":
        """Only the turns that this step was trained under."""
        later = self.from_step(step)
        return later.earlier if later else self

    def from_step(self, step: float) -> "Lineage[T] | None":
        """The first turns taken after this step or a later one."""
        return self._first(lambda each: each.step >= step)

    def leaving(self, other: "Lineage[T]") -> "Lineage[T] | None":
        """The first turns with which this lineage is no longer a beginning of the other."""
        return self._first(lambda each: other.before(each.step + 1).key != each.key)

    def _first(self, holds: Callable[["Lineage[T]"], bool]) -> "Lineage[T] | None":
        """`holds` must stay true from there to the end."""
        found, candidate = None, self
        while candidate._depth and holds(candidate):
            shortcut = candidate._shortcut
            found = shortcut if shortcut._depth and holds(shortcut) else candidate
            candidate = found.earlier
        return found
