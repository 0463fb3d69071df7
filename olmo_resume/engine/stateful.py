"""The named, versioned parts of a checkpoint: all that it holds beside tensors and progress."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from olmo_resume.checkpoint.source import Source
from olmo_resume.errors import CheckpointError


class Stateful(Protocol):
    """State that is saved as plain JSON.

    A part whose state changes shape sets `version`, which is otherwise 1, and gives
    `migrate(state, version)` to bring an older state up to date. A checkpoint must hold every
    part, but for one that sets `optional`: where that is missing, its `reset()` is called.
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


def load_parts(parts: Mapping[str, Stateful], source: Source) -> None:
    saved = source.description.parts
    for name, part in parts.items():
        if name not in saved and getattr(part, "optional", False):
            part.reset()  # type: ignore[attr-defined]
            continue
        then, now = saved.get("versions", {}).get(name, 1), _version(part)
        migrate: Any = getattr(part, "migrate", None)
        if then > now or (then < now and migrate is None):
            raise CheckpointError(
                f"{source.location} holds version {then} of the {name} state, and this code has "
                f"version {now}. Run the code that saved it"
                + (", or give the class a migrate method." if then < now else ".")
            )
        try:
            part.load_state_dict(saved[name] if then == now else migrate(saved[name], then))
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{source.location} lacks part of its {name} state ({error}). "
                "Pass an earlier checkpoint as --load_path."
            ) from None


def _version(part: Stateful) -> int:
    return getattr(part, "version", 1)
