"""A microbatch as the model takes it, and how token ids and masks become one."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from olmo_resume.data.packing.spans import enumerated

IGNORED = -100
_DEVICE_FIELDS = (
    "input_ids",
    "labels",
    "attention_mask",
    "attention_bias",
    "position_ids",
    "unpadded",
)


class BatchTotals(NamedTuple):
    """Counts that add over microbatches."""

    instances: int = 0
    masked_instances: int = 0
    real_tokens: int = 0  # Not padding.
    target_tokens: int = 0
    documents: int = 0


@dataclass(frozen=True)
class Batch:
    """`b` instances of `T` tokens."""

    input_ids: Tensor  # int64 [b, T]
    labels: Tensor  # int64 [b, T]: the target of each position, or IGNORED.
    attention_mask: Tensor | None  # bool [b, T]
    attention_bias: Tensor | None  # [b, 1, T, T]
    doc_lens: Tensor | None  # int32 [b, n], padded with zeros. Stays on the CPU.
    indices: np.ndarray
    totals: BatchTotals
    # The sum of the instances' hashes modulo 2**64, so a step's sum ignores the microbatch size.
    digest: int
    filtered: np.ndarray | None = None  # bool [b]: the instances that a filter took out.
    position_ids: Tensor | None = None  # int64 [b, T]. Packed documents each begin at 0.
    unpadded: Tensor | None = None  # bool [b, T]: of a packed batch, the real tokens.

    def to(self, device: torch.device | str) -> "Batch":
        moved = {name: t.to(device, non_blocking=True) for name, t in self._tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def pinned(self) -> "Batch":
        pinned = {name: tensor.pin_memory() for name, tensor in self._tensors().items()}
        return replace(self, **pinned)  # type: ignore[arg-type]

    def targets_by_instance(self) -> list[int]:
        return (self.labels != IGNORED).sum(1).tolist()

    def first(self, count: int) -> "Batch":
        """Of a blank, at most so many instances."""
        tensors = {name: getattr(self, name) for name in (*_DEVICE_FIELDS, "doc_lens")}
        return replace(self, **{name: t[:count] for name, t in tensors.items() if t is not None})

    @classmethod
    def blank(
        cls,
        size: int,
        length: int,
        *,
        attention_mask: bool = False,
        attention_bias: torch.dtype | None = None,
        doc_lens: bool = False,
        packed: bool = False,
    ) -> "Batch":
        """A batch with no targets, for a rank that only has to join the collectives."""
        bias, doc_lens = None, doc_lens or packed
        if attention_bias is not None:
            neutral = attention_bias == torch.bool
            bias = torch.full((size, 1, length, length), neutral, dtype=attention_bias)
        return cls(
            input_ids=torch.zeros(size, length, dtype=torch.int64),
            labels=torch.full((size, length), IGNORED, dtype=torch.int64),
            attention_mask=torch.ones(size, length, dtype=torch.bool) if attention_mask else None,
            attention_bias=bias,
            doc_lens=torch.full((size, 1), length, dtype=torch.int32) if doc_lens else None,
            indices=np.empty(0, np.int64),
            totals=BatchTotals(),
            digest=0,
            position_ids=torch.arange(length).repeat(size, 1) if packed else None,
            unpadded=torch.ones(size, length, dtype=torch.bool) if packed else None,
        )

    def _tensors(self) -> dict[str, Tensor]:
        return {name: t for name in _DEVICE_FIELDS if (t := getattr(self, name)) is not None}


@dataclass
class Rows:
    """Instances as they were read. In each mask, true means keep."""

    input_ids: np.ndarray
    label_mask: np.ndarray | None = None
    attention_mask: np.ndarray | None = None
    attention_bias: np.ndarray | None = None
    instance_mask: np.ndarray | None = None
    doc_lens: np.ndarray | None = None
    unpadded: np.ndarray | None = None  # False where a short item was filled up.
    packed: bool = False  # Whole documents, as `doc_lens` has them. Padding counts as one more.


def document_lengths(ids: np.ndarray, eos_id: int) -> np.ndarray:
    """Each EOS ends a document, and so does the end of the instance."""
    ends = ids == eos_id
    ends[:, -1] = True
    counts = ends.sum(axis=1)
    lengths = np.zeros((len(ids), counts.max()), np.int32)
    lengths[np.arange(counts.max()) < counts[:, None]] = np.diff(np.flatnonzero(ends), prepend=-1)
    return lengths


def positions_in_documents(doc_lens: np.ndarray) -> np.ndarray:
    """Each token's place in its document. The lengths of each row add up to the same."""
    return enumerated(doc_lens.ravel().astype(np.int64))[1].reshape(len(doc_lens), -1)


