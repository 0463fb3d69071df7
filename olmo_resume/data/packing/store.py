"""Keeps each file's packs, so that they are made once. Any that is lost is made again."""

import logging
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from olmo_resume.data.blocks import read_list, write_list
from olmo_resume.data.packing.packer import Packs
from olmo_resume.data.packing.spans import Spans
from olmo_resume.errors import DataError
from olmo_resume.storage.files import locking

log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """What became of a file's documents. Its tokens are those kept, cut off and dropped."""

    documents: int = 0
    split_documents: int = 0
    cut_documents: int = 0
    dropped_documents: int = 0
    kept_tokens: int = 0
    cut_tokens: int = 0
    dropped_tokens: int = 0


class Summary(NamedTuple):
    checksum: str
    instances: int
    spans: int
    counts: Counts


Make = Callable[[], tuple[Packs, Counts]]

# A list has the summary, then the packs' offsets, then each span's start and length.
_HEAD = 3 + len(Counts._fields)


class PackStore:
    """Under a run's `train_data` folder, or else in memory. Needs no collective.

    What lies under one of the folders `elsewhere` is read there, and nothing is written to them.
    """

    def __init__(self, folder: Path | None = None, elsewhere: Sequence[Path] = ()) -> None:
        self.train_data, self._folder = folder, folder and folder / "packs"
        self._searched = [each / "packs" for each in (folder, *elsewhere) if each]
        self._held: dict[str, np.ndarray] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    @property
    def exists(self) -> bool:
        """Whether an earlier job has left packs."""
        return any(map(os.path.isdir, self._searched))

    def read(self, name: str, start: int, stop: int) -> np.ndarray | None:
        if name in self._held:
            return self._held[name][start:stop]
        found = (read_list(folder / name, start, stop) for folder in self._searched)
        return next((values for values in found if values is not None), None)

    def read_or_make(
        self, name: str, start: int, stop: int, make: Callable[[], np.ndarray], *, hold: bool
    ) -> np.ndarray:
        """With `hold`, a list that cannot be written stays in memory."""
        if (found := self.read(name, start, stop)) is not None:
            return found
        with self._locks[name]:
            values = None
            if folder := self._folder:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    # Where the file system has no locks, ranks only repeat each other's work.
                    was_begun = (lock := folder / f".{name}.lock").exists()
                    with locking(lock, wait_seconds=math.inf):
                        if (found := self.read(name, start, stop)) is not None:
                            return found
                        for draft in folder.glob(f".{name}.*.tmp") if was_begun else ():
                            draft.unlink(missing_ok=True)  # Of a job that was killed.
                        write_list(folder / name, values := make())
                        return values[start:stop]
                except OSError as error:
                    self._folder = None
                    log.warning(f"The packs stay in memory, as they cannot be stored: {error}")
            if values is None:
                values = self._held[name] if name in self._held else make()
            if hold:
                self._held[name] = values
            return values[start:stop]


class StoredPacks:
    """One list of a store, read by instance. It is made when it is first needed."""

    def __init__(
        self, store: PackStore, name: str, make: Make, *, file: str, checksum: str = ""
    ) -> None:
        """`checksum` is what the packs of this `file` were found to be, if they have been made."""
        self._store = store
        self._name = name
        self._make = make
        self._file, self._checksum = file, checksum
        self._summary: Summary | None = None

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            self._summary = self._checked(self._read(0, _HEAD, hold=bool(self._checksum)))
        return self._summary

    @property
    def is_made(self) -> bool:
        return self._store.read(self._name, 0, _HEAD) is not None

    def __len__(self) -> int:
        return self.summary.instances

    def spans(self, instance: int) -> Spans:
        first, last = self._read(_HEAD + instance, _HEAD + instance + 2).tolist()
        at = _HEAD + len(self) + 1
        return Spans(*self._read(at + 2 * first, at + 2 * last).reshape(-1, 2).T)

    def whole(self) -> Packs:
        values = self._read(_HEAD, _HEAD + len(self) + 1 + 2 * self.summary.spans, hold=False)
        offsets, spans = np.split(values, [len(self) + 1])
        return Packs(Spans(*spans.reshape(-1, 2).T), offsets)

    def _read(self, start: int, stop: int, *, hold: bool = True) -> np.ndarray:
        return self._store.read_or_make(self._name, start, stop, self._as_list, hold=hold)

    def _as_list(self) -> np.ndarray:
        packs, counts = self._make()
        values = np.empty(_HEAD + len(packs.offsets) + 2 * len(packs.spans), "<i8")
        head, offsets, spans = np.split(values, [_HEAD, _HEAD + len(packs.offsets)])
        offsets[:], spans[::2], spans[1::2] = packs.offsets, packs.spans.starts, packs.spans.lengths
        checksum = xxhash.xxh3_64_intdigest(values[_HEAD:].data) >> 1
        head[:] = checksum, len(packs), len(packs.spans), *counts
        self._checked(head)
        return values

    def _checked(self, head: np.ndarray) -> Summary:
        checksum, instances, spans, *counts = head.tolist()
        found = Summary(f"{checksum:016x}", instances, spans, Counts(*counts))
        if self._checksum not in ("", found.checksum):
            raise DataError(
                f"The documents of {self._file} are not those that the run has packed. Put back "
                "the files that say where they end, and its mask."
            )
        return found
