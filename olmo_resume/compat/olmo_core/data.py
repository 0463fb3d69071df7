"""OLMo-core's fixed-length dataset and loader, as our data settings and position.

Its order is classic OLMo's, but that it counts epochs from 1. Its seed plus one is therefore ours.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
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
from olmo_resume.storage.files import is_url


@dataclass(frozen=True)
class Fingerprint:
    """All that OLMo-core records of the files: a hash of their base names and sizes."""

    digest: str
    preamble: str
    paths: list[str]

    def differences(self, index: DataIndex) -> list[str]:
        files = index.files
        if len(files) != len(self.paths):
            return [f"it was trained on {len(self.paths):,} files, and there are {len(files):,}"]
        text = self.preamble
        for path, file in zip(self.paths, files, strict=True):
            size = file["count"] * np.dtype(file["dtype"]).itemsize
            text += f"path={os.path.basename(path)},size={size},"
        if hashlib.sha256(text.encode()).hexdigest() == self.digest:
            return []
        return ["the files do not have the sizes that OLMo-core recorded, in order"]


def tokenizer_of(config: Json) -> Json:
    """Read as plain values, since the weights need it even where the data cannot be followed."""
    places = (config.get("dataset"), config.get("data_loader"), config)
    found = (place.get("tokenizer") for place in places if isinstance(place, dict))
    return next((each for each in found if isinstance(each, dict)), {})


def translate(
    config: Json, state: Json, listed: list[str] | None, findings: Findings
) -> tuple[Json, Fingerprint | None]:
    """`state` is the loader's, and `listed` the lines of `data_paths.txt`."""
    dataset = decode(_in_todays_form(config.get("dataset")), "dataset")
    only(
        dataset,
        "dataset",
        "tokenizer paths mix mix_base_dir expand_glob source_permutation_seed dtype "
        "sequence_length max_target_sequence_length generate_doc_lengths label_mask_paths "
        "instance_filter_config metadata include_instance_metadata work_dir "
        "ignore_fingerprint_mismatch",
    )
    loader = decode(config.get("data_loader"), "data_loader")
    only(
        loader,
        "data_loader",
        "global_batch_size seed work_dir num_threads num_workers prefetch_factor "
        "target_device_type ignore_fingerprint_mismatch",
    )
    tokenizer, length = dataset.tokenizer, dataset.sequence_length
    longest = dataset.max_target_sequence_length
    paths, masks = _files(dataset, listed)
    values: Json = {
        "memmap_dtype": np.dtype(dataset.get_dtype()).name,
        "seed": state.get("seed", loader.seed) + 1,  # At a resume, the saved seed wins there too.
        "chunk_size": (longest or length) // length,
        "num_workers": loader.num_workers,
        "generate_doc_lengths": dataset.generate_doc_lengths,
        "instance_filter": (rule := dataset.instance_filter_config) and rule.as_dict(),
        "label_mask_paths": masks,
        "paths": paths,
    }
    if dataset.generate_doc_lengths and tokenizer.bos_token_id is not None:
        findings.refuse(
            "dataset.generate_doc_lengths",
            "is on with a bos_token_id, so a document ends only at an EOS that a BOS follows",
            "end a document at every EOS",
        )
    if state.get("dataset_fingerprint_version") != "v2.0":
        findings.notes.append("Its data's fingerprint is of another version, and is not checked.")
        return values, None
    preamble = (
        f"class=NumpyFSLDatasetvocab_size={tokenizer.vocab_size},"
        f"pad_token_id={tokenizer.pad_token_id},eos_token_id={tokenizer.eos_token_id},"
        f"dtype={dataset.get_dtype()},max_target_sequence_length={longest},"
        f"bos_token_id={tokenizer.bos_token_id},"
    )
    return values, Fingerprint(state["dataset_fingerprint"], preamble, paths)


def _in_todays_form(dataset: Any) -> Any:
    """Before 2.3, one class served every kind of dataset, and its `name` chose among them."""
    if not isinstance(dataset, dict) or class_name(dataset) != "NumpyDatasetConfig":
        return dataset
    dataset = dataset | {"_CLASS_": "olmo_core.data.numpy_dataset.NumpyFSLDatasetConfig"}
    if (name := dataset.pop("name", "fsl")) != "fsl":
        raise Unsupported("dataset.name", f"is {name}")
    return dataset


def _files(dataset: Any, listed: list[str] | None) -> tuple[list[str], list[str] | None]:
    if listed and not dataset.label_mask_paths:
        return listed, None
    if dataset.expand_glob:  # A pattern need not match today what it matched then.
        unknown = "label masks" if listed else "files, since data_paths.txt is missing"
        raise Unsupported("dataset.expand_glob", f"leaves it unknown which were its {unknown}")
    try:
        paths, _, masks = dataset._resolve_paths_metadata(
            allow_mix=True, label_mask_paths=dataset.label_mask_paths
        )
    except Exception as error:  # Such as a mix that this release does not have.
        raise Unsupported("dataset", f"does not lead to a list of files: {error}") from None
    return paths, masks


def found_from(paths: list[str], checkpoint: str) -> list[str] | None:
    """Make relative paths absolute, if they start above the checkpoint or here."""
    if not (relative := [path for path in paths if not is_url(path) and not os.path.isabs(path)]):
        return paths
    folders = [*([] if is_url(checkpoint) else Path(checkpoint).absolute().parents), Path.cwd()]
    for folder in folders:
        if all(os.path.isfile(folder / path) for path in relative):
            return [path if is_url(path) else str(folder / path) for path in paths]
    return None
