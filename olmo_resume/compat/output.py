"""A checkpoint's tensors, for the writers to read one at a time."""

from collections.abc import Iterator

import torch

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.torch_file import LazyTensor


def weight_names(source: Source) -> list[str]:
    return [name.removeprefix("model/") for name in source.specs if name.startswith("model/")]


def lazy_tensor(
    source: Source, name: str, dtype: str | None = None, rows: range | None = None
) -> LazyTensor:
    """Some rows of a tensor, by default all, to be read when they are written."""
    spec = source.specs[name]
    span, kind = rows or range(spec.shape[0] if spec.shape else 1), dtype or spec.dtype

    def chunks() -> Iterator[memoryview]:
        tensor = source.read_rows(name, span.start, span.stop).to(getattr(torch, kind))
        yield tensor.reshape(-1).view(torch.uint8).numpy().data

    return LazyTensor(kind, spec.shape and (len(span), *spec.shape[1:]), chunks)
