"""Cuts long documents into pieces whose ids, joined, are those of the whole text.

A tokenizer takes about 100 bytes of memory a character, so a book cannot be given to it whole. Each
piece begins with the end of the one before, and the ids of that overlap are dropped: so whatever
the tokenizer does at the start of a text happens in the overlap. A cut is made only where the
tokenizer itself shows that the text on one side does not change the ids on the other.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.commands.prepare.encoded import is_held_out
from olmo_resume.commands.prepare.records import Fragment
from olmo_resume.errors import DataError

PIECE = 1 << 17  # Characters.
UNCUT_LIMIT = 64 << 20
_HASHED = 1 << 16  # A document is held out by this many characters. Changing it changes which.
_SEARCHED = 1024
# Where to try, the likeliest first: before a blank, beside punctuation, anywhere.
_PLACES = [re.compile(each) for each in (r"(?<=\S)\s", r"(?<=\w)\W|(?<=[^\w\s])\w", r"(?<=\S).")]
_SPACES, _LONGEST_WORD = [re.compile(r"(?<=\S) ")], 1 << 20


class TextPiece(NamedTuple):
    text: str
    overlap_tokens: int
    ends_document: bool
    held_out: bool


class Cutter:
    def __init__(
        self,
        encode: Callable[[Sequence[str]], list[list[int]]],
        longest_token: int,
        validation: float,
        eos_text: str | None,
        keep_words: bool,
    ) -> None:
        """`keep_words` is for Unigram, whose ties fall by rounding errors from a word's start."""
        self._keep_words = keep_words
        self._encode, self._overlap = encode, max(128, 2 * longest_token)
        self._validation, self._eos_text = validation, eos_text

    def pieces(self, fragments: Iterable[Fragment], tally: FileRead) -> Iterator[TextPiece]:
        """Also count the documents into `tally`."""
        size = max(PIECE, 2 * self._overlap)
        pending = ""
        overlap_tokens = 0
        search = size
        held_out = None
        quotes = False
        for text, ends in fragments:
            pending, start = pending + text, 0
            if held_out is None and (ends or len(pending) >= _HASHED or not self._validation):
                held_out = self._holds_out(pending)
            quotes = quotes or (self._eos_text is not None and self._eos_text in text)
            while held_out is not None and len(pending) > search + _SEARCHED + self._overlap:
                whole_words = self._keep_words and search - start < _LONGEST_WORD
                if found := self._find_cut(pending, search, _SPACES if whole_words else _PLACES):
                    yield TextPiece(pending[start : found[0]], overlap_tokens, False, held_out)
                    start, (search, overlap_tokens) = found[0] - self._overlap, found
                elif search - start > UNCUT_LIMIT:
                    raise DataError(
                        f"{tally.path} has {UNCUT_LIMIT:,} characters in a row that this tokenizer "
                        "can only take together. Remove them, or break them into words."
                    )
                search += size
            pending, search = pending[start:], search - start
            if ends:
                yield TextPiece(pending, overlap_tokens, True, bool(held_out))
                tally.documents += 1
                tally.quoting_eos += quotes
                pending = ""
                overlap_tokens = 0
                search = size
                held_out = None
                quotes = False

    def _holds_out(self, text: str) -> bool:
        return self._validation > 0 and is_held_out(text[:_HASHED].encode(), self._validation)

    def _find_cut(
        self, text: str, first: int, kinds: list[re.Pattern[str]]
    ) -> tuple[int, int] | None:
        """A place from `first` on, and the number of ids in the overlap that ends there."""
        for places in kinds:
            for match in islice(places.finditer(text, first, first + _SEARCHED), 8):
                at = match.start()
                left, right = text[at - self._overlap : at], text[at : at + self._overlap]
                # In a run such as 000000 or hahaha, tokens fall by where the run began. So the cut
                # must hold if the text begins a character later, or one repetition later.
                period = len(left) - 16 - left.rfind(left[-16:], 0, -1)
                lefts = [left, left[1:], left[min(period, len(left) // 2) :]]
                ids = self._encode([*lefts, *(each + right for each in lefts)])
                after = ids[3][len(ids[0]) :]
                if all(ids[n] + after == ids[n + 3] for n in range(3)):
                    return at, len(ids[0])
        return None
