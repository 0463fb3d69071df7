"""Agrees, across ranks and disks, on which checkpoints there are, and loads the newest good one."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.layout import Cut, Entry, Listing
from olmo_resume.checkpoint.manifest import MANIFEST, Head, Manifest, decode, read_content
from olmo_resume.checkpoint.pooled import PooledSource
from olmo_resume.checkpoint.reader import NativeSource, check_step, check_whole
from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)
T = TypeVar("T")


class Place(NamedTuple):
    rank: int  # The one that listed it, and so can read it.
    entry: Entry


@dataclass
class Candidate:
    """One save, and the folders that hold it: one for each node if it is `pooled`."""

    step: int
    head: Head | None
    pooled: bool
    uploaded: bool
    places: list[Place] = field(default_factory=list)


@dataclass
class Catalog:
    candidates: list[Candidate]  # Of the current history, in the order in which to try them.
    cuts: set[Cut]
    named: bool


def catalog_of(
    listings: Sequence[Listing | None], pooled: bool, uploaded: Listing | None = None
) -> Catalog:
    """Merge each rank's listing, and the remote folder's. A cut known anywhere holds everywhere."""
    sources = [(rank, listing, False) for rank, listing in enumerate(listings) if listing]
    sources += [(0, uploaded, True)] if uploaded else []
    cuts = {cut for _, listing, _ in sources for cut in listing.cuts}
    named = any(listing.named for _, listing, _ in sources)
    found: dict[tuple[int, Head | None, bool], Candidate] = {}
    for rank, listing, is_upload in sources:
        for entry in listing.entries:
            if not layout.abandoning_cut(entry, cuts):
                empty = Candidate(entry.step, entry.head, pooled and not is_upload, is_upload)
                candidate = found.setdefault((entry.step, entry.head, is_upload), empty)
                candidate.places.append(Place(rank, entry))

    def order(candidate: Candidate) -> tuple[int, bool, int, bool]:
        # One with no head goes first, so that a later format is refused and damage is reported.
        saved_ns = candidate.head.saved_ns if candidate.head else 0
        return candidate.step, not candidate.head, saved_ns, not candidate.uploaded

    candidates = sorted(found.values(), key=order, reverse=True)
    alone = named and all(len(listing.entries) <= 1 for _, listing, _ in sources)
    for broken in [c for c in candidates if c.pooled and not c.head]:
        # A node with a broken manifest may still have good shards, and another a good manifest.
        for other in candidates:
            if other.pooled and other.head and (alone or other.step == broken.step):
                other.places += broken.places
        if any(broken.places[0] in other.places for other in candidates if other is not broken):
            candidates.remove(broken)
    return Catalog(candidates, cuts, named)


def survey(world: World, pooled: bool, look: Callable[[], Listing]) -> list[Listing | None]:
    """List a folder once for each disk, so that all ranks go by the same view."""
    with world.together():
        listing = look() if world.rank == 0 or (pooled and world.leads_node) else None
    return world.gather(listing) if pooled else [world.broadcast(listing)]


@dataclass
class Restored(Generic[T]):
    value: T
    candidate: Candidate
    manifest: Manifest
    failed: list[tuple[Candidate, str]]
    repaired: list[str]  # Damage that another node's copy made up for.


def _read_manifest(world: World, candidate: Candidate, problems: list[str]) -> Manifest:
    unreadable = None
    for rank, entry in candidate.places:
        try:
            with world.together():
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


def _open(world: World, candidate: Candidate, manifest: Manifest, scratch: Path) -> NativeSource:
    location = candidate.places[0].entry.location
    if not candidate.pooled:
        world.on_rank_zero(lambda: check_whole(location, manifest))
        return NativeSource(location, manifest)
    folders = [entry.location for rank, entry in candidate.places if rank == world.rank]
    # A kill between two nodes' commits leaves whole shards under the unpublished name.
    folders.append(layout.unpublished(str(scratch), manifest.head))
    return PooledSource(location, manifest, world, folders, scratch)


def restore_first_good(
    world: World, candidates: Sequence[Candidate], load: Callable[[Source], T], scratch: Path
) -> Restored[T]:
    """Try each in turn. Only damage leads to the next: any other error ends the search."""
    failed: list[tuple[Candidate, str]] = []
    for candidate in candidates:
        problems: list[str] = []
        try:
            manifest = _read_manifest(world, candidate, problems)
            source = _open(world, candidate, manifest, scratch)
            with world.together():
                value = load(source)
        except DamagedCheckpointError as error:
            failed.append((candidate, str(error)))
            if world.rank == 0 and candidate is not candidates[-1]:
                log.warning(
                    "THE CHECKPOINT OF STEP %d IS DAMAGED, and the next newest is tried. %s",
                    candidate.step,
                    error,
                )
        else:
            problems += [
                f"{blobs.join(entry.location, MANIFEST)} is "
                + ("unreadable." if entry.unreadable else "damaged.")
                for _, entry in candidate.places
                if not entry.head
            ]
            problems += source.problems if isinstance(source, PooledSource) else []
            return Restored(value, candidate, manifest, failed, problems)
    if len(failed) == 1:
        raise DamagedCheckpointError(
            f"The checkpoint is damaged: {failed[0][1]} Nothing was changed. "
            "Copy it again, or pass another checkpoint as --load_path."
        )
    folder = redact(os.path.dirname(candidates[0].places[0].entry.location))
    reasons = "".join(f"\n  step {candidate.step}: {why}" for candidate, why in failed[:10])
    raise DamagedCheckpointError(
        f"All {len(failed)} checkpoints of {folder} are damaged:{reasons}\nNothing was changed. "
        "Copy one of them again, or start in a new save_folder."
    )
