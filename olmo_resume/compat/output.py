"""A checkpoint's tensors, for the writers to read one at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.errors import UserError

_BIASES = (".router.bias", ".e_score_correction_bias")  # Ours, and that of `transformers`.


def weight_names(source: Source) -> list[str]:
    return [name.removeprefix("model/") for name in source.specs if name.startswith("model/")]


def lazy_tensor(
    source: Source, name: str, dtype: str | None = None, rows: range | None = None
) -> LazyTensor:
    """Some rows of a tensor, by default all, to be read when they are written."""
    spec = source.specs[name]
    span = rows or range(spec.shape[0] if spec.shape else 1)
    kind = written_dtype(source, name, dtype)

    def chunks() -> Iterator[memoryview]:
        yield bytes_of(source.read_rows(name, span.start, span.stop), kind, name)

    return LazyTensor(kind, spec.shape and (len(span), *spec.shape[1:]), chunks)


def written_dtype(source: Source, name: str, wanted: str | None) -> str:
    """A count is no weight. Nor is a router's bias, whose small differences choose the experts."""
    saved = source.specs[name].dtype
    return wanted if wanted and "float" in saved and not name.endswith(_BIASES) else saved


def bytes_of(saved: Tensor, dtype: str, name: str) -> memoryview:
    tensor = saved.to(getattr(torch, dtype))
    if tensor.dtype != saved.dtype and tensor.isinf().sum() > saved.isinf().sum():
        raise UserError(
            f"{name.removeprefix('model/')} holds values too large for {dtype}, which would "
            "become infinite. Export with --dtype float32."
        )
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
