"""Reads a file's documents: plain text, JSON, CSV, Parquet or Arrow."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from olmo_resume.commands.prepare import compression, csv_files, json_files, tables
from olmo_resume.commands.prepare.decoding import check_decoded, undecoded_at
from olmo_resume.commands.prepare.records import DOCUMENTS, Fragment, Holds, Row, document_in
from olmo_resume.errors import DataError, from_os_error

LINE_LIMIT = 64 << 20  # Characters in one JSON record, or one CSV field.
BLOCK = 1 << 16  # Plain text is read in blocks of this many characters.
SEPARATORS = {"file": None, "paragraph": re.compile(r"\n[^\S\n]*\n"), "line": re.compile(r"\n")}


def _ending(suffixes: str) -> re.Pattern[str]:
    return re.compile(rf"\.({suffixes}){compression.SUFFIX}?$", re.IGNORECASE)


JSON_NAME, CSV_NAME = _ending("jsonl?|ndjson|jsonlines"), _ending("csv|tsv")
TABLE_NAME, TEXT_NAME = _ending("parquet|parq|pq|arrows?|feather"), _ending("txt|text|raw")
_PROSE_NAME = _ending("txt|text|md")
_ARRAY_NAME = _ending("npy|bin|idx|ds")
# An array, or an object that goes on in the next line.
_SPREAD_JSON = re.compile(r"\s*(\[|\{([^\n]*[,\[{])?[ \t]*[\r\n])")
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # Those that a byte-order mark declares.
_NOT_TEXT = (
    (rb"version https://git-lfs.github.com/spec/v1\r?\noid ", "a Git LFS pointer", "git lfs pull"),
    (rb"/annex/objects/\w+-s\d+--", "a git-annex pointer", "git annex get"),
    (rb"PK\x03\x04", "a zip archive", "unzip"),
    (rb".{257}ustar(  )?\0", "a tar archive", "tar -xf"),
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read the inputs."""

    text_field: str | None = None  # Or else the usual ones.
    split: str = "file"  # What one document of a text file is: a key of SEPARATORS.
    encoding: str = "utf-8"  # For files with no byte-order mark.


@dataclass
class FileRead:
    """What a file held."""

    path: str
    format: str = "text"
    documents: int = 0
    empty: int = 0  # Records with no text, which are left out.
    quoting_eos: int = 0
    holds: Holds | None = None  # Known from its first document,
    field: str | None = None  # as is the field that has it.
    title_lines: int = 0  # Above a CSV file's header.


def read_fragments(
    path: Path,
    reading: ReadOptions,
    tally: FileRead,
    on_open: Callable[[BinaryIO], object] = lambda file: None,
) -> Iterator[Fragment | Row]:
    """The file's documents, all of one kind. Texts are stripped, and empty ones left out."""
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
) -> Iterator[Fragment | Row]:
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
        return _documents(tables.read_rows(stream, path, field, seekable=seekable), field, tally)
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
        is_lines = not _SPREAD_JSON.match(start)
        tally.format = "JSON Lines" if is_lines else "JSON"
        read = json_files.read_lines if is_lines else json_files.read_values
        return _documents(read(text, path, LINE_LIMIT), field, tally)
    if CSV_NAME.search(path.name):
        tally.format = "CSV"
        if (header := csv_files.read_header(text, path, field)) is None:
            return iter(())
        tally.title_lines = header.title_lines
        return _documents(csv_files.read_rows(text, path, header, LINE_LIMIT), field, tally)
    return _text_documents(text, path, SEPARATORS[reading.split], tally)


def _documents(
    records: Iterable[tuple[object, str]], field: str | None, tally: FileRead
) -> Iterator[Fragment | Row]:
    for record, where in records:
        if (document := document_in(record, field, where)) is None:
            tally.empty += 1
            continue
        holds: Holds = "text"
        if isinstance(document, Row):
            holds, tally.field = document.holds, tally.field or document.key
        elif undecoded_at(document.text) is not None:
            raise DataError(f"{where} has half of a \\u surrogate pair. Mend or remove it.")
        if tally.holds not in (None, holds):
            raise mixed_kinds(f"{where} holds {holds}", f"the records before it {tally.holds}")
        tally.holds = holds
        yield document


def mixed_kinds(one: str, other: str) -> DataError:
    return DataError(
        f"{one}, and {other}. Prepare each kind with an --output of its own, and name both in the "
        "config. Or choose one field with --text-field, or leave files out with --exclude."
    )


def _is_json(path: Path, head: str, field: str | None) -> bool:
    if JSON_NAME.search(path.name):
        return True
    is_prose = _PROSE_NAME.search(path.name)
    has_field = re.compile(f'"({re.escape(field) if field else "|".join(DOCUMENTS)})" *:').search
    if _SPREAD_JSON.match(head):
        return not is_prose and bool(re.match(r'[\s\[]*\{\s*"', head) and has_field(head))
    first_line, line_end, _ = head.lstrip().partition("\n")
    if not first_line.startswith('{"'):
        return False
    if has_field(first_line):
        return True
    # Records whose text has another key. One may be longer than the head.
    is_object = first_line.rstrip().endswith("}") or not line_end
    return is_object and not is_prose


def _binary_error(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: this is binary, or UTF-16 with no byte-order mark. Leave the file "
        "out with --exclude, save it as UTF-8, or, if all the inputs are like it, pass "
        "--encoding utf-16-le (utf-16-be if it is big-endian)."
    )


def _text_documents(
    text: TextIO, path: Path, separator: re.Pattern | None, tally: FileRead
) -> Iterator[Fragment]:
    pending = ""
    begun = False
    line = 1
    while True:
        block = text.read(BLOCK)
        if "\0" in block:
            raise _binary_error(path, line=line + block.count("\n", 0, block.index("\0")))
        check_decoded(block, path, line)
        line += block.count("\n")
        if block.strip():
            tally.holds = "text"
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
