"""Fingerprints of what users' objects hold, to find the state that no checkpoint has."""

import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

GENERATOR, VALUE = "generator", "value"
Fingerprints = dict[str, tuple[str, str]]  # By place: the kind of thing there, and its digest.

_DEEPEST = 4
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


def of_model(model: nn.Module) -> Fingerprints:
    found: Fingerprints = {}
    for name, module in model.named_modules(prefix="model"):
        own = {key: each for key, each in vars(module).items() if key not in _OF_EVERY_MODULE}
        found |= of_attributes(name, own | module._buffers)
    return found


def of_attributes(owner: str, attributes: Mapping[str, Any]) -> Fingerprints:
    return {
        place: (kind, xxhash.xxh3_64_hexdigest(content))
        for key, value in attributes.items()
        if not key.startswith("__")
        for place, kind, content in _contents(f"{owner}.{key}", value, _DEEPEST)
    }


def of_shared_generators() -> Fingerprints:
    """The trainer keys torch's stream by microbatch. These two belong to a rank."""
    states = {"Python's random module": random.getstate(), "numpy.random": np.random.get_state()}
    return {
        name: (GENERATOR, xxhash.xxh3_64_hexdigest(pickle.dumps(state)))
        for name, state in states.items()
    }


def differing(a: Fingerprints, b: Fingerprints, kind: str) -> list[str]:
    return [
        place for place, each in (a | b).items() if each[0] == kind and a.get(place) != b.get(place)
    ]


def _contents(place: str, value: Any, depth: int) -> Iterator[tuple[str, str, bytes]]:
    if isinstance(value, torch.Generator):
        yield place, GENERATOR, value.get_state().numpy().tobytes()
    elif type(value) in (random.Random, np.random.Generator, np.random.RandomState):
        yield place, GENERATOR, pickle.dumps(value)
    elif type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        if value.untyped_storage().nbytes():  # A view of gathered weights may have been freed.
            values = value.detach().cpu().contiguous().view(-1)
            yield place, VALUE, values.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield place, VALUE, value.tobytes()
    elif value is None or isinstance(value, int | float | str):
        yield place, VALUE, repr(value).encode()
    elif depth and isinstance(value, list | tuple | deque | dict):
        members = value.values() if isinstance(value, dict) else value
        inner = [each for member in list(members) for each in _contents(place, member, depth - 1)]
        kind = GENERATOR if any(each[1] == GENERATOR for each in inner) else VALUE
        yield place, kind, b",".join(each[2] for each in inner)
    elif depth and _is_a_users_object(value):
        for key, member in list(vars(value).items()):
            yield from _contents(f"{place}.{key}", member, depth - 1)


def _is_a_users_object(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    theirs = package not in ("torch", "olmo_resume", "logging", "builtins")
    return theirs and hasattr(value, "__dict__") and not isinstance(value, nn.Module | ModuleType)
