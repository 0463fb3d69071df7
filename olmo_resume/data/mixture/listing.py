"""The files and sources that an index lists, known by their content and not by their names."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np

from olmo_resume.config import DataConfig
from olmo_resume.data.index import DataIndex, IndexedFile, SourceSettings
from olmo_resume.data.mixture.state import Source
from olmo_resume.errors import DataError

_PLAIN = {None: SourceSettings(weight=1.0, max_passes=None)}


def with_weights(index: DataIndex, data: DataConfig) -> DataIndex:
    """The index of this config's files, with its sources' settings."""
    if not data.listed_sources:
        return index
    sources = {
        name: SourceSettings(weight=source.weight, max_passes=source.max_passes)
        for name, source in data.listed_sources.items()
    }
    return replace(index, sources=sources)


def keys_of(index: DataIndex) -> list[str]:
    """Each file's key, in the config's order. A file that is listed twice has two."""
    keys, mentions = [], Counter[str]()
    for file in index.files:
        content = f"{file['sample']}-{file['count']}"
        mentions[content] += 1
        keys.append(f"{content}-{mentions[content]}")
    return keys


def keys_after(old: DataIndex, old_keys: list[str], new: DataIndex) -> list[str]:
    """As `keys_of(new)`, but where a content gains or loses a copy, the others keep their keys."""
    before = _by_content(old)
    keys = keys_of(new)
    for content, places in _by_content(new).items():
        left = {old_keys[n]: _paths(old.files[n]) for n in before.get(content, ())}
        unused = (f"{content}-{number}" for number in itertools.count(1))
        held, kept = set(left), {}
        for place in places if len(places) != len(left) else ():
            paths = _paths(new.files[place])
            if key := next((key for key in left if left[key] == paths), None):
                kept[place] = key
                del left[key]
        spare = itertools.chain(left, itertools.filterfalse(held.__contains__, unused))
        for place in places:
            keys[place] = kept.get(place) or next(spare)
    return keys


def _by_content(index: DataIndex) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, key in enumerate(keys_of(index)):
        places.setdefault(key.rpartition("-")[0], []).append(place)
    return places


def _paths(file: IndexedFile) -> tuple[str, str | None]:
    return file["path"], file.get("mask", {}).get("path")


def numbering(index: DataIndex) -> list[int]:
    """The order in which the listed files' instances are numbered.

    That of `data.sources` follows the content, so that no name or listing changes a digest.
    """
    places = range(len(index.files))
    return sorted(places, key=keys_of(index).__getitem__) if index.sources else list(places)


def sizes_of(index: DataIndex) -> list[int]:
    """Each file's instances, in the config's order."""
    if index.table:
        return [file["instances"] for file in index.files]
    if index.packed:
        return [file["packs"]["instances"] for file in index.files]
    chunk = index.chunk_size
    return [file["count"] // (index.sequence_length * chunk) * chunk for file in index.files]


def shares_places(old: DataIndex, new: DataIndex) -> bool:
    """Whether what was read of the one can be found in the other. A table's packs span files."""
    has_packs = any(index.table and index.table["packs"] for index in (old, new))
    return not has_packs or old.table_checksum == new.table_checksum


def packs_of(index: DataIndex) -> list[str]:
    """The checksum of each file's packs, in the config's order. Empty if it is not packed."""
    return [file["packs"]["checksum"] if index.packed else "" for file in index.files]


def sources_of(index: DataIndex, keys: list[str] | None = None) -> tuple[Source, ...]:
    """The files of `data.paths` are one source, with no name."""
    members: dict[str | None, list[str]] = {}
    for file, key in zip(index.files, keys or keys_of(index), strict=True):
        members.setdefault(file.get("source"), []).append(key)
    found = (
        Source(name, each["weight"], each["max_passes"], tuple(sorted(members[name])))
        for name, each in (index.sources or _PLAIN).items()
    )
    return tuple(sorted(found, key=lambda source: source.files))


def instances_in_use(index: DataIndex) -> int:
    """The size of an epoch: all instances, but for those of sources with no weight."""
    if not index.sources:
        return index.instances
    pairs = zip(index.files, sizes_of(index), strict=True)
    return sum(size for file, size in pairs if index.sources[file["source"]]["weight"])


class FileTable:
    """Which file, and so which source, each instance number belongs to."""

    def __init__(self, index: DataIndex) -> None:
        places = numbering(index)
        sizes = sizes_of(index)
        self.files = [index.files[place] for place in places]
        self.names = sorted(index.sources)
        self.starts = np.cumsum([0, *(sizes[place] for place in places)])
        numbers = {name: number for number, name in enumerate(self.names)}
        self._sources = np.array([numbers.get(file.get("source", ""), -1) for file in self.files])

    def files_of(self, indices: np.ndarray) -> np.ndarray:
        """The packs that repacked.py makes come after all others, by file as those do."""
        return np.searchsorted(self.starts, indices % self.starts[-1], side="right") - 1

    def index_in_file(self, index: int) -> int:
        return int(index % self.starts[-1] - self.starts[self.files_of(np.array(index))])

    def sources_of(self, indices: np.ndarray) -> np.ndarray:
        """Each instance's source, by its place in `names`."""
        return self._sources[self.files_of(indices)]


def check_sources(index: DataIndex) -> None:
    """Refuse a file in two sources, and a source with no instance."""
    first: dict[tuple[str, int], IndexedFile] = {}
    instances = Counter[str]()
    for file, size in zip(index.files, sizes_of(index), strict=True):
        instances[file["source"]] += size
        other = first.setdefault((file["sample"], file["count"]), file)
        hashes = ((other.get(key), file.get(key)) for key in ("whole", "spread"))
        if other["source"] != file["source"] and all(not a or not b or a == b for a, b in hashes):
            copy = "" if other["path"] == file["path"] else f", as its copy {file['path']},"
            raise DataError(
                f"{other['path']} is in the source {other['source']} and{copy} in "
                f"{file['source']}. A file may be in only one source: remove it from the other."
            )
    for name in index.sources:
        if not instances[name]:
            raise DataError(
                f"data.sources.{name} is empty: none of its files holds one instance of "
                f"{index.sequence_length:,} tokens. Add data to it, or remove it."
            )
