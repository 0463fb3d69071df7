"""The part of a save that runs behind training: write, replicate, commit, prune.

Every rank goes through the same rounds whatever fails on it, so a failure reaches them all.
"""

import errno
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from olmo_resume.checkpoint import folder as folders
from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.background.channel import Channel
from olmo_resume.checkpoint.manifest import (
    MANIFEST,
    FileEntry,
    Head,
    Manifest,
    Run,
    checksum,
    decode,
    row_layout,
    shard_name,
)
from olmo_resume.checkpoint.nodes import Exchange, Incoming, Outgoing
from olmo_resume.checkpoint.shardfile import BLOCK_BYTES
from olmo_resume.checkpoint.snapshot import Snapshot, metadata_of
from olmo_resume.checkpoint.source import Description, TensorSpec
from olmo_resume.errors import OlmoResumeError, StorageError
from olmo_resume.storage.files import sync_folder


def report_of(
    file: FileEntry, specs: Mapping[str, TensorSpec], spans: Mapping[str, tuple[int, int]]
) -> dict[str, Any]:
    """What a rank tells rank 0 of its file.

    Tensors of one height are nearly always split alike, so the report gives one span for each
    height, and its length does not grow with the number of tensors.
    """
    usual: dict[str, Any] = {}
    unusual = {}
    for name, spec in specs.items():
        if usual.setdefault(str(row_layout(spec)[0]), spans[name]) != spans[name]:
            unusual[name] = spans[name]
    tensors = checksum(repr(sorted(specs.items())).encode())
    return {"file": file, "tensors": tensors, "usual": usual, "unusual": unusual}


def _runs(name: str, height: int, spans: Sequence[Sequence[int]]) -> list[Run]:
    runs: list[Run] = []
    row = 0
    for first_row, rank, rows in sorted((s[0], rank, s[1]) for rank, s in enumerate(spans) if s[1]):
        if first_row != row:
            raise ValueError(f"the ranks' rows of {name} overlap or leave a gap at row {row}")
        if runs and (rank, rows) == (runs[-1].first_rank + runs[-1].ranks, runs[-1].rows):
            runs[-1] = runs[-1]._replace(ranks=runs[-1].ranks + 1)
        else:
            runs.append(Run(rank, 1, rows))
        row += rows
    if row != height:
        raise ValueError(f"the ranks hold {row} of the {height} rows of {name}")
    return runs


def build_manifest(
    head: Head,
    description: Description,
    specs: dict[str, TensorSpec],
    reports: Sequence[Mapping[str, Any]],
) -> Manifest:
    if len({report["tensors"] for report in reports}) > 1:
        raise ValueError("the ranks do not hold the same tensors")
    unusual = {name for report in reports for name in report["unusual"]}
    known: dict[tuple[int, str | None], list[Run]] = {}
    runs = {}
    for name, spec in specs.items():
        height = row_layout(spec)[0]
        key = (height, name if name in unusual else None)
        if key not in known:
            spans = [r["unusual"].get(name) or r["usual"][str(height)] for r in reports]
            known[key] = _runs(name, height, spans)
        runs[name] = known[key]
    files = [FileEntry(*report["file"]) for report in reports]
    head = replace(head, total_bytes=sum(file.size for file in files))
    return Manifest(head, description, BLOCK_BYTES, specs, runs, files)


