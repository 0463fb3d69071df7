"""Has OLMo-core say which documents each packed instance holds.

Its packer sorts the documents by length with an unstable sort, so another CPU may deal those of
equal length otherwise. The packs that the run cached are therefore taken where they can be found.
"""

import dataclasses
import hashlib
import itertools
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from olmo_resume.compat.olmo_core.data import CoreData
from olmo_resume.compat.olmo_core.files import Finder, count_tokens, library_errors
from olmo_resume.data.table import DOCUMENT, Header, Packing, Table
from olmo_resume.errors import DataError
from olmo_resume.runs.text import printable
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

_PROCESSES = 16  # Each holds the documents of a group as Python objects.
_READ_BYTES = 16 << 20


class _Packs(NamedTuple):
    """Of one group of files, which count as laid end to end."""

    counts: np.ndarray  # Each instance's documents.
    bounds: np.ndarray  # Each document's start and stop, instance by instance.


def packed_table(data: CoreData, paths: list[str], finder: Finder) -> tuple[Table, list[str]]:
    """The table for the files where they lie now, and what its user should know."""
    config, size = data.dataset, data.dataset.source_group_size
    tokens = count_tokens(paths, config.get_dtype())
    # The names that the run knew them by decide where its documents end, and its cache's names.
    names = data.paths or paths
    if len(names) != len(paths):
        known = dict(zip(finder.places(names), names, strict=True))
        names = [known.get(path, path) for path in paths]
    is_listed = [config.use_array_if_local is False or is_url(name) for name in names]
    groups = [slice(first, first + size) for first in range(0, len(paths), size)]
    dataset, origin = _as_it_was(data, names, paths, tokens, is_listed)
    if data.work_dir:
        dataset.work_dir = finder.places([data.work_dir])[0]

    packs = [_cached(dataset, names[group], sum(tokens[group])) for group in groups]
    missing = [group for group, found in zip(groups, packs, strict=True) if found is None]
    made = iter(_pack_each(config, [(paths[group], all(is_listed[group])) for group in missing]))
    instances = [0] * len(paths)
    counts = []
    documents = []
    for group, found in zip(groups, packs, strict=True):
        own = found or next(made)
        instances[group.start] = len(own.counts)
        counts.append(own.counts)
        documents.append(_by_file(own.bounds, group.start, tokens[group]))
    header = Header(
        origin=origin,
        sequence_length=config.sequence_length,
        tokens=tokens,
        instances=instances,
        packing=Packing(
            bos_id=config.tokenizer.bos_token_id,
            ends_as_listed=[any(is_listed[group]) for group in groups for _ in paths[group]],
        ),
    )
    table = Table(header, np.concatenate(counts), np.concatenate(documents))
    if not missing:
        return table, [f"Its packs are those that it cached in {dataset.work_dir}."]
    return table, [
        f"{len(missing):,} of its {len(groups):,} groups of files have no cached packs in "
        f"{dataset.work_dir}, and OLMo-core has packed them again. Its sort is unstable: on "
        "another kind of CPU or NumPy than the run's, documents of equal length may differ in "
        "their places, so that this epoch repeats some and misses others. If you have its "
        "work_dir, import again with --moved and that folder's old and new paths."
    ]


def _as_it_was(
    data: CoreData, names: list[str], paths: list[str], tokens: list[int], is_listed: list[bool]
) -> tuple[Any, str]:
    """The library's dataset under the files' old names, and its fingerprint.

    It is told their sizes and hashes, so that it never looks where they used to lie.
    """
    config = data.dataset

    def build(known_as: list[str], hashes: dict[str, str]) -> Any:
        unset = dict.fromkeys(["mix", "metadata", "label_mask_paths", "source_permutation_seed"])
        with library_errors("open its dataset", "Check its config.json."):
            built = dataclasses.replace(config, paths=known_as, expand_glob=False, **unset).build()
        width = np.dtype(config.get_dtype()).itemsize
        built._array_file_sizes = tuple(count * width for count in tokens)
        built._metadata_hashes = hashes
        return built

    # Before 3.0, the lists of documents were in neither the fingerprint nor the cache's names.
    earlier = build([os.path.basename(name) for name in names], {}).fingerprint
    hashes = in_threads(_hash_of_list, list(itertools.compress(paths, is_listed)))
    if earlier == data.fingerprint:
        return build(names, {}), earlier
    dataset = build(names, dict(zip(itertools.compress(names, is_listed), hashes, strict=True)))
    return dataset, dataset.fingerprint


