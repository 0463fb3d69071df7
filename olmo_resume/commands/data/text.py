"""What an instance says, with its documents and its targets."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from olmo_resume.data.corpus import Place
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.tokenizer import Tokenizer


def describe(
    places: Sequence[Place], tokenizer: Tokenizer, *, length: int, packed: bool, eos_id: int | None
) -> dict[str, Any]:
    """`eos_id` ends documents, if the run masked by it. A plain instance lists none.

    A table's pack may span files, so it has a place for each document.
    """
    place, reads = places[0], [(each.part, read) for each in places for read in each.stretches]
    part, first = place.part, place.stretches[0][0]
    ids = np.concatenate([each.tokens.read(*read) for each, read in reads])
    found = {"path_now": part.tokens.name, "start": first, "text": tokenizer.decode(ids.tolist())}
    if not (part.mask or place.documents is not None or eos_id is not None):
        return found
    targets = np.concatenate(
        [
            each.mask.read(*read) != 0 if each.mask else np.ones(read[1], bool)
            for each, read in reads
        ]
    )
    if known := [each.documents for each in places if each.documents is not None]:
        spans = sum(known[1:], known[0])
    else:
        ends = Spans.ending_at(np.append(np.flatnonzero(ids == eos_id) + 1, len(ids)))
        spans = Spans(first + ends.starts, ends.lengths)
    edges = [0, *spans.lengths.cumsum().tolist()]
    targets[edges[:-1] if packed else 0] = False  # Nothing before these may predict them.
    documents = [
        {"start": start} | _document(tokenizer, ids[low:high], targets[low:high])
        for start, (low, high) in zip(spans.starts.tolist(), itertools.pairwise(edges), strict=True)
    ]
    for document, each in zip(documents, places, strict=False):
        if each.part.tokens.name != part.tokens.name:
            document["path_now"] = each.part.tokens.name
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
        elsewhere = f" of {document['path_now']}" if "path_now" in document else ""
        yield f"    document {number}: {tokens:,} tokens, from token {start:,}{elsewhere}"
        yield _quoted(_marked(document["text"], document["targets"]))
    if padding := instance.get("padding"):
        yield f"    padding: {padding:,} tokens"


def _marked(text: str, targets: list[list[int]]) -> str:
    for start, stop in reversed(targets):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text


def _quoted(text: str) -> str:
    return textwrap.indent(text, "    | ", lambda line: True)