def assemble(rows: Rows, indices: np.ndarray, *, pad_id: int, eos_id: int) -> Batch:
    ids = rows.input_ids
    labels = np.full_like(ids, IGNORED)
    labels[:, :-1] = ids[:, 1:]
    for mask in (rows.label_mask, rows.attention_mask):
        if mask is not None:
            labels[:, :-1][~mask[:, 1:]] = IGNORED
    if rows.instance_mask is not None:
        labels[~rows.instance_mask] = IGNORED

    positions = None
    if rows.packed and rows.doc_lens is not None:
        positions = positions_in_documents(rows.doc_lens)

    def tensor(array: np.ndarray | None) -> Tensor | None:
        return None if array is None else torch.from_numpy(array)

    return Batch(
        input_ids=torch.from_numpy(ids),
        labels=torch.from_numpy(labels),
        attention_mask=tensor(rows.attention_mask),
        attention_bias=tensor(rows.attention_bias),
        doc_lens=tensor(rows.doc_lens),
        indices=indices,
        totals=_totals(rows, labels, pad_id, eos_id),
        digest=_digest(rows, labels, indices),
        filtered=None if rows.instance_mask is None else ~rows.instance_mask,
        position_ids=tensor(positions),
        unpadded=tensor(rows.unpadded if rows.packed else None),
    )


def _totals(rows: Rows, labels: np.ndarray, pad_id: int, eos_id: int) -> BatchTotals:
    size = len(labels)
    kept = size if rows.instance_mask is None else np.count_nonzero(rows.instance_mask)
    real, documents = _contents(rows, pad_id, eos_id)
    return BatchTotals(
        instances=size,
        masked_instances=size - int(kept),
        real_tokens=int(np.count_nonzero(real)),
        target_tokens=int(np.count_nonzero(labels != IGNORED)),
        documents=int(documents),
    )


def _contents(rows: Rows, pad_id: int, eos_id: int) -> tuple[np.ndarray, Any]:
    """Which tokens are not padding, and how many documents they make."""
    ids, real = rows.input_ids, rows.attention_mask
    if rows.packed:
        assert rows.unpadded is not None and rows.doc_lens is not None
        padded_rows = np.count_nonzero(~rows.unpadded[:, -1])
        return rows.unpadded, np.count_nonzero(rows.doc_lens) - padded_rows
    if real is None:
        real = ids != pad_id if pad_id != eos_id else np.ones(ids.shape, bool)
    last_real = ids[np.arange(len(ids)), -1 - real[:, ::-1].argmax(axis=1)]
    unfinished = real.any(axis=1) & (last_real != eos_id)
    return real, np.count_nonzero((ids == eos_id) & real) + np.count_nonzero(unfinished)


def _digest(rows: Rows, labels: np.ndarray, indices: np.ndarray) -> int:
    total = 0
    for row, index in enumerate(indices.tolist()):
        hasher = xxhash.xxh3_64(seed=index)
        for array in (rows.input_ids, labels, rows.attention_mask, rows.attention_bias):
            if array is not None:
                hasher.update(array[row].data)
        if rows.doc_lens is not None:
            hasher.update(rows.doc_lens[row][rows.doc_lens[row] > 0].data)
        total += hasher.intdigest()
    return total % 2**64
