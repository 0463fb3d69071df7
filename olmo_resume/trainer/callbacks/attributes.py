"""Takes back what a callback's hooks on the model have noted of passes that were no step's."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONTAINERS = (dict, list, set, deque, defaultdict, Counter, OrderedDict)  # Others may be frozen.
_DEEPEST = 3
_MOST_ELEMENTS = 1 << 16  # What is larger is no tally, but something like a copy of the weights.


@contextmanager
def keeping_attributes(owner: object) -> Iterator[None]:
    """They end as they began, in place, with the containers, tensors and generators among them."""
    with ExitStack() as undo:
        _keep(vars(owner), undo, _DEEPEST)
        yield


def _keep(value: Any, undo: ExitStack, depth: int) -> None:
    if type(value) in _CONTAINERS:
        undo.callback(_refill, value, held := value.copy())
        if depth and len(held) <= _MOST_ELEMENTS:
            for member in held.values() if isinstance(held, dict) else held:
                _keep(member, undo, depth - 1)
    elif type(value) is Tensor and value.numel() <= _MOST_ELEMENTS and _has_values(value):
        undo.callback(_put_back, value, value.detach().clone(), value._version)
    elif isinstance(value, np.ndarray) and value.size <= _MOST_ELEMENTS and value.flags.writeable:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())


def _has_values(tensor: Tensor) -> bool:
    """A view of gathered weights may have been freed."""
    is_plain = tensor.layout == torch.strided and not tensor.is_inference()
    return is_plain and tensor.untyped_storage().nbytes() > 0


def _refill(container: Any, held: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(held)


def _put_back(tensor: Tensor, held: Tensor, version: int) -> None:
    if tensor._version != version:
        tensor.detach().copy_(held)
