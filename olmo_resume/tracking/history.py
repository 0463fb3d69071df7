"""Read a run's logs. `folder` is a run folder, or one of its `abandoned/NAME` folders."""

from collections.abc import Iterator
from pathlib import Path

from olmo_resume.errors import DataError
from olmo_resume.tracking import jsonl
from olmo_resume.tracking.jsonl import Record

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
STATUS = "status.json"
INDICES = "data-indices/steps.jsonl"  # Classic OLMo's rank*.tsv.gz may lie beside it.
ABANDONED = "abandoned"


def read_rows(folder: Path, first: int | None = None, last: int | None = None) -> Iterator[Record]:
    """The rows of steps `first` to `last`, inclusive, without reading the others."""
    return jsonl.read(Path(folder, METRICS), first, last)


def last_row(folder: Path) -> Record | None:
    return jsonl.last(Path(folder, METRICS))


def read_events(folder: Path) -> list[Record]:
    """Every event in order of time, those of abandoned branches included."""
    records = jsonl.read(Path(folder, EVENTS))
    return [record for record in records if isinstance(record.get("event"), str)]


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
