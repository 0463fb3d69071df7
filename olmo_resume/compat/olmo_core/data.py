"""OLMo-core's datasets of one length and its loader, as our data settings. It opens no data.

Its order is classic OLMo's, but that it counts epochs from 1. Its seed plus one is therefore ours.
"""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from olmo_resume.compat.olmo_core.configs import (
    Findings,
    Json,
    Unsupported,
    class_name,
    decode,
    only,
)
from olmo_resume.data.index import DataIndex

_PLAIN, _PACKED = "NumpyFSLDatasetConfig", "NumpyPackedFSLDatasetConfig"
_COMMON_KEYS = (
    "tokenizer paths mix mix_base_dir expand_glob source_permutation_seed dtype sequence_length "
    "generate_doc_lengths label_mask_paths instance_filter_config metadata "
    "include_instance_metadata work_dir ignore_fingerprint_mismatch"
)
_OWN_KEYS = {
    _PLAIN: "max_target_sequence_length source_mixture_config",
    _PACKED: "long_doc_strategy source_group_size use_array_if_local",
}
# Before 2.3, one class had the keys of every kind of dataset, and its `name` chose among them.
_EARLIER_NAMES = {"fsl": _PLAIN, "packed_fsl": _PACKED}
_KEYS_OF_OTHER_KINDS = (
    "max_sequence_length min_sequence_length vsl_curriculum docs_per_instance chunks_per_doc seed "
    "interleaving_exempt_paths"
)


@dataclass(frozen=True, kw_only=True)
class CoreData:
    """What a checkpoint says of its data."""

    dataset: Any  # The library's own config.
    paths: list[str] | None  # As the run named them, in its order. None if only patterns are known.
    masks: list[str] | None  # Likewise.
    work_dir: str | None
    fingerprint: str | None  # A hash of the files' base names and sizes, and of nothing in them.
    rounds_shares: bool  # Since 2.3, a mixture's shares are rounded so as to fill whole batches.

    @property
    def is_packed(self) -> bool:
        return type(self.dataset).__name__ == _PACKED

    @property
    def is_mixture(self) -> bool:
        return getattr(self.dataset, "source_mixture_config", None) is not None

    @property
    def needs_table(self) -> bool:
        return self.is_packed or self.is_mixture

    @property
    def has_masked_tokens(self) -> bool:
        dataset = self.dataset
        return bool(self.is_packed or dataset.label_mask_paths or dataset.instance_filter_config)

    def differences(self, index: DataIndex) -> list[str]:
        if self.needs_table and not index.table:
            did = "packed its documents" if self.is_packed else "read a source mixture"
            return [f"it {did}, and no data.instance_table from `olmo-resume import` says how"]
        if index.table and not self.needs_table:
            return ["it read its files whole, and not by a data.instance_table"]
        files = index.files
        if not index.table and self.paths and len(files) != len(self.paths):
            return [f"it was trained on {len(self.paths):,} files, and there are {len(files):,}"]
        found = index.table["origin"] if index.table else self._fingerprint_of(index)
        if self.fingerprint in (found, None):
            return []
        return ["the files do not have the sizes that OLMo-core recorded, in order"]

    def _fingerprint_of(self, index: DataIndex) -> str:
        dataset, tokenizer = self.dataset, self.dataset.tokenizer
        text = (
            f"class=NumpyFSLDatasetvocab_size={tokenizer.vocab_size},"
            f"pad_token_id={tokenizer.pad_token_id},eos_token_id={tokenizer.eos_token_id},"
            f"dtype={dataset.get_dtype()},"
            f"max_target_sequence_length={dataset.max_target_sequence_length},"
            f"bos_token_id={tokenizer.bos_token_id},"
        )
        paths = self.paths or [file["path"] for file in index.files]
        for path, file in zip(paths, index.files, strict=True):
            size = file["count"] * np.dtype(file["dtype"]).itemsize
            text += f"path={os.path.basename(path)},size={size},"
        return hashlib.sha256(text.encode()).hexdigest()


def tokenizer_of(config: Json) -> Json:
    """Read as plain values, since the weights need it even where the data cannot be followed."""
    places = (config.get("dataset"), config.get("data_loader"), config)
    found = (place.get("tokenizer") for place in places if isinstance(place, dict))
    return next((each for each in found if isinstance(each, dict)), {})


