"""Which instances each batch of a mixture holds. Any batch costs the same to find."""

import bisect
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np
import xxhash
from msgspec.structs import replace

from olmo_resume.data.mixture.shares import ENDLESS, Shares
from olmo_resume.data.mixture.shuffles import Stretch, key_of, keyed, permuted, stretch_at
from olmo_resume.data.mixture.state import Cursor, Mixture
from olmo_resume.data.mixture.unread import UnreadLists, file_key, key_of_reading
from olmo_resume.errors import DataError, StorageError
from olmo_resume.progress import Progress

_CHUNK = 4096  # Places that are worked out together.


class _SourceOrder:
    """Which file gives each instance that a source is asked for, counted from the last edit.

    Pass 0 is the rest of the one that the source was in. It ends when all of its files have.
    """

    def __init__(self, seed: int, cursors: Sequence[Cursor], max_passes: float | None) -> None:
        self._cursors, self._key = cursors, key_of(seed, *(cursor.key for cursor in cursors))
        self._sizes, self._passes, taken = np.array(
            [(c.size, c.passes, c.taken) for c in cursors]
        ).T
        self._given = self._passes * self._sizes + taken
        self._most, self.limit = np.full(len(cursors), ENDLESS), ENDLESS
        if max_passes is not None and max_passes * self._sizes.sum() < ENDLESS:
            passes = Fraction(str(max_passes))
            self._most = np.array([int(passes * cursor.size) for cursor in cursors])
            self.limit = int((self._most - self._given).clip(0).sum())
        self._last: tuple[int, int, Stretch] | None = None

    def draws(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """In pieces of three rows: the file, its pass, and the place in its shuffle."""
        while start < stop:
            number, first, stretch = self._find(start)
            span = slice(start - first - stretch.start, stop - first - stretch.start)
            files = stretch.files[span]
            passes = self._passes[files] + number
            taken = self._given_before(number)[files] - passes * self._sizes[files]
            yield np.stack([files, passes, taken + stretch.ranks[span]])
            start += len(files)

    def cursors_after(self, count: int) -> list[Cursor]:
        if count == 0:
            return list(self._cursors)
        number, first, stretch = self._find(count - 1)
        given, moved = self._given_before(number) + stretch.given_by(count - first), []
        for cursor, total in zip(self._cursors, given.tolist(), strict=True):
            # A file that max_passes has stopped stays in the pass in which it did.
            passes = min(cursor.passes + number, total // cursor.size if cursor.size else 0)
            if passes > cursor.passes:
                cursor = Cursor(cursor.key, cursor.length, cursor.size, passes, packs=cursor.packs)
            moved.append(replace(cursor, taken=total - cursor.passes * cursor.size))
        return moved

    def _given_before(self, number: int) -> np.ndarray:
        """What each file has given in the whole run when this pass begins."""
        ends = np.minimum((self._passes + number) * self._sizes, self._most)
        return np.maximum(self._given, ends)

    def _start_of(self, number: int) -> int:
        return int((self._given_before(number) - self._given).sum())

    def _find(self, place: int) -> tuple[int, int, Stretch]:
        """The pass that holds this place, where that begins, and the stretch around the place."""
        if (last := self._last) and 0 <= place - last[1] - last[2].start < len(last[2].files):
            return last
        low = place // int(self._sizes.sum())
        high = low + 2
        while self._start_of(high) <= place:  # Only if max_passes has stopped some files.
            high *= 2
        number = bisect.bisect(range(high), place, low, key=self._start_of) - 1
        first = self._start_of(number)
        before = self._given_before(number)
        key = xxhash.xxh3_64_intdigest(before.astype("<i8").data, seed=self._key)
        counts = self._given_before(number + 1) - before
        self._last = number, first, stretch_at(place - first, counts, key)
        return self._last


class MixtureOrder:
    """A batch source. Places are counted in instances, from the mixture's last edit."""

    def __init__(self, mixture: Mixture, lists: UnreadLists) -> None:
        self.mixture, self._lists = mixture, lists
        numbers = {cursor.key: number for number, cursor in enumerate(mixture.files)}
        self._members = [np.array([numbers[key] for key in s.files]) for s in mixture.sources]
        self._sources = [
            _SourceOrder(mixture.seed, [mixture.files[n] for n in members], source.max_passes)
            for source, members in zip(mixture.sources, self._members, strict=True)
        ]
        weights = [source.exact_weight for source in mixture.sources]
        self.shares = Shares(weights, [source.limit for source in self._sources])
        self._lock = threading.Lock()
        self._chunk = lru_cache(4)(self._work_out)

    def batch_at(self, start: Progress, size: int) -> np.ndarray:
        place = self.mixture.place_of(start.next_batch)
        if self.shares.within(place + size) < place + size:
            raise DataError(
                f"Every source has had its max_passes, and step {start.step + 1:,} has no data. "
                "Raise a source's max_passes or add data, and resume."
            )
        return self.instances(place, place + size)

    def instances(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            numbers = range(start // _CHUNK, (stop - 1) // _CHUNK + 1)
            return np.concatenate(
                [self._chunk(n)[max(start - n * _CHUNK, 0) : stop - n * _CHUNK] for n in numbers]
            )

    def loses_a_source(self, earlier_batch: int, batch: int) -> bool:
        """Whether max_passes makes up this batch otherwise than the earlier one."""
        start = self.mixture.place_of(earlier_batch)
        stop = self.mixture.place_of(batch + 1)
        return any(max(start, 0) < end for end in self.shares.ends_before(stop).values())

    def cursors_at(self, place: int) -> list[Cursor]:
        """How far each file has been read, before this place."""
        with self._lock:
            pairs = zip(self._sources, self.shares.counts(place), strict=True)
            moved = {c.key: c for source, count in pairs for c in source.cursors_after(count)}
        return [moved[cursor.key] for cursor in self.mixture.files]

    @cached_property
    def _files(self) -> dict[str, np.ndarray]:
        seed, cursors = self.mixture.seed, self.mixture.files
        sizes = np.array([cursor.size for cursor in cursors])
        return {
            "size": sizes,
            "start": np.cumsum(sizes) - sizes,
            "key": np.array([file_key(seed, cursor) for cursor in cursors], np.uint64),
            "listed pass": np.array([c.passes if c.earlier else -1 for c in cursors]),
        }

    def _work_out(self, number: int) -> np.ndarray:
        start, stop = number * _CHUNK, self.shares.within((number + 1) * _CHUNK)
        sources = self.shares.sources(start, stop)
        draws = np.empty((3, stop - start), np.int64)
        spans = zip(self.shares.counts(start), self.shares.counts(stop), strict=True)
        for source, (first, last) in enumerate(spans):
            if first < last:
                mine = np.hstack(list(self._sources[source].draws(first, last)))
                mine[0] = self._members[source][mine[0]]
                draws[:, sources == source] = mine
        (files, passes, places), table = draws, self._files
        found = permuted(places, table["size"][files], keyed(table["key"][files], passes))
        listed = passes == table["listed pass"][files]
        for file in np.unique(files[listed]):
            its = listed & (files == file)
            found[its] = self._listed(self.mixture.files[file], places[its])
        return found + table["start"][files]

    def _listed(self, cursor: Cursor, places: np.ndarray) -> np.ndarray:
        """`places` are consecutive."""
        seed, plain = self.mixture.seed, self.mixture.plain
        if cursor.is_repacked:
            key, gone = key_of_reading(seed, cursor, len(cursor.earlier)), cursor.overlapping
            return self._files["size"].sum() + permuted(places - gone, cursor.size - gone, key)
        span = int(places[0]) - cursor.overlapping, int(places[-1]) + 1 - cursor.overlapping
        if (found := self._lists.read(cursor, seed, plain, *span)) is None:
            listed = [each for each in self.mixture.files if each.earlier and not each.is_repacked]
            self._lists.make(listed, seed, plain, suspect=cursor)
            found = self._lists.read(cursor, seed, plain, *span)
        if found is None:
            raise StorageError("The data order that was just written cannot be read back.")
        return found
