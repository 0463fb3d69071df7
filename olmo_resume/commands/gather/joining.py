"""Joins the pieces that nodes saved on their own disks into one checked checkpoint. No torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.catalog import Catalog, Entry
from olmo_resume.checkpoint.manifest import MANIFEST, Manifest, read_manifest, shard_name
from olmo_resume.checkpoint.shardfile import ShardFile
from olmo_resume.errors import CheckpointError, DamagedCheckpointError, UserError
from olmo_resume.storage import remote
from olmo_resume.storage.drafts import new_folder, refuse_if_taken
from olmo_resume.storage.files import is_url, redact

_NAMES_SHOWN = 64


def gather(sources: Sequence[str], output: Path, step: int | None = None) -> dict[str, Any]:
    """Make `output` a whole checkpoint, or leave nothing there.

    A source is a node's piece, or its run folder, which gives `step` or else the newest.
    """
    refuse_if_taken(output)
    sources = [blobs.plain(source) for source in sources]
    pieces = _pieces(sources, step)
    manifest = _one_manifest(pieces)
    # A kill between two nodes' commits leaves whole shards under the unpublished name.
    drafts = [layout.unpublished(source, manifest.head) for source in sources if not is_url(source)]
    copies = _copies([*(piece.location for piece in pieces), *drafts], manifest)
    passed_over = []
    with new_folder(output) as draft:
        for rank, folders in enumerate(copies):
            passed_over += _copy_a_good_one(folders, manifest, rank, draft)
        (draft / MANIFEST).write_bytes(manifest.encode())
    head = manifest.head
    return {
        "output": str(output.resolve()),
        "step": head.step,
        "save_id": head.save_id,
        "shards": head.ranks,
        "total_bytes": head.total_bytes,
        "passed_over": passed_over,
    }


def _pieces(sources: Sequence[str], step: int | None) -> list[Entry]:
    listings = [layout.find(source) for source in sources]
    tree = Catalog(listings).tree
    named: list[Entry] = []
    offered: list[Entry] = []
    for source, listing in zip(sources, listings, strict=True):
        if not listing.entries and not os.path.isdir(source):
            raise layout.nothing_at(source)
        if listing.named:
            named += listing.current[-1:]
        else:
            current = (e for e in listing.entries if tree.is_current(e.head) and not e.unsharded)
            offered += {entry.step: entry for entry in current}.values()
    if step is None:
        known = [entry for entry in named if entry.head] or offered
        step = max((entry.step for entry in known), default=None)
    elif others := [entry for entry in named if entry.head and entry.step != step]:
        raise UserError(f"{redact(others[0].location)} holds step {others[0].step}, not {step}.")
    pieces = named + [entry for entry in offered if entry.step == step]
    if not pieces:
        steps = ", ".join(map(str, sorted({entry.step for entry in offered})))
        raise CheckpointError(
            f"No source holds step {step}. They hold: {steps}."
            if steps
            else "No source holds a checkpoint. Name each node's stepN folder or save_folder."
        )
    return pieces


def _one_manifest(pieces: Sequence[Entry]) -> Manifest:
    saves = {piece.head: piece for piece in pieces if piece.head}
    if len(saves) > 1:
        lines = "".join(
            f"\n  {redact(piece.location)}: step {head.step}, save {head.save_id}"
            for head, piece in saves.items()
        )
        raise CheckpointError(
            f"The sources are a mix of different saves:{lines}\nName the pieces of one save."
        )
    problems = []
    for piece in pieces:
        try:
            return read_manifest(piece.location)
        except DamagedCheckpointError as error:
            problems.append(str(error))
    raise DamagedCheckpointError(f"No source has a good manifest. {' '.join(problems)}")


def _present(folder: str, names: Sequence[str]) -> set[str]:
    if folder.lower().startswith(("http://", "https://")):  # These cannot be listed.
        return {name for name in names if remote.exists(blobs.join(folder, name))}
    return set(blobs.names_in(folder))


def _copies(folders: Sequence[str], manifest: Manifest) -> list[list[str]]:
    """For each shard, the folders that have a file of its name."""
    names = [shard_name(rank) for rank in range(manifest.head.ranks)]
    held = {folder: _present(folder, names) for folder in folders}
    copies = [[folder for folder in held if name in held[folder]] for name in names]
    if missing := [name for name, found in zip(names, copies, strict=True) if not found]:
        more = f" and {len(missing) - _NAMES_SHOWN:,} more" if len(missing) > _NAMES_SHOWN else ""
        raise CheckpointError(
            f"Step {manifest.head.step} is missing {len(missing):,} of its {len(names):,} shards: "
            f"{', '.join(missing[:_NAMES_SHOWN])}{more}. The number is the rank that saved it. "
            "Add those nodes' folders as sources, or choose an earlier --step."
        )
    return copies


def _copy_a_good_one(folders: list[str], manifest: Manifest, rank: int, into: Path) -> list[str]:
    problems: list[str] = []
    for folder in folders:
        try:
            file = ShardFile(blobs.join(folder, shard_name(rank)), manifest, rank)
            file.copy_to(into / shard_name(rank))
            return problems
        except DamagedCheckpointError as error:
            problems.append(str(error))
    raise DamagedCheckpointError(
        f"No source has a good copy of {shard_name(rank)}. {' '.join(problems)} "
        "Add a node that holds a replica, or choose an earlier --step."
    )
