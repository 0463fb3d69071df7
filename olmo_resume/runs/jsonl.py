"""Files of one JSON object a line, each with a `step`, that a kill may cut at any byte."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from olmo_resume.errors import DataError, StorageError

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 32 << 20  # The indices of a batch of two million instances fit.
_BLOCK_BYTES = 1 << 16

Record = dict[str, Any]


def encode(record: Record) -> bytes:
    """Python writes the shortest text that reads back as the same float, and NaN as `NaN`."""
    return json.dumps(record, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def decode(line: bytes) -> Record | None:
    """The line's record, or None if it holds none."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(record, dict) and type(step := record.get("step")) is int and abs(step) < 2**53:
        return record
    return None


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a log. One that does not exist yet is empty."""
    try:
        with path.open("rb") if path.exists() else BytesIO() as file:
            yield file
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions."
        ) from error


def read_line(file: BinaryIO) -> bytes:
    line = file.readline(MAX_LINE_BYTES + 1)
    if len(line) > MAX_LINE_BYTES:
        raise _too_long(file)
    return line


def _too_long(file: BinaryIO) -> DataError:
    return DataError(
        f"{file.name} has a line of more than {MAX_LINE_BYTES >> 20} MiB, so it is not a log that "
        "olmo-resume wrote. Remove that line, or move the file away."
    )


def read(path: Path, first: int | None = None, last: int | None = None) -> Iterator[Record]:
    """Yield the records. With `first` or `last`, the file must be in order of step."""
    with reading(path) as file:
        file.seek(0 if first is None else offset_after(file, first - 1))
        damaged = 0
        while line := read_line(file):
            record = decode(line)
            if record is None:
                damaged += is_damage(line)
            elif last is not None and record["step"] > last:
                break
            else:
                yield record
        warn_of_damage(path, damaged)


def is_damage(unreadable_line: bytes) -> bool:
    """A last line that was cut short is expected after a kill, or while the run is live."""
    return unreadable_line.endswith(b"\n") and not unreadable_line.isspace()


def warn_of_damage(path: Path | str, lines: int) -> None:
    # A node that loses power can leave zeros in a log, and that must not stop a resume.
    if lines:
        log.warning("Passed over %d damaged line(s) in %s.", lines, path)


def line_start(file: BinaryIO, offset: int) -> int:
    """The start of the line that the offset lies in."""
    end = offset
    while end > 0:
        if offset - end > MAX_LINE_BYTES:
            raise _too_long(file)
        start = file.seek(max(end - _BLOCK_BYTES, 0))
        newline = file.read(end - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        end = start
    return 0


def offset_after(file: BinaryIO, step: int) -> int:
    """Bisect for the end of the last record at or before the step."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        start = file.seek(line_start(file, (low + high) // 2))
        record = None
        while record is None and file.tell() < high and (line := read_line(file)):
            record = decode(line)
        if record is not None and record["step"] <= step:
            low = file.tell()
        else:
            high = start
    return low


def extent(path: Path, steps: tuple[int, int] | None) -> tuple[int, int]:
    """The offset and the size of the records of these steps, or of the whole file."""
    with reading(path) as file:
        start = offset_after(file, steps[0] - 1) if steps else 0
        return start, (offset_after(file, steps[1]) if steps else file.seek(0, os.SEEK_END)) - start


def last(path: Path, at_most: int | None = None) -> Record | None:
    with reading(path) as file:
        end = file.seek(0, os.SEEK_END) if at_most is None else offset_after(file, at_most)
        while end > 0:
            end = file.seek(line_start(file, end - 1))
            if (record := decode(read_line(file))) is not None:
                return record
    return None


def repair_last_line(file: BinaryIO) -> None:
    """Finish or drop a last line with no newline, so that the next record starts a line."""
    file.seek(start := line_start(file, file.seek(0, os.SEEK_END)))
    if not (line := read_line(file)):
        return
    if decode(line) is None:
        log.info("Dropping the last line of %s, which was cut short.", file.name)
        file.truncate(start)
    else:
        file.write(b"\n")
