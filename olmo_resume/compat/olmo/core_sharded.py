"""The `olmo_core` format of ai2-olmo-core 0.1: a safetensors file a rank, and a JSON index."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from olmo_resume.compat.olmo.state import MOMENTS, SCALARS, Contents, described_by_config
from olmo_resume.compat.pickles import unpickle
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor, TensorPiece, box_pieces
from olmo_resume.compat.safetensors_file import read_safetensors
from olmo_resume.compat.stored import Span, Stored, damaged, inside, once_per_file, reading
from olmo_resume.storage import remote
from olmo_resume.storage.safetensors import DTYPE_NAMES
from olmo_resume.storage.threads import in_threads


def open_olmo_core(location: str) -> ForeignSource:
    found = Contents(location)
    found.read_rank_counters()
    for name, tensor in _read_folder(found.path("model")).items():
        found.add("model", name, tensor)
    index = found.path("optim", "metadata.json")
    first_shard = found.path("optim", "rank_0.safetensors")
    found.has_optimizer = remote.exists(index) or remote.exists(first_shard)
    if found.has_optimizer:
        scalars, groups = [], []
        for entry, tensor in _read_folder(found.path("optim")).items():
            name, _, key = entry.removeprefix("state.").rpartition(".__")
            if key in MOMENTS:
                found.add(key, name, tensor)
            elif key in SCALARS:
                tensor.check_pieces(entry, index, replicated=True)
                scalars.append((key, name, tensor))
            elif entry.startswith("state."):
                found.left_out.add(key)
            elif re.fullmatch(r"param_group\d+", entry):
                groups.append(tensor)
        pickles = (each.elements(0, each.shape[0]).numpy().tobytes() for each in groups)
        found.groups = (unpickle(content, index) for content in pickles)
        with reading(index):
            values = in_threads(lambda scalar: scalar[2].elements(0, 1).item(), scalars)
            for (key, name, tensor), value in zip(scalars, values, strict=True):
                found.add_scalar(key, name, value, tensor.overlapping(0, 1)[0].file)
    found.notes.append(
        "Its rank_N.safetensors files carry no checksum or step, so damaged bytes, or a file "
        "from another save of the same model, cannot be detected."
    )
    return described_by_config(found, "olmo_core")


def _read_folder(folder: str) -> dict[str, PiecedTensor]:
    index = remote.join(folder, "metadata.json")
    header = once_per_file(read_safetensors)  # A rank opens only the files that hold its rows.
    locate = functools.cache(functools.partial(inside, folder))

    def shard(file: str, name: str, numel: int) -> Stored:
        stored = header(file).get(name)
        if stored is None or stored.numel != numel:
            fault = f"it lacks the {numel:,} elements of {name} that metadata.json expects"
            raise damaged(file, f"{fault}, so it is of another rank or another save")
        return stored

    tensors = {}
    with reading(index):
        for name, entry in json.loads(Span.of_file(index).read())["tensors"].items():
            shape = tuple(entry["shape"])
            pieces = list[TensorPiece]()
            specs = entry.get("shard_spec_per_file") or {
                file: {"flattened_offsets": offsets}
                for file, offsets in entry["flattened_offsets_per_file"].items()
            }
            for file, spec in specs.items():
                opener = functools.partial(shard, locate(file), name)
                pieces += _pieces(shape, spec, locate(file), opener)
            tensors[name] = PiecedTensor(shape, getattr(torch, DTYPE_NAMES[entry["dtype"]]), pieces)
    files = {piece.file for tensor in tensors.values() for piece in tensor.pieces or ()}
    in_threads(Span.of_file, sorted(files))
    return tensors


def _pieces(
    shape: tuple[int, ...], spec: dict[str, Any], file: str, opener: Callable[[int], Stored]
) -> Iterator[TensorPiece]:
    ranges = spec.get("flattened_offsets")
    if ranges is None:
        sizes = spec["local_shape"]
        data = functools.partial(opener, torch.Size(sizes).numel())
        yield from box_pieces(shape, spec["global_offset"], sizes, file, data)
        return
    if ranges and isinstance(ranges[0], int):  # The oldest files have one bare pair.
        ranges = [ranges]
    data, offset = functools.partial(opener, sum(stop - start for start, stop in ranges)), 0
    for start, stop in ranges:
        if start != stop:
            yield TensorPiece(start, stop, file, data, offset)
        offset += stop - start
