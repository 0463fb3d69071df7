"""Opens a file that may be compressed. A truncated or damaged one raises EOFError or OSError."""

import bz2
import io
import lzma
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from olmo_resume.errors import require

SUFFIX = r"(\.(gz|gzip|zstd?|xz|lzma|bz2|lz4|br))"
BUFFER_BYTES = 1 << 16
# The formats that xopen lacks. A bare `train.br` is Breton.
_PYARROW_CODECS = {
    "lz4": re.compile(r"\.lz4$", re.IGNORECASE),
    "brotli": re.compile(r"\.(jsonl?|ndjson|txt|md|csv|tsv|parquet|arrow)\.br$", re.IGNORECASE),
}


def decompressed(file: io.BufferedReader, path: Path) -> io.BufferedReader:
    """The file's contents, which for a plain file is `file` itself."""
    stream = _open(file, path)
    if stream is file:
        return file
    if isinstance(stream, bz2.BZ2File | lzma.LZMAFile):
        # Otherwise they take a damaged second stream, as of pbzip2 or `cat`, for the file's end.
        stream._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
    return io.BufferedReader(_OneKindOfError(stream), BUFFER_BYTES)


def _open(file: io.BufferedReader, path: Path) -> Any:
    for codec, name in _PYARROW_CODECS.items():
        if name.search(path.name):
            require(f"Reading {path}", "pyarrow", "pyarrow")
            import pyarrow

            return pyarrow.CompressedInputStream(file, codec)
    if not re.search(f"{SUFFIX}$", path.name, re.IGNORECASE) and not find_spec("xopen"):
        return file  # Plain text needs no optional package.
    require(f"Reading {path}", "xopen", "xopen")
    from xopen import xopen

    return xopen(file, "rb", threads=0)  # With threads it would start other programs.


class _OneKindOfError(io.RawIOBase):
    """Each codec has errors of its own, and which codecs xopen uses depends on the machine."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except OSError:
            raise
        except Exception as error:
            raise EOFError(str(error)) from None
