"""Carries a run's place in its data over to other files, weights or sequence lengths."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_progress
from typing import Protocol

from msgspec.structs import replace

from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import (
    keys_after,
    keys_of,
    numbering,
    packs_of,
    shares_places,
    sizes_of,
    sources_of,
)
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.state import Cursor, Mixture, PlainEpoch, Reading, Source
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.progress import Progress


class Measurer(Protocol):
    def measured(
        self, cursors: Sequence[Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]: ...


class Repacking(Protocol):
    def repacked(
        self, cursors: Mapping[int, Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        """As `measured`, for cursors by their files' places in the numbering."""


def edited(
    mixture: Mixture | None,
    progress: Progress,
    old: DataIndex,
    new: DataIndex,
    *,
    seed: int,
    batch_size: int,
    lists: Measurer,
    dataset: Repacking | None = None,
) -> tuple[Mixture | None, Progress]:
    """The mixture from the next batch on, and the progress with its epoch counted in `new`.

    None stands for OLMo's order, here through the files of `old`. If only names, paths or the
    batch size differ, the instances come just as they would have. `dataset` is that of `new`,
    and is needed if the run has ever been packed.
    """
    untouched = mixture is None and progress.epoch == progress.position == 0
    if not shares_places(old, new):
        mixture = None
        progress = replace_progress(progress, position=0)
        untouched = True
    if mixture is None and not new.sources and (untouched or _same_order(old, new)):
        return None, progress
    keys = keys_after(old, _keys_in(mixture, old), new)
    sizes = sizes_of(new)
    sources = sources_of(new, keys)
    length, packs = new.sequence_length, packs_of(new)
    wanted = [Cursor(keys[n], length, sizes[n], packs=packs[n]) for n in numbering(new)]
    if mixture is None:
        plain, known = (None, []) if untouched else _leaving_plain(old, progress, seed)
    elif _recipe(mixture.sources, mixture.files) == _recipe(sources, wanted):
        by_key = {cursor.key: cursor for cursor in mixture.files}
        relisted = replace(mixture, sources=sources, files=tuple(by_key[c.key] for c in wanted))
        return relisted.resized(progress, batch_size), progress
    else:
        plain, known = mixture.plain, [*cursors_at(mixture, progress), *mixture.dropped]

    dropped = {cursor.key: cursor for cursor in known}
    files = [_cut_to(dropped.pop(cursor.key, cursor), cursor) for cursor in wanted]
    unlisted = {n: each for n, each in enumerate(files) if each.earlier and not each.checksum}
    measured = lists.measured([c for c in unlisted.values() if not c.is_repacked], seed, plain)
    if repacked := {place: each for place, each in unlisted.items() if each.is_repacked}:
        assert dataset is not None
        measured += dataset.repacked(repacked, seed, plain)
    listed = {cursor.key: cursor for cursor in measured}
    after = Mixture(
        seed=seed,
        sources=sources,
        files=tuple(listed.get(cursor.key, cursor) for cursor in files),
        dropped=tuple(dropped[key] for key in sorted(dropped)),
        plain=plain,
        batch_size=batch_size,
        first_batch=progress.next_batch,
    )
    if mixture is None or _in_use(mixture) != _in_use(after):
        epoch, position = _epochs_read(after)
        progress = replace_progress(progress, epoch=epoch, position=position)
    return after, progress


def cursors_at(mixture: Mixture, progress: Progress) -> list[Cursor]:
    """How far each file has been read before the next batch."""
    order = MixtureOrder(mixture, UnreadLists(None))  # Counting needs no list.
    return order.cursors_at(mixture.place_of(progress.next_batch))


def _keys_in(mixture: Mixture | None, index: DataIndex) -> list[str]:
    """The keys that the mixture has for its index's files, in the config's order."""
    if mixture is None:
        return keys_of(index)
    cursors = dict(zip(numbering(index), mixture.files, strict=True))
    return [cursors[place].key for place in sorted(cursors)]


def _same_order(old: DataIndex, new: DataIndex) -> bool:
    if old.custom or new.custom:
        return True  # Such a run takes no edit.
    same_cut = (old.sequence_length, old.chunk_size) == (new.sequence_length, new.chunk_size)
    same_cut = same_cut and old.table_checksum == new.table_checksum
    return same_cut and keys_of(old) == keys_of(new) and packs_of(old) == packs_of(new)


def _recipe(sources: Sequence[Source], files: Sequence[Cursor]) -> tuple[list, set]:
    total = sum(source.exact_weight for source in sources)
    shares = [(s.files, s.exact_weight / total, s.max_passes) for s in sources]
    return shares, {(cursor.key, *_cut_of(cursor)) for cursor in files}


def _leaving_plain(
    old: DataIndex, progress: Progress, seed: int
) -> tuple[PlainEpoch, list[Cursor]]:
    sizes, length = sizes_of(old), old.sequence_length
    position = min(progress.position, sum(sizes))
    plain = PlainEpoch(seed, sum(sizes), old.chunk_size, progress.epoch, position)
    starts, cursors = itertools.accumulate(sizes, initial=0), []
    for key, size, start, packs in zip(keys_of(old), sizes, starts, packs_of(old), strict=False):
        earlier = (Reading(length, size, plain_start=start, packs=packs),) if position else ()
        cursors.append(Cursor(key, passes=progress.epoch, earlier=earlier))
    return plain, cursors


def _cut_of(cursor: Cursor) -> tuple[int, int, str]:
    return cursor.length, cursor.size, cursor.packs


def _cut_to(cursor: Cursor, wanted: Cursor) -> Cursor:
    if _cut_of(cursor) == _cut_of(wanted):
        return cursor
    earlier = cursor.earlier
    if taken := cursor.taken - cursor.overlapping:
        earlier += (Reading(cursor.length, cursor.size, taken, packs=cursor.packs),)
    return replace(wanted, passes=cursor.passes, earlier=earlier)


def _in_use(mixture: Mixture) -> set[tuple[str, int]]:
    keys = {key for source in mixture.sources if source.weight for key in source.files}
    return {(cursor.key, cursor.size) for cursor in mixture.files if cursor.key in keys}


def _epochs_read(mixture: Mixture) -> tuple[int, int]:
    """What the files in use have given, as whole epochs and further instances."""
    in_use = _in_use(mixture)
    cursors = [cursor for cursor in mixture.files if (cursor.key, cursor.size) in in_use]
    instances = sum(c.size for c in cursors)
    taken = sum(c.taken for c in cursors)
    if mixture.sources[0].name is None:  # An epoch of data.paths is a pass, which new files join.
        return divmod(max(c.passes for c in cursors) * instances + taken, instances)
    return divmod(sum(c.passes * c.size for c in cursors) + taken, instances)
