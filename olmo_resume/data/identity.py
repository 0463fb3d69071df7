"""What the data is, wherever it lies, and how two such descriptions differ.

Every file has a `sample` hash, which a local and a remote copy share. Modest local files also
have a `whole` hash, and larger ones a `spread` hash until data/hashes/ has taken that. Each is
compared when both sides have it.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import xxhash

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.arrays import (
    WINDOW_VALUES,
    WINDOWS,
    ArrayFile,
    check_ids,
    check_width,
    hash_values,
    sample_windows,
)
from olmo_resume.data.corpus import (
    CONCURRENT_READS,
    Entry,
    Part,
    check_mask,
    list_entries,
    open_parts,
)
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.listing import check_sources, shares_places, sizes_of, with_weights
from olmo_resume.data.packing.documents import CONCURRENT_PACKS, Documents, version_in
from olmo_resume.data.packing.report import packs_in_words
from olmo_resume.data.packing.store import PackStore
from olmo_resume.data.record import RecordedPart, recorded_parts, recorded_tokenizer, side_file_of
from olmo_resume.data.table import with_table
from olmo_resume.errors import DataError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

# Checkpoints hold hashes of these windows: changing them would make all data look changed.
WHOLE_FILE_BYTES, WHOLE_TOTAL_BYTES = 256 << 20, 2 << 30
SPREAD_WINDOWS, SPREAD_VALUES, SPREAD_FILES = 128, 256, 128
_CHUNK_VALUES = 1 << 18
_SHOWN = 5


class Sampler:
    """Reads enough of each file to check and fingerprint it, unless another node has.

    It packs those whose packs the `store` lacks, for them or for their copy in `packed_before`.
    """

    def __init__(
        self,
        data: DataConfig,
        model: ModelConfig,
        opened: Mapping[Entry, Part] = {},
        store: PackStore | None = None,
        packed_before: DataIndex | None = None,
    ) -> None:
        self._packed_before = _hashed_files(packed_before.files if packed_before else ())
        self._entries = list_entries(data)
        self._data = data
        self._model = model
        self._store, length = store or PackStore(), model.max_sequence_length
        self.parts = open_parts(self._entries, data.memmap_dtype, length, opened)
        self.packed = is_packed(data, self.parts)
        self.known: dict[str, IndexedFile] = {}  # By a text that only the very same file has.
        self._whole = _small_enough_to_hash(self.parts)
        arrays = (part.tokens for part in self.parts if part.tokens not in self._whole)
        large = (a for a in arrays if a.count > WINDOWS * WINDOW_VALUES)
        self._spread = set([a for a in large if remote.local_path(a.location)][:SPREAD_FILES])

    def describe(self, share: int = 0, shares: int = 1) -> list[IndexedFile]:
        files = in_threads(self._describe, self.parts[share::shares], CONCURRENT_READS)
        if self.packed or self._data.generate_doc_lengths:
            pairs = zip(self._entries[share::shares], files, strict=True)
            in_threads(lambda pair: self._add_packs(*pair), pairs, CONCURRENT_PACKS)
        return files

    def _add_packs(self, entry: Entry, file: IndexedFile) -> None:
        if not (self.packed or has_own_ends(file)):
            return
        part, length = Part.indexed(entry, file), self._model.max_sequence_length
        documents = Documents(part, self._model.eos_token_id, self._store)
        before = self._packed_before.get(_key(file))
        if (
            before
            and _will_be_proven_equal(before, file)
            and version_in(before) != documents.version
        ):
            earlier = Documents(part, self._model.eos_token_id, self._store, version_in(before))
            if earlier.instances(length, packed=self.packed).is_made:
                documents, file["inherits_packs"] = earlier, True
        file["packs"] = documents.describe(length, packed=self.packed)

    def _describe(self, part: Part) -> IndexedFile:
        # The layout holds a file's inode and times, or its version: a node's own copy has others.
        key = json.dumps([(array.name, array.layout) for array in part.arrays])
        if key not in self.known:
            model = self._model
            found = _describe_part(self._whole, model.vocab_size, model.eos_token_id, part)
            if part.tokens in self._spread:
                found["spread"] = _spread_hash(part.tokens)
            self.known[key] = found
        side: IndexedFile = {"side_files": asdict(part.side_files)} if part.side_files else {}
        return self.known[key] | side


def _hashed_files(files: Sequence[IndexedFile]) -> dict[tuple, IndexedFile]:
    """Those that were packed and read whole, by their samples if no other file has those."""
    keys = Counter(map(_key, files))
    return {
        _key(file): file
        for file in files
        if version_in(file) and keys[_key(file)] == 1
        if all(each.get("whole") for each in _with_mask(file))
    }


def _will_be_proven_equal(before: IndexedFile, now: IndexedFile) -> bool:
    """Whether all that could still tell them apart is a hash that the job is going to take."""
    is_local = all(remote.local_path(each["path"]) for each in _with_mask(now))
    has_same_ends = before.get("side_files") == now.get("side_files")
    return is_local and has_same_ends and not file_change(before, now)


def _with_mask(file: IndexedFile) -> tuple[IndexedFile, ...]:
    return (file, file["mask"]) if "mask" in file else (file,)


def has_inherited_packs(index: DataIndex) -> bool:
    return any("inherits_packs" in file for file in index.files)


def is_packed(data: DataConfig, parts: Sequence[Part]) -> bool:
    if data.instance_table:
        return False
    packed = any(part.is_chats for part in parts) if data.packing is None else data.packing
    if packed and data.chunk_size > 1:
        raise DataError(
            "data.chunk_size keeps neighbouring instances together, and packs have no neighbours. "
            "Set it to 1, or data.packing to false."
        )
    return packed


def has_own_ends(file: IndexedFile) -> bool:
    """Whether its side files say more of its documents than the EOS does."""
    return "side_files" in file and not file["side_files"]["ends_at_eos"]


def index_files(data: DataConfig, model: ModelConfig, sampler: Sampler | None = None) -> DataIndex:
    """Measure, check and fingerprint the config's token files."""
    sampler = sampler or Sampler(data, model)
    length, parts = model.max_sequence_length, sampler.parts
    prepared = recorded_parts([part.tokens for part in parts])
    tokenizer = recorded_tokenizer(prepared)
    found = _summary(sampler.describe(), length, data.chunk_size, packed=sampler.packed)
    _add_what_prepare_found(found.files, prepared, model.vocab_size)
    found = replace(found, tokenizer=tokenizer or None)
    if data.instance_table:
        return with_table(found, data)
    length *= data.chunk_size
    sizes = zip(parts, sizes_of(found), strict=True)
    short = [part.tokens for part, size in sizes if not size]
    if data.listed_sources:
        for file, part in zip(found.files, parts, strict=True):
            file["source"] = str(part.label)
        digest = fingerprint(length, found.files, in_any_order=True)
        found = replace(with_weights(found, data), fingerprint=digest)
        check_sources(found)
    if found.instances == 0 and found.packed:
        raise DataError(
            f"No conversation in {short[0].name} has a target within its first {length:,} tokens. "
            "Raise model.max_sequence_length."
        )
    if found.instances == 0:
        raise DataError(
            f"No data file holds one instance of {length:,} tokens: {short[0].name} has "
            f"{short[0].count:,}. Add data, or lower model.max_sequence_length."
        )
    if found.packed:
        log.info("%s", packs_in_words(found))
    elif short:
        log.warning(
            f"{len(short)} data file(s), such as {short[0].name}, hold fewer than {length:,} "
            "tokens and give no instance."
        )
    tokens = sum(part.tokens.count for part in parts)
    lost = tokens - found.instances * model.max_sequence_length
    if lost > tokens / 20 and not found.packed:
        log.info(f"The tails of the files, {lost / tokens:.0%} of the tokens, fill no instance.")
    if other := [p.tokens for p in parts if p.tokens.dtype != data.memmap_dtype]:
        log.info(
            f"{len(other)} data file(s), such as {other[0].name}, are read as their header "
            f"or index says ({other[0].dtype}). memmap_dtype applies to files without one."
        )
    return found


