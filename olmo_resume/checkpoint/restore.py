"""Loads the first good one of a list of checkpoints, with every rank agreeing on which."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.catalog import Checkpoint
from olmo_resume.checkpoint.manifest import MANIFEST, Manifest, decode, read_content
from olmo_resume.checkpoint.pooled import PooledSource
from olmo_resume.checkpoint.reader import NativeSource, check_step, check_whole
from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Restored(Generic[T]):
    value: T
    checkpoint: Checkpoint
    source: Source
    failed: list[tuple[Checkpoint, str]]
    repaired: list[str]  # Damage that another node's copy made up for.


def _read_manifest(world: World, checkpoint: Checkpoint, problems: list[str]) -> Manifest:
    unreadable = None
    for rank, entry in checkpoint.places:
        try:
            with world.raise_on_all_ranks():
                content = read_content(entry.location) if world.rank == rank else b""
            manifest = decode(world.broadcast(content, rank), blobs.join(entry.location, MANIFEST))
            check_step(entry, manifest)
            return manifest
        except DamagedCheckpointError as error:
            problems.append(str(error))
        except StorageError as error:
            problems.append(str(error))
            unreadable = error
    raise unreadable or DamagedCheckpointError(problems[0])


def _open(world: World, checkpoint: Checkpoint, manifest: Manifest, scratch: Path) -> NativeSource:
    location = checkpoint.location
    if not checkpoint.pooled:
        world.on_rank_zero(lambda: check_whole(location, manifest))
        return NativeSource(location, manifest)
    folders = [entry.location for rank, entry in checkpoint.places if rank == world.rank]
    # A kill between two nodes' commits leaves whole shards under the unpublished name.
    folders.append(layout.unpublished(str(scratch), manifest.head))
    return PooledSource(location, manifest, world, folders, scratch)


def restore_first_good(
    world: World,
    checkpoints: Sequence[Checkpoint],
    load: Callable[[Source], T],
    scratch: Path,
    open_unsharded: Callable[[str], Source] | None,
    open_snapshot: Callable[[], Source],
) -> Restored[T]:
    """Try each in turn. Only damage leads to the next: any other error ends the search."""
    failed: list[tuple[Checkpoint, str]] = []
    for checkpoint in checkpoints:
        problems: list[str] = []
        try:
            if checkpoint.in_memory:
                source = open_snapshot()
            elif checkpoint.unsharded and open_unsharded:
                source = open_unsharded(checkpoint.location)
            else:
                manifest = _read_manifest(world, checkpoint, problems)
                source = _open(world, checkpoint, manifest, scratch)
            source.head = checkpoint.head
            if checkpoint.step < checkpoints[0].step:
                source.passed_over = checkpoints[0].step
            with world.raise_on_all_ranks():
                value = load(source)
        except DamagedCheckpointError as error:
            failed.append((checkpoint, str(error)))
            if world.rank == 0 and checkpoint is not checkpoints[-1]:
                log.warning(
                    "THE CHECKPOINT OF STEP %d IS DAMAGED, and the next newest is tried. %s",
                    checkpoint.step,
                    error,
                )
        else:
            problems += [
                f"{blobs.join(entry.location, MANIFEST)} is "
                + ("unreadable." if entry.unreadable else "damaged.")
                for _, entry in checkpoint.places
                if not entry.head and not entry.unsharded
            ]
            problems += source.problems if isinstance(source, PooledSource) else []
            return Restored(value, checkpoint, source, failed, problems)
    if len(failed) == 1:
        raise DamagedCheckpointError(
            f"The checkpoint is damaged: {failed[0][1]} Nothing was changed. "
            "Copy it again, or pass another checkpoint as --load_path."
        )
    folder = redact(os.path.dirname(checkpoints[0].location))
    reasons = "".join(f"\n  step {checkpoint.step}: {why}" for checkpoint, why in failed[:10])
    raise DamagedCheckpointError(
        f"All {len(failed)} checkpoints of {folder} are damaged:{reasons}\nNothing was changed. "
        "Copy one of them again, or start in a new save_folder."
    )
