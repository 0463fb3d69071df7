"""How many instances the local files give, with no hash taken and nothing written."""

import os
from dataclasses import asdict, replace
from functools import cache

import numpy as np

from olmo_resume.config import TrainConfig
from olmo_resume.data.corpus import Entry, Part, list_entries, open_parts
from olmo_resume.data.identity import is_packed
from olmo_resume.data.index import DataIndex, IndexedFile, IndexedPacks
from olmo_resume.data.mixture import listing
from olmo_resume.data.packing.documents import CONCURRENT_PACKS, Documents
from olmo_resume.data.packing.store import PackStore
from olmo_resume.data.table import with_table
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.storage.files import is_url
from olmo_resume.storage.remote import local_path
from olmo_resume.storage.threads import in_threads


class Sizes:
    """Stages that share files have them opened and packed once."""

    def __init__(self) -> None:
        self._open = cache(open_parts)
        self._pack = cache(_packs_of)

    def of(self, config: TrainConfig) -> DataIndex | None:
        """None unless all files are on this machine. A path counts as the content."""
        data, length = config.data, config.model.max_sequence_length
        try:
            entries = tuple(map(without_remote_mask, list_entries(data)))
        except ConfigError:
            return None
        paths = [path for entry in entries if (path := local_path(entry.path))]
        if len(paths) < len(entries) or is_url(data.instance_table or ""):
            return None
        try:
            packed, files = self._measured(entries, config)
        except DataError:  # It gets a note. The files' sizes still tell how long the run is.
            if data.packing or not all(map(os.path.isfile, paths)):
                return None
            width = np.dtype(data.memmap_dtype).itemsize
            packed, files = False, [{"count": os.path.getsize(path) // width} for path in paths]
        for file, entry, path in zip(files, entries, paths, strict=True):
            file |= {"path": entry.path, "sample": os.path.realpath(path)}
            file |= {"source": str(entry.label)} if data.listed_sources else {}
        index = DataIndex(
            files=files, sequence_length=length, chunk_size=data.chunk_size, packed=packed
        )
        try:
            index = with_table(listing.with_weights(index, data), data)
        except DataError:  # It gets a note.
            return None
        return replace(index, instances=sum(listing.sizes_of(index)))

    def _measured(
        self, entries: tuple[Entry, ...], config: TrainConfig
    ) -> tuple[bool, list[IndexedFile]]:
        """Whether they are packed, and what an index says of their sizes."""
        length, eos_id = config.model.max_sequence_length, config.model.eos_token_id
        parts = self._open(entries, config.data.memmap_dtype, length)
        packed = is_packed(config.data, parts)

        def describe(part: Part) -> IndexedFile:
            file: IndexedFile = {"count": part.tokens.count}
            if part.side_files:
                file["side_files"] = asdict(part.side_files)
            if packed:
                file["packs"] = self._pack(part, eos_id, length)
            return file

        return packed, in_threads(describe, parts, CONCURRENT_PACKS if packed else 1)


def without_remote_mask(entry: Entry) -> Entry:
    is_remote = entry.mask_path and not local_path(entry.mask_path)
    return replace(entry, mask_path=None) if is_remote else entry


def _packs_of(part: Part, eos_id: int, length: int) -> IndexedPacks:
    return Documents(part, eos_id, PackStore()).describe(length, packed=True)
