"""Reads the rows of a CSV file, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from olmo_resume.commands.prepare.decoding import check_decoded
from olmo_resume.commands.prepare.records import columns_to_read, what_is_sought
from olmo_resume.errors import DataError

_LONGEST_HEADER, _MOST_TITLE_LINES = 1 << 16, 20


class Header(NamedTuple):
    delimiter: str
    width: int
    columns: dict[str, int]  # Those to read, and their places.
    line: int
    title_lines: int
    is_spaced: bool  # Whether a space follows each delimiter.


def read_header(text: TextIO, path: Path, field: str | None) -> Header | None:
    """The first line that names the documents' column, below any title. None if it is empty."""
    marks = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    above: list[str] = []
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_HEADER), ""), 1):
        check_decoded(line, path, number)
        if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', line, re.IGNORECASE):
            marks = declared[1]
            continue
        for mark in marks:
            names = [name.strip() for name in _cells(line, mark)]
            if (columns := _columns(names, field)) and _is_title(above, mark, len(names)):
                return Header(
                    delimiter=mark,
                    width=len(names),
                    columns=columns,
                    line=number,
                    title_lines=sum(map(_is_filled, above)),
                    is_spaced=f"{mark} " in line,
                )
        above.append(line)
        if sum(map(_is_filled, above)) > _MOST_TITLE_LINES:
            break
    if (first := next(filter(_is_filled, above), None)) is None:
        return None
    raise DataError(
        f"{path} has no one column for a {what_is_sought(field)} in its first line, "
        f"{first.strip()[:100]!a}, or below a title. Name the right one with --text-field, and "
        "begin the file with its header."
    )


def _cells(line: str, mark: str) -> list[str]:
    return next(csv.reader([line], delimiter=mark), [])


def _is_filled(line: str) -> bool:
    return bool(line.strip(' ,;\t\n"'))


def _columns(names: list[str], field: str | None) -> dict[str, int]:
    """By their exact names, or else in any case."""
    folded = [field if field and n.lower() == field.lower() else n.lower() for n in names]
    for spelt in (names, folded):
        if wanted := columns_to_read(spelt, field):
            is_clear = all(spelt.count(name) == 1 for name in wanted)
            return {name: spelt.index(name) for name in wanted} if is_clear else {}
    return {}


def _is_title(lines: list[str], mark: str, width: int) -> bool:
    """Whether the lines are no table, in which some cell just happens to be "text"."""
    if not lines or not _is_filled(lines[-1]):
        return True
    filled = [sum(bool(cell.strip()) for cell in _cells(line, mark)) for line in lines]
    return all(cells < width for cells in filled) or (width == 1 and len(lines) == 1)


def read_rows(text: TextIO, path: Path, header: Header, limit: int) -> Iterator[tuple[object, str]]:
    """Each row, and where it is. `limit` is the most characters in a field."""
    csv.field_size_limit(limit)
    rows = csv.reader(
        text, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    try:
        for row in rows:
            if len(row) < header.width and not "".join(row).strip():
                continue
            if len(row) != header.width:
                raise csv.Error(f"it has {len(row)} fields, and the header {header.width}")
            fields, line = {}, header.line + rows.line_num
            for name, place in header.columns.items():
                check_decoded(row[place], path, line)
                fields[name] = row[place] or None
            yield fields, f"{path}, line {line}"
    except csv.Error as error:
        raise DataError(
            f"{path}, line {header.line + rows.line_num} is not valid CSV: {error}. Put texts in "
            "quotes, or copy the file again if it is truncated."
        ) from None
