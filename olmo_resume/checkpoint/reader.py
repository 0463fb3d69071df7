"""Reads our own checkpoints, on any number of ranks."""

import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.checkpoint import blobs, layout, upgrade
from olmo_resume.checkpoint.catalog import Entry
from olmo_resume.checkpoint.manifest import (
    FORMAT,
    Manifest,
    SavedRows,
    read_manifest,
    row_layout,
    shard_name,
)
from olmo_resume.checkpoint.shardfile import Extent, ShardFile
from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import CheckpointError, DamagedCheckpointError, StorageError
from olmo_resume.storage.files import is_url, redact


class Read(NamedTuple):
    """Bytes of a saved piece, from `skip_bytes` on, that fill `target`."""

    name: str
    piece: SavedRows
    skip_bytes: int
    target: Tensor


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _copy(target: Tensor, at: int, part: memoryview) -> None:
    target[at : at + len(part)].copy_(torch.frombuffer(part, dtype=torch.uint8))


class NativeSource(Source):
    """A checkpoint whose every shard this rank can read."""

    format = FORMAT

    def __init__(self, folder: str, manifest: Manifest) -> None:
        self.location, self.manifest = redact(folder), manifest
        self.description, self.specs = manifest.description, manifest.specs
        self._folder = folder
        self._files: dict[int, ShardFile] = {}
        self._rank_states: dict[int, bytes] = {}
        upgrade.checkpoint(self)

    def _file(self, rank: int) -> ShardFile:
        if rank not in self._files:
            location = blobs.join(self._folder, shard_name(rank))
            self._files[rank] = ShardFile(location, self.manifest, rank)
        return self._files[rank]

    def _plan(self, targets: Mapping[str, Shard]) -> dict[int, list[Read]]:
        """What to read from the file of each rank that saved."""
        reads: dict[int, list[Read]] = defaultdict(list)
        for name, shard in targets.items():
            self._check_fits(name, shard)
            if not shard.local.numel():
                continue
            row_bytes = row_layout(self.specs[name])[1]
            start = shard.first_row
            stop = start + (len(shard.local) if shard.shape else 1)
            flat = shard.local.detach().view(-1).view(torch.uint8)
            for piece in self.manifest.pieces(name, start, stop):
                first = max(start, piece.first_row)
                last = min(stop, piece.first_row + piece.rows)
                target = flat[(first - start) * row_bytes : (last - start) * row_bytes]
                skip_bytes = (first - piece.first_row) * row_bytes
                reads[piece.rank].append(Read(name, piece, skip_bytes, target))
        return reads

    def _check_fits(self, name: str, shard: Shard) -> None:
        advice = "Use the model settings and precision that it was saved with."
        if name not in self.specs:
            raise CheckpointError(f"{self.location} has no tensor {name}. {advice}")
        spec, dtype = self.specs[name], dtype_name(shard.local)
        if (spec.shape, spec.dtype) != (tuple(shard.shape), dtype):
            raise CheckpointError(
                f"{self.location} holds {name} as {spec.dtype} {list(spec.shape)}, "
                f"but {dtype} {list(shard.shape)} is needed. {advice}"
            )
        if spec.shape and not 0 <= shard.first_row <= spec.shape[0] - len(shard.local):
            raise ValueError(f"The rows asked for lie outside {name}")

    def _fill(self, rank: int, reads: list[Read]) -> None:
        file, extents = self._file(rank), []
        for name, piece, skip_bytes, target in reads:
            start = file.offset_of(name, piece) + skip_bytes
            extents.append(Extent(start, start + len(target), partial(_copy, target)))
        file.read(extents)

    def load(self, targets: Mapping[str, Shard]) -> None:
        for rank, reads in self._plan(targets).items():
            self._fill(rank, reads)
        if dist.is_initialized():
            self.rank_state(dist.get_rank())  # So that damage to it is met here too.

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        spec = self.specs[name]
        rows = torch.empty((stop - start, *spec.shape[1:]), dtype=getattr(torch, spec.dtype))
        for rank, reads in self._plan({name: Shard(rows, spec.shape, start)}).items():
            self._fill(rank, reads)
        return rows

    def rank_state(self, rank: int) -> bytes | None:
        if rank not in self._rank_states and 0 <= rank < self.manifest.head.ranks:
            self._rank_states[rank] = self._file(rank).rank_state()
        return self._rank_states.get(rank)


def check_whole(folder: str, manifest: Manifest) -> None:
    """Find missing and truncated shards, even those that no rank is going to read."""
    if is_url(folder):
        return  # A request for each shard, in series, would cost more than it could save.
    for rank in range(manifest.head.ranks):
        path = os.path.join(folder, shard_name(rank))
        if manifest.head.node_local and not os.path.lexists(path):
            raise blobs.damaged(
                path,
                "is missing: each node saved to its own disk, so resume with "
                "--checkpoint.node_local=true, or join the pieces with `olmo-resume gather`",
            )
        ShardFile(path, manifest, rank).check_size()


def check_step(entry: Entry, manifest: Manifest) -> None:
    if entry.unreadable:  # It was listed with no date, so it may be of an abandoned branch.
        raise StorageError(f"{entry.location} can be read only at times. Check the storage.")
    if manifest.head.step != entry.step:
        raise blobs.damaged(entry.location, f"holds step {manifest.head.step}, not {entry.step}")


def open_checkpoint(location: str | os.PathLike[str]) -> Source:
    """Open a checkpoint, a `latest` link or a run folder's newest checkpoint, in one process.

    Damage to its manifest or its files' sizes is raised here, and any other by the read that
    meets it. No earlier checkpoint stands in: it would hold other weights.
    """
    if not (entries := layout.find(str(location)).current):
        raise layout.nothing_at(str(location))
    try:
        manifest = read_manifest(entries[-1].location)
        check_step(entries[-1], manifest)
        check_whole(entries[-1].location, manifest)
    except DamagedCheckpointError as error:
        example = f", such as {redact(entries[-2].location)}" if entries[1:] else ""
        raise DamagedCheckpointError(
            f"{error} Copy the checkpoint again, or name an earlier one{example}."
        ) from None
    return NativeSource(entries[-1].location, manifest)
