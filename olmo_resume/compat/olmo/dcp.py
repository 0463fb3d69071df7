"""Torch's distributed checkpoints: OLMo's `torch_new`, and `olmo_core` from ai2-olmo-core 1."""

import functools

import torch

from olmo_resume.compat.olmo.state import MOMENTS, SCALARS, Contents, described_by_config
from olmo_resume.compat.pickles import StandIn, unpickle
from olmo_resume.compat.pieces import ForeignSource, Piece, PiecedTensor, box_pieces
from olmo_resume.compat.stored import Span, Stored, damaged, inside, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.storage import remote
from olmo_resume.storage.threads import in_threads


def open_torch_new(location: str) -> ForeignSource:
    return _open(location, remote.join(location, "model_and_optim"), "torch_new")


def open_olmo_core_dcp(location: str) -> ForeignSource:
    return _open(location, location, "olmo_core")


def _open(location: str, folder: str, format: str) -> ForeignSource:
    found = Contents(location)
    found.read_rank_counters()
    index = remote.join(folder, ".metadata")
    with reading(index):
        metadata = unpickle(Span.of_file(index).read(), index)
        items = _locate_items(metadata["storage_data"], folder)
        scalars = []
        for entry, about in metadata["state_dict_metadata"].items():
            found.has_optimizer |= entry.startswith("optim.")
            name, _, key = entry.removeprefix("optim.state.").rpartition(".")
            if entry.startswith("model."):
                found.add("model", entry.removeprefix("model."), _tensor(entry, about, items))
            elif entry.startswith("optim.state.") and key in MOMENTS:
                found.add(key, name, _tensor(entry, about, items))
            elif entry.startswith("optim.state.") and key in SCALARS:
                scalars.append((key, name, items[entry, ()]))
        files = in_threads(lambda scalar: TorchFile(scalar[2]), scalars)
        for (key, name, _), file in zip(scalars, files, strict=True):
            found.add_scalar(key, name, file.number(file.content), file.location)
    found.notes.append(
        "Its .distcp files carry no step of their own, so one from another save of the same "
        "model cannot always be detected."
    )
    return described_by_config(found, format)


Items = dict[tuple[str, tuple[int, ...]], Span]


def _locate_items(storage: dict[StandIn, StandIn], folder: str) -> Items:
    """Where each shard lies, by its tensor and corner. Each is a small `torch.save` file."""
    names = sorted({place["relative_path"] for place in storage.values()})
    spans = in_threads(lambda name: Span.of_file(inside(folder, name)), names)
    files, ends = dict(zip(names, spans, strict=True)), dict.fromkeys(names, 0)
    items = {}
    for item, place in storage.items():
        name, start, size = place["relative_path"], place["offset"], place["length"]
        items[item["fqn"], item.state.get("offset") or ()] = files[name].part(start, size)
        ends[name] = max(ends[name], start + size)
    for name, file in files.items():
        if file.size != ends[name]:
            fault = f"it has {file.size:,} bytes where .metadata expects {ends[name]:,}"
            raise damaged(file.location, f"{fault}, so it is of another rank or another save")
    return items


def _tensor(entry: str, about: StandIn, items: Items) -> PiecedTensor:
    properties = about["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape, pieces = about["size"], list[Piece]()
    for chunk in about["chunks"]:
        if all(chunk["sizes"]):
            span = items[entry, chunk["offsets"]]
            data = functools.cache(functools.partial(_shard, span, entry, chunk["sizes"]))
            pieces += box_pieces(shape, chunk["offsets"], chunk["sizes"], span.location, data)
    return PiecedTensor(shape, getattr(torch, dtype.kind), pieces)


def _shard(span: Span, entry: str, sizes: tuple[int, ...]) -> Stored:
    file = TorchFile(span)
    stored = file.tensor(file.content)
    if stored.shape != sizes:
        raise damaged(span.location, f"its shard of {entry} is {stored.shape}, not {sizes}")
    return stored