def _add_what_prepare_found(
    files: Sequence[IndexedFile], prepared: list[RecordedPart], vocab_size: int
) -> None:
    by_path = {part.array.name: part for part in prepared}
    for file in files:
        if (part := by_path.get(file["path"])) and (content := part.content):
            file["prepared"] = content.hash
            own = content.mask and redact(side_file_of(part.array.location, content.mask.name))
            if content.mask and file.get("mask", {}).get("path") == own:
                file["mask"] = file["mask"] | {"prepared": content.mask.hash}
            if content.largest_id >= vocab_size and not file["whole"]:
                raise DataError(
                    f"{file['path']} holds the token id {content.largest_id}, says its record, but "
                    f"model.vocab_size is {vocab_size}. Raise that, or prepare the text with this "
                    "model's tokenizer."
                )


def index_parts(parts: Sequence[Part], data: DataConfig, model: ModelConfig) -> DataIndex:
    """Only sample the files, and pack none."""
    describe = partial(_describe_part, set(), model.vocab_size, None)
    files = in_threads(describe, parts, CONCURRENT_READS)
    index = _summary(files, model.max_sequence_length, data.chunk_size, packed=False)
    return with_table(index, data)


def _summary(files: list[IndexedFile], length: int, chunk_size: int, *, packed: bool) -> DataIndex:
    index = DataIndex(files=files, sequence_length=length, chunk_size=chunk_size, packed=packed)
    return replace(index, fingerprint=fingerprint(length, files), instances=sum(sizes_of(index)))


