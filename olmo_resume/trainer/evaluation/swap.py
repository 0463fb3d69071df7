"""Puts other weights into the model for a while. No save can fall inside that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.errors import UserError


@contextmanager
def swapped_in(parameters: Mapping[str, Shard], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """`weights` are sharded as the parameters are, or whole on every rank."""
    pairs = []
    for name, tensor in weights.items():
        own = parameters.get(name)
        other = shard_of(tensor).local
        if own is None or own.shape != tuple(tensor.shape):
            raise UserError(
                f"A callback's weights_to_evaluate has {name} of shape {list(tensor.shape)}, and "
                "the model has no such parameter. Use the names of named_parameters()."
            )
        if other.shape != own.local.shape:
            other = other[own.first_row : own.first_row + len(own.local)]
        pairs.append((own.local, other))
    held = [rows.to("cpu", copy=True) for rows, _ in pairs]  # The device needs no room for them.
    try:
        for rows, other in pairs:
            rows.copy_(other)
        yield
    finally:
        for (rows, _), saved in zip(pairs, held, strict=True):
            rows.copy_(saved)
