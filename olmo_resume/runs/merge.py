"""Joins logs that different disks kept of one run."""

import heapq
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from olmo_resume.runs import jsonl
from olmo_resume.runs.history import Span
from olmo_resume.runs.jsonl import Record
from olmo_resume.storage import activity
from olmo_resume.storage.files import replacing

_STEP = itemgetter("step")


def rows(log: Path, sources: Sequence[tuple[Path, Span]]) -> None:
    """Add these steps' records from other files, in place of the log's own. All or nothing."""
    if not any(jsonl.extent(path, span)[1] for path, span in sources):
        return
    first = min(span[0] for _, span in sources)
    log.parent.mkdir(exist_ok=True)
    with jsonl.reading(log) as old, replacing(log) as new:
        kept_bytes = jsonl.offset_after(old, first - 1)
        old.seek(0)
        while chunk := old.read(min(kept_bytes - old.tell(), 1 << 24)):
            new.write(chunk if old.tell() < kept_bytes else chunk.removesuffix(b"\n") + b"\n")
            activity.note()
        streams = [*(jsonl.read(path, *span) for path, span in sources), jsonl.read(log, first)]
        for _, records in groupby(heapq.merge(*streams, key=_STEP), _STEP):
            new.write(jsonl.encode(max(records, key=len)))  # The one with scores, if any has.
            activity.note()


def events(*logs: Sequence[Record]) -> list[Record]:
    """The events of every job that any log knows, in order of the jobs' starts."""
    jobs: dict[int, list[Record]] = {}
    for records in logs:
        for key, found in _by_job(records).items():
            if len(found) > len(jobs.get(key, ())):
                jobs[key] = found
    return [event for key in sorted(jobs) for event in jobs[key]]


def _by_job(records: Sequence[Record]) -> dict[int, list[Record]]:
    """By each start's `job_ns`. Events before the first that has one count as one job."""
    jobs: dict[int, list[Record]] = {}
    key = 0
    for record in records:
        if record["event"] == "start" and type(record.get("job_ns")) is int:
            key = record["job_ns"]
        jobs.setdefault(key, []).append(record)
    return jobs
