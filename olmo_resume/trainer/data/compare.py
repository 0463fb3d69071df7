"""Reads what it takes to tell how the data differs from a checkpoint's."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.source import Source
from olmo_resume.config import config_to_dict
from olmo_resume.config.changes import Change
from olmo_resume.data.hashes.claims import with_hashes
from olmo_resume.data.identity import fingerprint
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.changes import DataChanges, changes_between
from olmo_resume.data.mixture.listing import sizes_of
from olmo_resume.errors import DataError
from olmo_resume.resume.compare import FRESH_DATA
from olmo_resume.resume.data_change import DataChange, HashComparison, judge_edit
from olmo_resume.resume.saved import SavedRun
from olmo_resume.storage.remote import local_path
from olmo_resume.storage.retry import RefusedError, is_requeued
from olmo_resume.trainer.data.files import TrainingData

# With these, the same files give other instances.
_CUTS = ("model.max_sequence_length", "data.chunk_size", "data.packing")
_BYTES_COMPARED = 1 << 16


def compare_data(
    source: Source,
    saved: SavedRun,
    data: TrainingData,
    *,
    changes: list[Change],
    may_edit: bool,
    warn: Callable[..., None],
) -> DataChange:
    """`changes` are those of the settings. Collective."""
    if saved.progress is None:
        return DataChange(earlier=data.index)
    found = _compare(source, saved, data, changes=changes, may_edit=may_edit, warn=warn)
    return replace(found, away=_file_that_is_away(saved, data.index)) if found.refused else found


def _compare(
    source: Source,
    saved: SavedRun,
    data: TrainingData,
    *,
    changes: list[Change],
    may_edit: bool,
    warn: Callable[..., None],
) -> DataChange:
    world, index = data.files.world, data.index
    reorders = [change for change in changes if change.kind == "data"]
    told = tuple(f"{c.key} was {c.old!r} and is now {c.new!r}" for c in reorders)
    had_files = saved.index is not None and bool(saved.index.files)
    has_files = bool(
        index.files and (had_files or paths_in(saved.config) or source.may_lose_its_order)
    )
    can_edit = has_files and all(change.key in _CUTS for change in reorders)
    if told and not (can_edit and may_edit):
        return DataChange(earlier=index, refused=told, is_edit=can_edit)
    if (earlier := saved.index) is None:
        is_edited = told or paths_in(saved.config) != paths_in(config_to_dict(data.config))
        if can_edit and may_edit and is_edited and not index.table:
            earlier = _order_earlier(source, data, warn, is_needed=bool(told))
        if earlier is None:
            return _by_position(source, data, can_edit=can_edit, may_edit=may_edit)
    hashes = HashComparison()
    if had_files and index.files:
        arrays = data.dataset.arrays
        hashes = data.files.hashes.compare(earlier, index, arrays, saved.step, saved.location)
        earlier = with_hashes(earlier, hashes.earlier_hashes) if hashes.earlier_hashes else earlier
    found = world.broadcast(changes_between(earlier, index))
    return judge_edit(earlier, found, hashes, can_edit=can_edit, may_edit=may_edit)


def _file_that_is_away(saved: SavedRun, now: DataIndex) -> str | None:
    """A pattern leaves out a file that is away. In a requeued job that is not the user's doing."""
    if saved.index is None or not is_requeued():
        return None
    was, listed = ({file["path"] for file in each.files} for each in (saved.index, now))
    for path in sorted(was - listed):
        if (local := local_path(path)) and not os.path.exists(local):
            return path
    return None


def _order_earlier(
    source: Source, data: TrainingData, warn: Callable[..., None], *, is_needed: bool
) -> DataIndex | None:
    """What another trainer's position counts in, or None if it goes on without that."""
    try:
        earlier = _index_earlier(source, data, warn)
        if unlike := data.files.world.broadcast(source.data_differences(earlier)):
            raise DataError(f"They are not: {'; '.join(unlike)}.")
    except (DataError, RefusedError) as error:
        if source.may_lose_its_order and not is_needed:
            return None
        raise DataError(
            f"The order of {source.location} depends on the size of each file that it was "
            f"trained on, so all must be there for this one start. {error} {FRESH_DATA}"
        ) from None
    return earlier


def _by_position(
    source: Source, data: TrainingData, *, can_edit: bool, may_edit: bool
) -> DataChange:
    """Another trainer's position is taken as it is, in the files as they are."""
    found = _by_name(source, data)
    if not (found.refused and source.may_lose_its_order):
        return replace(found, is_edit=can_edit)
    if can_edit and may_edit:
        changes = DataChanges(files=list(found.refused), weights=[], names={})
        return DataChange(earlier=data.index, changes=changes, loses_order=True)
    return replace(found, is_edit=can_edit, loses_order=True)


