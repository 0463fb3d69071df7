"""What packing made of the documents, in numbers and in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from olmo_resume.data.index import DataIndex
from olmo_resume.data.packing.store import Counts


def counts_of(index: DataIndex) -> Counts:
    """Of all the files of a packed index."""
    packs: list[Mapping[str, Any]] = [file["packs"] for file in index.files]
    return Counts(*(sum(each[key] for each in packs) for key in Counts._fields))


def real_share(index: DataIndex) -> float:
    """Of its instances' positions, those that are not padding."""
    return counts_of(index).kept_tokens / max(index.instances * index.sequence_length, 1)


def packs_in_words(index: DataIndex) -> str:
    counts = counts_of(index)
    files = index.files[0]["path"] + (
        f" and {more:,} more" if (more := len(index.files) - 1) else ""
    )
    split = f" {counts.split_documents:,} longer ones are split." if counts.split_documents else ""
    return (
        f"{counts.documents - counts.dropped_documents:,} documents of {files} are packed into "
        f"{index.instances:,} instances of {index.sequence_length:,} tokens, of which "
        f"{real_share(index):.1%} are real.{split}"
    )


def losses_in_words(counts: Counts, length: int, key: str) -> Iterator[str]:
    """`key` is the place of the data in the config."""
    if long := counts.cut_documents + counts.dropped_documents:
        yield (
            f"{long:,} conversation(s) of {key} are longer than an instance of {length:,} tokens: "
            f"{counts.cut_documents:,} are cut, losing {counts.cut_tokens:,} tokens, and "
            f"{counts.dropped_documents:,} that would have no target left are left out, with "
            f"{counts.dropped_tokens:,} tokens. {counts.kept_tokens:,} tokens are kept. To keep "
            "more, raise model.max_sequence_length."
        )
