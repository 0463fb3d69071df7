"""Which of a checkpoint's callbacks each of the config's is, when the list has been edited."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from olmo_resume.config.printed import shell_override
from olmo_resume.errors import ConfigError

PREFIX = "callback "  # Of a callback's part in a checkpoint.
NOTHING = "nothing"  # As a `state_from`.


@dataclass(frozen=True)
class Identity:
    """All that is known of a callback, in the config or in a checkpoint."""

    name: str
    args: Mapping[str, Any]
    keys: frozenset[str] = frozenset()  # Of its state.
    state_from: str | None = None

    @property
    def class_name(self) -> str:
        return self.name.rpartition(".")[2]

    def is_same_class(self, other: "Identity") -> bool:
        """A class may move to another module, but one whose state is all unlike is a namesake."""
        unlike = self.keys and other.keys and self.keys.isdisjoint(other.keys)
        return self.name == other.name or (self.class_name == other.class_name and not unlike)


def match(configured: Sequence[Identity], saved: Mapping[str, Identity]) -> dict[int, str]:
    """The saved part of each entry that has one. The surest signs count first."""
    found: dict[int, str] = {}

    def open_pairs() -> list[tuple[int, str]]:
        return [
            (number, part)
            for number in range(len(configured))
            for part in saved
            if number not in found and part not in found.values()
        ]

    def pair_up(fits: Callable[[int, str], bool]) -> None:
        for number, part in open_pairs():
            if number not in found and part not in found.values() and fits(number, part):
                found[number] = part

    def is_unchanged(number: int, part: str) -> bool:
        now, then = configured[number], saved[part]
        return (now.name, now.args) == (then.name, then.args)

    def is_kin(number: int, part: str) -> bool:
        now = configured[number]
        return now.state_from != NOTHING and now.is_same_class(saved[part])

    def likeness(number: int, part: str) -> int:
        return _likeness(configured[number], saved[part], configured, list(saved.values()))

    def is_clearly_likest(number: int, part: str) -> bool:
        rivals = [(n, p) for n, p in open_pairs() if (n == number) != (p == part) and is_kin(n, p)]
        best_rival = max((likeness(*rival) for rival in rivals), default=0)
        return is_kin(number, part) and likeness(number, part) > best_rival

    pair_up(is_unchanged)
    pair_up(lambda number, part: configured[number].state_from == _as_typed(part))
    pair_up(lambda n, part: is_kin(n, part) and configured[n].args == saved[part].args)
    for _ in configured:  # Each match takes rivals away.
        pair_up(is_clearly_likest)
    pair_up(lambda number, part: is_kin(number, part) and not saved[part].keys)
    for number, part in open_pairs():
        now, then = configured[number], saved[part]
        may_be_renamed = then.keys and now.keys == then.keys and now.state_from != NOTHING
        if is_kin(number, part) or may_be_renamed:
            key = f"callbacks.{number}.state_from"
            keep = shell_override(key, _as_typed(part))
            afresh = shell_override(key, NOTHING)
            raise ConfigError(
                f"The checkpoint holds the state of {then.name} with args {dict(then.args)}, which "
                f"the config no longer has, and callbacks.{number}, {now.name}, may be that "
                f"callback or a new one. To give it that state, pass {keep}. "
                f"To start it afresh, pass {afresh}."
            )
    return found


def _likeness(
    now: Identity, then: Identity, configured: Sequence[Identity], saved: Sequence[Identity]
) -> int:
    """1 for the only one of its class. Among several, the shared `args` that tell them apart."""
    sides = [
        [each.args for each in side if each.is_same_class(now)] for side in (configured, saved)
    ]
    if all(len(side) == 1 for side in sides):
        return 1
    telling = {
        key
        for side in sides
        for args in side
        for key in args
        if any(other.get(key) != args[key] for other in side)
    }
    return sum(now.args.get(key) == then.args.get(key) for key in telling)


def _as_typed(part: str) -> str:
    """With no space, after which YAML would take a # for a comment."""
    return part.removeprefix(PREFIX).replace(" #", "#")


def part_names(
    configured: Sequence[Identity], matched: Mapping[int, str], held: Sequence[str]
) -> list[str]:
    """A callback keeps the name under which it was first saved, and its random streams with it.
    A new one gets the first of its class's that is not among `held`."""
    names = dict(matched)
    for number, each in enumerate(configured):
        name, count = PREFIX + each.name, 1
        while name in held or name in names.values():
            count += 1
            name = f"{PREFIX}{each.name} #{count}"
        names.setdefault(number, name)
    return [names[number] for number in range(len(configured))]
