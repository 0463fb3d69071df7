"""What a run's data is, wherever it lies. Checkpoints and logs store it as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict


class IndexedPacks(TypedDict):
    """A file's instances, where they go by its documents."""

    version: str  # A hash of all in the file that they depend on.
    length: int
    packed: bool  # Else they are the usual instances, with the documents in each.
    checksum: str
    instances: int
    # What became of its documents, as `packing.store.Counts` has it.
    documents: int
    split_documents: int
    cut_documents: int
    dropped_documents: int
    kept_tokens: int
    cut_tokens: int
    dropped_tokens: int


class IndexedFile(TypedDict, total=False):
    """A file of tokens, or a mask. A key that does not apply to it is left out."""

    path: str  # With no secret in it.
    dtype: str
    count: int
    offset_bytes: int
    stamp: dict[str, Any]  # Its inode and times, or its version in a store.

    # Hashes of its values.
    sample: str  # Of a few windows.
    spread: str  # Of many small ones, until `whole` is known.
    whole: str | None
    prepared: str  # What `prepare` recorded for the whole.

    # Of tokens only.
    has_eos: bool
    has_targets: bool
    mask: "IndexedFile"
    side_files: dict[str, Any]  # The fields of its `SideFiles`.
    source: str  # In a mixture.
    instances: int  # With an instance table.
    packs: IndexedPacks
    inherits_packs: bool  # They were made of an earlier copy.
    unparsed: "IndexedFile"  # The same file, with its header taken for tokens.
    unread: list[str]  # The keys that a run which began without its side files goes on without.


class SourceSettings(TypedDict):
    weight: float
    max_passes: float | None


class TableSummary(TypedDict):
    """Of `data.instance_table`."""

    path: str
    checksum: str
    origin: str  # Another trainer's fingerprint of the data.
    packs: bool  # Whether its instances are lists of documents, or else each file's first.


@dataclass(frozen=True, kw_only=True)
class DataIndex:
    """The sizes and fingerprints of token files, or of a custom dataset."""

    fingerprint: str = ""
    instances: int = 0
    sequence_length: int = 0

    # Of token files.
    files: Sequence[IndexedFile] = field(default_factory=list)
    tokenizer: Mapping[str, Any] | None = None  # As `KnownTokenizer.plain` gives it.
    chunk_size: int = 1
    packed: bool = False  # Whether an instance is whole documents. Each file then has `packs`.
    table: TableSummary | None = None  # With one, each file has its `instances`.
    sources: Mapping[str, SourceSettings] = field(default_factory=dict)
    # In a checkpoint: the copies that its job was reading, and had not hashed yet.
    unconfirmed: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # In a checkpoint: see `upgrade.kept_readings`. A later stage may come back to such a file.
    kept_readings: Sequence[str] = field(default_factory=list)

    # Of a custom dataset.
    custom: str | None = None  # Its name.
    has_eos: bool | None = None
    bare_padding: bool = False  # A short item comes with no mask for what fills it up.

    @property
    def holds_chats(self) -> bool:
        return any(file.get("side_files", {}).get("chats") for file in self.files)

    @property
    def table_checksum(self) -> str | None:
        return self.table["checksum"] if self.table else None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataIndex":
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def to_json(self) -> dict[str, Any]:
        """Fields that have their defaults are left out, so a new one changes no stored index."""
        defaults = vars(DataIndex())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}
