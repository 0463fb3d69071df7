"""Files on a web server.

`olmo_core.io` is not used for these: it sets no timeout, takes the length of a 404 page for a
file's size, and downloads a whole file from a server that ignores ranges.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

import requests
from requests.adapters import HTTPAdapter

from olmo_resume.errors import UserError
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import (
    TransientError,
    error_for_status,
    stop_if_expired,
    timeout_seconds,
    with_retries,
)

# A server that ignores ranges still serves small files, such as a manifest.
_MOST_SKIPPED_BYTES = 64 << 20


@cache
def _session() -> requests.Session:
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, HTTPAdapter(pool_maxsize=64))
    return session


class Web:
    def __init__(self, url: str) -> None:
        self._url, self._name = url, redact(url)

    def size(self) -> int:
        def attempt() -> int:
            # Not HEAD, which a presigned URL does not allow.
            with self._get(0, 1, allow=416) as response:
                if response.status_code == 416:
                    return 0
                if response.status_code == 206:
                    total = response.headers.get("Content-Range", "").rpartition("/")[2]
                    next(response.iter_content(2), None)  # A drained connection is used again.
                else:
                    total = response.headers.get("Content-Length", "")
            if not total.isdecimal():
                raise TransientError("the server does not give the file's size")
            return int(total)

        return with_retries("read", self._url, attempt)

    def read_range(self, start: int, length: int) -> bytes:
        def attempt() -> bytes:
            with self._get(start, length) as response:
                skip = self._bytes_before(response, start)
                content = bytearray()
                for chunk in response.iter_content(1 << 18):
                    stop_if_expired()
                    content += chunk[skip:]
                    skip = max(skip - len(chunk), 0)
                    if len(content) > length:
                        break
            if len(content) < length:
                raise TransientError(f"{len(content):,} of {length:,} bytes arrived")
            return bytes(memoryview(content)[:length])

        return with_retries("read", self._url, attempt, length)

    def _bytes_before(self, response: requests.Response, start: int) -> int:
        if response.status_code == 206:
            if not re.match(rf"bytes {start}-", response.headers.get("Content-Range", "")):
                raise TransientError("the server sent another range than was asked for")
            return 0
        if start > _MOST_SKIPPED_BYTES:
            raise UserError(
                f"The server of {self._name} ignores range requests, which a file this large "
                "needs. Download the file, or serve it from one that supports them."
            )
        return start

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
            raise TransientError(
                re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__)
            ) from None

    def list_names(self) -> NoReturn:
        raise UserError(
            f"A web server cannot list the folder {self._name}. Name what is in it directly."
        )

    def upload(self, source: Path) -> NoReturn:
        self.delete()

    def delete(self) -> NoReturn:
        raise UserError(f"Cannot write to {self._name}. Use a path, or an s3:// or gs:// URL.")
