"""Reads documents from text and JSON Lines files, in whatever way they were saved."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import zstandard

from olmo_resume.errors import DataError

LINE_LIMIT = 64 << 20  # Characters in one JSON line.
PIECE = 1 << 16  # A longer text is tokenized in pieces of about this many characters.
SEPARATORS = {"file": None, "paragraph": re.compile(r"\n[^\S\n]*\n"), "line": re.compile(r"\n")}
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.(gz|zstd?))?$", re.IGNORECASE)
_UNDECODED = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    ends_document: bool = True


@dataclass(frozen=True)
class ReadOptions:
    """How to read the inputs."""

    text_field: str = "text"
    split: str = "file"  # What one document of a text file is: a key of SEPARATORS.
    encoding: str | None = None  # For files with no byte-order mark. UTF-8 if None.


def read_pieces(
    path: Path, reading: ReadOptions, wrap: Callable[[BinaryIO], Any] = lambda file: file
) -> Iterator[Piece]:
    """The file's documents, stripped, with the empty ones left out."""
    try:
        with path.open("rb") as raw:
            stream = _decompressed(io.BufferedReader(wrap(raw), PIECE))
            head = stream.peek(PIECE)
            encoding = _encoding(head, reading.encoding)
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
            if _is_json(path, head.decode(encoding, "replace"), reading.text_field):
                yield from _json_documents(text, path, reading.text_field)
            else:
                yield from _text_documents(text, path, SEPARATORS[reading.split])
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        raise DataError(f"{path} is damaged or truncated ({error}). Copy it again.") from None
    except UnicodeError as error:
        raise DataError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the file.") from None


class _Zstandard(io.RawIOBase):
    """The library's own reader takes a truncated file for a shorter one."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._source, self._ready = source, bytearray()
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # A full buffer, so that how the file was cut into frames cannot change what `peek` sees.
        while len(self._ready) < len(buffer):
            # Little at a time, since four bytes can stand for 128 KiB.
            compressed = self._frame.unused_data or self._source.read(1024)
            if not compressed:
                if not self._frame.eof:
                    raise EOFError("it ends within a frame")
                break
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._ready += self._frame.decompress(compressed)
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        del self._ready[:count]
        return count


def _decompressed(stream: io.BufferedReader) -> io.BufferedReader:
    magic = stream.peek(4)
    if magic.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=stream), PIECE)  # type: ignore[type-var]
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return io.BufferedReader(_Zstandard(stream), PIECE)
    return stream


def _encoding(head: bytes, chosen: str | None) -> str:
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if chosen:
        return chosen
    # UTF-16 with no mark, in a mostly Latin script: every second byte is zero. The libraries that
    # guess encodings also take token files or cp1252 for UTF-16, and garbage would be trained on.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 10 * min(even, odd):
        as_text = head.decode("utf-16-be" if even > odd else "utf-16-le", "replace")
        if not re.search("[\x00-\x08\x0e-\x1a]", as_text):  # Unlike an array of small numbers.
            return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_json(path: Path, head: str, field: str) -> bool:
    if _JSON_NAME.search(path.name):
        return True
    first_line = head.lstrip().partition("\n")[0]
    return first_line.startswith('{"') and bool(re.search(f'"{re.escape(field)}" *:', first_line))


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise DataError(
            f"{path}, line {line}: this is not valid Unicode. Save the file as UTF-8, "
            "or name its encoding, as in --encoding cp1252."
        )


def _json_documents(text: TextIO, path: Path, field: str) -> Iterator[Piece]:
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
            record = json.loads(line, strict=False, object_pairs_hook=_Pairs)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too large or too deeply nested")
            raise DataError(
                f"{where} is not valid JSON: {reason}. Write one whole JSON object a line."
            ) from None
        if document := _text_of(record, field, where).strip():
            if not line.isascii():
                _check_decoded(line, path, number)
            if "\\u" in line and _UNDECODED.search(document):
                raise DataError(f"{where} has half of a \\u surrogate pair. Mend or remove it.")
            yield Piece(document)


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


def _text_documents(text: TextIO, path: Path, separator: re.Pattern | None) -> Iterator[Piece]:
    pending, begun, line = "", False, 1
    while True:
        block = text.read(PIECE)
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise DataError(
                f"{path}, line {line}: this is binary, not text. Leave the file out, or if it is "
                "UTF-16 pass --encoding utf-16-le."
            )
        _check_decoded(block, path, line)
        line += block.count("\n")
        parts = separator.split(pending + block) if separator else [pending + block]
        pending = parts.pop() if block else ""
        for part in parts:
            if (part := part.rstrip() if begun else part.strip()) or begun:
                yield Piece(part)
            begun = False
        if not block:
            return
        pending = pending if begun else pending.lstrip()
        if len(pending) > PIECE:
            # Before a space, where tokenizers split anyway.
            piece = pending[: max(pending.rfind(" "), 0)].rstrip() or pending.rstrip()
            if not piece and len(pending) > 16 * PIECE:
                raise DataError(
                    f"{path}, line {line}: over a million blanks in a row. Remove them."
                )
            yield Piece(piece, ends_document=False)
            pending, begun = pending[len(piece) :], True
