"""The stages that a run has passed, and the edits to its config that outrank them.

Of a stage and an edit to the same setting, the later one holds. So each stage records what the
config said as it began, and an edit is whatever the config says differently now. To take an
override away, or to return to the first value, is no edit: the stage's value holds again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from olmo_resume.config.dump import config_to_dict, plain
from olmo_resume.config.keys import (
    Keys,
    dotted,
    first_null,
    flattened,
    is_under,
    names_files,
    value_at,
    with_value,
    without_files,
)
from olmo_resume.config.reading.origins import Origins
from olmo_resume.config.reading.settings import with_changes
from olmo_resume.config.schema import TrainConfig
from olmo_resume.config.stages import Edits, fold, optional_section, path_of, remade_sections


@dataclass(frozen=True)
class Replaced:
    """What the config said of a setting that stages have set."""

    value: Any  # As the last of them began.
    first: Any  # As the first of them began.
    in_file: str | None = None  # If an override gave `value`, what the file said beneath it.


@dataclass(frozen=True)
class Passed:
    count: int = 0
    replaced: Mapping[Keys, Replaced] = field(default_factory=dict)

    @classmethod
    def from_part(cls, part: Mapping[str, Any]) -> "Passed":
        """Read a checkpoint's `stages` part, which is empty before the first stage."""
        first = part.get("first", {})
        in_file = part.get("in_file", {})
        replaced = {
            path_of(key): Replaced(value, first=first.get(key, value), in_file=in_file.get(key))
            for key, value in part.get("replaced", {}).items()
        }
        return cls(len(part.get("past", ())), replaced)

    def to_part(self, declared: TrainConfig) -> dict[str, Any]:
        records = {dotted(keys): each for keys, each in self.replaced.items()}
        part = {
            "past": config_to_dict(declared)["stages"][: self.count],
            "replaced": {key: each.value for key, each in records.items()},
        }
        rare = {
            "first": {key: each.first for key, each in records.items() if each.first != each.value},
            "in_file": {key: each.in_file for key, each in records.items() if each.in_file},
        }
        return part | {name: values for name, values in rare.items() if values}

    def up_to(self, count: int, declared: TrainConfig) -> "Passed":
        """Once this many stages have begun."""
        stored = config_to_dict(declared)
        replaced = dict(self.replaced)
        for keys, number in _last_setters(declared, count).items():
            if number > self.count:
                now = _record(keys, declared, stored)
                replaced[keys] = replace(now, first=replaced.get(keys, now).first)
        return Passed(count, replaced)

    def resumed_with(self, declared: TrainConfig) -> "Passed":
        """As a job with this config takes them over. What has been taken back is forgotten."""
        stored, replaced = config_to_dict(declared), {}
        for keys in _last_setters(declared, self.count):
            now = _record(keys, declared, stored)
            then = self.replaced.get(keys, now)
            written = declared.written.get(keys)
            is_first = _same(now.value, then.first, keys)
            is_the_files = written is not None and written.with_overrides == then.in_file
            is_taken_back = not _same(now.value, then.value, keys) and (is_first or is_the_files)
            replaced[keys] = now if is_taken_back else then
        return Passed(self.count, replaced)

    def settings_in_force(self, declared: TrainConfig) -> TrainConfig:
        return fold(declared, edits=self.edits(declared))[self.count].config

    def edits(self, declared: TrainConfig) -> Edits:
        """Each goes after the last stage that set its key, where it was made."""
        values = plain(declared)
        remade = remade_sections(declared.stages)
        changed = self._changed(declared)
        found: dict[int, dict[Keys, Any]] = {}
        for keys, number in _last_setters(declared, self.count).items():
            if keys not in changed or _is_filled_in(keys, declared):
                continue
            value = value_at(values, keys)
            own = found.setdefault(number, {})
            if value is None:
                own[first_null(values, keys)] = None
            elif keys in remade[number - 1]:  # Only what differs, of a section that is in force.
                then = with_value({}, keys, self.replaced[keys].value)
                own |= {
                    inner: item
                    for inner, item in flattened(value, keys)
                    if item != value_at(then, inner)
                    and not (names_files(inner) or _is_filled_in(inner, declared))
                }
            else:
                own[keys] = value
        return found

    def spelt_out(self, declared: TrainConfig, in_force: TrainConfig) -> TrainConfig:
        """The config as a file may state it whole, with no default that would pass for an edit."""
        old = plain(declared)
        staged = plain(in_force)
        new = old
        for keys in self._changed(declared):
            if _is_filled_in(keys, declared) and value_at(staged, keys[:-1]) is not None:
                new = with_value(new, keys, value_at(staged, keys))
        return with_changes(declared, old=old, new=new, origins=Origins("config"))

    def _changed(self, declared: TrainConfig) -> list[Keys]:
        stored = config_to_dict(declared) if self.replaced else {}
        return [
            keys
            for keys, then in self.replaced.items()
            if not _same(value_at(stored, keys), then.value, keys)
        ]


def _last_setters(declared: TrainConfig, count: int) -> dict[Keys, int]:
    """Each key that the first `count` stages set, and the last that does, counted from 1."""
    stages = declared.stages[:count]
    found: dict[Keys, int] = {}
    for number, (stage, remade) in enumerate(zip(stages, remade_sections(stages), strict=True), 1):
        found |= dict.fromkeys([*remade, *map(path_of, stage.set)], number)
    return found


def _record(keys: Keys, declared: TrainConfig, stored: Mapping[str, Any]) -> Replaced:
    value = value_at(stored, keys)
    written = declared.written.get(keys)
    if written and written.with_overrides != written.in_file:
        return Replaced(value, first=value, in_file=written.in_file)
    return Replaced(value, first=value)


def _same(one: Any, other: Any, keys: Keys) -> bool:
    return without_files(one, keys) == without_files(other, keys)


def _is_filled_in(keys: Keys, declared: TrainConfig) -> bool:
    """Whether it is a default that came with its section, when another key of that was stated."""
    section = optional_section(keys)
    if section is None:
        return False
    above = (each for parent, each in declared.written.items() if is_under(keys, parent))
    return any(keys in each.defaults for each in above)
