"""A checkpoint's tensors, for the writers to read one at a time."""

from collections.abc import Iterator

import torch

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.errors import UserError


def weight_names(source: Source) -> list[str]:
    return [name.removeprefix("model/") for name in source.specs if name.startswith("model/")]


def lazy_tensor(
    source: Source, name: str, dtype: str | None = None, rows: range | None = None
) -> LazyTensor:
    """Some rows of a tensor, by default all, to be read when they are written."""
    spec = source.specs[name]
    span = rows or range(spec.shape[0] if spec.shape else 1)
    kind = dtype if dtype and "float" in spec.dtype else spec.dtype  # A count is no weight.

    def chunks() -> Iterator[memoryview]:
        saved = source.read_rows(name, span.start, span.stop)
        tensor = saved.to(getattr(torch, kind))
        if kind != spec.dtype and tensor.isinf().sum() > saved.isinf().sum():
            raise UserError(
                f"{name.removeprefix('model/')} holds values too large for {kind}, which would "
                "become infinite. Export with --dtype float32."
            )
        yield tensor.reshape(-1).view(torch.uint8).numpy().data

    return LazyTensor(kind, spec.shape and (len(span), *spec.shape[1:]), chunks)
