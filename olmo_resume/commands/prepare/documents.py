"""Reads a file's documents: plain text, JSON Lines, CSV, Parquet or Arrow."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from olmo_resume.commands.prepare import compression, tables
from olmo_resume.errors import DataError, from_os_error

LINE_LIMIT = 64 << 20  # Characters in one JSON line, or one CSV field.
BLOCK = 1 << 16  # Plain text is read in blocks of this many characters.
SEPARATORS = {"file": None, "paragraph": re.compile(r"\n[^\S\n]*\n"), "line": re.compile(r"\n")}


def _ending(suffixes: str) -> re.Pattern[str]:
    return re.compile(rf"\.({suffixes}){compression.SUFFIX}?$", re.IGNORECASE)


JSON_NAME, CSV_NAME = _ending("jsonl?|ndjson|jsonlines"), _ending("csv|tsv")
TABLE_NAME, TEXT_NAME = _ending("parquet|parq|pq|arrows?|feather"), _ending("txt|text|raw")
_PROSE_NAME = _ending("txt|text|md")
_ARRAY_NAME = _ending("npy|bin|idx|ds")
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # Those that a byte-order mark declares.
_NOT_TEXT = (
    (rb"version https://git-lfs.github.com/spec/v1\r?\noid ", "a Git LFS pointer", "git lfs pull"),
    (rb"/annex/objects/\w+-s\d+--", "a git-annex pointer", "git annex get"),
    (rb"PK\x03\x04", "a zip archive", "unzip"),
    (rb".{257}ustar(  )?\0", "a tar archive", "tar -xf"),
)


class Fragment(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    ends_document: bool = True


@dataclass(frozen=True)
class ReadOptions:
    """How to read the inputs."""

    text_field: str = "text"
    split: str = "file"  # What one document of a text file is: a key of SEPARATORS.
    encoding: str = "utf-8"  # For files with no byte-order mark.


@dataclass
class FileRead:
    """What a file held."""

    path: str
    format: str = "text"
    documents: int = 0
    empty: int = 0  # Records with no text, which are left out.
    held_out: int = 0
    quoting_eos: int = 0


def read_fragments(
    path: Path,
    reading: ReadOptions,
    tally: FileRead,
    on_open: Callable[[BinaryIO], object] = lambda file: None,
) -> Iterator[Fragment]:
    """The file's documents, stripped, with the empty ones left out."""
    try:
        with path.open("rb", compression.BUFFER_BYTES) as raw:
            on_open(raw)
            yield from _read(raw, path, reading, tally)  # type: ignore[arg-type]
    except UnicodeError as error:
        raise DataError(
            f"{path} cannot be decoded ({error}): it is binary, damaged or in another encoding. "
            "Leave it out with --exclude, or name its encoding with --encoding."
        ) from None
    except (EOFError, OSError) as error:
        if not isinstance(error, OSError) or error.errno is None:
            raise DataError(
                f"{path} is damaged or truncated, or is not what its name says ({error}). "
                "Copy it again, or rename it."
            ) from None
        message = f"Cannot read {path}: {error.strerror}. Check the file."
        raise from_os_error(error, message, DataError) from None


def _read(
    raw: io.BufferedReader, path: Path, reading: ReadOptions, tally: FileRead
) -> Iterator[Fragment]:
    never_empty = TABLE_NAME.search(path.name) or re.search(f"{compression.SUFFIX}$", path.name)
    if never_empty and not raw.peek(1):
        raise DataError(f"{path} is empty, with no text. Copy it again, or leave it out.")
    stream, field = compression.decompressed(raw, path), reading.text_field
    head = stream.peek(compression.BUFFER_BYTES)
    for signature, kind, command in _NOT_TEXT:
        if re.match(signature, head, re.DOTALL):
            raise DataError(f"{path} is {kind}, not the text itself. Run `{command}` first.")
    if table := tables.table_format(head):
        tally.format, seekable = table, stream is raw and raw.seekable()
        return _records(tables.read_column(stream, path, field, seekable=seekable), tally)
    if TABLE_NAME.search(path.name):
        raise DataError(
            f"{path} is not Parquet or Arrow: it begins with {head[:20]!r}. Download it again."
        )
    declared = json.detect_encoding(head)
    encoding = declared if declared in _MARKED_ENCODINGS else reading.encoding
    text = io.TextIOWrapper(stream, encoding, "surrogateescape")
    start = head.decode(encoding, "replace")
    if _ARRAY_NAME.search(path.name) and "\0" in start:
        raise DataError(f"{path} is binary, not text. If it holds tokens, name it in data.paths.")
    if "\0" in start[:4]:  # Before it is reported as bad JSON, or as a missing column.
        raise _binary_error(path, line=1)
    if _is_json(path, start, field):
        tally.format = "JSON Lines"
        return _records(_json_documents(text, path, field), tally)
    if CSV_NAME.search(path.name):
        tally.format = "CSV"
        return _records(_csv_documents(text, path, field), tally)
    return _text_documents(text, path, SEPARATORS[reading.split])


def _records(texts: Iterable[str | None], tally: FileRead) -> Iterator[Fragment]:
    for text in texts:
        if text := text and text.strip():
            yield Fragment(text)
        else:
            tally.empty += 1


