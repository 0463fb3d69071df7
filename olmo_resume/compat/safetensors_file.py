"""Safetensors files. The library itself neither reads URLs nor writes one tensor at a time."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path

import torch

from olmo_resume.compat.stored import Span, Stored, damaged
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.storage.safetensors import DTYPES, read_header


def read_safetensors(location: str) -> dict[str, Stored]:
    file = Span.of_file(location)
    try:
        header = read_header(lambda start, stop: file.read(start, stop - start), file.size)
    except ValueError as error:
        raise damaged(location, f"it {error}") from None
    return {
        name: Stored(file.part(start, stop - start), getattr(torch, dtype), shape)
        for name, (dtype, shape, start, stop) in header.items()
    }


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.size_bytes]
        code = DTYPES[tensor.dtype][0]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for tensor in tensors.values():
            file.writelines(tensor.chunks())
