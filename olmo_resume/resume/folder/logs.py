"""Keeps each disk's log on the run's current branch, and carries rows to where they are missing.

A log names its branch in a small file, so every row's branch is known. Rows go to the remote
folder ahead of each checkpoint, and a disk that lacks some fetches just those, from one place.
"""

import json
import logging
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from olmo_resume.checkpoint import blobs, layout, upgrade
from olmo_resume.checkpoint.branches import Tree
from olmo_resume.checkpoint.nodes import Exchange, Incoming, Outgoing
from olmo_resume.distributed.world import World
from olmo_resume.errors import StorageError
from olmo_resume.runs import history, jsonl, merge
from olmo_resume.runs.history import ABANDONED, EVENTS, INDICES, METRICS, Span, without
from olmo_resume.runs.runlog import RunLog
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact, write_atomically

logger = logging.getLogger(__name__)

LABEL, REMOTE_LOGS = "log-branch.json", layout.LOGS
_ENDINGS = {INDICES: "indices.jsonl", METRICS: "metrics.jsonl"}  # A segment is whole with the last.
_PIECE_NAME = re.compile(r"(([0-9a-f]{16})_(\w+)_([0-9]{1,18})_([0-9]{1,18}))\.metrics\.jsonl")
_confirmed: set[str] = set()  # The uploads that this process knows to be whole.


class Label(NamedTuple):
    """Whose rows a log holds."""

    run: str  # A `run_tag`.
    branch: str

    def shared_steps(self, other: "Label | None", tree: Tree) -> float:
        if other is None or other.run != self.run:
            return -1
        return tree.shared_steps(self.branch, other.branch)


class LogSegment(NamedTuple):
    """Rows that are to be had: in a folder on a rank's disk, or uploaded if there is no rank."""

    rank: int | None
    location: str
    span: Span
    aside: bool = False


def _read_label(folder: Path) -> Label | None:
    try:
        return Label(**json.loads((folder / LABEL).read_bytes()))
    except FileNotFoundError:
        pass
    except (ValueError, TypeError):
        logger.warning("%s is damaged, so its log's branch is taken from events.", folder / LABEL)
    return None


def _write_label(folder: Path, label: Label) -> None:
    write_atomically(folder / LABEL, json.dumps(label._asdict()))


def label_of(folder: Path) -> Label | None:
    if label := _read_label(folder):
        return label
    found = upgrade.unlabelled_log(history.read_events(folder), layout.read_branches(str(folder)))
    return Label(*found) if found else None


def pin_label(folder: Path) -> None:
    """Call this before other disks' branch records arrive, which `label_of` would be misled by."""
    if not (folder / LABEL).exists() and (label := label_of(folder)):
        _write_label(folder, label)


def rewind(log: RunLog, label: Label, tree: Tree, step: int, name: str) -> None:
    """Put the log on that branch. Other branches' rows, and those after `step`, are set aside."""
    old, aside = label_of(log.folder), log.folder / ABANDONED / name
    log.rewind(int(min(step, label.shared_steps(old or label, tree))), name)
    if aside.exists() and old:
        _write_label(aside, old)
    if aside.exists() and (log.folder / "config.yaml").exists():
        write_atomically(aside / "config.yaml", (log.folder / "config.yaml").read_bytes())
    if old != label:
        _write_label(log.folder, label)


def _local_segments(folder: Path, rank: int, label: Label, tree: Tree) -> Iterator[LogSegment]:
    yield from (LogSegment(rank, str(folder), span) for span in history.logged_steps(folder))
    times = {each.name: each.time_ns for each in tree.branches if each.run == label.run}
    for aside in sorted(path.parent for path in (folder / ABANDONED).glob(f"*/{METRICS}")):
        theirs = _read_label(aside)
        if theirs is None and aside.name in times:
            theirs = Label(label.run, tree.newest_at(label.run, times[aside.name]))
        for first, last in history.logged_steps(aside):
            last = int(min(last, label.shared_steps(theirs, tree)))
            yield LogSegment(rank, str(aside), (first, last), aside=True)


