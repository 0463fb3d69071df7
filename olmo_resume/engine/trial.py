"""Passes that leave no trace, and the one that tries a user's model before it is trained."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from olmo_resume.config.imports import last_frame
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.engine import fingerprints
from olmo_resume.engine.fingerprints import GENERATOR, VALUE
from olmo_resume.errors import ConfigError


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


@contextmanager
def refusing_ungathered(model: nn.Module) -> Iterator[None]:
    """Around a pass. A layer's parameters are whole only while that layer is being called."""

    def refusal(what: str) -> ConfigError:
        return ConfigError(
            f"model.custom: the model uses {what} outside the call of its layer, where a rank has "
            "only its own rows. Use it inside `layer(...)`, or give the model a sharding_units() "
            "method that leaves that layer out. It may return []."
        )

    reached: list[str] = []  # FSDP2 sets a shard's gradient itself, and not through autograd.
    with ExitStack() as hooks:
        for name, shard in model.named_parameters():
            if shard.requires_grad:
                hooks.enter_context(shard.register_hook(lambda _, n=name: reached.append(n)))
        try:
            yield
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            place = f"a parameter, at {last_frame(error)},"
            raise refusal(reached[0] if reached else place) from None
    if reached:
        raise refusal(reached[0])


def inexact_parts(model: ShardedModel, run_a_pass: Callable[[], None]) -> list[str]:
    """What the pass changes that would make the bits depend on which rank runs what."""

    def take() -> fingerprints.Fingerprints:
        return fingerprints.of_model(model.module) | fingerprints.of_shared_generators()

    before = take()
    with refusing_ungathered(model.module):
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
