"""The callbacks that a config names, as parts of a checkpoint."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.imports import instantiate
from olmo_resume.config.secrets import reconciled
from olmo_resume.distributed.packing import SPECS, Packed, Room
from olmo_resume.distributed.shards import equal_share
from olmo_resume.distributed.world import World
from olmo_resume.engine.engine import Engine
from olmo_resume.engine.stateful import Stateful
from olmo_resume.engine.user_part import UserPart
from olmo_resume.resume.saved import TRAINING_CALLBACKS
from olmo_resume.trainer.callbacks import by_parameter
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.callbacks.matching import Identity, match, part_names

log = logging.getLogger(__name__)

ROSTER = "callbacks"  # The part that says whose state each callback's part is.

Entry = dict[str, Any]  # A callback's `name` and `args`, as a checkpoint stores them.


class CallbackState(UserPart):
    """A checkpoint that predates the callback resets it."""

    optional = True

    def __init__(self, callback: Callback, name: str) -> None:
        super().__init__(callback, name)
        self.callback = callback
        self.inherited: Mapping[str, str] = {}  # Set while a model that adds parameters loads.
        self._initial: Packed | None = None

    def defines(self, hook: str) -> bool:
        return getattr(type(self.callback), hook) is not getattr(Callback, hook)

    @property
    def changes_training(self) -> bool:
        stated = self.callback.changes_training
        inferred = self.defines("edit_batch") or self.defines("before_update")
        return inferred if stated is None else stated

    @property
    def may_change_training(self) -> bool:
        """It is given the model, and nothing says whether it only watches."""
        is_unknown = self.callback.changes_training is None and not self.changes_training
        return is_unknown and self.defines("on_model")

    @property
    def initial_keys(self) -> frozenset[str]:
        return frozenset(self._initial or ()) - {SPECS}

    def show_model(self, engine: Engine[Any]) -> None:
        """A stage may build the model anew. The callback's state is then kept as it is."""
        self.attach(engine.world, engine.mesh, engine.promise)
        self._parameters = set(engine.model.parameters)
        if self._initial is None:
            self.callback.on_model(engine.model.module)
            self._initial = self.copy_to_host()
        elif self.defines("on_model"):
            held = self.copy_to_host()
            self.callback.on_model(engine.model.module)
            self.load_copy(held)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.inherited:
            self.reset()
            state = by_parameter.renamed(state, self.inherited)
            state = by_parameter.completed(state, self.callback.state_dict(), self._parameters)
        super().load_state_dict(state)

    def reset(self) -> None:
        assert self._initial is not None
        self.load_copy(self._initial)


