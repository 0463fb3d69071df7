"""A token file while it is written, with its documents' ends and its mask beside it."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from olmo_resume.commands.prepare.encoded import Stretch
from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.record import ENDS_DTYPE, MASK_DTYPE, Content, SideFile

ENDS, MASK = ".ends", ".mask"


class Written(NamedTuple):
    tokens: int = 0
    documents: int = 0  # Those that end in it.
    has_mask: bool = False


def file_sizes(path: Path, written: Written, dtype: str) -> dict[Path, int]:
    """The bytes in each of the part's files."""
    sizes = {
        path: written.tokens * np.dtype(dtype).itemsize,
        path.with_suffix(ENDS): written.documents * np.dtype(ENDS_DTYPE).itemsize,
    }
    return sizes | ({path.with_suffix(MASK): written.tokens} if written.has_mask else {})


def append_to(path: Path, written: Written, stretch: Stretch) -> Written:
    _append(path, stretch.ids)
    _append(path.with_suffix(ENDS), (stretch.ends + written.tokens).astype(ENDS_DTYPE))
    if stretch.mask is not None:
        _append(path.with_suffix(MASK), stretch.mask.astype(MASK_DTYPE))
    return Written(
        tokens=written.tokens + len(stretch.ids),
        documents=written.documents + len(stretch.ends),
        has_mask=stretch.mask is not None,
    )


def _append(path: Path, values: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(values.data)


def seal(path: Path, written: Written, dtype: str, eos_id: int) -> Content:
    """End the last document, if it goes on in the next part, and hash what is on the disk."""
    ends = ArrayFile(str(path.with_suffix(ENDS)), ENDS_DTYPE, written.documents)
    if not ends.count or ends.read(ends.count - 1, 1)[0] != written.tokens:
        with open(ends.location, "ab") as file:
            file.write(np.array([written.tokens], ENDS_DTYPE).data)
            file.flush()
            os.fsync(file.fileno())
        ends = ArrayFile(ends.location, ENDS_DTYPE, ends.count + 1)
    scan = _Scan(eos_id, written.tokens)
    whole = ArrayFile(str(path), dtype, written.tokens).hash_whole(scan.add)
    mask = ArrayFile(str(path.with_suffix(MASK)), MASK_DTYPE, written.tokens)
    described = _describe(ends)
    return Content(
        hash=whole,
        largest_id=scan.largest_id,
        ends=described,
        mask=_describe(mask) if written.has_mask else None,
        ends_at_eos=not written.has_mask and scan.ends_by_eos.hexdigest() == described.hash,
    )


def _describe(array: ArrayFile) -> SideFile:
    return SideFile(name=Path(array.location).name, count=array.count, hash=array.hash_whole())


class _Scan:
    """Finds a part's largest id, and hashes the ends that its EOS tokens would give."""

    def __init__(self, eos_id: int, tokens: int) -> None:
        self._eos_id = eos_id
        self._tokens = tokens
        self._position = 0
        self.largest_id, self.ends_by_eos = 0, xxhash.xxh3_64()

    def add(self, ids: np.ndarray) -> None:
        is_last = ids == self._eos_id
        is_last[-1] |= self._position + len(ids) == self._tokens
        self.ends_by_eos.update((np.flatnonzero(is_last) + self._position + 1).astype("<u4").data)
        self.largest_id = max(self.largest_id, int(ids.max()))
        self._position += len(ids)
