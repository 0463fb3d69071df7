"""One task's work: read, cut, tokenize and write, in the inputs' order."""

import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from tokenizers.models import Unigram

from olmo_resume.commands.prepare.documents import FileRead, ReadOptions, read_fragments
from olmo_resume.commands.prepare.inputs import Share
from olmo_resume.commands.prepare.journal import Journal
from olmo_resume.commands.prepare.pieces import Cutter, Piece
from olmo_resume.commands.prepare.progress import Meter, metering
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.storage.threads import ThreadPool, in_threads

log = logging.getLogger(__name__)

MARK_SECONDS = 2.0
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Enough to keep every core busy. No byte of the output depends on it.
GROUP_CHARACTERS = max(1 << 19, _CORES << 16)


class Group(NamedTuple):
    pieces: list[Piece]
    first_share: int
    share: int  # Where the last piece lies,
    done: int  # and how many of that share's pieces it completes.


@dataclass
class Task:
    journal: Journal
    tokenizer: Tokenizer
    reading: ReadOptions
    eos_id: int
    dtype: str
    validation: float
    special_tokens: bool

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self._encode = partial(tokenizer.encode_batch, special_tokens=self.special_tokens)
        self._encode([])  # Sets the tokenizer's mode, before threads share it.
        eos = next((text for text, n in tokenizer.added.items() if n == self.eos_id), None)
        is_unigram = isinstance(tokenizer.backend.model, Unigram)
        self._cutter = Cutter(
            self._encode, tokenizer.longest_token, self.validation, eos, is_unigram
        )
        self._read: deque[tuple[int, FileRead]] = deque()  # Finished, and not yet in the journal.

    def tokenize(self) -> None:
        """Go on from the journal's last mark, to the end."""
        journal = self.journal
        if journal.load():
            log.warning("The inputs or options have changed since an unfinished attempt.")
        if journal.is_finished:
            return
        journal.rewind()
        if journal.marks:
            log.info(
                "Going on after the %s tokens of an earlier attempt.", f"{sum(journal.tokens):,}"
            )
        in_threads(self._try_reading, journal.shares[journal.last.share + 1 :], 8)
        due = time.monotonic() + MARK_SECONDS
        with metering(sum(share.stop - share.start for share in journal.shares)) as meter:
            for group, splits in self._tokenized(self._groups(meter)):
                for split, ids in enumerate(splits):
                    journal.append(split, ids)
                    if (unknown := self.tokenizer.unknown_id) not in (None, self.eos_id):
                        journal.unknown += int(np.count_nonzero(ids == unknown))
                meter.show(sum(journal.tokens))
                if time.monotonic() >= due:
                    self._mark(group.share, group.done)
                    due = time.monotonic() + MARK_SECONDS

    def finish(self) -> None:
        if not self.journal.is_finished:
            self._mark(len(self.journal.shares), 0)

    def _mark(self, share: int, pieces: int) -> None:
        read = []
        while self._read and self._read[0][0] < share:
            read.append(self._read.popleft()[1])
        self.journal.mark(share, pieces, read)

    def _try_reading(self, share: Share) -> None:
        """Find a wrong file at the start, and not after hours on those before it."""
        if not share.is_pipe:
            next(read_fragments(share.path, self.reading, FileRead("")), None)

    def _groups(self, meter: Meter) -> Iterator[Group]:
        shares, mark = self.journal.shares, self.journal.last
        before = list(accumulate((share.stop - share.start for share in shares), initial=0))
        pieces, characters, first = [], 0, mark.share
        for number in range(mark.share, len(shares)):
            share, tally = shares[number], FileRead(str(shares[number].path))
            start, stop = self._stretch(share)
            start = max(start, mark.pieces if number == mark.share else 0)
            follow = partial(meter.follow, share, bytes_before=before[number])
            fragments = read_fragments(share.path, self.reading, tally, follow)
            for done, piece in enumerate(
                islice(self._cutter.pieces(fragments, tally), start, stop), start + 1
            ):
                pieces.append(piece)
                characters += len(piece.text) + 64  # Many tiny documents take room too.
                if characters >= GROUP_CHARACTERS:
                    yield Group(pieces, first, number, done)
                    pieces, characters, first = [], 0, number
            share.check_unchanged()
            if stop is None:  # The task that reads a file to its end reports it.
                self._read.append((number, tally))
        if pieces:
            yield Group(pieces, first, number, done)

    def _stretch(self, share: Share) -> tuple[int, int | None]:
        """Which of the file's pieces are this task's. Only counting them can tell."""
        if share.is_whole:
            return 0, None
        tally = FileRead(str(share.path))
        fragments = read_fragments(share.path, self.reading, tally)
        count = sum(1 for _ in self._cutter.pieces(fragments, tally))
        stop = None if share.stop == share.size else count * share.stop // share.size
        return count * share.start // share.size, stop

    def _tokenized(self, groups: Iterator[Group]) -> Iterator[tuple[Group, list[np.ndarray]]]:
        # The tokenizer spreads a group over every core. These threads keep it fed meanwhile.
        pool, waiting = ThreadPool(2), deque[Future[tuple[Group, list[np.ndarray]]]]()
        try:
            for group in groups:
                waiting.append(pool.submit(self._ids, group))
                if len(waiting) > 2:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
        finally:
            pool.close(wait_seconds=60)  # Python must not exit while the tokenizer runs.

    def _ids(self, group: Group) -> tuple[Group, list[np.ndarray]]:
        try:
            encoded = self._encode([piece.text for piece in group.pieces])
        except ConfigError as error:
            paths = {self.journal.shares[at].path: 0 for at in (group.first_share, group.share)}
            raise DataError(
                f"In {' to '.join(map(str, paths))}: {error}. Use a tokenizer that covers it."
            ) from None
        splits = array("I"), array("I")
        for piece, ids in zip(group.pieces, encoded, strict=True):
            del ids[: piece.overlap_tokens]
            splits[piece.held_out].fromlist(ids)
            if piece.ends_document:
                splits[piece.held_out].append(self.eos_id)
        return group, [np.asarray(ids).astype(self.dtype) for ids in splits]