def _by_name(source: Source, data: TrainingData) -> DataChange:
    """Compare with a checkpoint of other software, which holds no fingerprints."""
    saved = source.description
    config = data.config
    found = []
    old = _file_names(saved.config)
    new = _file_names(config_to_dict(config))
    if data.index.sources:
        found.append("it was not trained on data.sources")
    elif old and new and len(old) != len(new):
        found.append(f"data.paths had {len(old)} files and now has {len(new)}")
    elif _reordered(old, new) or _reordered(*([Path(p).name for p in ps] for ps in (old, new))):
        found.append("the files of data.paths are in another order")
    if saved.progress and saved.progress.position > data.instances + config.global_train_batch_size:
        found.append(f"it has read {saved.progress.position:,} of {data.instances:,} instances")
    found = found or source.data_differences(data.index)
    pairs = [*zip(paths_in(saved.config), paths_in(config_to_dict(config)), strict=False)]
    found = found or data.files.world.on_rank_zero(lambda: _unlike_the_originals(pairs))
    renamed = tuple((was, now) for was, now in zip(old, new, strict=False) if was != now)
    return DataChange(earlier=data.index, refused=tuple(found), renamed=renamed)


def _unlike_the_originals(pairs: list[tuple[str, str]]) -> list[str]:
    """Where a file that was trained on is still on this disk, its stand-in can be checked."""

    def glance(path: str) -> tuple[int, bytes]:
        with open(local_path(path) or "", "rb") as file:
            return os.fstat(file.fileno()).st_size, file.read(_BYTES_COMPARED)

    for was, now in pairs:
        with suppress(OSError):
            if was != now and glance(was) != glance(now):
                return [f"{now} stands in the place of {was}, and holds other tokens"]
    return []


def _reordered(old: list[str], new: list[str]) -> bool:
    return old != new and sorted(old) == sorted(new)


def paths_in(settings: Mapping[str, Any]) -> list[str]:
    data = settings.get("data") or {}
    labelled = [path for _, paths in sorted((data.get("datasets") or {}).items()) for path in paths]
    return list(data.get("paths") or labelled)


def _file_names(settings: Mapping[str, Any]) -> list[str]:
    """All that classic OLMo records of its data: the paths, here less their common folder."""
    paths = paths_in(settings)
    folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return [path.split("/", shared)[-1] for path in paths]


def _index_earlier(source: Source, data: TrainingData, warn: Callable[..., None]) -> DataIndex:
    """What the checkpoint's position counts in. Collective.

    Its order depends on the size of every file, so those that the config has dropped are read too.
    """
    saved, config = source.description.config, data.config
    paths = paths_in(saved)
    names = _file_names(saved)
    listed = {file["path"]: file for file in data.index.files}
    found, moved = data.files.world.broadcast(_among(listed, paths, names))
    if moved:
        warn(
            "%d DATA FILE(S) LIE ELSEWHERE than in %s: %s is taken to be %s. Only their names "
            "were recorded, and not their content.",
            len(moved),
            source.location,
            *moved[0],
        )
    length = saved.get("model", {}).get("max_sequence_length", config.model.max_sequence_length)
    if others := [path for path in dict.fromkeys(paths) if path not in found]:
        only = replace(
            config.data, paths=others, label_mask_paths=None, datasets=None, sources=None
        )
        model = replace(config.model, max_sequence_length=length)
        more = data.files.index_of(
            replace(config, data=only, model=model, global_train_batch_size=0)
        )
        found |= dict(zip(others, more.files, strict=True))
    files = [found[path].copy() for path in paths]
    for file in files:
        file.pop("source", None)
    index = DataIndex(
        fingerprint=fingerprint(length, files),
        sequence_length=length,
        files=files,
        chunk_size=saved["data"].get("chunk_size", 1),
    )
    return replace(index, instances=sum(sizes_of(index)))


def _among(
    listed: Mapping[str, IndexedFile], paths: list[str], names: list[str]
) -> tuple[dict[str, IndexedFile], list[tuple[str, str]]]:
    """The listed file that each path has become, and the old and new path of those that moved."""
    endings: dict[str, list[str]] = {}
    for path in listed.keys() - set(paths):
        for depth in range(path.count("/") + 1):
            endings.setdefault(path.split("/", depth)[-1], []).append(path)
    found, moved = {}, {}
    for path, name in zip(paths, names, strict=True):
        is_there = (local := local_path(path)) is not None and os.path.isfile(local)
        if path in listed:
            found[path] = listed[path]
        elif not is_there and len(alike := endings.get(name, [])) == 1:
            found[path], moved[path] = listed[alike[0]], alike[0]
    return found, list(moved.items())
