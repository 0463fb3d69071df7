"""What `prepare` leaves beside its token files: their lengths, documents, masks and tokenizer.

It lies in a hidden folder, so that `FOLDER/*` names token files alone. For part-00000.npy, that has
- part-00000.ends: where each document ends, in tokens from the part's start, as little-endian
  int64. They rise, and the last is the part's length.
- part-00000.mask, unless every token is a target: one byte a token, 1 for a token to predict.

A part with a mask is named part-00000.chat.npy, so that it is known if it loses that folder.
"""

import datetime
import fnmatch
import itertools
import logging
import os
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from olmo_resume.data.arrays import ArrayFile, hash_values
from olmo_resume.data.vocabulary import KnownTokenizer, Vocabulary
from olmo_resume.errors import DataError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import RefusedError, UnavailableError
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

FOLDER, FILE = ".prepared", "record.json"
PARTS = "part-[0-9][0-9][0-9][0-9][0-9]*.npy"
CHAT_ENDING = ".chat.npy"
ENDS_DTYPE, MASK_DTYPE = "<i8", "uint8"

# A text may be split anywhere. A chat must be seen from its start, and has a mask.
Kind = Literal["text", "chats"]


class SideFile(msgspec.Struct, frozen=True):
    """A part's document ends, or its mask."""

    name: str  # In the hidden folder.
    count: int
    hash: str  # Of its values, as `ArrayFile.hash_whole` gives it.


class Content(msgspec.Struct):
    """What only reading all of a part would tell."""

    hash: str  # Of its values.
    largest_id: int
    ends: SideFile | None = None  # Without them, documents end at the EOS.
    mask: SideFile | None = None
    ends_at_eos: bool = False  # Whether the record's EOS and the part's end give just those ends.


class Record(msgspec.Struct):
    job: str  # A hash of the inputs' sizes and dates, and of the options.
    state: Literal["clearing", "moving", "whole"]  # Old parts go, new ones come, all are there.
    tokenizer: str  # A name, or an absolute path.
    fingerprint: str
    vocab_size: int
    eos_id: int
    dtype: str
    parts: dict[str, int]  # Tokens, by file name.
    contents: dict[str, Content] = {}  # By file name.
    vocabulary: Vocabulary | None = None
    kind: Kind = "text"
    chat_templates: dict[str, str] = {}  # Those that rendered its conversations, by name.
    date: datetime.date | None = None  # What they took for today, if they ask.


def read_record(folder: remote.Location) -> Record | None:
    location = remote.join(folder, FOLDER, FILE)
    try:
        content = remote.read_range(location, 0, remote.size(location))
        if location.lower().startswith("http") and content.lstrip().startswith(b"<"):
            raise RefusedError(f"The server answers for {redact(location)} with a web page.")
        return msgspec.json.decode(content, type=Record)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(
            f"{redact(location)} is damaged ({error}). Copy it again, or remove it to go on "
            "without its checks."
        ) from None


class RecordedPart(NamedTuple):
    array: ArrayFile
    folder: str
    record: Record
    content: Content | None

    @property
    def ends(self) -> SideFile | None:
        return self.content.ends if self.content else None

    @property
    def mask(self) -> SideFile | None:
        return self.content.mask if self.content else None

    def locate(self, file: SideFile) -> str:
        """Where its `ends` or its `mask` lie. One that is missing or cut short is refused."""
        location = str(remote.join(self.folder, FOLDER, file.name))
        dtype = ENDS_DTYPE if file == self.ends else MASK_DTYPE
        try:
            size = remote.size(location)
        except FileNotFoundError:
            raise self._refusal(location, "is missing") from None
        if size != (written := file.count * np.dtype(dtype).itemsize):
            raise self._refusal(location, f"holds {size:,} bytes, and `prepare` wrote {written:,}")
        return location

    def read_ends(self) -> np.ndarray | None:
        """Where each document ends, checked against the record."""
        if (file := self.ends) is None:
            return None
        location, size = self.locate(file), file.count * np.dtype(ENDS_DTYPE).itemsize
        ends = np.frombuffer(remote.read_range(location, 0, size), ENDS_DTYPE)
        # The hash is of the lower 32 bits. Damage to the others breaks the order.
        is_ordered = ends[-1] == self.array.count and (np.diff(ends, prepend=0) > 0).all()
        if hash_values(ends) != file.hash or not is_ordered:
            raise self._refusal(location, "has changed since `prepare` wrote it")
        return ends

    def _refusal(self, location: str, fault: str) -> DataError:
        return DataError(
            f"{redact(location)}, which belongs to {self.array.name}, {fault}. Copy all of "
            f"{FOLDER}/ along with the token files, or run `olmo-resume prepare` again."
        )


class Listing(NamedTuple):
    """The record of a file's folder, found before the file is opened."""

    folder: str
    name: str
    record: Record

    def of(self, array: ArrayFile) -> RecordedPart | None:
        """None if `prepare` did not make the file. One that disagrees is refused."""
        folder, name, record = self
        if not _describes(record, array, folder, name):
            return None
        return RecordedPart(array, folder, record, record.contents.get(name))


