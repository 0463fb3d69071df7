"""Takes records of token ids as they are, with their labels or masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from olmo_resume.commands.prepare.encoded import Batch, Encoded, OmittedError, is_held_out
from olmo_resume.commands.prepare.records import TARGETS, Row, numbers_in
from olmo_resume.errors import DataError

_NO_EOS = "do not end with the EOS, and none was added: only data.packing keeps them apart"


@dataclass(frozen=True)
class IdsEncoder:
    vocab_size: int
    eos_id: int
    validation: float

    def encode(self, rows: Sequence[Row]) -> Batch:
        batch = Batch()
        for row in rows:
            documents = [(ids, mask) for ids, mask in self._documents(row) if len(ids)]
            if not documents:
                batch.omit(OmittedError("it has no tokens but padding"), row.where)
            for ids, mask in documents:
                if mask is not None and not mask[1:].any():  # Nothing predicts the first.
                    batch.omit(OmittedError("none of its tokens is a target"), row.where)
                else:
                    if mask is None and ids[-1] != self.eos_id:
                        batch.note(_NO_EOS, row.where)
                    batch.documents.append(Encoded(ids, mask, self._holds_out(ids)))
        return batch

    def _holds_out(self, ids: np.ndarray) -> bool:
        return self.validation > 0 and is_held_out(ids.astype("<u4").tobytes(), self.validation)

    def _documents(self, row: Row) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The row without its padding. One that was packed gives its documents back."""
        ids = numbers_in(row, row.key)
        assert ids is not None
        mask = _targets(row, ids)
        real = _per_token(row, "attention_mask", ids)
        for start, stop in _bounds(row, ids, real):
            kept = slice(None) if real is None else real[start:stop] != 0
            self._check_range(own := ids[start:stop][kept], row)
            yield own, None if mask is None else mask[start:stop][kept]

    def _check_range(self, ids: np.ndarray, row: Row) -> None:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            raise DataError(
                f"{row.where} holds the token id {ids.min() if ids.min() < 0 else ids.max()}, and "
                f"the tokenizer's run from 0 to {self.vocab_size - 1}. Name the one that made "
                "these ids with --tokenizer."
            )


def _per_token(row: Row, key: str, ids: np.ndarray) -> np.ndarray | None:
    if (values := numbers_in(row, key)) is not None and len(values) != len(ids):
        raise DataError(
            f'{row.where}: "{key}" has {len(values):,} values, and "{row.key}" {len(ids):,}. '
            "Give one for each token, or remove that field."
        )
    return values


def _targets(row: Row, ids: np.ndarray) -> np.ndarray | None:
    """The tokens that the labels and every mask leave in."""
    found = None
    for key in TARGETS:
        if (values := _per_token(row, key, ids)) is None:
            continue
        mask = _labelled(row, ids, values) if key == "labels" else values == 1
        if key != "labels" and not (mask | (values == 0)).all():
            raise DataError(
                f'{row.where}: "{key}" holds values other than 0 and 1. Make it 1 for each token '
                "that is to be predicted, or remove that field."
            )
        found = mask if found is None else found & mask
    return found


def _labelled(row: Row, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    mask = labels >= 0
    if (wrong := mask & (labels != ids)).any():
        is_shifted = (labels[:-1] == ids[1:])[mask[:-1]].all()
        at = int(wrong.argmax())
        raise DataError(
            f"{row.where}: at position {at:,} the label is {labels[at]} and the token {ids[at]}"
            f"{', as the labels are shifted by one' if is_shifted else ''}. Make each label its "
            "own token's id, or -100 where that is no target."
        )
    return mask


def _bounds(row: Row, ids: np.ndarray, attention: np.ndarray | None) -> Iterator[tuple[int, int]]:
    starts = [0]
    if (lengths := numbers_in(row, "seq_lengths")) is not None:
        if lengths.min() < 1 or lengths.sum() != len(ids):
            raise DataError(
                f'{row.where}: "seq_lengths" do not add up to its {len(ids):,} tokens. Mend or '
                "remove that field."
            )
        starts += np.cumsum(lengths)[:-1].tolist()
    elif attention is not None and attention.max() > 1:  # It numbers the documents.
        starts += (np.flatnonzero(np.diff(attention)) + 1).tolist()
    elif (positions := _per_token(row, "position_ids", ids)) is not None:
        restarts = (positions[1:-1] == 0) & (positions[2:] == 1)  # Padding may be a run of zeros.
        starts += (np.flatnonzero(restarts) + 1).tolist()
    return zip(starts, [*starts[1:], len(ids)], strict=True)
