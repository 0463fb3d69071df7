"""Imports the code that a config names. Only a config that the user gave may reach this."""

import importlib
import inspect
import os
import sys
import traceback
from typing import Any, Protocol, TypeVar

from olmo_resume.config.consent import is_built_in
from olmo_resume.config.sections import CustomConfig
from olmo_resume.errors import ConfigError

T = TypeVar("T")


class Entry(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def args(self) -> dict[str, Any] | None: ...


def import_name(dotted: str, setting: str, default_module: str = "") -> Any:
    owner, _, name = dotted.rpartition(".")
    if not (owner := owner or default_module):
        raise ConfigError(f"{setting} needs a module: write MODULE.{name}.")
    # `python -m` searches the working directory and `python scripts/train.py` does not. That
    # may be a stranger's run folder, so a name that needs no consent leaves the path as it is.
    if not is_built_in(dotted) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(owner), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ConfigError(
            f"{setting}: cannot import {name} from {owner} ({error}). "
            "Check the name, and that the module is installed or on PYTHONPATH."
        ) from None


def instantiate(entry: CustomConfig, base: type[T], setting: str) -> T:
    """Make `name(**args)`, which must be a subclass of `base`."""
    found = import_name(entry.name, f"{setting}.name")
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise ConfigError(
            f"{setting}.name: {entry.name} is not a subclass of olmo_resume.{base.__name__}. "
            "Derive it from that."
        )
    return call(entry, setting)


def call(entry: Entry, setting: str, *given: Any, **named: Any) -> Any:
    """Return `name(*given, **named, **args)`. A TypeError or a ValueError is taken to refuse the
    arguments. Any other error keeps its traceback."""
    found = import_name(entry.name, f"{setting}.name")
    if not callable(found):
        raise ConfigError(
            f"{setting}.name: {entry.name} is a {type(found).__name__}. Name a class or a function."
        )
    try:
        return found(*given, **named, **(entry.args or {}))
    except (TypeError, ValueError) as error:
        inside = error.__traceback__ and error.__traceback__.tb_next
        where = f", at {last_frame(error)}" if inside else ""
        raise ConfigError(
            f"{setting}.args: cannot make {entry.name} ({error}{where}). "
            f"It takes {_parameters(found)}."
        ) from None


def _parameters(function: Any) -> inspect.Signature:
    """Without annotations, which can run to several lines."""
    found = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in found])


def last_frame(error: BaseException) -> str:
    """The last place in the user's own code that it passed, or else where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if {"torch", "olmo_resume"}.isdisjoint(f.filename.split(os.sep))]
    frame = (own or frames)[-1]
    return f"{frame.filename}:{frame.lineno}"
