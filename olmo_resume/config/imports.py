"""Imports the code that a config names. Only a config that the user gave may reach this."""

import importlib
import inspect
import os
import sys
from typing import Any, TypeVar

from olmo_resume.config.sections import CustomConfig
from olmo_resume.errors import ConfigError

T = TypeVar("T")


def import_name(dotted: str, setting: str, default_module: str = "") -> Any:
    owner, _, name = dotted.rpartition(".")
    if not (owner := owner or default_module):
        raise ConfigError(f"{setting} needs a module: write MODULE.{name}.")
    # `python -m` searches the working directory and `python scripts/train.py` does not.
    if os.getcwd() not in sys.path:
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
    try:
        return found(**(entry.args or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{setting}.args: cannot make {entry.name} ({error}). "
            f"It takes {inspect.signature(found)}."
        ) from None
