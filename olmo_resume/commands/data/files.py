"""Finds again the files that a step trained on, wherever they lie now."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from olmo_resume.config import DataConfig
from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.corpus import Entry, Part, list_entries, open_parts
from olmo_resume.data.identity import sample_hash
from olmo_resume.data.index import IndexedFile
from olmo_resume.errors import DataError
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)


class FileFinder:
    """A file is known by its content. It is where it lay then, or wherever the config has it."""

    def __init__(self, data: DataConfig) -> None:
        self._data, self._listed = data, list_entries(data)
        self._open = cache(self._try_opening)
        self._sample = cache(sample_hash)
        self._found: dict[tuple[str, str, str | None], Part | None] = {}

    def find(self, file: IndexedFile) -> Part | None:
        key = file["path"], file["sample"], file.get("mask", {}).get("sample")
        if key not in self._found:
            self._found[key] = self._search(file)
        return self._found[key]

    def _search(self, file: IndexedFile) -> Part | None:
        unmasked = None
        for part in filter(None, map(self._open, self._candidates(file))):
            # A run may have taken a header for tokens.
            if tokens := self._as(file, part.tokens) or self._as(file, part.tokens.unparsed):
                unmasked = replace(part, tokens=tokens, mask=None)
                if "mask" not in file:
                    return unmasked
                if mask := self._as(file["mask"], part.mask):
                    return replace(unmasked, mask=mask)
        if unmasked:
            log.warning(
                "The label mask %s is gone, so all is shown as targets.", file["mask"]["path"]
            )
        return unmasked

    def _candidates(self, file: IndexedFile) -> Iterator[Entry]:
        yield from (entry for entry in self._listed if redact(entry.path) == file["path"])
        yield Entry(file["path"], file.get("mask", {}).get("path"), None)
        yield from self._listed
        yield from (
            Entry(path, None, None) for path in (file["path"], *(e.path for e in self._listed))
        )

    def _as(self, file: IndexedFile, array: ArrayFile | None) -> ArrayFile | None:
        """The array with the hashes by which its packs are stored, if it is that file."""
        if array and (array.count, self._sample(array)) == (file["count"], file["sample"]):
            return replace(array, sample=file["sample"], whole=file.get("whole"))
        return None

    def _try_opening(self, entry: Entry) -> Part | None:
        try:
            return open_parts([entry], self._data.memmap_dtype, sequence_length=1)[0]
        except DataError:
            return None
