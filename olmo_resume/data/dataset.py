"""Turns instance numbers into batches."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.batch import Batch, Rows, assemble, document_lengths, positions_in_documents
from olmo_resume.data.corpus import CONCURRENT_READS, Corpus, Part, Place, list_entries
from olmo_resume.data.custom import CustomRows
from olmo_resume.data.hashes.claims import files_in
from olmo_resume.data.identity import Sampler, index_files
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import numbering, sizes_of
from olmo_resume.data.mixture.repacked import Repacker
from olmo_resume.data.mixture.state import Cursor, Mixture, PlainEpoch
from olmo_resume.data.packing.documents import Documents, version_in
from olmo_resume.data.packing.store import PackStore
from olmo_resume.data.repetition import is_repetitive
from olmo_resume.data.table import TableFile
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

    def following(self, mixture: Mixture | None) -> "Dataset":
        """With the instances too that only this mixture gives, after a change of the packs."""
        return self

    def repacked(
        self, cursors: Mapping[int, Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        """Make those instances, for `edits.edited`."""
        raise NotImplementedError("Only token files are packed.")

    def read(self, indices: Sequence[int] | np.ndarray, pin: bool = False) -> Batch:
        data = self._data
        model = self._model
        numbers = np.array(indices, np.int64)
        rows = self._rows(numbers.tolist())
        ids = rows.input_ids
        if rows.label_mask is None:  # Padding is no target. A mask is filled up with zeros.
            rows.label_mask = rows.unpadded
        if data.generate_attention_mask and rows.attention_mask is None:
            rows.attention_mask = ids != model.pad_token_id
        if data.generate_doc_lengths and rows.doc_lens is None:
            rows.doc_lens = document_lengths(ids, model.eos_token_id)
        if rule := data.instance_filter:
            if rows.packed and rows.unpadded is not None:  # Padding is no repeated phrase.
                ids = np.where(rows.unpadded, ids, -1 - np.arange(ids.shape[1]))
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

    def __init__(
        self, data: DataConfig, model: ModelConfig, index: DataIndex, store: PackStore
    ) -> None:
        super().__init__(data, model)
        self._packed, self._store = index.packed, store
        entries = list_entries(data)
        sizes = sizes_of(index)
        places = numbering(index)
        trusts = data.on_change == "continue"
        parts = [Part.indexed(entries[n], index.files[n], trusts_samples=trusts) for n in places]
        self._documents = [
            Documents(part, model.eos_token_id, store, version_in(index.files[n]))
            for part, n in zip(parts, places, strict=True)
        ]
        tables = (
            each.table(index.files[n]) for each, n in zip(self._documents, places, strict=True)
        )
        self._corpus = Corpus(
            parts=parts,
            sizes=[sizes[place] for place in places],
            sequence_length=model.max_sequence_length,
            tables={place: table for place, table in enumerate(tables) if table is not None},
        )
        self._reader = _Reader(parts, model.vocab_size)

    def __len__(self) -> int:
        return len(self._corpus)

    def following(self, mixture: Mixture | None) -> "FileDataset":
        rests = {}
        if mixture:
            repacker = Repacker(self._store, mixture.seed, mixture.plain)
            rests = {
                place: repacker.rest(cursor, self._documents[place])
                for place, cursor in enumerate(mixture.files)
                if cursor.is_repacked
            }
        follower = copy.copy(self)
        follower._corpus = replace(self._corpus, rests=rests)
        return follower

    def repacked(
        self, cursors: Mapping[int, Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        files = [(cursor, self._documents[place]) for place, cursor in cursors.items()]
        return Repacker(self._store, seed, plain).measured(files)

    def _rows(self, indices: list[int]) -> Rows:
        model, places = self._model, [self._corpus.find(index) for index in indices]
        found = self._reader.read(places)
        sizes = np.array([sum(count for _, count in place.stretches) for place in places])
        unpadded = np.arange(model.max_sequence_length) < sizes[:, None]
        rows = Rows(np.full(unpadded.shape, _filler(model), np.int64))
        rows.input_ids[unpadded] = np.concatenate([ids.astype(np.int64) for ids, _ in found])
        if self._packed or any(mask is not None for _, mask in found):
            masks = [np.ones(len(ids), bool) if mask is None else mask for ids, mask in found]
            rows.label_mask = unpadded.copy()
            rows.label_mask[unpadded] = np.concatenate(masks)
        has_tables = any(place.documents is not None for place in places)
        if self._packed or (has_tables and self._data.generate_doc_lengths):
            rows.doc_lens = _document_lengths(places, rows.input_ids, model.eos_token_id)
        if self._packed:
            assert rows.label_mask is not None and rows.doc_lens is not None
            rows.label_mask &= positions_in_documents(rows.doc_lens) > 0
            rows.unpadded, rows.packed = unpadded, True
        return rows

    def blank(self, size: int) -> Batch:
        return Batch.blank(
            size,
            self._model.max_sequence_length,
            attention_mask=self._data.generate_attention_mask,
            doc_lens=self._data.generate_doc_lengths,
            packed=self._packed,
        )

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        return self._corpus.sources(np.asarray(indices).tolist())

    def label_of(self, index: int) -> str | None:
        return self._corpus.part_of(index).label

    @property
    def arrays(self) -> dict[str, ArrayFile]:
        return {array.name: array for part in self._corpus.parts for array in part.arrays}

    def use_hashes(self, data_index: DataIndex) -> None:
        hashes = {file["path"]: file["whole"] for file in files_in(data_index)}

        def hashed(array: ArrayFile) -> ArrayFile:
            whole = hashes[array.name]
            return replace(array, whole=whole) if whole and not array.whole else array

        parts = self._corpus.parts  # In place, since the datasets that follow this one share it.
        parts[:] = [
            replace(part, tokens=hashed(part.tokens), mask=part.mask and hashed(part.mask))
            for part in parts
        ]


class TablePacks(FileDataset):
    """The packs of `data.instance_table`. As in OLMo-core, which made them, a document's last
    token predicts the next one's first, and the filter sees the padding."""

    def __init__(
        self, data: DataConfig, model: ModelConfig, index: DataIndex, store: PackStore
    ) -> None:
        super().__init__(data, model, index, store)
        assert data.instance_table is not None
        self._table = TableFile(data.instance_table, expected=index.table)

    def _rows(self, indices: list[int]) -> Rows:
        model, parts = self._model, self._corpus.parts
        shape = len(indices), model.max_sequence_length
        ids = np.full(shape, _filler(model), np.int64)
        targets = np.zeros(shape, bool)
        ends = np.zeros(shape, bool)
        for row, documents in enumerate(map(self._table.documents, indices)):
            places = [Place(parts[n], [(start, length)]) for n, length, start in documents.tolist()]
            at = 0
            for tokens, mask in self._reader.read(places):
                here = slice(at, at := at + len(tokens))
                ids[row, here], targets[row, here] = tokens, True if mask is None else mask
            ends[row] = self._table.document_ends(documents, ids[row], model.eos_token_id)
        doc_lens = document_lengths(ends, eos_id=True) if self._data.generate_doc_lengths else None
        return Rows(ids, label_mask=targets, doc_lens=doc_lens)

    def sources(self, indices: Iterable[int]) -> dict[str, int]:
        """A pack counts for the file of its longest document, which is its first."""
        files = (self._table.documents(int(index))["file"][0] for index in indices)
        return dict(Counter(self._corpus.parts[n].tokens.name for n in files).most_common())


