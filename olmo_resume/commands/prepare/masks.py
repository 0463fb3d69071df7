"""Tokenizes a text whole, and says which tokens lie in its targets.

A text is given in stretches, of which the second, the fourth and so on are targets. A token is one
if any of its characters is, as in `transformers`.
"""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import tokenizers

from olmo_resume.data.tokenizer import Tokenizer

Stretches = Sequence[str]
_SAMPLE = "caf\u00e9  \u65e5\u672c\n\U0001f600"


class Masked(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray


def by_offsets(backend: tokenizers.Tokenizer, texts: Sequence[Stretches]) -> list[Masked]:
    encodings = backend.encode_batch(list(map("".join, texts)), add_special_tokens=False)
    return [
        Masked(np.array(encoding.ids, np.uint32), _mask(encoding, stretches))
        for encoding, stretches in zip(encodings, texts, strict=True)
    ]


def _mask(encoding: tokenizers.Encoding, stretches: Stretches) -> np.ndarray:
    tokens = range(len(encoding))
    span_of = cast(Callable[[int], tuple[int, int]], encoding.token_to_chars)
    mask = np.zeros(len(tokens), bool)
    edges = list(accumulate(map(len, stretches)))
    for start, stop in zip(edges[:-1:2], edges[1::2], strict=True):
        if start < stop:
            first = bisect_right(tokens, start, key=lambda token: span_of(token)[1])
            mask[first : bisect_left(tokens, stop, first, key=lambda token: span_of(token)[0])] = 1
    return mask


class MaskingEncoder:
    """Offsets slow a tokenizer down. Where it only groups a text's bytes, lengths tell as much."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = tokenizer.backend
        self._bytes = np.zeros(tokenizer.vocab_size, np.int64)  # Of each token.
        vocabulary = backend.get_vocab()
        self._bytes[list(vocabulary.values())] = list(map(len, vocabulary))
        self._bytes[list(tokenizer.added.values())] = [len(t.encode()) for t in tokenizer.added]
        self._is_nfc = isinstance(backend.normalizer, tokenizers.normalizers.NFC)
        # So nothing is ever added to a text, and if the lengths add up, nothing was dropped.
        self._groups_bytes = (
            isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
            and (backend.normalizer is None or self._is_nfc)
            and self._by_lengths([[_SAMPLE]])[0] is not None
        )

    def encode(self, texts: Sequence[Stretches]) -> list[Masked]:
        quick = self._by_lengths(texts) if self._groups_bytes else [None] * len(texts)
        rest = [text for text, found in zip(texts, quick, strict=True) if found is None]
        slow = iter(by_offsets(self._backend, rest))
        return [found or next(slow) for found in quick]

    def _by_lengths(self, texts: Sequence[Stretches]) -> list[Masked | None]:
        wholes = list(map("".join, texts))
        encodings = self._backend.encode_batch_fast(wholes, add_special_tokens=False)
        return [
            self._masked(np.array(encoding.ids, np.uint32), stretches)
            if not self._is_nfc or unicodedata.is_normalized("NFC", whole)
            else None
            for encoding, stretches, whole in zip(encodings, texts, wholes, strict=True)
        ]

    def _masked(self, ids: np.ndarray, stretches: Stretches) -> Masked | None:
        ends = self._bytes[ids].cumsum()
        edges = list(accumulate(len(stretch.encode()) for stretch in stretches))
        if not len(ends) or ends[-1] != edges[-1]:
            return None
        mask = np.zeros(len(ids), bool)
        for start, stop in zip(edges[:-1:2], edges[1::2], strict=True):
            if start < stop:
                mask[ends.searchsorted(start, "right") : ends.searchsorted(stop) + 1] = True
        return Masked(ids, mask)
