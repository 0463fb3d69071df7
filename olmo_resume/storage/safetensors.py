"""The header of a safetensors file. The library itself needs a local file, and checks no byte."""

import json
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

# The format's code and the bytes of one element, by torch's name.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
DTYPE_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]


class TensorRange(NamedTuple):
    """Where a tensor's bytes lie in the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


def read_header(read: Callable[[int, int], bytes], file_bytes: int) -> dict[str, TensorRange]:
    """`read` takes a start and a stop. Raises ValueError unless the tensors fill the file."""
    end = data_start = 8 + int.from_bytes(read(0, 8), "little")
    try:
        if data_start > min(file_bytes, _MAX_HEADER_BYTES):
            raise ValueError
        header = json.loads(read(8, data_start))
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (ValueError, TypeError, AttributeError, RecursionError, msgspec.ValidationError):
        raise ValueError("has no valid safetensors header") from None
    tensors = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if (dtype := DTYPE_NAMES.get(entry.dtype)) is None:
            raise ValueError(f"holds {name[:200]!a} in the unsupported dtype {entry.dtype[:20]!a}")
        start, stop = (data_start + offset for offset in entry.data_offsets)
        if start != end or stop - start != math.prod(entry.shape) * DTYPES[dtype][1]:
            raise ValueError(f"has a header that misplaces {name[:200]!a}")
        tensors[name], end = TensorRange(dtype, entry.shape, start, stop), stop
    if end != file_bytes:
        raise ValueError(f"is {'cut short' if end > file_bytes else 'longer than its header says'}")
    return tensors