def find_listings(locations: Sequence[str]) -> list[Listing | None]:
    """Each folder's record is read once."""
    places = [_folder_and_name(location) for location in locations]
    places = [(folder if fnmatch.fnmatch(name, PARTS) else "", name) for folder, name in places]
    folders = list(dict.fromkeys(folder for folder, _ in places if folder))
    records = dict(zip(folders, in_threads(_probe, folders), strict=True))
    return [
        Listing(folder, name, record) if (record := records.get(folder)) else None
        for folder, name in places
    ]


def is_named_as_chats(location: str) -> bool:
    name = _folder_and_name(location)[1]
    return fnmatch.fnmatch(name, PARTS) and name.endswith(CHAT_ENDING)


def recorded_parts(arrays: Sequence[ArrayFile]) -> list[RecordedPart]:
    """Those of the files that `prepare` made. One that disagrees with its record is refused."""
    listings = find_listings([array.location for array in arrays])
    pairs = zip(listings, arrays, strict=True)
    return [part for listing, array in pairs if listing and (part := listing.of(array))]


def side_file_of(location: str, name: str) -> str:
    """Where the file of this name lies, which the record names for the part at `location`."""
    return remote.join(_folder_and_name(location)[0], FOLDER, name)


def recorded_tokenizer(parts: Sequence[RecordedPart]) -> dict[str, Any] | None:
    """The tokenizer that made the parts. Parts that disagree are refused.

    Where some have tokens appended, it is the one with most.
    """
    found: dict[str, KnownTokenizer] = {}  # By fingerprint.
    eos_ids, rendered = set(), dict[str, RecordedPart]()
    for part in parts:
        array, folder, record, _ = part
        eos_ids.add(record.eos_id)
        if record.chat_templates:
            rendered.setdefault(record.chat_templates["default"], part)
        if record.fingerprint not in found:
            found[record.fingerprint] = _tokenizer_in(record, folder, array)
    if not found:
        return None
    for one, other in itertools.combinations(found.values(), 2):
        if fault := one.disagreement(other):
            changed = "another version of " if one.identifier == other.identifier else ""
            raise DataError(
                f"{one.file} was prepared with the tokenizer {one.identifier}, and {other.file} "
                f"with {changed}{other.identifier}: {fault}. Run `olmo-resume prepare` again, with "
                "one tokenizer for both."
            )
    widest = max(found.values(), key=lambda each: each.vocab_size)
    widest = msgspec.structs.replace(widest, eos_ids=sorted(eos_ids))
    if rendered:
        first, *others = rendered.values()
        widest = msgspec.structs.replace(widest, chat_templates=first.record.chat_templates)
        if others:
            log.warning(
                f"{first.array.name} and {others[0].array.name} were prepared with different chat "
                "templates. An export will carry the first."
            )
    return widest.plain()


def _tokenizer_in(record: Record, folder: str, array: ArrayFile) -> KnownTokenizer:
    return KnownTokenizer(
        identifier=record.tokenizer,
        fingerprint=record.fingerprint,
        vocab_size=record.vocab_size,
        vocabulary=record.vocabulary,
        copy=redact(remote.join(folder, FOLDER)),
        file=array.name,
    )


def _folder_and_name(location: str) -> tuple[str, str]:
    if (path := remote.local_path(location)) is not None:
        return os.path.split(os.path.realpath(path))  # A folder of links is a common way to mix.
    address, mark, query = location.partition("?")
    folder, _, name = address.rpartition("/")
    return folder + mark + query, name


def _probe(folder: str) -> Record | None:
    try:
        return read_record(folder)
    except PermissionError:
        raise DataError(
            f"{remote.join(folder, FOLDER, FILE)} cannot be read. Check its permissions."
        ) from None
    except UnavailableError:
        raise
    except StorageError as error:
        # A signed URL opens one file alone, and a bucket may refuse to say that it has no record.
        if not (isinstance(error, RefusedError) or "?" in folder):
            raise
        _tell_once(
            "Going on without the record that `prepare` leaves, if there is one: the files are not "
            f"checked. {error}"
        )
        return None


@cache
def _tell_once(line: str) -> None:
    log.warning("%s", line)


def _describes(record: Record, array: ArrayFile, folder: str, name: str) -> bool:
    where = redact(remote.join(folder, FOLDER, FILE))
    if record.state != "whole":
        raise DataError(
            f"{array.name} is from a `prepare` that has not finished, says {where}. "
            "Wait for it, or run it again."
        )
    if name not in record.parts or array.offset_bytes:
        return False
    if array.dtype != record.dtype:
        raise DataError(
            f"{array.name} was prepared as {record.dtype}, and memmap_dtype is {array.dtype}. "
            f"Set memmap_dtype to {record.dtype}."
        )
    if array.count != (written := record.parts[name]):
        raise DataError(
            f"{array.name} holds {array.count:,} tokens, but `prepare` wrote {written:,}: it "
            f"{'is truncated' if array.count < written else 'has grown'}. Copy it again, or if "
            f"that is meant, remove {where}."
        )
    return True
