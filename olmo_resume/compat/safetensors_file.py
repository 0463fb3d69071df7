"""Safetensors files. The library itself neither reads URLs nor writes one tensor at a time."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path

import torch

from olmo_resume.compat.stored import Span, Stored, damaged, reading
from olmo_resume.compat.torch_file import Pending

DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "BOOL": "bool",
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def read_safetensors(location: str) -> dict[str, Stored]:
    file = Span.of_file(location)
    with reading(location):
        (header_bytes,) = struct.unpack("<Q", file.read(0, 8))
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged(location, "it is not a safetensors file")
        header = json.loads(file.read(8, header_bytes))
        header.pop("__metadata__", None)
        tensors, end = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise damaged(location, f"{name} has the unsupported dtype {entry['dtype']}")
            start, stop = entry["data_offsets"]
            span = file.part(8 + header_bytes + start, stop - start)
            tensor = Stored(span, getattr(torch, DTYPES[entry["dtype"]]), tuple(entry["shape"]))
            if start != end or span.size != tensor.numel * tensor.dtype.itemsize:
                raise damaged(location, f"its header misplaces {name}")
            tensors[name], end = tensor, stop
        if 8 + header_bytes + end != file.size:
            raise damaged(location, "it is longer than its header says")
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Pending]) -> None:
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.size_bytes]
        header[name] = {
            "dtype": codes[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for tensor in tensors.values():
            file.writelines(tensor.chunks())