def fingerprint(length: int, files: Sequence[IndexedFile], in_any_order: bool = False) -> str:
    keys = [_key(file) + _key_of_packs(file) for file in files]
    text = json.dumps([length, sorted(keys, key=str) if in_any_order else keys])
    return xxhash.xxh3_64_hexdigest(text.encode())


def _small_enough_to_hash(parts: list[Part]) -> set[ArrayFile]:
    """The files that can be read whole at every start."""
    chosen, left_bytes = set(), WHOLE_TOTAL_BYTES
    for array in (array for part in parts for array in part.arrays):
        size = array.count * array.itemsize
        if remote.local_path(array.location) and size <= min(WHOLE_FILE_BYTES, left_bytes):
            chosen.add(array)
            left_bytes -= size
    return chosen


def _spread_hash(array: ArrayFile) -> str:
    """Many small windows, which no edit of a hundredth of a file in one stretch can miss."""
    step = (array.count - SPREAD_VALUES) // SPREAD_WINDOWS
    windows = array.read_windows((n * step for n in range(1, SPREAD_WINDOWS)), SPREAD_VALUES)
    return xxhash.xxh3_64_hexdigest(windows.astype("<u4").data)


def _describe_part(
    whole: set[ArrayFile], vocab_size: int, eos_id: int | None, part: Part
) -> IndexedFile:
    tokens, mask = part.tokens, part.mask
    seen = IndexedFile(has_eos=False, has_targets=not mask)

    def check_tokens(ids: np.ndarray, start: int) -> None:
        check_ids(tokens, ids, start, vocab_size)
        seen["has_eos"] = seen["has_eos"] or (eos_id is not None and eos_id in ids)

    def check_targets(values: np.ndarray, start: int) -> None:
        check_mask(mask or tokens, values)
        seen["has_targets"] = seen["has_targets"] or bool(values.any())

    described, sample = _describe(tokens, tokens in whole, check_tokens)
    check_width(tokens, sample, vocab_size)
    if raw := tokens.unparsed:
        described["unparsed"], _ = _describe(raw, tokens in whole, lambda *_: None)
    if mask:
        described["mask"], _ = _describe(mask, mask in whole, check_targets)
    return described | seen


def sample_hash(array: ArrayFile) -> str:
    return _describe(array, False, lambda *_: None)[0]["sample"]


def _describe(
    array: ArrayFile, whole: bool, check: Callable[[np.ndarray, int], None]
) -> tuple[IndexedFile, np.ndarray]:
    def read(start: int, count: int) -> np.ndarray:
        values = array.read(start, min(count, array.count - start))
        check(values, start)
        return values

    small = array.count <= WINDOWS * WINDOW_VALUES
    sample = np.concatenate([read(*window) for window in sample_windows(array.count)])
    sampled = hash_values(sample)
    whole_hash = sampled if small else None
    if whole and not small:
        hasher = xxhash.xxh3_64()
        for start in range(0, array.count, _CHUNK_VALUES):
            hasher.update(read(start, _CHUNK_VALUES).astype("<u4", copy=False).data)
        whole_hash = hasher.hexdigest()
    described = IndexedFile(
        path=array.name,
        dtype=array.dtype,
        count=array.count,
        offset_bytes=array.offset_bytes,
        stamp=array.stamp,
        sample=sampled,
        whole=whole_hash,
    )
    return described, sample


def _key(file: IndexedFile) -> tuple:
    return file["count"], file["sample"], _key(file["mask"]) if "mask" in file else None


def _key_of_packs(file: IndexedFile) -> tuple:
    return (file["packs"]["checksum"],) if file.get("packs", {}).get("packed") else ()


