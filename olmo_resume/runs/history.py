"""Read a run's logs. `folder` is a run folder, or one of its `abandoned/NAME` folders."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path

from olmo_resume.errors import DataError, UserError
from olmo_resume.runs import jsonl
from olmo_resume.runs.jsonl import Record

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
STATUS = "status.json"
INDICES = "data-indices/steps.jsonl"  # Classic OLMo's rank*.tsv.gz may lie beside it.
ABANDONED = "abandoned"

Span = tuple[int, int]  # A first and a last step.


def require_logs(folder: Path) -> None:
    if not Path(folder, METRICS).is_file() and not Path(folder, EVENTS).is_file():
        problem = f"has no {METRICS}" if Path(folder).is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Give a run's save_folder, on a local disk.")


def read_rows(folder: Path, first: int | None = None, last: int | None = None) -> Iterator[Record]:
    """The rows of steps `first` to `last`, inclusive, without reading the others."""
    return jsonl.read(Path(folder, METRICS), first, last)


def last_row(folder: Path) -> Record | None:
    return jsonl.last(Path(folder, METRICS))


def read_events(folder: Path) -> list[Record]:
    """Every event in order of time, those of abandoned branches included."""
    records = list(jsonl.read(path := Path(folder, EVENTS)))
    events = [record for record in records if isinstance(record.get("event"), str)]
    jsonl.warn_of_damage(path, len(records) - len(events))
    for event in events:
        if event["event"] == "rollback" and type(event.get("to_step")) is not int:
            raise DataError(
                f"{path} is damaged: the rollback at step {event['step']} has no to_step. "
                "Restore the file from a copy, or remove that line."
            )
    return events


def logged_steps(folder: Path) -> list[Span]:
    """The steps that have rows. A gap ends where a job began, so it is sought only there."""
    first = next(read_rows(folder), None)
    last = last_row(folder)
    if first is None or last is None:
        return []
    gaps = []
    starts = {event["step"] for event in read_events(folder) if event["event"] == "start"}
    for step in starts:
        if first["step"] <= step < last["step"]:
            before = jsonl.last(Path(folder, METRICS), step) or first
            after = next(read_rows(folder, step + 1), last)
            gaps.append((before["step"] + 1, after["step"] - 1))
    return without([(first["step"], last["step"])], gaps)


def missing_steps(folder: Path) -> list[Span]:
    """The gaps between the log's first row and its last."""
    spans = logged_steps(folder)
    return without([(spans[0][0], spans[-1][1])], spans) if spans else []


def without(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    taken, left = _joined(others), []
    for first, last in spans:
        place = bisect_left(taken, first, key=lambda span: span[1])
        while place < len(taken) and taken[place][0] <= last:
            left.append((first, taken[place][0] - 1))
            first, place = taken[place][1] + 1, place + 1
        left.append((first, last))
    return [(first, last) for first, last in left if first <= last]


def _joined(spans: Iterable[Span]) -> list[Span]:
    """The same steps, in rising spans that do not overlap."""
    joined: list[Span] = []
    for first, last in sorted(spans):
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        elif first <= last:
            joined.append((first, last))
    return joined


def in_words(spans: Iterable[Span]) -> str:
    texts = [f"{a:,} to {b:,}" if a < b else f"{a:,}" for a, b in spans]
    word = "steps" if len(texts) > 1 or " " in texts[0] else "step"
    return f"{word} {', '.join(texts[:10])}{' and more' if texts[10:] else ''}"


def read_status(folder: Path) -> Record | None:
    """The run's status, or None if there is none that can be read."""
    with jsonl.reading(Path(folder, STATUS)) as file:
        status = jsonl.decode(file.read(jsonl.MAX_LINE_BYTES))
    return status if status and isinstance(status.get("state"), str) else None


def read_indices(
    folder: Path, first: int | None = None, last: int | None = None
) -> Iterator[tuple[int, list[int]]]:
    """The instances of each step's global batch, in order."""
    path = Path(folder, INDICES)
    for record in jsonl.read(path, first, last):
        indices = record.get("indices")
        if not isinstance(indices, list) or any(type(index) is not int for index in indices):
            raise DataError(
                f"{path} is damaged: step {record['step']} has no list of indices. "
                "Restore the file from a copy, or remove that line."
            )
        yield record["step"], indices