def _hash_of_list(path: str) -> str:
    """Of the file beside it that lists its documents."""
    folder, name = os.path.split(path)
    location = os.path.join(folder, name.replace(".npy", ".csv.gz"))
    hasher = hashlib.sha256()
    if not remote.exists(location):
        raise DataError(
            printable(
                f"The run took the documents of {redact(path)} from the list beside it, and "
                f"{redact(location)} does not exist. Copy that file too."
            )
        )
    size = remote.size(location)
    for start in range(0, size, _READ_BYTES):
        hasher.update(remote.read_range(location, start, min(_READ_BYTES, size - start)))
    return hasher.hexdigest()


def _cached(dataset: Any, names: list[str], tokens: int) -> _Packs | None:
    files: list[Path] = [
        dataset._get_instance_offsets_path(*names),
        dataset._get_docs_by_instance_path(*names),
        dataset._get_document_indices_path(*names),
    ]
    if not all(map(os.path.isfile, files)):
        return None
    try:
        offsets, order, bounds = (np.fromfile(file, np.int64) for file in files)
        firsts, stops = offsets.reshape(-1, 2).T
        packs = _Packs(stops - firsts, bounds.reshape(-1, 2)[order])
        lengths = np.diff(packs.bounds)[:, 0]
        is_whole = (
            np.array_equal([0, *stops], [*firsts, len(order)])
            and 2 * len(order) == len(bounds)
            and min(packs.counts.min(), lengths.min()) > 0
            and 0 <= bounds.min() <= bounds.max() <= tokens
            and np.add.reduceat(lengths, firsts).max() <= dataset.sequence_length
        )
    except (ValueError, IndexError):
        is_whole = False
    if not is_whole:
        raise DataError(
            f"One of the files in which OLMo-core cached packs is damaged: "
            f"{', '.join(map(str, files))}. Copy them again, or remove them to have it pack anew."
        )
    return packs


def _pack_each(config: Any, groups: list[tuple[list[str], bool]]) -> list[_Packs]:
    """Each group is its files, and whether their documents are those listed beside them."""
    if not groups:
        return []
    log.info("OLMo-core is packing %s group(s) of files.", f"{len(groups):,}")
    processes = min(len(groups), len(os.sched_getaffinity(0)), _PROCESSES)
    advice = "Check that these are the run's files."
    # Forked, since a new process takes seconds to import the library.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        with library_errors("pack the documents", advice):
            futures = [pool.submit(_pack, config, *group) for group in groups]
            return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _pack(config: Any, paths: list[str], is_listed: bool) -> _Packs:
    from olmo_core.data.utils import pack_documents_into_instances, run_worker_func

    instances, bounds, _ = run_worker_func(
        pack_documents_into_instances,
        *paths,
        max_sequence_length=config.sequence_length,
        eos_token_id=config.tokenizer.eos_token_id,
        bos_token_id=config.tokenizer.bos_token_id,
        dtype=config.get_dtype(),
        long_doc_strategy=config.long_doc_strategy,
        use_array_if_local=not is_listed,
    )
    if not instances:
        raise ValueError(f"no document ends in {paths[0]}")
    order = np.fromiter(itertools.chain.from_iterable(instances), np.int64)
    return _Packs(np.array(list(map(len, instances))), bounds.astype(np.int64)[order])


def _by_file(bounds: np.ndarray, first_file: int, tokens: list[int]) -> np.ndarray:
    (starts, stops), file_starts = bounds.T, np.cumsum([0, *tokens])
    files = np.searchsorted(file_starts, starts, side="right") - 1
    documents = np.empty(len(bounds), DOCUMENT)
    documents["file"], documents["length"] = first_file + files, stops - starts
    documents["start"] = starts - file_starts[files]
    return documents