def translate(
    config: Json, state: Json, listed: list[str] | None, findings: Findings
) -> tuple[Json, CoreData]:
    """`state` is the loader's, and `listed` the lines of `data_paths.txt`."""
    section = config.get("dataset")
    dataset = decode(_in_todays_form(section), "dataset")
    if (kind := type(dataset).__name__) not in _OWN_KEYS:
        raise Unsupported("dataset", f"is a {kind}")
    only(dataset, "dataset", f"{_COMMON_KEYS} {_OWN_KEYS[kind]}")
    loader = decode(config.get("data_loader"), "data_loader")
    only(
        loader,
        "data_loader",
        "global_batch_size seed work_dir num_threads num_workers prefetch_factor "
        "target_device_type ignore_fingerprint_mismatch",
    )
    is_known = state.get("dataset_fingerprint_version") == "v2.0"
    if not is_known:
        findings.notes.append("Its data's fingerprint is of another version, and is not checked.")
    paths, masks = _files(dataset, listed)
    data = CoreData(
        dataset=dataset,
        paths=paths,
        masks=masks,
        work_dir=dataset.work_dir or loader.work_dir,
        fingerprint=state["dataset_fingerprint"] if is_known else None,
        rounds_shares="max_tokens" not in (config["dataset"].get("source_mixture_config") or {}),
    )
    longest = getattr(dataset, "max_target_sequence_length", None) or dataset.sequence_length
    values: Json = {
        "memmap_dtype": np.dtype(dataset.get_dtype()).name,
        "seed": state.get("seed", loader.seed) + 1,  # At a resume, the saved seed wins there too.
        "chunk_size": longest // dataset.sequence_length,
        "num_workers": loader.num_workers,
        "generate_doc_lengths": dataset.generate_doc_lengths,
        "instance_filter": (rule := dataset.instance_filter_config) and rule.as_dict(),
    }
    if loader.ignore_fingerprint_mismatch or dataset.ignore_fingerprint_mismatch:
        values["on_change"] = "continue"
        findings.notes.append(
            "Its ignore_fingerprint_mismatch is data.on_change: continue here. Remove that to "
            "have a change of the data refused."
        )
    has_bos = dataset.tokenizer.bos_token_id is not None
    if dataset.generate_doc_lengths and has_bos and not data.is_packed:
        findings.refuse(
            "dataset.generate_doc_lengths",
            "is on with a bos_token_id, so a document ends only at an EOS that a BOS follows",
            "end a document at every EOS",
        )
    # Which files a mixture reads, and how often, depends on their sizes.
    return values | {"label_mask_paths": masks, "paths": None if data.is_mixture else paths}, data


def _in_todays_form(dataset: Any) -> Any:
    if not isinstance(dataset, dict):
        return dataset
    if "max_tokens" in (mixture := dataset.get("source_mixture_config") or {}):
        dataset = dataset | {"source_mixture_config": _mixture_in_todays_form(mixture)}
    if class_name(dataset) != "NumpyDatasetConfig":
        return dataset
    if (kind := _EARLIER_NAMES.get(name := dataset.get("name", "fsl"))) is None:
        raise Unsupported("dataset.name", f"is {name}")
    others = (keys for other, keys in _OWN_KEYS.items() if other != kind)
    unused = " ".join(["name", _KEYS_OF_OTHER_KINDS, *others]).split()
    kept = {key: value for key, value in dataset.items() if key not in unused}
    return kept | {"_CLASS_": f"olmo_core.data.numpy_dataset.{kind}"}


def _mixture_in_todays_form(mixture: Json) -> Json:
    sources = {"_CLASS_": "olmo_core.SourceMixtureList", "sources": mixture["source_configs"]}
    return {
        "_CLASS_": mixture["_CLASS_"],
        "source_list": sources,
        "requested_tokens": mixture["max_tokens"],
        "global_batch_size": mixture["sequence_length"],
    }


def _files(dataset: Any, listed: list[str] | None) -> tuple[list[str] | None, list[str] | None]:
    """The token files and their masks, as far as they are known with no folder listed."""
    is_by_pattern = dataset.expand_glob or getattr(dataset, "source_mixture_config", None)
    if is_by_pattern or (listed and not dataset.label_mask_paths):
        return listed, None
    try:
        paths, _, masks = dataset._resolve_paths_metadata(
            allow_mix=True, label_mask_paths=dataset.label_mask_paths
        )
    except Exception as error:  # Such as a mix that this release does not have.
        raise Unsupported("dataset", f"does not lead to a list of files: {error}") from None
    return paths, masks
