"""The `torch_legacy` format: one pickle a rank, with the trainer's state and ShardedTensors."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from olmo_resume.compat.olmo.names import bare, state_by_name
from olmo_resume.compat.olmo.state import MOMENTS, SCALARS, Contents, Counters, described_by_config
from olmo_resume.compat.pickles import StandIn
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor, TensorPiece, box_pieces
from olmo_resume.compat.stored import Span, Stored, damaged, once_per_file, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.storage.threads import in_threads


def _entries(file: TorchFile) -> Iterator[tuple[str, str, Any]]:
    for name, value in file.content["model"].items():
        yield "model", bare(name), value
    for name, state in state_by_name(file.content.get("optim", {})).items():
        for key, value in state.items():
            yield key, name, value


def _sharding(value: Any) -> tuple[list[StandIn], StandIn] | None:
    """A ShardedTensor's local shards, and its description of all ranks' shards."""
    wrapped = isinstance(value, StandIn) and value.kind == "_rebuild_from_type_v2"
    return value.args[3][:2] if wrapped and value.args[1].kind == "ShardedTensor" else None


def open_torch_legacy(location: str) -> ForeignSource:
    found = Contents(location)
    first = TorchFile.open(found.path("rank0.pt"))
    counters = found.counters = Counters.of(first.location, first.content)

    # Each file describes every rank's shards, so reading them all costs the square of the rank
    # count. Rank 0's serves as the index, and another is checked when its rows are wanted.
    @once_per_file
    def shards_in(path: str) -> dict[tuple[str, str, tuple[int, ...]], Stored]:
        file = first if path == first.location else TorchFile.open(path)
        Counters.of(path, file.content).must_equal(counters)
        with reading(path):
            return {
                (kind, name, tuple(shard["metadata"]["shard_offsets"])): file.tensor(
                    shard["tensor"]
                )
                for kind, name, value in _entries(file)
                if (sharding := _sharding(value))
                for shard in sharding[0]
            }

    def shard(path: str, kind: str, name: str, corner: tuple[int, ...], sizes: list[int]) -> Stored:
        stored = shards_in(path).get((kind, name, corner))
        if stored is None or list(stored.shape) != sizes:
            fault = f"it lacks the shard of {name} at {corner} that rank0.pt expects"
            raise damaged(path, f"{fault}, so it is of another rank or another save")
        return stored

    paths = set()
    with reading(first.location):
        found.has_optimizer = "optim" in first.content
        found.groups = first.content.get("optim", {}).get("param_groups", ())
        for kind, name, value in _entries(first):
            if kind in SCALARS:
                found.add_scalar(kind, name, first.number(value), first.location)
            elif kind not in ("model", *MOMENTS):
                found.left_out.add(kind)
            elif sharding := _sharding(value):
                shape, pieces = sharding[1]["size"], list[TensorPiece]()
                for about in sharding[1]["shards_metadata"]:
                    path = found.path(f"rank{about['placement']['_rank']:d}.pt")
                    corner, sizes = tuple(about["shard_offsets"]), about["shard_sizes"]
                    data = functools.partial(shard, path, kind, name, corner, sizes)
                    pieces += box_pieces(shape, corner, sizes, path, data)
                    paths.add(path)
                dtype = getattr(torch, sharding[1]["tensor_properties"].state[0].kind)
                found.add(kind, name, PiecedTensor(shape, dtype, pieces))
            else:
                found.add(kind, name, PiecedTensor.whole(first.tensor(value)))
    in_threads(Span.of_file, sorted(paths))
    found.notes.append(
        "Its files carry no run id, so one from the same step of another run cannot be detected."
    )
    return described_by_config(found, "torch_legacy")
