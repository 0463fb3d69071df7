"""How a setting is declared: its class, the values it may take, and whether it still acts."""

import copy
import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

KINDS = ("operational", "training", "structural", "data", "one_shot")
Conflict = tuple[list[str], str]  # The keys involved, and what to say.

# The limits of numbers, far beyond any run's. docs/config.md lists them.
MAX_SECONDS = 1_000_000_000  # Timeouts are held as nanoseconds in 64 bits.
MAX_FACTOR = 1_000_000_000  # A rate, a decay or a scale. The product of four fits in fp32.
MAX_FLOAT32 = 3e38  # A threshold, which may be set high so that it never acts.
MAX_WIDTH = 1 << 17  # Of the model, or of its heads.
MAX_LENGTH = 1 << 24  # Of what a rank holds item by item: a batch, a sequence, a vocabulary.
MAX_BATCHES = 10**12  # So that a place in the data, counted in instances, fits in 64 bits.
MAX_STAGES = 500  # Every start checks each of them.


@dataclass(frozen=True)
class Rules:
    kind: str  # What happens when the value differs from the checkpoint's; see changes.py.
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None
    limit: float | None = None  # Of its size, either way. Unlike `most`, it is only practical.
    above: float | None = None
    below: float | None = None
    path: bool = False  # A leading ~ is the home folder.
    obsolete: str | None = None  # Why the value has no effect here.
    refused: Mapping[str, str] = field(default_factory=dict)  # A choice, and why it is refused.
    key: str | None = None  # The name in YAML, where Python cannot use it.


def _declare(kind: str, default: Any = dataclasses.MISSING, *choices: str, **rules: Any) -> Any:
    """Declare a field. A dataclass as the default stands for that section's own defaults."""
    metadata = {"rules": Rules(kind, choices, **rules)}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    if isinstance(default, list):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


operational = functools.partial(_declare, "operational")
training = functools.partial(_declare, "training")
structural = functools.partial(_declare, "structural")
data_order = functools.partial(_declare, "data")
one_shot = functools.partial(_declare, "one_shot")


def obsolete(reason: str, default: Any, *choices: str) -> Any:
    return _declare("operational", default, *choices, obsolete=reason)


@dataclass(frozen=True)
class Setting:
    """One field of a config class, as the loader and the docs see it."""

    attribute: str
    type: Any
    rules: Rules
    declaration: dataclasses.Field

    @property
    def default(self) -> Any:
        factory = self.declaration.default_factory
        return self.declaration.default if factory is dataclasses.MISSING else factory()


@functools.cache
def settings_of(section: Any) -> dict[str, Setting]:
    """The settings of a config class, by their names in YAML."""
    found = {}
    for each in dataclasses.fields(section):
        if rules := each.metadata.get("rules"):
            found[rules.key or each.name] = Setting(each.name, each.type, rules, each)
    return found


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type itself."""
    return typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)


def section_of(annotation: Any) -> Any:
    """The config class that a value of this type is, if any."""
    return next((each for each in alternatives(annotation) if dataclasses.is_dataclass(each)), None)


def element_of(annotation: Any) -> Any:
    """The type of the items in a list, tuple or mapping of this type."""
    for each in alternatives(annotation):
        if typing.get_origin(each) is not None:
            return typing.get_args(each)[-1]
    return Any


def child_type(annotation: Any, key: object) -> Any:
    """The type found under this key or index; Any where the schema does not say."""
    if (section := section_of(annotation)) is None:
        return element_of(annotation)
    setting = settings_of(section).get(str(key))
    return setting.type if setting else Any


def all_settings(section: type, prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """Every setting under the class by dotted key, sections too. A list's items are `key[]`."""
    for name, setting in settings_of(section).items():
        yield prefix + name, setting
        if inner := section_of(setting.type):
            yield from all_settings(inner, f"{prefix}{name}.")
        elif inner := section_of(element_of(setting.type)):
            yield from all_settings(inner, f"{prefix}{name}[].")


def takes_text(annotation: Any) -> bool:
    return annotation in (str, str | None)
