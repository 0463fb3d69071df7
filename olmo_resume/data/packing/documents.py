"""One file's documents, and the instances that they give."""

import json
from functools import partial

import numpy as np
import xxhash

from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.corpus import CONCURRENT_READS, Part
from olmo_resume.data.index import IndexedFile, IndexedPacks
from olmo_resume.data.packing.packer import Packs, best_fit, in_order
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.packing.store import Counts, Make, PackStore, StoredPacks
from olmo_resume.storage import activity
from olmo_resume.storage.threads import in_threads

CONCURRENT_PACKS = 8  # Each holds about 80 bytes for each of its file's documents.
_SCANNED_VALUES = 1 << 22


class Documents:
    """They end where the file's side files say, or else at each EOS."""

    def __init__(self, part: Part, eos_id: int, store: PackStore, version: str = "") -> None:
        """`version` is what an index has for the file, and may be that of an earlier copy."""
        self._part = part
        self._eos_id = eos_id
        self._store = store
        side = part.side_files
        ends = side.version if side else _version(part.tokens)
        targets = part.is_chats and [part.mask and _version(part.mask)]
        # All in the files that the packs depend on.
        self.version = version or _hash([part.tokens.count, ends, targets])

    def instances(self, length: int, *, packed: bool, checksum: str = "") -> StoredPacks:
        """Whole documents, or else the file's usual instances with the documents in each."""
        make = partial(self._pack if packed else self._cut, length)
        return self.stored([length, packed], make, checksum)

    def describe(self, length: int, *, packed: bool) -> IndexedPacks:
        """What an index holds of those instances, under `packs`."""
        found = self.instances(length, packed=packed).summary
        counts = found.counts
        return IndexedPacks(
            version=self.version,
            length=length,
            packed=packed,
            checksum=found.checksum,
            instances=found.instances,
            documents=counts.documents,
            split_documents=counts.split_documents,
            cut_documents=counts.cut_documents,
            dropped_documents=counts.dropped_documents,
            kept_tokens=counts.kept_tokens,
            cut_tokens=counts.cut_tokens,
            dropped_tokens=counts.dropped_tokens,
        )

    def table(self, file: IndexedFile) -> StoredPacks | None:
        """The instances that this entry of an index describes, if it describes any."""
        if (packs := file.get("packs")) is None:
            return None
        return self.instances(packs["length"], packed=packs["packed"], checksum=packs["checksum"])

    def stored(self, recipe: object, make: Make, checksum: str = "") -> StoredPacks:
        """Whatever `make` gives, which only this file and the JSON `recipe` may decide."""
        name = _hash([self.version, None if self._part.side_files else self._eos_id, recipe])
        return StoredPacks(self._store, name, make, file=self._part.tokens.name, checksum=checksum)

    def unread(self, read: Spans, length: int, *, packed: bool) -> Packs:
        """Instances of all but these spans. There are no more of them than the whole file gives."""
        documents = self._read()
        free = read.gaps(self._part.tokens.count)
        left, owners = documents.within(free)
        if self._part.is_chats:  # The rest of a conversation would be answers with no questions.
            left = free = left[left.lengths == documents.lengths[owners]]
        if not packed:
            return in_order(left, length)
        packs = best_fit(self._fitted(left, length)[0], length)
        usual = self.instances(length, packed=True)
        # Best fit now and then needs more instances for fewer documents.
        return packs if len(packs) <= len(usual) else usual.whole().within(free)

    def _pack(self, length: int) -> tuple[Packs, Counts]:
        spans, counts = self._fitted(self._read(), length)
        return best_fit(spans, length), counts

    def _cut(self, length: int) -> tuple[Packs, Counts]:
        packs = in_order(documents := self._read(), length)
        kept = len(packs) * length
        dropped = documents.tokens - kept
        return packs, Counts(documents=len(documents), kept_tokens=kept, dropped_tokens=dropped)

    def _read(self) -> Spans:
        tokens, side = self._part.tokens, self._part.side_files
        if side:
            return Spans.ending_at(side.read_ends(tokens))
        ends = []
        for start in range(0, tokens.count, _SCANNED_VALUES):
            ids = tokens.read(start, min(_SCANNED_VALUES, tokens.count - start))
            ends.append(start + 1 + np.flatnonzero(ids == self._eos_id))
            activity.note()
        return Spans.ending_at(np.concatenate([*ends, [tokens.count]]))

    def _fitted(self, documents: Spans, length: int) -> tuple[Spans, Counts]:
        """A longer text is split. A longer chat is cut, or dropped if that leaves it no target."""
        long = np.flatnonzero(documents.lengths > length)
        if not self._part.is_chats:
            counts = Counts(len(documents), split_documents=len(long), kept_tokens=documents.tokens)
            return documents.split(length), counts
        has_targets = partial(self._has_targets, length=length)
        kept = np.ones(len(documents), bool)
        kept[long] = in_threads(has_targets, documents.starts[long].tolist(), CONCURRENT_READS)
        spans = Spans(documents.starts, documents.lengths.clip(max=length))[kept]
        return spans, Counts(
            documents=len(documents),
            cut_documents=int(kept[long].sum()),
            dropped_documents=len(documents) - len(spans),
            kept_tokens=spans.tokens,
            cut_tokens=documents[kept].tokens - spans.tokens,
            dropped_tokens=documents[~kept].tokens,
        )

    def _has_targets(self, start: int, length: int) -> bool:
        mask = self._part.mask
        return mask is None or bool(mask.read(start, length)[1:].any())


def version_in(file: IndexedFile) -> str:
    return file.get("packs", {}).get("version", "")


def _hash(values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values).encode())


def _version(array: ArrayFile) -> object:
    """Its content where that is known, so that a copy finds the same packs."""
    return array.whole or [array.sample, dict(array.stamp)]
