"""Finds the saved place of each optimizer and parameter group that a program lists anew."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

from olmo_resume.errors import CheckpointError

T = TypeVar("T")

# The lists in which torch's schedulers keep a value for each group.
_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def places(now: Sequence[T], then: Sequence[T], *signs: Callable[[T, T], object]) -> list[int]:
    """The place in `then` of each of `now`, by the first sign that tells. The two are of one
    length. Under each sign, what has stayed in its place is preferred."""
    found: dict[int, int] = {}
    pairs = sorted(product(range(len(now)), repeat=2), key=lambda pair: pair[0] != pair[1])
    for sign in (*signs, lambda *_: True):
        for new, old in pairs:
            if new not in found and old not in found.values() and sign(now[new], then[old]):
                found[new] = old
    return [found[new] for new in range(len(now))]


def places_by_members(
    now: Sequence[Collection[str]], then: Sequence[Collection[str]], what: str
) -> list[int]:
    """Each is the names of its parameters. Refuse one that has moved to another `what`."""
    new = [set(each) for each in now]
    old = [set(each) for each in then]
    order = places(new, old, operator.eq, lambda a, b: a & b and (a < b or b < a), operator.and_)
    saved = set[str]().union(*old)
    for members, place in zip(new, order, strict=True):
        if moved := (members & saved) - old[place]:
            raise CheckpointError(
                f"The checkpoint has {min(moved)} in another {what}, beside other parameters, so "
                "it would not keep its settings. Put it back, or choose another save_folder."
            )
    return order


def in_order(saved: Any, fresh: Any, order: Sequence[int], where: str, *, belongs: bool) -> Any:
    """A part's saved outline, with its lists by group in the groups' new order.

    `fresh` is the outline of the part as this program has made it, and `belongs` says that it
    belongs to the optimizer whose groups have moved.
    """
    if isinstance(saved, Mapping) and isinstance(fresh, Mapping):
        result = {}
        for key, value in saved.items():
            place = f"{where}[{key!r}]"
            if belongs and key in _BY_GROUP and isinstance(value, list):
                result[key] = [value[old] for old in order]
            elif key == "_schedulers":  # Of one that chains others.
                pairs = zip(value, fresh[key], strict=True)
                result[key] = [in_order(*pair, order, place, belongs=belongs) for pair in pairs]
            else:
                result[key] = in_order(value, fresh.get(key), order, place, belongs=belongs)
        return result
    if not isinstance(saved, list) or len(saved) != len(order) or saved == fresh:
        return saved
    if (moved := [saved[old] for old in order]) in (saved, fresh):
        return moved
    raise CheckpointError(
        f"The parameter groups are in another order than in the checkpoint, and {where} may hold "
        "a value for each. List the groups in the order that they had."
    )
