"""What an instance says, with its documents and its targets."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from olmo_resume.data.corpus import Place
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.tokenizer import Tokenizer


def describe(
    place: Place, tokenizer: Tokenizer, *, length: int, packed: bool, eos_id: int | None
) -> dict[str, Any]:
    """`eos_id` ends documents, if the run masked by it. A plain instance lists none."""
    part, first = place.part, place.stretches[0][0]
    ids = np.concatenate([part.tokens.read(*stretch) for stretch in place.stretches])
    found = {"path_now": part.tokens.name, "start": first, "text": tokenizer.decode(ids.tolist())}
    if not (part.mask or place.documents is not None or eos_id is not None):
        return found
    targets = np.ones(len(ids), bool)
    if part.mask:
        targets = np.concatenate([part.mask.read(*stretch) for stretch in place.stretches]) != 0
    if (spans := place.documents) is None:
        ends = Spans.ending_at(np.append(np.flatnonzero(ids == eos_id) + 1, len(ids)))
        spans = Spans(first + ends.starts, ends.lengths)
    edges = [0, *spans.lengths.cumsum().tolist()]
    targets[edges[:-1] if packed else 0] = False  # Nothing before these may predict them.
    documents = [
        {"start": start} | _document(tokenizer, ids[low:high], targets[low:high])
        for start, (low, high) in zip(spans.starts.tolist(), itertools.pairwise(edges), strict=True)
    ]
    return found | {"documents": documents, "padding": length - len(ids)}


def _document(tokenizer: Tokenizer, ids: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """Its `targets` are ranges of the characters of its `text`."""
    edges = np.flatnonzero(np.diff(targets, prepend=False, append=False)).tolist()
    # Decoded apart, two stretches could lose a space or half a character between them.
    places = [len(tokenizer.decode(ids[:edge].tolist())) for edge in edges]
    return {
        "tokens": len(ids),
        "text": tokenizer.decode(ids.tolist()),
        "targets": [places[at : at + 2] for at in range(0, len(places), 2)],
    }


def lines_of(instance: dict[str, Any]) -> Iterator[str]:
    """Of what `describe` gave."""
    if "documents" not in instance:
        yield _quoted(instance["text"])
    for number, document in enumerate(instance.get("documents", ()), 1):
        start, tokens = document["start"], document["tokens"]
        yield f"    document {number}: {tokens:,} tokens, from token {start:,}"
        yield _quoted(_marked(document["text"], document["targets"]))
    if padding := instance.get("padding"):
        yield f"    padding: {padding:,} tokens"


def _marked(text: str, targets: list[list[int]]) -> str:
    for start, stop in reversed(targets):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text


def _quoted(text: str) -> str:
    return textwrap.indent(text, "    | ", lambda line: True)
