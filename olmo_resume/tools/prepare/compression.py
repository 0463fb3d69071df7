"""Opens a compressed stream, by its first bytes. A truncated one is an error."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zstandard

from olmo_resume.errors import require

SUFFIX = r"(\.(gz|gzip|zstd?|xz|lzma|bz2|lz4|br))"
# Brotli has no signature, and `train.br` is Breton.
_BROTLI_NAME = re.compile(r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|arrow)\.br$", re.IGNORECASE)
ERRORS = (EOFError, zlib.error, zstandard.ZstdError, lzma.LZMAError)
BUFFER_BYTES = 1 << 16


def decompressed(stream: io.BufferedReader, path: Path) -> io.BufferedReader:
    """gzip and zstd do without pyarrow, which is optional, and which refuses zstd's long mode."""
    magic = stream.peek(10)
    inner: Any
    if magic.startswith(b"\x1f\x8b"):
        inner = gzip.GzipFile(fileobj=stream)
    elif magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        inner = _Frames(stream, zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj)
    elif magic.startswith((b"\xfd7zXZ\0", b"]\0\0")):
        inner = _Frames(stream, lzma.LZMADecompressor)
    elif re.match(rb"BZh\d(1AY&SY|\x17rE8P)", magic):
        inner = _through_pyarrow(stream, path, "bz2")
    elif magic.startswith(b"\x04\x22\x4d\x18"):
        inner = _through_pyarrow(stream, path, "lz4")
    elif _BROTLI_NAME.search(path.name):
        inner = _through_pyarrow(stream, path, "brotli")
    else:
        return stream
    return io.BufferedReader(inner, BUFFER_BYTES)


def _through_pyarrow(stream: io.BufferedReader, path: Path, codec: str) -> Any:
    require(f"Reading {path}", "pyarrow", "pyarrow")
    import pyarrow

    return pyarrow.CompressedInputStream(stream, codec)


class _Frames(io.RawIOBase):
    """The libraries' own readers take a truncated or damaged last frame for the end."""

    def __init__(self, source: io.BufferedReader, new_frame: Callable[[], Any]) -> None:
        self._source, self._ready = source, bytearray()
        self._new_frame, self._frame = new_frame, new_frame()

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
                self._frame = self._new_frame()
            self._ready += self._frame.decompress(compressed)
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        del self._ready[:count]
        return count
