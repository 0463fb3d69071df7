"""The named, versioned parts of a checkpoint: all that it holds beside weights and moments."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from olmo_resume.checkpoint.source import Source
from olmo_resume.config.imports import last_frame
from olmo_resume.distributed.packing import Packed, Room
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import CheckpointError


class Stateful(Protocol):
    """State that is saved as plain JSON.

    A part whose state changes shape sets `version`, which is otherwise 1, and gives
    `migrate(state, version)` to bring an older state up to date. A checkpoint must hold every
    part, but for one that sets `optional`: where that is missing, its `reset()` is called.

    A part with tensors returns a `Packed`, and gives `make_room(outline)`. What that room
    finishes as is the state that `migrate` and `load_state_dict` get.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class StatefulFields:
    """A part whose state is its fields. A missing field is an error, never a default."""

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for each in dataclasses.fields(self):
            setattr(self, each.name, state[each.name])

    def reset(self) -> None:
        self.load_state_dict(type(self)().state_dict())


def save_parts(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    saved = {name: part.state_dict() for name, part in parts.items()}
    versions = {name: _version(part) for name, part in parts.items() if _version(part) != 1}
    return saved | ({"versions": versions} if versions else {})


def tensors_in(saved: Mapping[str, Any]) -> dict[str, Shard]:
    """Those of the parts that `save_parts` has returned."""
    packed = (part for part in saved.values() if isinstance(part, Packed))
    return {name: shard for part in packed for name, shard in part.tensors.items()}


def load_parts(parts: Mapping[str, Stateful], source: Source) -> list[Room]:
    """Load the parts that are plain JSON. Fill and finish the rooms to load the others."""
    saved, rooms = source.description.parts, []
    for name, part in parts.items():
        if name not in saved and getattr(part, "optional", False):
            part.reset()  # type: ignore[attr-defined]
            continue
        then = saved.get("versions", {}).get(name, 1)
        now = _version(part)
        if then > now or (then < now and getattr(part, "migrate", None) is None):
            raise CheckpointError(
                f"{source.location} holds version {then} of the {name} state, and this code has "
                f"version {now}. Run the code that saved it"
                + (", or give the class a migrate method." if then < now else ".")
            )
        load = partial(_load, part, name, then, source.location)
        if name in saved and (make_room := getattr(part, "make_room", None)):
            room = make_room(saved[name])
            rooms.append(Room(room.tensors, partial(load, room.finish)))
        else:
            load(partial(saved.__getitem__, name))
    return rooms


def _load(part: Any, name: str, version: int, location: str, state: Callable[[], Any]) -> None:
    try:
        part.load_state_dict(
            state() if version == _version(part) else part.migrate(state(), version)
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{location} lacks part of its {name} state ({error}, at {last_frame(error)}). "
            "Pass an earlier checkpoint as --load_path."
        ) from None


def _version(part: Stateful) -> int:
    return getattr(part, "version", 1)
