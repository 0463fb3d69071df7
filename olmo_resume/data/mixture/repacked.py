"""The rest of a pass whose packs have changed: the documents that it has not read, packed anew.

Nearly every pack of the new length would hold some document that was read, so such a pass gets
instances of its own. They are numbered after all the usual ones, by file as those are.
"""

import random
from collections.abc import Sequence
from functools import cache, partial

import msgspec
import numpy as np
from msgspec.structs import replace

from olmo_resume.data.mixture.state import Cursor, PlainEpoch
from olmo_resume.data.mixture.unread import key_of_reading, read_plainly, shuffle, spans_given
from olmo_resume.data.packing.documents import CONCURRENT_PACKS, Documents
from olmo_resume.data.packing.packer import Packs
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.packing.store import Counts, PackStore, StoredPacks
from olmo_resume.storage.threads import in_threads


class Repacker:
    """For one seed and one departure from OLMo's order, if there was one."""

    def __init__(self, store: PackStore, seed: int, plain: PlainEpoch | None) -> None:
        self._seed, self._plain = seed, plain
        self._read_plainly = cache(partial(read_plainly, store.train_data, plain))

    def measured(self, files: Sequence[tuple[Cursor, Documents]]) -> list[Cursor]:
        """The cursors, each at the start of its new packs."""

        def measure(file: tuple[Cursor, Documents]) -> Cursor:
            cursor, summary = file[0], self.rest(*file).summary
            gone = cursor.size - summary.instances
            return replace(cursor, taken=gone, overlapping=gone, checksum=summary.checksum)

        # Each rank has an order of its own, so that those of one disk share out the work.
        shuffled = random.SystemRandom().sample(files, len(files))
        found = {each.key: each for each in in_threads(measure, shuffled, CONCURRENT_PACKS)}
        return [found[cursor.key] for cursor, _ in files]

    def rest(self, cursor: Cursor, documents: Documents) -> StoredPacks:
        """The new packs of a file whose cursor `is_repacked`."""

        def make() -> tuple[Packs, Counts]:
            read = self._spans_read(cursor, documents)
            return documents.unread(read, cursor.length, packed=bool(cursor.packs)), Counts()

        unmeasured = replace(cursor, taken=0, overlapping=0, checksum="")
        recipe = msgspec.to_builtins([self._seed, self._plain, unmeasured])
        return documents.stored(recipe, make, cursor.checksum)

    def _spans_read(self, cursor: Cursor, documents: Documents) -> Spans:
        """All that the pass has given. Nothing, if the file's documents have changed since."""
        earlier, first = cursor.earlier, cursor.earlier[0]
        for each in (each for each in earlier if each.packs):
            if documents.instances(each.length, packed=True).summary.checksum != each.packs:
                return Spans(np.empty(0, np.int64), np.empty(0, np.int64))
        # So many readings took the file's usual instances, and each later one packs of its own.
        usual = sum(not cursor.before_reading(n).is_repacked for n in range(len(earlier)))
        plainly = None if first.plain_start is None else self._read_plainly()
        read = spans_given(replace(cursor, earlier=earlier[:usual]), self._seed, plainly)
        if first.packs:
            packs = documents.instances(first.length, packed=True).whole()
            read = packs.spans_of(read.starts // first.length)
        for number, reading in enumerate(earlier[usual:], usual):
            packs = documents.unread(read, reading.length, packed=bool(reading.packs))
            key = key_of_reading(self._seed, cursor, number)
            read += packs.spans_of(shuffle(reading.taken, len(packs), key))
        return read
