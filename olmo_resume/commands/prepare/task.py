"""One task's work: read, cut, tokenize and write, in the inputs' order."""

import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, islice
from typing import NamedTuple, cast

import numpy as np
from tokenizers.models import Unigram

from olmo_resume.commands.prepare.documents import (
    FileRead,
    ReadOptions,
    mixed_kinds,
    read_fragments,
)
from olmo_resume.commands.prepare.encoded import Counts, Stretch, count_in
from olmo_resume.commands.prepare.inputs import Share
from olmo_resume.commands.prepare.journal import Journal
from olmo_resume.commands.prepare.pieces import Cutter, TextPiece
from olmo_resume.commands.prepare.progress import Meter, metering
from olmo_resume.commands.prepare.records import Fragment, Row
from olmo_resume.commands.prepare.templates import TemplateChoice
from olmo_resume.commands.prepare.token_ids import IdsEncoder
from olmo_resume.data.tokenizer import Tokenizer
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.storage.threads import ThreadPool, in_threads

log = logging.getLogger(__name__)

MARK_SECONDS = 2.0
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Enough to keep every core busy. No byte of the output depends on it.
GROUP_CHARACTERS = max(1 << 19, _CORES << 16)


class Group(NamedTuple):
    pieces: list[TextPiece | Row]  # All of one kind.
    first_share: int
    share: int  # Where the last piece lies,
    done: int  # and how many of that share's pieces it completes.


class Tokenized(NamedTuple):
    group: Group
    splits: list[Stretch]
    omitted: Counts
    notes: Counts


