"""Files on a web server, through requests.

obstore refuses answers that such servers give: chunked ones, and those with an odd date.
"""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

import requests
from requests.adapters import HTTPAdapter

from olmo_resume.errors import UserError
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import (
    OtherVersionError,
    TransientError,
    drop_queries,
    error_for_status,
    stop_if_expired,
    timeout_seconds,
    with_retries,
)

# A server that ignores ranges still serves small files, such as a manifest.
_MOST_SKIPPED_BYTES = 64 << 20


def _hide_queries(record: logging.LogRecord) -> bool:
    record.msg = drop_queries(record.getMessage())
    record.args = None
    record.exc_info = None
    return not record.msg.startswith("Connection pool is full")  # Harmless: another is opened.


for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(_hide_queries)


@cache
def _session() -> requests.Session:
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, HTTPAdapter(pool_maxsize=64))
    return session


def _size(answer: requests.Response) -> int | None:
    header = "Content-Range" if answer.status_code == 206 else "Content-Length"
    total = answer.headers.get(header, "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def _version(answer: requests.Response) -> str | None:
    tag = answer.headers.get("ETag", "").removeprefix("W/").strip('"')
    return tag or answer.headers.get("Last-Modified") or None


def _bytes_before(answer: requests.Response, start: int) -> int:
    if answer.status_code == 206:
        if not answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise TransientError("the server sent another range than was asked for")
        return 0
    if start > _MOST_SKIPPED_BYTES:
        raise TransientError("the server ignores range requests, which a file this large needs")
    return start


class WebFile:
    def __init__(self, url: str) -> None:
        self._url, self._name = url, redact(url)

    def version(self) -> tuple[int, str | None]:
        def attempt() -> tuple[int, str | None]:
            with self._get(0, 1, allow=416) as answer:  # A presigned URL does not allow HEAD.
                if answer.status_code == 416:
                    return 0, None
                if answer.status_code == 206:
                    answer.raw.drain_conn()  # So that the connection is used again.
            if (size := _size(answer)) is None:
                raise TransientError("the server does not give the file's size")
            return size, _version(answer)

        return with_retries("read", self._url, attempt)

    def read_range(self, start: int, length: int, versions: Collection[str]) -> bytes:
        def attempt() -> bytes:
            with self._get(start, length) as answer:
                size = _size(answer)
                version = _version(answer)
                if versions and version and version not in versions:
                    raise OtherVersionError(self._url, version, size)
                if size is not None and size < start + length:
                    raise error_for_status("read", self._url, 416)
                skip = _bytes_before(answer, start)
                content = bytearray()
                for chunk in answer.iter_content(1 << 18):
                    stop_if_expired()
                    content += chunk[skip:]
                    skip = max(skip - len(chunk), 0)
                    if len(content) > length:
                        break
            if len(content) < length:
                raise TransientError(f"{len(content):,} of {length:,} bytes arrived")
            return bytes(memoryview(content)[:length])

        return with_retries("read", self._url, attempt, length)

    def list_names(self) -> NoReturn:
        raise UserError(
            f"A web server cannot list the folder {self._name}. Name what is in it directly."
        )

    def upload(self, source: Path) -> NoReturn:
        self.delete()

    def delete(self) -> NoReturn:
        raise UserError(f"Cannot write to {self._name}. Use a path, or a bucket's URL.")

    @contextmanager
    def _get(self, start: int, length: int, allow: int = 200) -> Iterator[requests.Response]:
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        timeout = min(timeout_seconds() / 3, 30)
        try:
            with _session().get(self._url, headers=headers, timeout=timeout, stream=True) as answer:
                if answer.status_code not in (200, 206, allow):
                    raise error_for_status("read", self._url, answer.status_code)
                yield answer
        # The library's own messages quote the query, so only their kind is passed on.
        except ValueError:
            raise UserError(f"{self._name} is not a valid URL. Check its spelling.") from None
        except requests.RequestException as error:
            kind = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__)
            raise TransientError(kind) from None