def _filler(model: ModelConfig) -> int:
    """Padding is never seen or predicted, so any id will do that has an embedding."""
    return model.pad_token_id if model.pad_token_id < model.vocab_size else 0


class _Reader:
    """Has many reads under way at once, if any file is remote."""

    def __init__(self, parts: Sequence[Part], vocab_size: int) -> None:
        self._pool, self._vocab_size = None, vocab_size
        arrays = (array for part in parts for array in part.arrays)
        if any(remote.local_path(array.location) is None for array in arrays):
            self._pool = ThreadPool(CONCURRENT_READS)
            weakref.finalize(self, self._pool.close, 0)

    def read(self, places: Sequence[Place]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """The ids and the label mask of each stretch of each place."""

        def read(stretch: tuple[Part, int, int]) -> tuple[np.ndarray, np.ndarray | None]:
            part, start, count = stretch
            return part.read(start, count, self._vocab_size)

        stretches = [(place.part, *each) for place in places for each in place.stretches]
        return self._pool.map(read, stretches) if self._pool else list(map(read, stretches))


def _document_lengths(places: Sequence[Place], ids: np.ndarray, eos_id: int) -> np.ndarray:
    """Padding is a document of its own."""
    rows = []
    for place, row in zip(places, ids, strict=True):
        if place.documents is None:
            rows.append(document_lengths(row[None], eos_id)[0])
        else:
            lengths = np.append(place.documents.lengths, len(row) - place.documents.tokens)
            rows.append(lengths[lengths > 0])
    padded = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for row, lengths in zip(padded, rows, strict=True):
        row[: len(lengths)] = lengths
    return padded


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


def index_data(data: DataConfig, model: ModelConfig, store: PackStore | None = None) -> DataIndex:
    """Check the data and describe its identity. One rank a node is enough."""
    if data.custom_dataset is None:
        return index_files(data, model, Sampler(data, model, store=store))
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


def open_dataset(
    data: DataConfig, model: ModelConfig, data_index: DataIndex, store: PackStore | None = None
) -> Dataset:
    """Open the data that was indexed, without touching a token file."""
    if data.custom_dataset is not None:
        return CustomDataset(data, model)
    kind = TablePacks if data_index.table and data_index.table["packs"] else FileDataset
    return kind(data, model, data_index, store or PackStore())
