"""Which of a checkpoint's tensors gain rows, under a config with a larger vocabulary. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from olmo_resume.config import ModelConfig
from olmo_resume.config.dump import plain
from olmo_resume.distributed.packing import SPECS
from olmo_resume.errors import ConfigError
from olmo_resume.model.spec import ModelShapes
from olmo_resume.optim.optimizer import MOMENTS
from olmo_resume.optim.per_parameter import PART_NAME
from olmo_resume.resume.saved import SavedRun

Shape = tuple[int, ...]


class Holds(Enum):
    WEIGHTS = "weights"
    MOMENTS = "a built-in optimizer's moments"
    CUSTOM_STATE = "a custom optimizer's state"
    CALLBACK_STATE = "a callback's state"


@dataclass(frozen=True, kw_only=True)
class Grown:
    holds: Holds
    old_rows: int
    shape: Shape  # The new one.


@dataclass(frozen=True, kw_only=True)
class Growth:
    tensors: Mapping[str, Grown]  # By their names in the checkpoint.
    old_tokens: int | None  # The rows from here on were padding, if the checkpoint says so.
    optimizer_fault: str | None  # Why the optimizer's state cannot grow.

    def applied_to(self, saved: SavedRun) -> SavedRun:
        shapes = {name: each.shape for name, each in self.tensors.items()}
        fault = saved.optimizer_fault or self.optimizer_fault
        return replace(saved, shapes={**saved.shapes, **shapes}, optimizer_fault=fault)

    def __str__(self) -> str:
        return ", ".join(
            f"{name.removeprefix('model/')} from {each.old_rows:,} to {each.shape[0]:,} rows"
            for name, each in self.tensors.items()
            if each.holds is Holds.WEIGHTS
        )


def growth_of(saved: SavedRun, shapes: ModelShapes, model: ModelConfig) -> Growth | None:
    """None if no table is longer than the checkpoint's. One that is shorter is refused."""
    tensors: dict[str, Grown] = {}
    faults = []
    for parameter, rows in _resized_tables(saved, shapes, model):
        table = saved.shapes[f"model/{parameter}"]
        if rows < table[0]:
            raise ConfigError(
                f"The vocabulary cannot shrink: {parameter} has {table[0]:,} rows in "
                f"{saved.location}, and {rows:,} here. Set {_setting_that_gives(rows, model)} to "
                f"{table[0]} or more."
            )
        for name, holds in _tensors_of(parameter, saved):
            shape = saved.shapes[name]
            if shape == table or (shape[:1] == table[:1] and table[0] not in shape[1:]):
                tensors[name] = Grown(holds=holds, old_rows=table[0], shape=(rows, *shape[1:]))
            elif holds is Holds.CUSTOM_STATE and any(n and n % table[0] == 0 for n in shape):
                faults.append(f"its {name}, of shape {shape}, cannot grow with the vocabulary")
    if not tensors:
        return None
    old_tokens = saved.config.get("model", {}).get("vocab_size")
    return Growth(tensors=tensors, old_tokens=old_tokens, optimizer_fault=next(iter(faults), None))


def _resized_tables(
    saved: SavedRun, shapes: ModelShapes, model: ModelConfig
) -> Iterator[tuple[str, int]]:
    """The saved name and the present rows of each parameter that has a row for each token, and
    differs from the saved one in their number alone."""
    theirs, names = saved.weights, shapes.saved_names(saved.weights, saved.config)
    sizes = zip(_sizes(saved.config.get("model", {})), _sizes(plain(model)), strict=True)
    heights = {now for then, now in sizes if now != then}
    for name, shape in shapes.parameters.items():
        old = theirs[names[name]] if name in names else ()
        if old and old != shape and old[1:] == shape[1:] and shape[0] in heights:
            yield names[name], shape[0]


def _sizes(model: Mapping[str, Any]) -> list[int | None]:
    """The settings from which a model may take the length of its tables."""
    arguments = (model.get("custom") or {}).get("args") or {}
    tokens = model.get("vocab_size")
    return [tokens, model.get("embedding_size") or tokens, arguments.get("vocab_size")]


def _tensors_of(parameter: str, saved: SavedRun) -> Iterator[tuple[str, Holds]]:
    """The weight, and all that the checkpoint keeps under its name."""
    custom = saved.optimizer_parts.get(PART_NAME, {}).get(parameter, {}).get(SPECS, {})
    moments = {f"{kind}/{parameter}" for kinds in MOMENTS.values() for kind in kinds}
    for name in saved.shapes:
        if name == f"model/{parameter}":
            yield name, Holds.WEIGHTS
        elif name in custom:
            yield name, Holds.CUSTOM_STATE
        elif name in moments:
            yield name, Holds.MOMENTS
        elif parameter in name.split("/")[1:]:
            yield name, Holds.CALLBACK_STATE


def _setting_that_gives(rows: int, model: ModelConfig) -> str:
    return "model.embedding_size" if rows == model.embedding_size else "model.vocab_size"
