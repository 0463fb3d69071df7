"""The `data`, `evaluators` and `tokenizer` sections."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import Any

from olmo_resume.config.fields import (
    MAX_LENGTH,
    MAX_SECONDS,
    data_order,
    obsolete,
    operational,
    training,
)
from olmo_resume.config.ranges import parse_range

TOKEN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")


@dataclass(frozen=True)
class InstanceFilterConfig:
    repetition_min_period: int = training(1, least=1)
    repetition_max_period: int = training(13, least=1)
    repetition_max_count: int = training(32, least=1)


@dataclass(frozen=True)
class CollateConfig:
    """The keys under which a custom dataset's items hold each field."""

    input_id_field: str = training("input_ids")
    attention_mask_field: str | None = training(None)
    attention_bias_field: str | None = training(None)
    label_mask_field: str | None = training(None)
    index_field: str | None = obsolete("an item's index is its place in the dataset", None)
    instance_mask_field: str | None = training(None)
    doc_lens_field: str | None = training(None)
    metadata_field: str | None = obsolete("training reads no metadata", None)


@dataclass(frozen=True)
class CustomDatasetConfig:
    name: str = training()
    module: str | None = training(None)
    collate_fn: str | None = training(None)
    args: dict[str, Any] | None = training(None)
    token_field: str | None = obsolete("collate_config.input_id_field names the tokens", None)
    collate_config: CollateConfig | None = training(CollateConfig)


@dataclass(frozen=True)
class SourceConfig:
    """A resume compares these by the files' content, in data/mixture/changes.py."""

    paths: list[str] = operational([], path=True)
    label_mask_paths: list[str] | None = operational(None, path=True)
    weight: float = training(1.0, least=0)
    max_passes: float | None = training(None, above=0)


@dataclass(frozen=True)
class DataConfig:
    # Files may move, so their names are operational. It is their content that must not change.
    paths: list[str] | None = operational(None, path=True)
    label_mask_paths: list[str] | None = operational(None, path=True)
    datasets: dict[str, list[str]] | None = operational(None, path=True)
    memmap_dtype: str = data_order("uint16", *TOKEN_DTYPES)
    seed: int | None = data_order(None, least=0)
    chunk_size: int = data_order(1, least=1, limit=MAX_LENGTH)  # New.
    packing: bool | None = data_order(None)  # New. Null: for chats.
    instance_table: str | None = operational(None, path=True)  # New. Compared by its content.
    pad_direction: str = training("right", "right", "left")
    generate_attention_mask: bool = training(False)
    generate_doc_lengths: bool = training(False)
    drop_last: bool = obsolete("training always drops a partial batch", False)
    instance_filter: InstanceFilterConfig | None = training(None)
    custom_dataset: CustomDatasetConfig | None = training(None)
    num_workers: int = operational(0, least=0, most=1024)  # Reader threads.
    timeout: int | float = operational(
        0, least=0, limit=MAX_SECONDS
    )  # Seconds to wait for a batch; 0 for no limit.
    prefetch_factor: int | None = operational(None, least=0, limit=1024)
    pin_memory: bool = obsolete("batches are always pinned on a GPU", False)
    persistent_workers: bool = obsolete("readers are threads that hold no state", False)
    skip: list[Any] = training([])  # New: ranges of batch numbers, as `parse_range` reads them.
    sources: dict[str, SourceConfig | None] | None = operational(None)  # New.
    on_change: str = operational("refuse", "refuse", "continue")  # New.

    @property
    def listed_sources(self) -> dict[str, SourceConfig]:
        """By sorted name, and without those that an override has set to null."""
        return {name: each for name, each in sorted((self.sources or {}).items()) if each}

    @property
    def token_paths(self) -> list[str]:
        """All that it names, in no order that counts."""
        by_source = [source.paths for source in self.listed_sources.values()]
        lists = [self.paths or [], *(self.datasets or {}).values(), *by_source]
        return [path for paths in lists for path in paths]

    @property
    def masks_documents(self) -> bool:
        return self.generate_doc_lengths or bool(self.packing)

    @property
    def skip_ranges(self) -> list[tuple[int, int]]:
        """The first and last batch of each range to pass over, in order."""
        return sorted(parse_range(each) for each in self.skip)


@dataclass(frozen=True)
class EvaluatorConfig:
    label: str = operational()
    type: str = operational("lm", "lm", "downstream")
    data: DataConfig = operational(DataConfig)
    device_eval_batch_size: int | None = operational(None, least=1)
    subset_num_batches: int | None = operational(None)


@dataclass(frozen=True)
class TokenizerConfig:
    identifier: str = operational("gpt2", path=True)
    truncate_direction: str = obsolete("training truncates no text", "right", "right", "left")
    on_mismatch: str = operational("refuse", "refuse", "continue")  # New.
