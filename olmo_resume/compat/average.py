"""The folder that `olmo-resume average` writes: weights alone, of any model, with checksums."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from olmo_resume.checkpoint.source import Description
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor
from olmo_resume.compat.safetensors_file import read_safetensors, write_safetensors
from olmo_resume.compat.stored import Span, damaged, reading
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.storage import remote

FORMAT, INDEX, _WEIGHTS, _VERSION = "average", "average.json", "model.safetensors", 1
_CARRIED = ("config", "data", "environment")  # What `export` and `eval` need.


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())


def write_average(
    folder: Path, weights: Mapping[str, LazyTensor], description: Description, of: Sequence[str]
) -> None:
    checksums = dict.fromkeys(weights, 0)

    def summed(name: str) -> Iterator[memoryview]:
        for chunk in weights[name].chunks():
            checksums[name] = zlib.crc32(chunk, checksums[name])
            yield chunk

    tensors = {name: replace(each, chunks=partial(summed, name)) for name, each in weights.items()}
    write_safetensors(folder / _WEIGHTS, tensors)
    content = {
        "of": list(of),
        "checksums": checksums,
        **{key: getattr(description, key) for key in _CARRIED},
    }
    document = {"version": _VERSION, "crc32": _checksum(content), "content": content}
    (folder / INDEX).write_text(json.dumps(document, indent=1))


def open_average(location: str) -> ForeignSource:
    index = remote.join(location, INDEX)
    file = remote.join(location, _WEIGHTS)
    with reading(index):
        document = json.loads(Span.of_file(index).read())
        if document["version"] != _VERSION:
            raise damaged(index, "it was written by another version of olmo-resume")
        if document["crc32"] != _checksum(content := document["content"]):
            raise damaged(index, "it does not match its checksum")
    stored, tensors = read_safetensors(file), {}
    if stored.keys() != content["checksums"].keys():
        raise damaged(file, f"it does not hold the tensors that {INDEX} lists")
    for name, tensor in stored.items():
        tensor.span.crc32 = content["checksums"][name]
        tensors[f"model/{name}"] = PiecedTensor.whole(tensor)
    carried = {key: content[key] for key in _CARRIED}
    return ForeignSource(location, FORMAT, Description(None, **carried), tensors, ())
