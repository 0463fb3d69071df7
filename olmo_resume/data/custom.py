"""`data.custom_dataset`: the user's own indexable class, and optionally their collator."""

import dataclasses
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.config.imports import import_name
from olmo_resume.data.batch import Rows
from olmo_resume.errors import ConfigError, DataError, OlmoResumeError, StorageError
from olmo_resume.storage.files import redact

# Each field of Rows, and the key of `collate_config` that names it in the user's items.
_FIELDS = {
    "input_ids": "input_id_field",
    "label_mask": "label_mask_field",
    "attention_mask": "attention_mask_field",
    "attention_bias": "attention_bias_field",
    "instance_mask": "instance_mask_field",
    "doc_lens": "doc_lens_field",
}


class CustomRows:
    """Reads the user's items, and pads them to the sequence length."""

    def __init__(self, data: DataConfig, model: ModelConfig) -> None:
        custom = data.custom_dataset
        assert custom is not None
        self.name = f"{custom.module}.{custom.name}" if custom.module else custom.name
        self._model, self._pad_left = model, data.pad_direction == "left"
        self._keys = {
            field: getattr(custom.collate_config, key, None) for field, key in _FIELDS.items()
        }
        self._keys["input_ids"] = self._keys["input_ids"] or "input_ids"
        self._lock = threading.Lock()  # The user's class need not be safe for threads.
        with self._users_code("being built"):
            self._items = import_name(self.name, "data.custom_dataset.name")(**(custom.args or {}))
            self.length = len(self._items)
            module = self.name.rpartition(".")[0]
            self._collate = custom.collate_fn and import_name(
                custom.collate_fn, "data.custom_dataset.collate_fn", module
            )
        if self.length == 0:
            raise DataError(f"{self.name} is empty. Check data.custom_dataset.args.")

    def read(self, indices: list[int]) -> Rows:
        with self._lock, self._users_code(f"reading instances {indices[:8]}"):
            items = [self._item(index) for index in indices]
            if self._collate:
                collated = self._collate(items)
                columns = {field: collated.get(field) for field in _FIELDS}
            else:
                columns = {field: self._column(items, field) for field in _FIELDS}
            if columns["input_ids"] is None:
                raise DataError(
                    f"{self.name} gives no `{self._keys['input_ids']}`. Name the key that holds "
                    "the token ids in data.custom_dataset.collate_config.input_id_field."
                )
            arrays = {
                field: [_as_array(value) for value in column]
                for field, column in columns.items()
                if column is not None
            }
            return self._padded(arrays, indices)

    def _item(self, index: int) -> dict[str, Any]:
        item = self._items[index]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = dataclasses.asdict(item)
        fields = item if isinstance(item, Mapping) else {self._keys["input_ids"]: item}
        return {**fields, "index": index}

    def _column(self, items: list[dict[str, Any]], field: str) -> list[Any] | None:
        # As in OLMo, only the keys that collate_config names are read.
        key = self._keys[field]
        if key is None or (field == "input_ids" and key not in items[0]):
            return None
        if any(item.get(key) is None for item in items):
            raise DataError(
                f"An item of {self.name} has no `{key}`. "
                f"Check data.custom_dataset.collate_config.{_FIELDS[field]}."
            )
        return [item[key] for item in items]

    def _padded(self, arrays: dict[str, list[np.ndarray]], indices: list[int]) -> Rows:
        model, length = self._model, self._model.max_sequence_length
        if any(len(column) != len(indices) for column in arrays.values()):
            raise DataError(f"The collate_fn of {self.name} must give one row for each item.")
        sizes = [self._check_ids(*row) for row in zip(arrays["input_ids"], indices, strict=True)]

        def stack(field: str, fill: Any, dtype: Any, axes: int = 1) -> np.ndarray:
            padded = np.full((len(sizes), *[length] * axes), fill, dtype)
            for row, (value, size) in enumerate(zip(arrays[field], sizes, strict=True)):
                span = slice(length - size, None) if self._pad_left else slice(size)
                padded[row][(span,) * axes] = value.reshape((size,) * axes)
            return padded

        rows = Rows(stack("input_ids", model.pad_token_id, np.int64))
        unpadded = np.arange(length) < np.array(sizes)[:, None]
        rows.unpadded = unpadded[:, ::-1] if self._pad_left else unpadded
        for field in arrays.keys() & {"label_mask", "attention_mask"}:
            setattr(rows, field, stack(field, False, bool))
        if "attention_bias" in arrays:
            is_mask = arrays["attention_bias"][0].dtype == bool
            fill, dtype = (False, bool) if is_mask else (-np.inf, np.float32)
            rows.attention_bias = stack("attention_bias", fill, dtype, axes=2)[:, None]
        if "instance_mask" in arrays:
            rows.instance_mask = np.array(arrays["instance_mask"], bool).reshape(len(sizes))
        if "doc_lens" in arrays:
            rows.doc_lens = self._doc_lens(arrays["doc_lens"], sizes)
        return rows

    def _check_ids(self, ids: np.ndarray, index: int) -> int:
        model, what = self._model, f"Instance {index} of {self.name}"
        if ids.ndim != 1 or ids.dtype.kind not in "ui" or len(ids) > model.max_sequence_length:
            raise DataError(
                f"{what} is {ids.dtype} of shape {ids.shape}. Give a flat sequence of 1 to "
                f"{model.max_sequence_length} (model.max_sequence_length) integer token ids."
            )
        if outside := ids[(ids < 0) | (ids >= model.vocab_size)].tolist():
            raise DataError(
                f"{what} holds the token id {outside[0]}, but model.vocab_size is "
                f"{model.vocab_size}. Check that it was made with this model's tokenizer."
            )
        if len(ids) < model.max_sequence_length and model.pad_token_id >= model.embedding_rows:
            raise ConfigError(
                f"{what} needs padding, but model.pad_token_id ({model.pad_token_id}) is beyond "
                "the vocabulary. Set it to the tokenizer's."
            )
        return len(ids)

    def _doc_lens(self, column: list[np.ndarray], sizes: list[int]) -> np.ndarray:
        padded = np.zeros((len(sizes), max(map(len, column)) + 1), np.int32)
        for row, (lengths, size) in enumerate(zip(column, sizes, strict=True)):
            if lengths.sum() != size or lengths.min() < 0:
                raise DataError(f"The doc_lens of {self.name} must add up to each item's length.")
            # The padding is a document of its own, so that the lengths cover the instance.
            padding = self._model.max_sequence_length - size
            whole = np.insert(lengths, 0 if self._pad_left else len(lengths), padding)
            padded[row, : np.count_nonzero(whole)] = whole[whole > 0]
        return padded

    @contextmanager
    def _users_code(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OlmoResumeError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            # A disk or network fault may pass, and then the job should be started again.
            passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
            raise (StorageError if passing else DataError)(
                f"{self.name} failed while {doing}: {type(error).__name__}: {redact(str(error))} "
                f"({place.filename}, line {place.lineno}). Check it, and data.custom_dataset."
            ) from error


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)
