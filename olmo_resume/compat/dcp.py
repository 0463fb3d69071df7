"""A folder of torch's distributed checkpoint format, read without torch's own reader."""

import functools
from typing import Any

import torch

from olmo_resume.compat.pickles import StandIn, unpickle
from olmo_resume.compat.pieces import PiecedTensor, TensorPiece, box_pieces
from olmo_resume.compat.stored import Span, Stored, damaged, inside, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.storage import remote
from olmo_resume.storage.threads import in_threads

Items = dict[tuple[str, tuple[int, ...]], Span]


class DcpFolder:
    """Opening it checks that every file is there, and has the size that the index expects."""

    def __init__(self, folder: str) -> None:
        self.index = remote.join(folder, ".metadata")
        with reading(self.index):
            metadata = unpickle(Span.of_file(self.index).read(), self.index)
            self._items = _locate_items(metadata["storage_data"], folder)
            self.entries: dict[str, StandIn] = metadata["state_dict_metadata"]

    def tensor(self, entry: str) -> PiecedTensor:
        with reading(self.index):
            about = self.entries[entry]
            properties = about["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            shape, pieces = about["size"], list[TensorPiece]()
            for chunk in about["chunks"]:
                corner, sizes = chunk["offsets"], chunk["sizes"]
                if all(sizes):
                    span = self._items[entry, corner]
                    data = functools.cache(functools.partial(_shard, span, entry, sizes))
                    pieces += box_pieces(shape, corner, sizes, span.location, data)
            return PiecedTensor(shape, getattr(torch, dtype.kind), pieces)

    def file_of(self, entry: str) -> str:
        return self._items[entry, ()].location

    def value(self, entry: str) -> Any:
        """A plain value, or the number in a tensor with no dimensions."""
        with reading(self.index):
            file = TorchFile(self._items[entry, ()])
            return file.number(file.content)


def _locate_items(storage: dict[StandIn, StandIn], folder: str) -> Items:
    """Where each shard lies, by its tensor and corner. Each is a small `torch.save` file."""
    names = sorted({place["relative_path"] for place in storage.values()})
    spans = in_threads(lambda name: Span.of_file(inside(folder, name)), names)
    files = dict(zip(names, spans, strict=True))
    ends = dict.fromkeys(names, 0)
    items = {}
    for item, place in storage.items():
        name = place["relative_path"]
        start = place["offset"]
        size = place["length"]
        items[item["fqn"], item.state.get("offset") or ()] = files[name].part(start, size)
        ends[name] = max(ends[name], start + size)
    for name, file in files.items():
        if file.size != ends[name]:
            fault = f"it has {file.size:,} bytes where .metadata expects {ends[name]:,}"
            raise damaged(file.location, f"{fault}, so it is of another rank or another save")
    return items


def _shard(span: Span, entry: str, sizes: tuple[int, ...]) -> Stored:
    file = TorchFile(span)
    stored = file.tensor(file.content)
    if stored.shape != sizes:
        raise damaged(span.location, f"its shard of {entry} is {stored.shape}, not {sizes}")
    return stored