@dataclass
class Task:
    journal: Journal
    tokenizer: Tokenizer
    reading: ReadOptions
    eos_id: int
    dtype: str
    validation: float
    special_tokens: bool
    chats: TemplateChoice

    def __post_init__(self) -> None:
        self._encode = partial(self.tokenizer.encode_batch, special_tokens=self.special_tokens)
        self._read: deque[tuple[int, FileRead]] = deque()  # Finished, and not yet in the journal.
        self._first: FileRead | None = None  # The file that shows which kind the inputs are.

    @cached_property
    def _cutter(self) -> Cutter:
        tokenizer = self.tokenizer
        self._encode([])  # Sets the tokenizer's mode, before threads share it.
        eos = next((text for text, n in tokenizer.added.items() if n == self.eos_id), None)
        is_unigram = isinstance(tokenizer.backend.model, Unigram)
        return Cutter(self._encode, tokenizer.longest_token, self.validation, eos, is_unigram)

    def tokenize(self) -> None:
        """Go on from the journal's last mark, to the end."""
        journal = self.journal
        if journal.load():
            log.warning(
                "The inputs, the options or the versions have changed since an unfinished attempt. "
                "The work that this affects is done again."
            )
        if journal.is_finished:
            return
        journal.rewind()
        totals = journal.totals
        if journal.marks:
            log.info(
                "Going on after the %s tokens of an earlier attempt.", f"{sum(totals.tokens):,}"
            )
        earlier = [file for mark in journal.marks for file in mark.read]
        later = in_threads(self._try_reading, journal.shares[journal.last.share + 1 :], 8)
        for file in earlier + later:
            self._check_kind(file)
        due = time.monotonic() + MARK_SECONDS
        with metering(sum(share.stop - share.start for share in journal.shares)) as meter:
            for group, splits, omitted, notes in self._tokenized(self._groups(meter)):
                for split, stretch in enumerate(splits):
                    journal.append(split, stretch)
                    totals.unknown += self._unknown_in(stretch)
                for counts, more in ((totals.omitted, omitted), (totals.notes, notes)):
                    for reason, count in more.items():
                        count_in(counts, reason, count)
                meter.show(sum(totals.tokens))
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

    def _unknown_in(self, stretch: Stretch) -> int:
        if (unknown := self.tokenizer.unknown_id) in (None, self.eos_id):
            return 0
        return int(np.count_nonzero(stretch.ids == unknown))

    def _try_reading(self, share: Share) -> FileRead:
        """Find a wrong file at the start, and not after hours on those before it."""
        tally = FileRead(str(share.path))
        if not share.is_pipe:
            next(read_fragments(share.path, self.reading, tally), None)
        return tally

    def _check_kind(self, file: FileRead) -> None:
        if file.holds is None:
            return
        if self._first is None:
            self._first = file
            self.chats.check_against(file)
        check_same_kind([self._first, file])

    def _pieces(
        self, documents: Iterator[Fragment | Row], tally: FileRead
    ) -> Iterator[TextPiece | Row]:
        """Also count the documents into `tally`."""
        if (first := next(documents, None)) is None:
            return
        self._check_kind(tally)
        documents = chain([first], documents)
        if isinstance(first, Fragment):
            yield from self._cutter.pieces(cast(Iterator[Fragment], documents), tally)
            return
        for row in cast(Iterator[Row], documents):
            tally.documents += 1
            yield row

    def _groups(self, meter: Meter) -> Iterator[Group]:
        shares, mark = self.journal.shares, self.journal.last
        before = list(accumulate((share.stop - share.start for share in shares), initial=0))
        pieces = []
        characters = 0
        first = mark.share
        for number in range(mark.share, len(shares)):
            share, tally = shares[number], FileRead(str(shares[number].path))
            start, stop = self._stretch(share)
            start = max(start, mark.pieces if number == mark.share else 0)
            follow = partial(meter.follow, share, bytes_before=before[number])
            fragments = read_fragments(share.path, self.reading, tally, follow)
            mine = islice(self._pieces(fragments, tally), start, stop)
            for done, piece in enumerate(mine, start + 1):
                pieces.append(piece)
                size = len(piece.text) if isinstance(piece, TextPiece) else _size_of(piece.fields)
                characters += size + 64  # Many tiny documents take room too.
                if characters >= GROUP_CHARACTERS:
                    yield Group(pieces, first, number, done)
                    pieces = []
                    characters = 0
                    first = number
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
        count = sum(1 for _ in self._pieces(fragments, tally))
        stop = None if share.stop == share.size else count * share.stop // share.size
        return count * share.start // share.size, stop

    def _tokenized(self, groups: Iterator[Group]) -> Iterator[Tokenized]:
        # The tokenizer spreads a group over every core. These threads keep it fed meanwhile.
        pool = ThreadPool(2)
        waiting = deque[Future[Tokenized]]()
        try:
            for group in groups:
                waiting.append(pool.submit(self._ids, group))
                if len(waiting) > 2:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
        finally:
            pool.close(wait_seconds=60)  # Python must not exit while the tokenizer runs.

    def _ids(self, group: Group) -> Tokenized:
        if isinstance(first := group.pieces[0], TextPiece):
            return Tokenized(group, self._ids_of_text(group), {}, {})
        rows = cast(list[Row], group.pieces)
        if first.holds == "conversations":
            batch = self.chats.encoder.encode(rows)
        else:
            batch = IdsEncoder(self.tokenizer.vocab_size, self.eos_id, self.validation).encode(rows)
        splits = ([d for d in batch.documents if d.held_out == side] for side in (False, True))
        stretches = [Stretch.of(documents, self.dtype) for documents in splits]
        return Tokenized(group, stretches, batch.omitted, batch.notes)

    def _ids_of_text(self, group: Group) -> list[Stretch]:
        pieces = cast(list[TextPiece], group.pieces)
        try:
            encoded = self._encode([piece.text for piece in pieces])
        except ConfigError as error:
            paths = {self.journal.shares[at].path: 0 for at in (group.first_share, group.share)}
            raise DataError(
                f"In {' to '.join(map(str, paths))}: {error}. Use a tokenizer that covers it."
            ) from None
        splits = (array("I"), array("I"))
        ends = (array("q"), array("q"))
        for piece, ids in zip(pieces, encoded, strict=True):
            del ids[: piece.overlap_tokens]
            (split := splits[piece.held_out]).fromlist(ids)
            if piece.ends_document:
                split.append(self.eos_id)
                ends[piece.held_out].append(len(split))
        return [
            Stretch(np.asarray(ids).astype(self.dtype), np.asarray(places))
            for ids, places in zip(splits, ends, strict=True)
        ]


def check_same_kind(files: Iterable[FileRead]) -> None:
    if len(kinds := {file.holds: file.path for file in files if file.holds}) > 1:
        (one, first), (other, second), *_ = kinds.items()
        raise mixed_kinds(f"{first} holds {one}", f"{second} {other}")


def _size_of(value: object) -> int:
    """Roughly the characters, or the ids, in a record."""
    if isinstance(value, dict):
        return sum(len(each) if type(each) is str else _size_of(each) for each in value.values())
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(_size_of, value))
    return len(value) if isinstance(value, str | list | np.ndarray) else 0