@dataclass
class LeftOut:
    """The state of a callback that the config no longer names. It waits on the host, and goes
    from checkpoint to checkpoint."""

    entry: Entry
    version: int
    world: World
    inherited: Mapping[str, str]
    _packed: Packed = field(default_factory=Packed)

    def make_room(self, outline: Mapping[str, Any]) -> Room:
        rank, ranks = self.world.rank, self.world.size
        tensors = {
            name: equal_share(tuple(spec["shape"]), getattr(torch, spec["dtype"]), rank, ranks)
            for name, spec in outline.get(SPECS, {}).items()
        }
        self._packed = Packed(by_parameter.renamed(outline, self.inherited)).carrying(tensors)
        return Room(tensors, dict)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The room holds it all."""

    def state_dict(self) -> Packed:
        return self._packed


class SavedCallbacks:
    """The config's callbacks, and the state of those that it has left out."""

    optional = True

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._entries: list[Entry] = [
            {"name": each["name"], "args": each["args"]}
            for each in config_to_dict(config)["callbacks"]
        ]
        names = part_names([_identity(entry) for entry in self._entries], {}, held=())
        self._each = [
            CallbackState(instantiate(entry, Callback, f"callbacks.{number}"), names[number])
            for number, entry in enumerate(config.callbacks)
        ]
        self._left_out: dict[str, LeftOut] = {}
        self._unchanged: list[CallbackState] = []  # Those that must take their state back whole.
        self._in_doubt: set[str] = set()  # Those that may change training, and are not as saved.

    def __iter__(self) -> Iterator[CallbackState]:
        return iter(self._each)

    @property
    def parts(self) -> dict[str, Stateful]:
        states: dict[str, Stateful] = {each.name: each for each in self} | self._left_out  # type: ignore[operator]
        return {ROSTER: self, **states} if states else {}

    def describe(self) -> dict[str, Any]:
        """For a checkpoint's environment."""
        entries = zip(self._entries, self, strict=True)
        found = [entry for entry, part in entries if part.changes_training]
        return {TRAINING_CALLBACKS: found} if found else {}

    def _present(self) -> dict[str, Entry]:
        return {
            part.name: entry | {"may_change_training": part.may_change_training}
            for part, entry in zip(self, self._entries, strict=True)
        }

    def state_dict(self) -> dict[str, Entry]:
        return self._present() | {name: each.entry for name, each in self._left_out.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`follow` has read it, since it decides which other parts there are."""

    def reset(self) -> None:
        self._left_out, self._unchanged = {}, []
        names = part_names([_identity(entry) for entry in self._entries], {}, held=())
        for part, name in zip(self, names, strict=True):
            part.name = name
            part.reset()

    def follow(self, saved: Description, world: World, inherited: Mapping[str, str]) -> list[str]:
        """Before a load, give each callback the name of its saved part. Return what to say of it.

        `inherited` has each old parameter's saved name, if the model adds to the saved one.
        """
        roster = {n: entry for n, entry in saved.parts.get(ROSTER, {}).items() if n in saved.parts}
        roster = {name: _as_stored_now(entry, self._entries) for name, entry in roster.items()}
        then = {
            n: _identity(entry, frozenset(saved.parts[n]) - {SPECS}) for n, entry in roster.items()
        }
        now = [
            _identity(entry, part.initial_keys, configured.state_from)
            for entry, part, configured in zip(
                self._entries, self, self._config.callbacks, strict=True
            )
        ]
        matched = match(now, then)
        versions = saved.parts.get("versions", {})
        step, notes = saved.progress.step if saved.progress else 0, []

        self._left_out, self._unchanged = {}, []
        keeps = self._config.checkpoint.left_out_callbacks == "keep"
        for name in (n for n in then if n not in matched.values() and then[n].keys):
            fate = "is dropped, as checkpoint.left_out_callbacks asks."
            if keeps:
                entry = {"left_out_after": step} | roster[name]
                self._left_out[name] = LeftOut(entry, versions.get(name, 1), world, inherited)
                fate = (
                    "stays in later checkpoints, for its return. To drop it, pass "
                    "--checkpoint.left_out_callbacks=drop."
                )
            notes.append(f"The config has no {_in_words(then[name])}. Its state {fate}")

        names = part_names(now, matched, held=list(then))
        for number, (part, name) in enumerate(zip(self, names, strict=True)):
            part.name, part.inherited = name, inherited
            if name not in then:
                if now[number].keys:
                    log.info("%s has no saved state, and starts afresh.", _in_words(now[number]))
            elif then[name].keys:
                notes += _notes_on_match(now[number], then[name], roster[name], step)
                # State may repeat the `args`, and a migration may give it in other types.
                if now[number].args == then[name].args and part.version == versions.get(name, 1):
                    self._unchanged.append(part)
        self._note_doubts(roster)
        return notes

    def _note_doubts(self, roster: Mapping[str, Entry]) -> None:
        ran = {name: entry for name, entry in roster.items() if "left_out_after" not in entry}
        runs = self._present()
        for these, others in ((ran, runs), (runs, ran)):
            self._in_doubt |= {
                entry["name"]
                for name, entry in these.items()
                if entry.get("may_change_training")
                and (name not in others or (others[name]["args"] or {}) != (entry["args"] or {}))
            }

    def doubts(self) -> list[str]:
        """Why this job cannot be called an exact continuation. No number of steps would show it."""
        return [
            f"the callback {name} has come, gone or got other args, and is given the model, but "
            "does not set changes_training"
            for name in sorted(self._in_doubt)
        ]

    def check_loaded(self) -> None:
        """Collective, after a load."""
        while self._unchanged:
            self._unchanged.pop(0).check_loaded()


def _as_stored_now(saved: Entry, configured: Sequence[Entry]) -> Entry:
    """Arguments that differ only in how a secret is stored are the same."""
    same = (e["args"] for e in configured if reconciled(saved["args"], e["args"]) == e["args"])
    is_configured = any(each["args"] == saved["args"] for each in configured)
    return saved if is_configured else saved | {"args": next(same, saved["args"])}


def _identity(
    entry: Entry, keys: frozenset[str] = frozenset(), state_from: str | None = None
) -> Identity:
    return Identity(entry["name"], entry["args"] or {}, keys, state_from)


def _in_words(callback: Identity) -> str:
    return f"{callback.name}({', '.join(f'{k}={v!r}' for k, v in callback.args.items())})"


def _notes_on_match(now: Identity, then: Identity, entry: Entry, step: int) -> Iterator[str]:
    if (now.name, now.args) != (then.name, then.args):
        yield f"{_in_words(now)} goes on with the state that {_in_words(then)} saved."
    if (last := entry.get("left_out_after", step)) < step:
        yield f"{_in_words(now)} is back with its state of step {last}, and has missed the rest."
