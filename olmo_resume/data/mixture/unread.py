"""The rest of a pass that began in OLMo's order, or at another sequence length.

No formula gives what such a pass has left, so it is listed: once for each file, in time
proportional to the file's instances. The lists are a cache, and any that is missing is made again.
"""

import itertools
import logging
import math
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from msgspec.structs import replace

from olmo_resume.data.blocks import read_list, write_list
from olmo_resume.data.mixture.shuffles import key_of, keyed, permuted
from olmo_resume.data.mixture.state import Cursor, Mixture, PlainEpoch, Reading
from olmo_resume.data.order import EpochOrder
from olmo_resume.data.packing.spans import Spans
from olmo_resume.errors import DataError, StorageError
from olmo_resume.storage import activity
from olmo_resume.storage.files import locking

log = logging.getLogger(__name__)

_PIECE = 1 << 16
_FILE_NAME = re.compile(r"\.?([0-9a-f]{16})(\.\w+\.tmp)?")  # Of a list, or of its draft.


def file_key(seed: int, cursor: Cursor) -> int:
    """With the number of the pass, this keys the file's shuffle."""
    return key_of(seed, cursor.key)


class UnreadLists:
    """Kept under `folder`, or else in a temporary one. Needs no collective.

    A list begins with its length and its checksum.
    """

    def __init__(self, folder: Path | None) -> None:
        self._orders, self._folder = folder, folder and folder / "unread"
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def measured(
        self, cursors: Sequence[Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        """The cursors, each at the start of its list."""
        self.make(cursors, seed, plain)
        found = []
        for cursor in cursors:
            left, checksum = self._head(cursor, seed, plain) or self._lost()
            gone = cursor.size - left
            found.append(replace(cursor, taken=gone, overlapping=gone, checksum=checksum))
        return found

    def read(
        self, cursor: Cursor, seed: int, plain: PlainEpoch | None, start: int, stop: int
    ) -> np.ndarray | None:
        """Part of the file's list, or None if that is missing or damaged."""
        values = self._read(self._name(cursor, seed, plain), start + 2, stop + 2)
        if values is None or (head := self._head(cursor, seed, plain)) is None:
            return None
        if head[1] != cursor.checksum:
            raise DataError(
                "The epoch that this run was in when its data was edited is shuffled differently "
                "here. Install the NumPy release that it had, or copy the run's train_data/ into "
                "the save folder."
            )
        return values

    def make(
        self,
        cursors: Sequence[Cursor],
        seed: int,
        plain: PlainEpoch | None,
        suspect: Cursor | None = None,
    ) -> None:
        """Make those lists that are missing, and that of `suspect` if it is damaged anywhere."""

        def is_there(cursor: Cursor) -> bool:
            activity.note()
            if (head := self._head(cursor, seed, plain)) is None or cursor != suspect:
                return head is not None
            return self._read(self._name(cursor, seed, plain), 0, head[0] + 2) is not None

        def make_in(folder: Path) -> None:
            plainly = cache(lambda: read_plainly(self._orders, plain))
            for is_first_try in (True, False):
                if not (missing := list(itertools.filterfalse(is_there, cursors))):
                    return
                folder.mkdir(parents=True, exist_ok=True)
                with locking(folder / ".lock", wait_seconds=math.inf):
                    # Another rank has made them. Look at the rest without keeping others waiting.
                    if is_first_try and is_there(missing[-1]):
                        continue
                    for cursor in itertools.filterfalse(is_there, missing):
                        began_plainly = cursor.earlier[0].plain_start is not None
                        rest = _unread(cursor, seed, plainly() if began_plainly else None)
                        _write(folder / self._name(cursor, seed, plain), rest)
                    return

        if not cursors:
            return
        if self._folder is not None:
            try:
                return make_in(self._folder)
            except OSError as error:
                log.warning(f"The data order goes to a temporary folder: {error}")
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        try:
            make_in(self._folder)
        except OSError as error:
            raise StorageError(f"The data order cannot be stored: {error}. Make room.") from None

    def keep_only(self, mixture: Mixture | None) -> None:
        """Remove the lists that this mixture cannot read, which earlier edits have left."""
        if self._folder is None:
            return
        wanted = set()
        if mixture:
            listed = (cursor for cursor in (*mixture.files, *mixture.dropped) if cursor.earlier)
            wanted = {self._name(cursor, mixture.seed, mixture.plain) for cursor in listed}
        with suppress(OSError):  # What stays is tried again by the next job.
            for name in os.listdir(self._folder):
                if (match := _FILE_NAME.fullmatch(name)) and match[1] not in wanted:
                    (self._folder / name).unlink(missing_ok=True)

    def _name(self, cursor: Cursor, seed: int, plain: PlainEpoch | None) -> str:
        recipe = cursor.key, cursor.length, cursor.size, cursor.passes, cursor.earlier
        return f"{key_of(seed, plain, *recipe):016x}"

    def _head(self, cursor: Cursor, seed: int, plain: PlainEpoch | None) -> tuple[int, str] | None:
        head = self._read(self._name(cursor, seed, plain), 0, 2)
        return None if head is None else (int(head[0]), f"{int(head[1]) % 2**64:016x}")

    def _read(self, name: str, start: int, stop: int) -> np.ndarray | None:
        return None if self._folder is None else read_list(self._folder / name, start, stop)

    def _lost(self) -> tuple[int, str]:
        raise StorageError(f"What was just written to {self._folder} cannot be read back.")


def _write(path: Path, instances: np.ndarray) -> None:
    checksum = np.uint64(xxhash.xxh3_64_intdigest(instances.data)).astype(np.int64)
    write_list(path, np.concatenate([[len(instances), checksum], instances]))


def read_plainly(folder: Path | None, plain: PlainEpoch | None) -> np.ndarray:
    """Whether OLMo's order had reached each instance."""
    assert plain is not None
    read = np.zeros(plain.instances, bool)
    with closing(EpochOrder(folder, plain.instances, plain.seed, plain.chunk)) as order:
        for start in range(0, plain.position, _PIECE):
            read[order.batch(plain.epoch, start, min(_PIECE, plain.position - start))] = True
            activity.note()
    return read


def _unread(cursor: Cursor, seed: int, plainly: np.ndarray | None) -> np.ndarray:
    """The instances of which no earlier reading gave any token, shuffled."""
    rest = Reading(length=cursor.length, size=cursor.size, taken=cursor.size)
    key = key_of_reading(seed, cursor, len(cursor.earlier))
    return _given_by(rest, key, spans_given(cursor, seed, plainly)).astype("<i8")


def spans_given(cursor: Cursor, seed: int, plainly: np.ndarray | None) -> Spans:
    """Each instance of its earlier readings, as if instance i began at i times its length."""
    spans = Spans(np.empty(0, np.int64), np.empty(0, np.int64))
    for number, reading in enumerate(cursor.earlier):
        if (start := reading.plain_start) is not None:
            assert plainly is not None
            given = np.flatnonzero(plainly[start : start + reading.size])
        else:
            given = _given_by(reading, key_of_reading(seed, cursor, number), spans)
        spans += Spans(given * reading.length, np.full(len(given), reading.length))
    return spans


def key_of_reading(seed: int, cursor: Cursor, number: int) -> int:
    """The first reading's key is that of the file's own shuffle."""
    key = int(keyed(file_key(seed, cursor), np.array([cursor.passes]))[0])
    return key_of(key, number) if number else key


def _given_by(reading: Reading, key: int, spans: Spans) -> np.ndarray:
    """The instances that a reading takes, of those that overlap none of these spans of tokens."""
    covered = np.zeros(reading.size + 1, np.int64)
    starts = spans.starts
    stops = spans.stops
    for places, sign in ((starts // reading.length, 1), (-(-stops // reading.length), -1)):
        covered += sign * np.bincount(places.clip(max=reading.size), minlength=len(covered))
    free = np.flatnonzero(np.cumsum(covered[:-1]) == 0)
    return free[shuffle(reading.taken, len(free), key)]


def shuffle(count: int, size: int, key: int) -> np.ndarray:
    """The first `count` of a shuffle of range(size)."""
    places = np.arange(min(count, size))
    for start in range(0, len(places), _PIECE):
        places[start : start + _PIECE] = permuted(places[start : start + _PIECE], size, key)
        activity.note()
    return places
