"""Turns instance numbers into batches."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.batch import Batch, Rows, assemble, document_lengths
from olmo_resume.data.corpus import CONCURRENT_READS, Corpus, Part, list_entries
from olmo_resume.data.custom import CustomRows
from olmo_resume.data.hashes.claims import files_in
from olmo_resume.data.identity import index_files
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import numbering
from olmo_resume.data.repetition import is_repetitive
from olmo_resume.errors import DataError
from olmo_resume.storage import remote
from olmo_resume.storage.threads import ThreadPool

_CUSTOM_SAMPLES = 32


class Dataset(ABC):
    """Instances of one length, by number. Any thread may read."""

    def __init__(self, data: DataConfig, model: ModelConfig) -> None:
        self._data, self._model = data, model

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _rows(self, indices: list[int]) -> Rows: ...

    @abstractmethod
    def blank(self, size: int) -> Batch:
        """A batch with the fields of a real one, and no targets."""

    @abstractmethod
    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        """How many of the instances each file gave, largest first."""

    def label_of(self, index: int) -> str | None:
        """The instance's key in `data.datasets` or `data.sources`, if the config uses one."""
        return None

    @property
    def arrays(self) -> dict[str, ArrayFile]:
        """Its token files and masks, by their paths in the index."""
        return {}

    def use_hashes(self, data_index: DataIndex) -> None:  # noqa: B027
        """Take the hashes that the index has gained, so that a `touch` need not end the job."""

    def read(self, indices: Sequence[int] | np.ndarray, pin: bool = False) -> Batch:
        data, model, numbers = self._data, self._model, np.array(indices, np.int64)
        rows = self._rows(numbers.tolist())
        ids = rows.input_ids
        if rows.label_mask is None:  # Padding is no target. A mask is filled up with zeros.
            rows.label_mask = rows.unpadded
        if data.generate_attention_mask and rows.attention_mask is None:
            rows.attention_mask = ids != model.pad_token_id
        if data.generate_doc_lengths and rows.doc_lens is None:
            rows.doc_lens = document_lengths(ids, model.eos_token_id)
        if rule := data.instance_filter:
            kept = ~is_repetitive(
                ids,
                rule.repetition_min_period,
                rule.repetition_max_period,
                rule.repetition_max_count,
            )
            rows.instance_mask = kept if rows.instance_mask is None else kept & rows.instance_mask
        batch = assemble(rows, numbers, pad_id=model.pad_token_id, eos_id=model.eos_token_id)
        return batch.pinned() if pin else batch


class FileDataset(Dataset):
    """Instances from token files."""

    def __init__(self, data: DataConfig, model: ModelConfig, parts: Sequence[Part]) -> None:
        super().__init__(data, model)
        self._corpus = Corpus(parts, model.max_sequence_length, model.vocab_size, data.chunk_size)
        self._pool = None
        arrays = [array for part in parts for array in (part.tokens, part.mask) if array]
        if any(remote.local_path(array.location) is None for array in arrays):
            self._pool = ThreadPool(CONCURRENT_READS)
            weakref.finalize(self, self._pool.close, 0)

    def __len__(self) -> int:
        return len(self._corpus)

    def _rows(self, indices: list[int]) -> Rows:
        each = self._pool.map if self._pool else map
        ids, masks = zip(*each(self._corpus.read, indices), strict=True)
        if all(mask is None for mask in masks):
            return Rows(np.array(ids, np.int64))
        everything = np.ones(len(ids[0]), bool)  # For a source with no masks, beside one with them.
        kept = [everything if mask is None else mask for mask in masks]
        return Rows(np.array(ids, np.int64), np.array(kept))

    def blank(self, size: int) -> Batch:
        return Batch.blank(
            size,
            self._model.max_sequence_length,
            attention_mask=self._data.generate_attention_mask,
            doc_lens=self._data.generate_doc_lengths,
        )

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        return self._corpus.sources(np.asarray(indices).tolist())

    def label_of(self, index: int) -> str | None:
        return self._corpus.find(index)[0].label

    @property
    def arrays(self) -> dict[str, ArrayFile]:
        return {array.name: array for part in self._corpus.parts for array in part.arrays}

    def use_hashes(self, data_index: DataIndex) -> None:
        hashes = {file["path"]: file["whole"] for file in files_in(data_index)}

        def hashed(array: ArrayFile) -> ArrayFile:
            whole = hashes[array.name]
            return replace(array, whole=whole) if whole and not array.whole else array

        self._corpus.parts = [
            replace(part, tokens=hashed(part.tokens), mask=part.mask and hashed(part.mask))
            for part in self._corpus.parts
        ]


class CustomDataset(Dataset):
    """Instances from the user's own class."""

    def __init__(self, data: DataConfig, model: ModelConfig) -> None:
        super().__init__(data, model)
        self.source = CustomRows(data, model)
        self._example = self.read([0])

    def __len__(self) -> int:
        return self.source.length

    def _rows(self, indices: list[int]) -> Rows:
        return self.source.read(indices)

    def blank(self, size: int) -> Batch:
        bias = self._example.attention_bias
        return Batch.blank(
            size,
            self._model.max_sequence_length,
            attention_mask=self._example.attention_mask is not None,
            attention_bias=None if bias is None else bias.dtype,
            doc_lens=self._example.doc_lens is not None,
        )

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        return {self.source.name: len(list(indices))}


def index_data(data: DataConfig, model: ModelConfig) -> DataIndex:
    """Check the data and describe its identity. One rank a node is enough."""
    if data.custom_dataset is None:
        return index_files(data, model)
    source = CustomRows(data, model)
    indices = sorted(set(np.linspace(0, source.length - 1, _CUSTOM_SAMPLES, dtype=int).tolist()))

    def digest(index: int) -> int:
        return assemble(source.read([index]), np.array([index]), pad_id=0, eos_id=0).digest

    digests = [digest(index) for index in indices]
    if digests != [digest(index) for index in reversed(indices)][::-1]:
        raise DataError(
            f"{source.name} gives another instance each time the same index is read, so no "
            "resume could be exact. Seed any randomness in it from the index."
        )
    rows = source.read(indices) if data.generate_doc_lengths else None
    is_padded = not data.generate_attention_mask and any(
        _has_bare_padding(source.read([index])) for index in indices
    )
    return DataIndex(
        fingerprint=f"{sum(digests, source.length) % 2**64:016x}",
        instances=source.length,
        sequence_length=model.max_sequence_length,
        custom=source.name,
        has_eos=not rows or rows.doc_lens is not None or model.eos_token_id in rows.input_ids,
        bare_padding=is_padded,
    )


def _has_bare_padding(rows: Rows) -> bool:
    """Whether a short item comes with no mask that would cover what fills it up."""
    is_masked = rows.label_mask is not None or rows.attention_mask is not None
    return not is_masked and rows.unpadded is not None and not rows.unpadded.all()


def open_dataset(data: DataConfig, model: ModelConfig, data_index: DataIndex) -> Dataset:
    """Open the data that was indexed, without touching a token file."""
    if data.custom_dataset is not None:
        return CustomDataset(data, model)

    def opened(location: str, found: dict[str, Any]) -> ArrayFile:
        array = ArrayFile.surveyed(location, found)
        return replace(array, trusts_samples=True) if data.on_change == "continue" else array

    parts = [
        Part(
            opened(entry.path, found),
            opened(entry.mask_path, found["mask"]) if entry.mask_path else None,
            entry.label,
        )
        for entry, found in zip(list_entries(data), data_index.files, strict=True)
    ]
    return FileDataset(data, model, [parts[place] for place in numbering(data_index)])