def _remote_segments(url: str, label: Label, tree: Tree) -> list[LogSegment]:
    segments = []
    for name in blobs.names_in(blobs.join(url, REMOTE_LOGS)):
        if match := _PIECE_NAME.fullmatch(name):
            last = min(int(match[5]), label.shared_steps(Label(match[2], match[3]), tree))
            segments.append(LogSegment(None, match[1], (int(match[4]), int(last))))
    return segments


def _share_out(missing: list[Span], rank: int, segments: list[LogSegment]) -> list[LogSegment]:
    """Which rows to take from where. A live log comes first, then an upload, then `abandoned/`."""
    taken, turn = [], random.Random(rank).sample(segments, len(segments))  # New nodes ask several.
    for segment in sorted(turn, key=lambda p: (p.aside, p.rank is None, -p.span[1])):
        if segment.aside or segment.rank != rank:
            rest = without(missing, [segment.span])
            # One row early: a later job may have added to it the scores that a stop had cut off.
            spans = [(max(a - 1, segment.span[0]), b) for a, b in without(missing, rest)]
            taken += [segment._replace(span=span) for span in spans]
            missing = rest
    return taken


def fetch(
    world: World, folder: Path | None, url: str | None, label: Label, tree: Tree, step: int
) -> None:
    """Give each disk the rows up to `step` that it lacks. `folder` is None on most ranks."""
    with world.raise_on_all_ranks():
        missing = without([(1, step)], history.logged_steps(folder)) if folder else []
    if not world.any(bool(missing)):
        return
    with world.raise_on_all_ranks():
        segments = list(_local_segments(folder, world.rank, label, tree)) if folder else []
        segments += _remote_segments(url, label, tree) if url and world.rank == 0 else []
    segments = [segment for theirs in world.gather(segments) for segment in theirs]
    wanted = _share_out(missing, world.rank, segments)
    scratch = (folder or Path()) / f"{layout.FETCHING}logs"
    out, into = [], []
    orders = world.gather([segment for segment in wanted if segment.rank is not None])
    with world.raise_on_all_ranks():
        for receiver, theirs in enumerate(orders):  # In one order on all ranks, as Exchange needs.
            for segment, name in (
                (segment, name) for segment in theirs for name in (*_ENDINGS, EVENTS)
            ):
                if segment.rank == world.rank != receiver:
                    path = Path(segment.location, name)
                    start, size = jsonl.extent(path, None if name == EVENTS else segment.span)
                    out.append(Outgoing(receiver, size, partial(_read_at, path, start)))
                elif segment.rank is not None and segment.rank != world.rank == receiver:
                    into.append(Incoming(segment.rank, scratch / str(wanted.index(segment)) / name))
        if wanted:
            shutil.rmtree(scratch, ignore_errors=True)
        for number in range(len(wanted)):
            (scratch / str(number) / INDICES).parent.mkdir(parents=True)
    with world.raise_on_all_ranks():
        Exchange(world.control, compressed=True).run(out, into, durable=False)
    with world.raise_on_all_ranks():
        if folder and wanted:
            _take_in(folder, wanted, scratch, world.rank, url or "", label)
            shutil.rmtree(scratch)


def _read_at(path: Path, start: int, offset: int, part: memoryview) -> None:
    part[:] = remote.read_range(path, start + offset, len(part))


