"""What each copy of a file must hold, by a checkpoint's word, and what is known of that."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import xxhash

from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.listing import keys_after, keys_of
from olmo_resume.storage.remote import local_path


class Claim(NamedTuple):
    """The hash that a copy must have."""

    path: str
    whole: str
    since: int | None  # The step after which the run has read it. None: `prepare` says so.


@dataclass
class Findings:
    """How a checkpoint's files compare with those that have the same samples now."""

    claims: dict[str, Claim] = field(default_factory=dict)  # By copy.
    earlier_hashes: dict[str, str] = field(default_factory=dict)  # Of files that have changed,
    new_hashes: dict[str, str] = field(default_factory=dict)  # and of what they have become.
    to_hash: list[IndexedFile] = field(default_factory=list)  # Their hashes will decide.
    unproven: list[IndexedFile] = field(default_factory=list)  # With no hash to go by.
    earlier_etags: dict[str, str] = field(default_factory=dict)  # Of those at the same URL.
    misread: list[Claim] = field(default_factory=list)  # Trained on, and then found to differ.

    @property
    def objections(self) -> list[str]:
        if not self.misread:
            return []
        claim = min(self.misread, key=lambda claim: claim.since or 0)
        return [
            f"its steps after step {claim.since or 0} read a copy of {claim.path} that proved to "
            "be changed (to go back, name a checkpoint up to that step as --load_path, with "
            "--try_load_latest_save=false)"
        ]

    @property
    def doubts(self) -> list[str]:
        found = [f"it was trained on a changed copy of {claim.path}" for claim in self.misread[:1]]
        if self.unproven:
            found.append(
                f"{len(self.unproven):,} data file(s), such as {self.unproven[0]['path']}, may "
                "have been written or moved since the checkpoint, and only samples can be compared"
            )
        return found


def files_in(index: DataIndex) -> Iterator[IndexedFile]:
    for file in index.files:
        yield from (file, file["mask"]) if "mask" in file else (file,)


def is_local(file: IndexedFile) -> bool:
    return local_path(file["path"]) is not None


def copy_of(file: IndexedFile) -> str:
    """A name that changes whenever the content may have. Empty if nothing would tell."""
    stamp = file.get("stamp") or {}
    if not (stamp.get("version") or "changed_ns" in stamp):
        return ""
    facts = [stamp, *(file[key] for key in ("dtype", "count", "offset_bytes", "sample"))]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())


def is_settled(index: DataIndex) -> bool:
    """Whether each file was read whole, and is as `prepare` left it."""
    return not index.unconfirmed and all(
        file.get("whole") and file.get("prepared") in (None, file["whole"])
        for file in files_in(index)
    )


def unconfirmed_in(saved: DataIndex) -> dict[str, Claim]:
    """The copies that a checkpoint's job was reading, and had not hashed yet."""
    return {copy: Claim(**claim) for copy, claim in saved.unconfirmed.items()}


def confirmed_in(saved: DataIndex) -> dict[str, str]:
    """The hash of each copy that was read whole."""
    hashes = {copy_of(file): whole for file in files_in(saved) if (whole := file.get("whole"))}
    unconfirmed = saved.unconfirmed
    return {copy: each for copy, each in hashes.items() if copy and copy not in unconfirmed}


def with_hashes(index: DataIndex, hashes: Mapping[str, str]) -> DataIndex:
    """The index, with the hash of each of these copies filled in."""

    def filled(file: IndexedFile) -> IndexedFile:
        mask: IndexedFile = {"mask": filled(file["mask"])} if "mask" in file else {}
        return file | mask | {"whole": hashes.get(copy_of(file), file.get("whole"))}

    return replace(index, files=list(map(filled, index.files)))


def compare_copies(
    saved: DataIndex, now: DataIndex, step: int, known: Mapping[str, str]
) -> Findings:
    """`saved` is the data of the checkpoint of `step`, and `known` the hashes of copies."""
    found = Findings()
    unconfirmed = unconfirmed_in(saved)
    found.misread = [
        claim
        for copy, claim in unconfirmed.items()
        if known.get(copy, claim.whole) != claim.whole and step > (claim.since or 0)
    ]
    for before, file in _pairs(saved, now):
        old = copy_of(before)
        new = copy_of(file)
        expected = before.get("whole")
        actual = file["whole"] or known.get(new)
        if not expected or (old in unconfirmed and found.misread):
            expected = known.get(old, expected)  # What the run has in fact read.
        if expected and new:
            since = unconfirmed[new].since if new in unconfirmed else step
            found.claims[new] = Claim(file["path"], actual or expected, since)
        if expected and actual:
            if expected != actual:
                found.earlier_hashes |= {old: expected} if old else {}
                found.new_hashes |= {new: actual} if new else {}
        elif expected and is_local(file) and found.claims[new].since is not None:
            found.to_hash.append(file)
        elif not new or new != old:
            found.unproven.append(file)
            if old and new and not is_local(file) and before["path"] == file["path"]:
                found.earlier_etags[file["path"]] = before["stamp"]["version"]
    return found


def _pairs(saved: DataIndex, now: DataIndex) -> Iterator[tuple[IndexedFile, IndexedFile]]:
    """Each file and mask, and what it was before, if its length and its samples have stayed."""
    earlier = dict(zip(keys := keys_of(saved), saved.files, strict=True))
    for key, file in zip(keys_after(saved, keys, now), now.files, strict=True):
        if before := earlier.get(key):
            yield before, file
            old = before.get("mask")
            new = file.get("mask")
            if old and new and (old["count"], old["sample"]) == (new["count"], new["sample"]):
                yield old, new
