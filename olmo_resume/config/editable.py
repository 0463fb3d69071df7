"""A private copy of a config, for users' code, which may assign to it. Ours never does."""

import copy
import dataclasses
import functools
from typing import Any


def editable_copy(value: Any) -> Any:
    """A deep copy, in which each section is of a subclass that is not frozen."""
    if dataclasses.is_dataclass(value):
        return _make(type(value), {name: editable_copy(each) for name, each in vars(value).items()})
    if isinstance(value, list):
        return [editable_copy(each) for each in value]
    if isinstance(value, dict):
        return {key: editable_copy(each) for key, each in value.items()}
    return copy.deepcopy(value)


def _make(section: type, values: dict[str, Any]) -> Any:
    return _unfrozen(section)(**values)


@functools.cache
def _unfrozen(section: type) -> type:
    methods = {
        "__setattr__": object.__setattr__,
        "__eq__": lambda self, other: isinstance(other, section) and vars(self) == vars(other),
        "__reduce__": lambda self: (_make, (section, vars(self))),
    }
    return type(section.__name__, (section,), methods)
