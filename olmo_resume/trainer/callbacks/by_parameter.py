"""Carries what a callback keeps by parameter name over to a model that adds parameters."""

import copy
from collections.abc import Collection, Mapping
from typing import Any


def renamed(state: Any, inherited: Mapping[str, str]) -> Any:
    """`inherited` gives the saved name of each old parameter. Where two have one origin, the
    first takes its entries, and the second counts as new."""
    new_names = {old: name for name, old in reversed(list(inherited.items()))}

    def walk(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        by_name = value.keys() <= new_names.keys()
        result = copy.copy(value)  # Of its own type.
        result.clear()
        for key, each in value.items():
            result[new_names[key] if by_name else key] = walk(each)
        return result

    return walk(state)


def completed(state: Any, initial: Any, parameters: Collection[str]) -> Any:
    """Each new parameter gets the entries that the callback's `initial` state has for it."""
    if not (isinstance(state, dict) and isinstance(initial, dict)):
        return state
    result = copy.copy(state)
    by_name = all(key in parameters for key in initial)
    for key, each in initial.items():
        if key in state:
            result[key] = completed(state[key], each, parameters)
        elif by_name:
            result[key] = each
    return result
