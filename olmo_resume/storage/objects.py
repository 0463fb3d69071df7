"""Objects in a bucket, through obstore.

The library signs, pages, sends parts and repeats a failed request. What it cannot know is added
here: that a read is short, that a stored copy differs, and that the keys were replaced.
"""

import hashlib
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from obstore.exceptions import BaseError, UnauthenticatedError

from olmo_resume.errors import UserError
from olmo_resume.storage import stores
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import (
    OtherVersionError,
    TransientError,
    drop_queries,
    error_for_status,
    stop_if_expired,
    with_retries,
)
from olmo_resume.storage.stores import Place

T = TypeVar("T")

PART_BYTES = 16 << 20
_MOST_PARTS, _PARTS_AT_ONCE = 10_000, 4
# A server that ignores ranges still serves small files, such as a manifest.
_MOST_SKIPPED_BYTES = 64 << 20
_NO_RANGES = re.compile("Range request not supported|non-partial response")


def _status(error: Exception) -> int | None:
    """obstore gives it only in words."""
    found = re.search(r"status code: (\d{3})|redirect without LOCATION", str(error))
    return int(found[1] or 301) if found else None


def _version(meta: dict[str, Any]) -> str | None:
    if tag := meta["e_tag"]:
        return tag.removeprefix("W/").strip('"')
    return str(meta["last_modified"]) if meta["last_modified"].timestamp() else None


def _get(place: Place, start: int, length: int) -> Any:
    """The range, or the whole file from a server that ignores ranges."""
    try:
        return place.store.get(place.key, options={"range": (start, start + length)})
    except BaseError as error:
        if not _NO_RANGES.search(str(error)):
            raise
    if start > _MOST_SKIPPED_BYTES:
        raise TransientError("the server ignores range requests, which a file this large needs")
    return place.store.get(place.key)


def _md5_tag(source: Path, part_bytes: int) -> str:
    """The ETag that S3 computes from the bytes that it stores, unless it encrypts them."""
    with source.open("rb") as file:
        parts = iter(lambda: file.read(part_bytes), b"")
        sums = [hashlib.md5(part, usedforsecurity=False).digest() for part in parts]
    whole = hashlib.md5(b"".join(sums), usedforsecurity=False).hexdigest()
    return {0: whole, 1: b"".join(sums).hex()}.get(len(sums), f"{whole}-{len(sums)}")


def _holds(source: Path, part_bytes: int, place: Place) -> bool:
    """By the store's own checksum if that agrees, and otherwise by reading the object back."""
    meta = place.store.head(place.key)
    if meta["size"] != source.stat().st_size:
        return False
    tag = _version(meta) or ""
    if re.fullmatch(r"[0-9a-f]{32}(-\d+)?", tag) and tag == _md5_tag(source, part_bytes):
        return True
    with source.open("rb") as file:
        for chunk in place.store.get(place.key).stream():
            stop_if_expired()
            if file.read(len(chunk)) != bytes(chunk):
                return False
        return not file.read(1)


class Object:
    def __init__(self, url: str) -> None:
        self._url, self._name = url, redact(url)

    def version(self) -> tuple[int, str | None]:
        def work(place: Place) -> tuple[int, str | None]:
            meta = place.store.head(place.key)
            return meta["size"], _version(meta)

        return self._call("read", work)

    def read_range(self, start: int, length: int, versions: Collection[str]) -> bytes:
        def work(place: Place) -> bytes:
            answer = _get(place, start, length)
            if versions and (version := _version(answer.meta)) and version not in versions:
                raise OtherVersionError(self._url, version, answer.meta["size"])
            if answer.meta["size"] < start + length:
                raise error_for_status("read", self._url, 416)
            skip, content = start - answer.range[0], bytearray()
            for chunk in answer.stream(1 << 20):
                stop_if_expired()
                content += memoryview(chunk)[skip:]
                skip = max(skip - len(chunk), 0)
                if len(content) >= length:
                    return bytes(memoryview(content)[:length])
            raise TransientError(f"{len(content):,} of {length:,} bytes arrived")

        return self._call("read", work, length)

    def list_names(self) -> set[str]:
        def work(place: Place) -> set[str]:
            if place.listing:
                return place.listing.names_in(place.key)
            found = place.store.list_with_delimiter(place.key or None)
            paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
            return {path[len(place.key) :].strip("/") for path in paths}

        return self._call("list", work) - {""}  # The folder's marker.

    def upload(self, source: Path) -> None:
        size = source.stat().st_size
        part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))

        def work(place: Place) -> None:
            store, key = place.store, place.key
            store.put(key, source, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
            try:  # Not on the patient store, nor with a new upload for each fault.
                whole = self._call("read", partial(_holds, source, part_bytes), size)
            except FileNotFoundError:
                whole = False
            if not whole:
                stop_if_expired()
                store.delete(key)
                raise TransientError("the store keeps other bytes than it was sent")

        self._call("write", work, 2 * size)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._call("delete", lambda place: place.store.delete(place.key))

    def _call(self, verb: str, work: Callable[[Place], T], size_bytes: int = 0) -> T:
        renewed = False

        def attempt() -> T:
            nonlocal renewed
            place = stores.locate(self._url, patient=verb == "write" and size_bytes > 4 << 20)
            try:
                return work(place)
            except FileNotFoundError as error:
                if verb == "write" and not re.search("NoSuchBucket|ContainerNotFound", str(error)):
                    raise TransientError("HTTP status 404: does the bucket exist?") from None
                status, text = 404, ""
            except BaseError as error:
                status = _status(error) or 0
                text = str(error).partition("\n\nDebug")[0]
                if not status and isinstance(error, UnauthenticatedError):  # A renewal failed.
                    stores.reconnect(self._url, find_region=False)
            code = "".join(f" ({name})" for name in re.findall(r"<Code>(\w+)</Code>", text)[:1])
            # Buckets answer 400 to expired keys, to the wrong region and to a slow upload.
            misdirected = status in (301, 400)
            # A search for keys that finds none is slow, and probes of public files are many.
            refused = status in (401, 403) and (place.signed or verb != "read")
            if misdirected or (refused and not renewed):
                renewed = not misdirected
                stores.reconnect(self._url, find_region=misdirected)
                raise TransientError(f"HTTP status {status}{code}")
            if status == 404 and verb == "write":
                raise UserError(f"The bucket of {self._name} does not exist. Create it.")
            if status:
                raise error_for_status(verb, self._url, status, code)
            raise TransientError(drop_queries(text.rpartition(" - ")[2])[:300])

        return with_retries(verb, self._url, attempt, size_bytes)