def differences(old: DataIndex, new: DataIndex) -> list[str]:
    """How the data has changed, in words. Empty if the content is the same, even if it moved."""
    if old.custom or new.custom:
        return _custom_differences(old, new)
    return cut_differences(old, new) + shortened(_file_differences(old.files, new.files))


def cut_differences(old: DataIndex, new: DataIndex) -> list[str]:
    """Why the same files would give other instances."""
    found = []
    if old.sequence_length != new.sequence_length:
        found.append(f"the sequence length was {old.sequence_length} and is {new.sequence_length}")
    if old.packed != new.packed:
        found.append(f"the documents are {'now' if new.packed else 'no longer'} packed")
    if old.table_checksum != new.table_checksum:
        change = "is another" if old.table and new.table else "is new" if new.table else "is gone"
        effect = "" if shares_places(old, new) else ", so every file would begin at its start"
        found.append(f"data.instance_table {change}{effect}")
    return found


def shortened(changes: list[str]) -> list[str]:
    if len(changes) > _SHOWN + 1:
        return [*changes[:_SHOWN], f"{len(changes) - _SHOWN:,} more files differ"]
    return changes


def _file_differences(old: Sequence[IndexedFile], new: Sequence[IndexedFile]) -> list[str]:
    old_keys = Counter(map(_key, old))
    new_keys = Counter(map(_key, new))
    if len(old) != len(new):
        added = _extra_paths(new, old, new_keys - old_keys)
        removed = _extra_paths(old, new, old_keys - new_keys)
        return [
            f"there were {len(old):,} token files and there are {len(new):,}",
            *(f"{path} was added" for path in added),
            *(f"{path} was removed" for path in removed),
        ]
    found, old_places = [], {_key(file): place for place, file in enumerate(old, 1)}
    same_files = old_keys == new_keys
    for place, (before, now) in enumerate(zip(old, new, strict=True), 1):
        if same_files and _key(before) != _key(now):
            was = old_places[_key(now)]
            found.append(f"the order changed: {now['path']} was file {was} and is file {place}")
        elif change := file_change(before, now):
            found.append(change)
    return found


def file_change(before: IndexedFile, now: IndexedFile) -> str | None:
    """How one token file, its mask or its documents have changed, if they have."""
    if change := _change(before, now, "tokens"):
        return change
    if ("mask" in before) != ("mask" in now):
        return f"{now['path']} has {'gained' if 'mask' in now else 'lost'} a label mask"
    change = _change(before["mask"], now["mask"], "mask entries") if "mask" in now else None
    return change or _change_of_documents(before, now)


def _change_of_documents(before: IndexedFile, now: IndexedFile) -> str | None:
    """Where they end counts only while packing or document masks go by it."""
    old = before.get("packs")
    new = now.get("packs")
    if old and new:
        is_cut_alike = old["length"] == new["length"] and old["packed"] == new["packed"]
        if is_cut_alike and old["checksum"] != new["checksum"]:
            return f"the documents of {now['path']} end elsewhere"
    elif (old or new) and has_own_ends(before) != has_own_ends(now):
        change = "gained" if has_own_ends(now) else "lost"
        return f"{now['path']} has {change} the file that says where its documents end"
    return None


def _extra_paths(
    files: Sequence[IndexedFile], others: Sequence[IndexedFile], counts: Counter
) -> list[str]:
    """Of several copies, one whose path the others lack is the extra one."""
    paths, shared = [], {file["path"] for file in others}
    for file in sorted(files, key=lambda file: file["path"] not in shared)[::-1]:
        if counts[_key(file)] > 0:
            counts[_key(file)] -= 1
            paths.append(file["path"])
    return paths[::-1]


def _change(before: IndexedFile, now: IndexedFile, unit: str) -> str | None:
    name = now["path"] + ("" if now["path"] == before["path"] else f" (was {before['path']})")
    if before["count"] != now["count"]:
        return f"{name} held {before['count']:,} {unit} and holds {now['count']:,}"
    hashes = [(before.get(key), now.get(key)) for key in ("sample", "whole", "spread")]
    if any(old and new and old != new for old, new in hashes):
        return f"{name} has the same length but other content"
    return None


def _custom_differences(old: DataIndex, new: DataIndex) -> list[str]:
    before, now = (index.custom or "token files" for index in (old, new))
    if bool(old.custom) != bool(new.custom):
        return [f"the data came from {before} and comes from {now}"]
    if old.instances != new.instances:
        return [f"{now} held {old.instances:,} instances and holds {new.instances:,}"]
    return [f"{now} gives other instances"] if old.fingerprint != new.fingerprint else []
