"""Reads the records of a JSON file: one a line, or spread over lines, or in an array."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from olmo_resume.commands.prepare.decoding import check_decoded
from olmo_resume.commands.prepare.records import Repeating
from olmo_resume.errors import DataError

_BLOCK = 1 << 16
# Files that were joined with `cat` keep their byte-order marks.
_BLANKS, _BLANKS_AND_COMMA = re.compile(r"[\s\ufeff]*"), re.compile(r"\s*,?\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) == len(pairs):
        return found
    repeating = Repeating(found)
    repeating.twice = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
    return repeating


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def read_lines(text: TextIO, path: Path, limit: int) -> Iterator[tuple[object, str]]:
    """Each record, and where it is. `limit` is the most characters in one."""
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        where = f"{path}, line {number}"
        if len(line) > limit:
            raise _too_long(where, limit)
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise _invalid(where, error) from None
        check_decoded(line, path, number)
        yield record, where


def read_values(text: TextIO, path: Path, limit: int) -> Iterator[tuple[object, str]]:
    """The same for records that lines do not separate. Those of an array are taken out of it."""
    buffer = ""
    position = 0
    line = 1
    number = 0
    in_array = has_ended = False
    while True:
        start = (_BLANKS_AND_COMMA if in_array else _BLANKS).match(buffer, position).end()  # type: ignore[union-attr]
        here = line + buffer.count("\n", position, start)
        if buffer.startswith("]" if in_array else "[", start):
            position = start + 1
            line = here
            in_array = not in_array
            continue
        if has_ended and start == len(buffer) and not in_array:
            return
        try:
            record, stop = _DECODER.raw_decode(buffer, start)
        except RecursionError as error:
            raise _invalid(f"{path}, line {here}", error) from None
        except ValueError as error:  # As a rule, the rest of it is still to be read.
            at = getattr(error, "pos", start)
            is_cut = at > len(buffer) - 16 or str(error).startswith("Unterminated string")
            if has_ended or not is_cut:
                faulty = here + buffer.count("\n", start, at)
                raise _invalid(f"{path}, line {faulty}", error) from None
            if len(buffer) - position > limit:
                raise _too_long(f"{path}, the record at line {here}", limit) from None
            block = text.read(max(_BLOCK, len(buffer) - position))
            buffer = buffer[position:] + block
            position = 0
            has_ended = not block
            continue
        check_decoded(buffer[start:stop], path, here)
        position = stop
        line = here + buffer.count("\n", start, stop)
        number = number + 1
        yield record, f"{path}, record {number} (line {here})"


def _too_long(where: str, limit: int) -> DataError:
    return DataError(
        f"{where} is longer than the limit of {limit:,} characters. "
        "Write one JSON object a line, and split a document this long."
    )


def _invalid(where: str, error: Exception) -> DataError:
    reason = getattr(error, "msg", "it is too large or too deeply nested")
    return DataError(
        f"{where} is not valid JSON: {reason}. Write one whole JSON object a line, or one array "
        "of them, or copy the file again if it is truncated."
    )