def _is_json(path: Path, head: str, field: str) -> bool:
    if JSON_NAME.search(path.name):
        return True
    first_line, line_end, _ = head.lstrip().partition("\n")
    if not first_line.startswith('{"'):
        return False
    if re.search(f'"{re.escape(field)}" *:', first_line):
        return True
    # Records whose text has another key. One may be longer than the head.
    is_object = first_line.rstrip().endswith("}") or not line_end
    return is_object and not _PROSE_NAME.search(path.name)


def _binary_error(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: this is binary, or UTF-16 with no byte-order mark. Leave the file "
        "out with --exclude, save it as UTF-8, or, if all the inputs are like it, pass "
        "--encoding utf-16-le (utf-16-be if it is big-endian)."
    )


def _undecoded_at(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    if (at := _undecoded_at(text)) is not None:
        line = first_line + text.count("\n", 0, at)
        raise DataError(
            f"{path}, line {line}: this is not valid Unicode. Save the file as UTF-8, "
            "or, if all the inputs are like it, name their encoding, as in --encoding cp1252."
        )


def _json_documents(text: TextIO, path: Path, field: str) -> Iterator[str]:
    decode = json.JSONDecoder(strict=False, object_pairs_hook=_Pairs).decode
    for number, line in enumerate(iter(lambda: text.readline(LINE_LIMIT + 1), ""), 1):
        where = f"{path}, line {number}"
        if len(line) > LINE_LIMIT:
            raise DataError(
                f"{where} is longer than the limit of {LINE_LIMIT:,} characters. "
                "Write one JSON object a line, and split a document this long."
            )
        # Files that were joined with `cat` keep their byte-order marks.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            record = [] if line == "[" else decode(line)  # An array over many lines.
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large or too deeply nested")
            raise DataError(
                f"{where} is not valid JSON: {reason}. Write one whole JSON object a line, "
                "or copy the file again if it is truncated."
            ) from None
        document = _text_of(record, field, where)
        _check_decoded(line, path, number)
        if _undecoded_at(document) is not None:
            raise DataError(f"{where} has half of a \\u surrogate pair. Mend or remove it.")
        yield document


class _Pairs(list):
    """A JSON object that still shows a repeated key."""


def _text_of(record: object, field: str, where: str) -> str:
    if not isinstance(record, _Pairs):
        raise DataError(
            f'{where} is not a JSON object. Write one a line, as in {{"{field}": "..."}}; '
            "`jq -c '.[]'` unpacks an array."
        )
    values = [value for key, value in record if key == field]
    if not values:
        keys = ", ".join(ascii(key[:40]) for key, _ in record[:8]) or "none"
        raise DataError(
            f'{where} has no "{field}" field (its fields: {keys}). '
            "Name the right one with --text-field, or remove the line."
        )
    if len(values) > 1 or not isinstance(values[0], str):
        fault = "is given twice" if len(values) > 1 else "is not a string"
        raise DataError(f'{where}: the "{field}" field {fault}. Mend or remove the line.')
    return values[0]


def _csv_documents(text: TextIO, path: Path, field: str) -> Iterator[str]:
    csv.field_size_limit(LINE_LIMIT)
    header, header_line = text.readline(BLOCK), 1
    while header.isspace():
        header, header_line = text.readline(BLOCK), header_line + 1
    if not header:
        return
    _check_decoded(header, path, header_line)
    marks = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    columns = {m: [name.strip() for name in next(csv.reader([header], delimiter=m))] for m in marks}
    if not any(field in names for names in columns.values()):
        columns = {mark: [name.lower() for name in names] for mark, names in columns.items()}
        field = field.lower()
    mark = next((mark for mark in marks if columns[mark].count(field) == 1), None)
    if mark is None:
        raise DataError(
            f'{path} has no one column "{field}" in its first line, {header.strip()[:100]!a}. Name '
            "the right one with --text-field, and begin the file with its header."
        )
    names, rows = columns[mark], csv.reader(text, delimiter=mark, strict=True)
    try:
        for row in rows:
            if len(row) < len(names) and not "".join(row).strip():
                continue
            if len(row) != len(names):
                raise csv.Error(f"it has {len(row)} fields, and the first line {len(names)}")
            _check_decoded(document := row[names.index(field)], path, header_line + rows.line_num)
            yield document
    except csv.Error as error:
        raise DataError(
            f"{path}, line {header_line + rows.line_num} is not valid CSV: {error}. Put texts in "
            "quotes, or copy the file again if it is truncated."
        ) from None


def _text_documents(text: TextIO, path: Path, separator: re.Pattern | None) -> Iterator[Fragment]:
    pending, begun, line = "", False, 1
    while True:
        block = text.read(BLOCK)
        if "\0" in block:
            raise _binary_error(path, line=line + block.count("\n", 0, block.index("\0")))
        _check_decoded(block, path, line)
        line += block.count("\n")
        parts = separator.split(pending + block) if separator else [pending + block]
        pending = parts.pop() if block else ""
        for part in parts:
            if (part := part.rstrip() if begun else part.strip()) or begun:
                yield Fragment(part)
            begun = False
        if not block:
            return
        pending = pending if begun else pending.lstrip()
        if len(pending) > BLOCK:
            # Blanks are held back, since the document may end after them.
            if not (part := pending.rstrip()) and len(pending) > 16 * BLOCK:
                raise DataError(
                    f"{path}, line {line}: over a million blanks in a row. Remove them."
                )
            yield Fragment(part, ends_document=False)
            pending, begun = pending[len(part) :], True
