"""One file of token ids or mask bytes: raw, as OLMo writes them, or with a NumPy header.

Files are read by range and not mapped: a mapped file that shrinks kills the process with SIGBUS,
and thousands of mappings would hold thousands of descriptors.
"""

import io
import math
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from olmo_resume.errors import DataError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

_HEADER_LIMIT_BYTES = 4096
_NUMPY_MAGIC = (b"\x93NUMPY\x01\x00", b"\x93NUMPY\x02\x00", b"\x93NUMPY\x03\x00")
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": ((".gz",), "compressed"),
    b"\x28\xb5\x2f\xfd": ((".zst", ".zstd"), "compressed"),
    b"PK\x03\x04": ((".npz", ".zip"), "a zip archive"),
    b"version https://git-lfs": (("",), "a Git LFS pointer"),
}


@dataclass(frozen=True)
class ArrayFile:
    """Where a flat array lies."""

    location: str
    dtype: str
    count: int
    offset_bytes: int = 0

    @property
    def name(self) -> str:
        return redact(self.location)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def read(self, start: int, count: int) -> np.ndarray:
        first_byte = self.offset_bytes + start * self.itemsize
        with _reading(self.location):
            if remote.local_path(self.location):
                self._check_size()
            raw = remote.read_range(self.location, first_byte, count * self.itemsize)
        return np.frombuffer(raw, self.dtype)

    def _check_size(self) -> None:
        expected, found = self.offset_bytes + self.count * self.itemsize, remote.size(self.location)
        if found != expected:
            raise StorageError(
                f"{self.name} holds {found:,} bytes, but held {expected:,} when the job started: "
                "it was truncated or replaced. Put the file back, and resume."
            )


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(
            f"The data file {redact(location)} does not exist. Check the path (relative ones "
            "start at the working directory), or make token files with `olmo-resume prepare`."
        ) from None
    except IsADirectoryError:
        raise DataError(
            f"{location} is a folder. List its token files, or write ${{path.glob:FOLDER/*.npy}}."
        ) from None
    except PermissionError:
        raise DataError(f"{location} cannot be read. Check its permissions.") from None


def open_array(location: str, raw_dtype: str, setting: str) -> ArrayFile:
    """Measure the file. `raw_dtype`, which `setting` chose, applies if it has no header."""
    name = redact(location)
    with _reading(location):
        size = remote.size(location)
        head = remote.read_range(location, 0, min(size, _HEADER_LIMIT_BYTES))
    for magic, (endings, kind) in _OTHER_FORMATS.items():
        if head.startswith(magic) and name.endswith(endings):
            raise DataError(
                f"{name} is {kind}, not an array. Fetch or unpack the real file; "
                "if it is text, tokenize it with `olmo-resume prepare`."
            )
    if head.startswith(_NUMPY_MAGIC):
        array = _from_header(location, head, size)
    else:
        count, extra = divmod(size, np.dtype(raw_dtype).itemsize)
        if extra:
            raise DataError(
                f"{name} holds {size:,} bytes, which is no whole number of {raw_dtype} values. "
                f"Either it is truncated, and must be copied again, or {setting} is wrong"
                + (" and should be uint16." if size % 2 == 0 else ".")
            )
        array = ArrayFile(location, raw_dtype, count)
    if array.count == 0:
        raise DataError(f"The data file {name} is empty. Copy it again, or leave it out.")
    return array


def _from_header(location: str, head: bytes, size: int) -> ArrayFile:
    name, stream = redact(location), io.BytesIO(head[len(_NUMPY_MAGIC[0]) :])
    formats = np.lib.format
    parse = formats.read_array_header_1_0 if head[6] == 1 else formats.read_array_header_2_0
    try:
        shape, by_columns, dtype = parse(stream)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError):
        raise DataError(f"The NumPy header of {name} is damaged. Copy the file again.") from None
    if dtype.kind not in "uib" or (by_columns and len(shape) > 1):
        raise DataError(
            f"{name} holds {dtype}{' in Fortran order' if by_columns else ''}. "
            "Save it as a flat array of integers."
        )
    offset_bytes, count = len(_NUMPY_MAGIC[0]) + stream.tell(), math.prod(shape)
    expected = offset_bytes + count * dtype.itemsize
    if size != expected:
        raise DataError(
            f"{name} holds {size:,} bytes, but its NumPy header promises {expected:,}: it is "
            f"{'truncated' if size < expected else 'damaged'}. Copy the file again."
        )
    return ArrayFile(location, str(dtype), count, offset_bytes)


def check_ids(array: ArrayFile, ids: np.ndarray, start: int, vocab_size: int) -> None:
    """Refuse ids, read from token `start` on, that the model has no embedding for."""
    if ids.max() < vocab_size and (ids.dtype.kind == "u" or ids.min() >= 0):
        return
    outside = (ids >= vocab_size) | (ids < 0)
    at = int(outside.argmax())
    advice = "Check that the file was made with this model's tokenizer"
    if not array.offset_bytes:
        likely = _narrower_dtype(ids, vocab_size) if outside.mean() > 0.5 else None
        advice = (
            f"It was read as {array.dtype} but looks like {likely}: set memmap_dtype to {likely}"
            if likely
            else f"{advice}, and that memmap_dtype ({array.dtype}) is right"
        )
    raise DataError(
        f"{array.name} holds the token id {ids[at]} at position {start + at:,}, but "
        f"model.vocab_size is {vocab_size}. {advice}."
    )


def check_width(array: ArrayFile, ids: np.ndarray, vocab_size: int) -> None:
    """Refuse wide ids that were declared narrow: their halves all lie within the vocabulary."""
    likely = None
    while not array.offset_bytes and ids.itemsize < 8 and _looks_split(ids, vocab_size):
        ids = ids[: len(ids) // 2 * 2].view(f"uint{16 * ids.itemsize}")
        likely = ids.dtype
    if likely:
        raise DataError(
            f"{array.name} was read as {array.dtype} but looks like {likely}: every second "
            f"value is the empty upper half of a token id. Set memmap_dtype to {likely}."
        )


def _looks_split(ids: np.ndarray, vocab_size: int) -> bool:
    largest_upper = min((vocab_size - 1) >> (8 * ids.itemsize), 3)
    return len(ids) >= 64 and ids[1::2].max() <= largest_upper and len(np.unique(ids[::2])) > 8


def _narrower_dtype(ids: np.ndarray, vocab_size: int) -> str | None:
    for dtype in ("uint32", "uint16", "uint8"):
        fits = np.dtype(dtype).itemsize < ids.itemsize and ids.view(dtype).max() < vocab_size
        if fits and (dtype != "uint8" or vocab_size <= 512):
            return dtype
    return None
