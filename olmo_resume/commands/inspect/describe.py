"""Describes a checkpoint or a run. Imports torch only for checkpoints of other formats."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.catalog import UNSHARDED, Catalog, Entry, Listing
from olmo_resume.checkpoint.manifest import (
    FORMAT,
    VERSION,
    Head,
    Manifest,
    read_manifest,
    shard_name,
)
from olmo_resume.checkpoint.shardfile import ShardFile
from olmo_resume.checkpoint.source import Description, TensorSpec
from olmo_resume.errors import CheckpointError, DamagedCheckpointError
from olmo_resume.runs.history import missing_steps, read_status
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

_FILES_AT_ONCE = 4


def inspect(location: str, *, check: bool = False) -> dict[str, Any]:
    """Say what is there. With `check`, read every byte of every checkpoint against its checksum."""
    location = blobs.plain(location)
    listing = layout.find(location)
    if listing.named and listing.current:
        return _checkpoint(listing.current[-1], check)
    status = read_status(Path(location)) if os.path.isdir(location) else None
    if listing.entries or status:
        return _run(location, listing, status, check)
    return _foreign(location, check)


def _file_problems(entry: Entry, manifest: Manifest, check: bool) -> list[str]:
    def examine(rank: int) -> str | None:
        file = ShardFile(blobs.join(entry.location, shard_name(rank)), manifest, rank)
        try:
            file.check() if check else file.check_size()
        except DamagedCheckpointError as error:
            return str(error)
        return None

    found = in_threads(examine, range(manifest.head.ranks), _FILES_AT_ONCE)
    problems = [problem for problem in found if problem]
    if manifest.head.step != entry.step:
        problems.append(f"{redact(entry.location)} holds step {manifest.head.step}.")
    return problems


def _summary(entry: Entry) -> dict[str, Any]:
    summary: dict[str, Any] = {"location": redact(entry.location), "step": entry.step}
    if head := entry.head:
        saved = datetime.fromtimestamp(head.saved_ns // 10**9, UTC).isoformat()
        summary |= asdict(head) | {"step": entry.step, "saved": saved}  # The folder's step.
    return summary


def _contents(description: Description, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    weights = (spec for name, spec in specs.items() if name.startswith("model/"))
    return {
        **asdict(description),
        "parameters": sum(math.prod(spec.shape) for spec in weights),
        "tensors": {name: asdict(spec) for name, spec in specs.items()},
    }


def _checkpoint(entry: Entry, check: bool) -> dict[str, Any]:
    result = {"kind": "checkpoint", "format": FORMAT, **_summary(entry), "checked": check}
    try:
        manifest = read_manifest(entry.location)
    except DamagedCheckpointError as error:
        return result | {"damage": [str(error)]}
    return result | {
        "format_version": VERSION,
        **_contents(manifest.description, manifest.specs),
        "damage": _file_problems(entry, manifest, check),
    }


def _run(folder: str, listing: Listing, status: Any, check: bool) -> dict[str, Any]:
    catalog, checkpoints = Catalog([listing]), []

    def lineage(head: Head | None) -> dict[str, Any]:
        parent = catalog.parent_of(head) if head else None
        branch = head and catalog.tree.branch_of(head)
        return {"branch": branch, "parent": parent and redact(parent.location)}

    for entry in listing.current:
        row: dict[str, Any] = _summary(entry) | lineage(entry.head) | {"damage": []}
        try:
            if check or entry.head is None:  # Otherwise heads are enough, however many there are.
                row["damage"] = _file_problems(entry, read_manifest(entry.location), check)
        except DamagedCheckpointError as error:
            row["damage"] = [str(error)]
        except CheckpointError as error:  # A later format, which is not damage.
            if check:
                raise
            row["note"] = str(error)
        checkpoints.append(row)
    unsharded: list[dict[str, Any]] = [
        {
            "location": redact(entry.location),
            "step": entry.step,
            **lineage(entry.head),
            "damage": _foreign(entry.location, check)["damage"] if check else [],
        }
        for entry in listing.on_history(unsharded=True)
    ]
    return {
        "kind": "run",
        "location": redact(folder),
        "status": status,
        "checkpoints": checkpoints,
        "unsharded": unsharded,
        "set_aside": _set_aside(folder),
        "missing_steps": [] if is_url(folder) else missing_steps(Path(folder)),
        "checked": check,
        "damage": [problem for row in checkpoints + unsharded for problem in row["damage"]],
    }


def _set_aside(folder: str) -> list[str]:
    branches = blobs.names_in(blobs.join(folder, layout.ABANDONED))
    return [
        f"{parent}/{name}"
        for parent in (layout.DAMAGED, *(f"{layout.ABANDONED}/{name}" for name in sorted(branches)))
        for name in sorted(blobs.names_in(blobs.join(folder, *parent.split("/"))))
        if layout.STEP_NAME.fullmatch(name.removesuffix(UNSHARDED))
    ]


def _foreign(location: str, check: bool) -> dict[str, Any]:
    if not is_url(location) and not os.path.isdir(location):  # So that no hub name is fetched.
        raise layout.nothing_at(location)
    from olmo_resume.compat.detect import open_foreign

    result: dict[str, Any] = {"kind": "checkpoint", "location": redact(location), "checked": False}
    try:
        source = open_foreign(location)
        if source is None:
            raise layout.nothing_at(location)
        for name in source.specs if check else ():
            source.read(name)
    except DamagedCheckpointError as error:
        return result | {"damage": [str(error)]}
    progress, notes = source.description.progress, list(source.notes)
    if check:
        notes.append("Every tensor could be read, but this format has no checksums of ours.")
    return result | {
        "location": redact(source.location),
        "format": source.format,
        "step": progress.step if progress else None,
        **_contents(source.description, source.specs),
        "notes": notes,
        "damage": [],
    }