def _take_in(
    folder: Path, segments: list[LogSegment], scratch: Path, rank: int, url: str, label: Label
) -> None:
    sources = [
        (Path(segment.location) if segment.rank == rank else scratch / str(number), segment.span)
        for number, segment in enumerate(segments)
    ]
    event_logs = [history.read_events(folder)]
    for segment, (source, _) in zip(segments, sources, strict=True):
        for name, ending in _ENDINGS.items() if segment.rank is None else ():
            blobs.download(
                blobs.join(url, REMOTE_LOGS, f"{segment.location}.{ending}"), source / name
            )
        event_logs.append(history.read_events(source))
    if any(segment.rank is None for segment in segments):
        event_logs.append(_remote_events(url, label.run))
    events = merge.events(*event_logs)
    write_atomically(folder / EVENTS, b"".join(map(jsonl.encode, events)))
    for name in _ENDINGS:
        merge.rows(folder / name, [(source / name, span) for source, span in sources])
    for segment in segments:  # Rows that are all back in the log are no longer abandoned.
        if segment.rank == rank and history.logged_steps(Path(segment.location)) == [segment.span]:
            for name in reversed(_ENDINGS):
                Path(segment.location, name).unlink(missing_ok=True)


def read_uploaded(url: str, run: str, name: str) -> bytes:
    """The remote folder's copy of one of the run's small files; empty if there is none."""
    location = blobs.join(url, REMOTE_LOGS, f"{run}_{name}")
    there = remote.exists(location, listable=True)
    return blobs.read(location, 0, blobs.size(location)) if there else b""


def _remote_events(url: str, run: str) -> list[jsonl.Record]:
    records = list(map(jsonl.decode, read_uploaded(url, run, EVENTS).splitlines()))
    events = [record for record in records if record and "event" in record]
    jsonl.warn_of_damage(f"the events in {redact(url)}", len(records) - len(events))
    return events


def _trusted_segments(url: str, label: Label, tree: Tree) -> list[LogSegment]:
    """The uploaded rows. A kill may have come before the last segment was confirmed."""
    segments = _remote_segments(url, label, tree)
    newest = max(segments, key=lambda segment: segment.span[1], default=None)
    if newest and newest.span[0] <= newest.span[1]:
        location = blobs.join(url, REMOTE_LOGS, f"{newest.location}.{_ENDINGS[METRICS]}")
        if location not in _confirmed:
            *lines, rest = blobs.read(location, 0, blobs.size(location)).split(b"\n")
            if rest or not lines or not all(map(jsonl.decode, lines)):
                logger.warning("%s is damaged, and is replaced.", redact(location))
                remote.delete(location)
                segments.remove(newest)
            else:
                _confirmed.add(location)
    return segments


def upload(folder: Path, url: str, whole_files: tuple[str, ...], step: int) -> None:
    """Send the rows up to `step` that the remote folder lacks, the events, and `whole_files`."""
    if (label := label_of(folder)) is None:
        return
    there = _trusted_segments(url, label, Tree(layout.read_branches(str(folder))))
    logged = without(history.logged_steps(folder), [(step + 1, 1 << 62)])

    def send(path: Path, name: str) -> None:
        if label_of(folder) != label:
            raise StorageError("The run went back while its log was being uploaded.")
        remote.upload(path, location := blobs.join(url, REMOTE_LOGS, f"{label.run}_{name}"))
        _confirmed.add(location)

    with tempfile.TemporaryDirectory(dir=folder, prefix=".copy-") as scratch:
        copy = Path(scratch, "log")
        for first, last in without(logged, [segment.span for segment in there]):
            if any(a < first <= b for a, b in logged):
                first -= 1  # See `_share_out`.
            for name, ending in _ENDINGS.items():
                copy.write_bytes(b"")
                merge.rows(copy, [(folder / name, (first, last))])
                if name == METRICS and (jsonl.last(copy) or {}).get("step") != last:
                    raise StorageError("The run went back while its log was being uploaded.")
                send(copy, f"{label.branch}_{first}_{last}.{ending}")
        events = merge.events(history.read_events(folder), _remote_events(url, label.run))
        copy.write_bytes(b"".join(map(jsonl.encode, events)))
        send(copy, EVENTS)
    for name in whole_files:
        if (folder / name).exists():
            send(folder / name, name)
