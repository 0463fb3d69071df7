"""Passes that leave no trace, and the one that tries a user's model before it is trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.engine import fingerprints
from olmo_resume.engine.fingerprints import GENERATOR, VALUE


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Whatever a pass does to the buffers that are saved, they end as they began."""
    kept = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, values in kept:
                module._buffers[name] = buffer.copy_(values)


def inexact_parts(model: ShardedModel, run_a_pass: Callable[[], None]) -> list[str]:
    """What the pass changes that would make the bits depend on which rank runs what."""

    def take() -> fingerprints.Fingerprints:
        return fingerprints.of_model(model.module) | fingerprints.of_shared_generators()

    before = take()
    run_a_pass()
    after, saved = take(), {f"model.{name}" for name in model.buffers}
    return [
        *(f"draws from {place}" for place in fingerprints.differing(before, after, GENERATOR)),
        *(
            f"changes the buffer {p}"
            for p in fingerprints.differing(before, after, VALUE)
            if p in saved
        ),
    ]
