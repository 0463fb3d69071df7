"""A run's metrics as arrays, read at the speed that a million rows call for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from olmo_resume.errors import DataError
from olmo_resume.runs import jsonl
from olmo_resume.runs.history import METRICS

Columns = dict[str, np.ndarray]

# A value that a row lacks is a NaN to arithmetic, but has other bits than a NaN that was logged.
_ABSENT_BITS = 0x7FF8_0000_0000_0ABC
_ABSENT = float(np.int64(_ABSENT_BITS).view(np.float64))
_CHUNK_BYTES = 1 << 20
_UNREADABLE = ValueError, msgspec.DecodeError, RecursionError  # NaN, or damage.
_NO_FIELD_NAME = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # msgspec takes none of these.


def present(column: np.ndarray) -> np.ndarray:
    return column.view(np.int64) != _ABSENT_BITS


def logged(columns: Columns, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have a value of this key, and those values."""
    rows = present(columns[key])
    return columns["step"][rows], columns[key][rows]


def select(columns: Columns, rows: Any) -> Columns:
    return {key: column[rows] for key, column in columns.items()}


def between(columns: Columns, first: int, last: int) -> Columns:
    """The rows of these steps, inclusive."""
    return select(columns, slice(*np.searchsorted(columns["step"], [first, last + 1])))


def logged_keys(folder: Path) -> list[str]:
    """Every key that any row has, in the order of their first rows."""
    found: dict[str, Any] = {}
    knows_all = _decoder_of_only(found)
    for chunk in _chunks(Path(folder, METRICS)):
        try:
            knows_all.decode_lines(chunk)  # Far quicker than making a dict of each row.
        except _UNREADABLE:
            for row in filter(None, map(jsonl.decode, chunk.splitlines())):
                found |= row
            knows_all = _decoder_of_only(found)
    return list(found)


def _decoder_of_only(keys: Iterable[str]) -> msgspec.json.Decoder:
    """It fails on a row that has any other key."""
    names = {f"field{n}": key for n, key in enumerate(keys) if not _NO_FIELD_NAME.search(key)}
    specs: list[Any] = [(name, msgspec.Raw, None) for name in names]
    row_type = msgspec.defstruct("Row", specs, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row_type)


def _chunks(path: Path) -> Iterator[bytes]:
    with jsonl.reading(path) as file:
        while chunk := file.read(_CHUNK_BYTES) + jsonl.read_line(file):
            yield chunk


def read_columns(folder: Path, keys: Iterable[str], log: str = METRICS) -> Columns:
    """`step`, and a float64 array for each key. A digest becomes a number that is only for `==`."""
    path = Path(folder, log)
    fields = {f"field{number}": key for number, key in enumerate(dict.fromkeys(keys))}
    specs: list[Any] = [
        (name, str, None) if _is_digest(key) else (name, float, _ABSENT)
        for name, key in fields.items()
    ]
    is_quick = not any(map(_NO_FIELD_NAME.search, fields.values()))
    renamed = fields if is_quick else None
    row_type = msgspec.defstruct("Row", [("step", int), *specs], rename=renamed, gc=False)
    decoder = msgspec.json.Decoder(row_type)
    chunks: dict[str, list[np.ndarray]] = {key: [np.empty(0)] for key in ("step", *fields.values())}
    damaged = 0
    for chunk in _chunks(path):
        rows = _decoded(decoder, chunk) if is_quick else None
        if rows is None:
            rows = []
            for line in chunk.splitlines(keepends=True):
                if (record := jsonl.decode(line)) is None:
                    damaged += jsonl.is_damage(line)
                else:
                    values = [_value(key, record.get(key)) for key in fields.values()]
                    rows.append(row_type(record["step"], *values))
        for name, key in {"step": "step", **fields}.items():
            items: Iterable[Any] = map(attrgetter(name), rows)
            if _is_digest(key):
                items = [_ABSENT if text is None else hash(text) for text in items]
            chunks[key].append(np.fromiter(items, np.float64, len(rows)))
    jsonl.warn_of_damage(path, damaged)
    columns = {key: np.concatenate(chunks.pop(key)) for key in list(chunks)}
    steps = columns["step"] = columns["step"].astype(np.int64)
    if len(back := np.flatnonzero(np.diff(steps) <= 0)):
        raise DataError(
            f"{path} has step {steps[back[0] + 1]} after step {steps[back[0]]}, so it is not one "
            "history. If logs were joined or edited, restore the file that the run wrote."
        )
    return columns


def _decoded(decoder: msgspec.json.Decoder, chunk: bytes) -> list[Any] | None:
    try:
        rows = decoder.decode_lines(chunk)
    except _UNREADABLE:
        return None
    return rows if all(abs(row.step) < 2**53 for row in rows) else None


def _is_digest(key: str) -> bool:
    return key.startswith(("data/", "state/")) and key.endswith("digest")


def _value(key: str, value: Any) -> Any:
    if _is_digest(key):
        return None if value is None else str(value)
    if isinstance(value, int | float):
        with suppress(OverflowError):
            return float(value)
    return _ABSENT