@dataclass(frozen=True)
class Committer:
    folder: Path
    rank: int
    host: str
    everyone: Channel
    keepers: Channel | None  # Joins the ranks that change a folder, if this is one.
    routes: Sequence[tuple[int, int]]  # (sender, receiver) for each replica.
    replica_group: dist.ProcessGroup | None
    keep: int
    check_folder: Callable[[], None]  # Raises if the folder is no longer this job's.

    def _try(self, work: Callable[[], Any]) -> dict[str, Any]:
        """The work's result or its failure, in a form that can be sent."""
        try:
            return {"result": work()}
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = (
                "Free some space, or lower save_num_checkpoints_to_keep"
                if full
                else "Check that disk and its permissions"
            )
            cause = f"could not write to {self.folder}: {error.strerror or error}. {advice}"
        except Exception as error:  # Even a fault of ours must not leave the others waiting.
            detail = error if isinstance(error, OlmoResumeError) else repr(error)
            cause = f"failed: {str(detail).rstrip('.')}"
        return {"error": f"rank {self.rank} on {self.host} {cause}"}

    def _write(self, snapshot: Snapshot, head: Head, draft: Path) -> dict[str, Any]:
        self.check_folder()
        if self.keepers:  # First, so that their space is free.
            folders.make_folder(self.folder)
            folders.clear_leftovers(self.folder, keep=draft)
        draft.mkdir(parents=True, exist_ok=True)
        file = snapshot.write(draft / shard_name(self.rank), metadata_of(head))
        sync_folder(draft)
        return report_of(file, snapshot.specs, snapshot.spans)

    def _replicate(self, image: memoryview, draft: Path) -> None:
        def read_into(start: int, part: memoryview) -> None:
            part[:] = image[start : start + len(part)]

        if self.replica_group is not None:
            out = [Outgoing(to, len(image), read_into) for at, to in self.routes if at == self.rank]
            into = [
                Incoming(at, draft / shard_name(at)) for at, to in self.routes if to == self.rank
            ]
            Exchange(self.replica_group).run(out, into, durable=True)

    def _compose(
        self, snapshot: Snapshot, head: Head, about: Description, reports: list[Any], draft: Path
    ) -> str:
        # It may take the place of one that was to last.
        for old in layout.scan(str(self.folder)):
            if old.step == head.step and old.head and not old.unsharded:
                ephemeral, kept = head.ephemeral and old.head.ephemeral, head.kept or old.head.kept
                head = replace(head, ephemeral=ephemeral, kept=kept)
        manifest = build_manifest(head, about, snapshot.specs, reports)
        names = set(os.listdir(draft))
        for rank in () if head.node_local else range(head.ranks):
            if shard_name(rank) not in names and not (draft / shard_name(rank)).exists():
                raise StorageError(
                    f"it does not see the shard that rank {rank} wrote to {self.folder}. Use a "
                    "save_folder that all nodes share, or pass --checkpoint.node_local=true"
                )
        content = manifest.encode()
        decode(content, "the manifest")  # Never commit what could not be loaded.
        return content.decode()

    def _publish(self, content: str) -> dict[str, Any]:
        self.check_folder()
        head = decode(content.encode(), MANIFEST).head
        path = folders.publish(self.folder, head, content.encode())
        return {"head": asdict(head), "path": str(path)}

    def commit(self, snapshot: Snapshot, head: Head, about: Description) -> tuple[Head, str]:
        """Return the head as committed, and rank 0's path, once the save is durable everywhere."""
        draft = Path(layout.unpublished(str(self.folder), head))
        written = self._try(lambda: self._write(snapshot, head, draft))
        image = snapshot.image if "result" in written else snapshot.image[:0]
        replicated = self._try(lambda: self._replicate(image, draft))
        outcome: dict[str, Any] = {}
        try:
            reports = self.everyone.gather({**replicated, **written})
        except StorageError as error:
            reports = [{"error": str(error).rstrip(".")}]
        if self.everyone.is_root:
            outcome = _first_failure(reports) or self._try(
                lambda: self._compose(snapshot, head, about, [r["result"] for r in reports], draft)
            )
        if self.keepers:
            outcome = self.keepers.broadcast(outcome)
            if "error" in outcome:
                folders.delete(draft)
            else:
                published = self.keepers.gather(self._try(lambda: self._publish(outcome["result"])))
                outcome = _first_failure(published) or next(iter(published), {})
        outcome = self.everyone.broadcast(outcome)
        if "error" in outcome:
            raise StorageError(
                f"Step {head.step} was not saved: {outcome['error']}. "
                "Earlier checkpoints are whole."
            )
        return Head(**outcome["result"]["head"]), outcome["result"]["path"]

    def tidy(self, head: Head, protect_from: int | None, pinned: Sequence[str]) -> None:
        """Only ever after `head` is durable. Rank 0 says which saves are pinned."""
        if self.keepers:
            pinned = self.keepers.broadcast(pinned)
            self.check_folder()
            folders.point_latest(self.folder)
            folders.prune(self.folder, head, self.keep, protect_from, pinned)


def _first_failure(outcomes: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    return next((outcome for outcome in outcomes if "error" in outcome), None)


def frozen(description: Description) -> Description:
    """A deep copy, as the trainer goes on changing what the original refers to."""
    parts = [description.config, description.data, description.environment, description.parts]
    return Description(description.progress, description.run_id, *json.loads(json.dumps(parts)))
