"""Objects in S3, R2, Weka and Google Cloud Storage, through `olmo_core.io`."""

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore import exceptions as boto_errors
from google.auth.exceptions import DefaultCredentialsError
from olmo_core import io
from olmo_core.exceptions import OLMoEnvironmentError, OLMoInvalidRangeRequestError

from olmo_resume.errors import UserError
from olmo_resume.storage.files import redact
from olmo_resume.storage.retry import (
    TransientError,
    drop_queries,
    error_for_status,
    stop_if_expired,
    with_retries,
)

T = TypeVar("T")

_SETUP_ERRORS = (
    OLMoEnvironmentError,
    DefaultCredentialsError,
    boto_errors.ProfileNotFound,
    boto_errors.ConfigParseError,
    boto_errors.ParamValidationError,
    boto_errors.PartialCredentialsError,
)
_setup = threading.Lock()

# Below this level they print request headers, which hold keys and session tokens.
for _name in ("boto3", "botocore", "s3transfer", "google.auth"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class Buckets:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._scheme, _, rest = self._url.partition("://")
        self._bucket, _, self._key = rest.partition("/")
        if "@" in self._bucket or ":" in self._bucket or "?" in rest or "#" in rest:
            raise UserError(
                f"{redact(url)}: a bucket URL cannot hold a login, `?` or `#`. "
                "Give credentials through the environment or a profile."
            )

    def size(self) -> int:
        # Unwrapped, since a size from the library's disk cache would hide a changed file.
        return self._call("read", lambda: inspect.unwrap(io.get_file_size)(self._url))

    def read_range(self, start: int, length: int) -> bytes:
        def attempt() -> bytes:
            content = io.get_bytes_range(self._url, start, length)
            if len(content) == length:
                return content
            if inspect.unwrap(io.get_file_size)(self._url) < start + length:
                raise OLMoInvalidRangeRequestError
            raise TransientError(f"{len(content):,} bytes arrived instead of {length:,}")

        return self._call("read", attempt, length)

    def list_names(self) -> set[str]:
        urls = self._call("list", lambda: list(io.list_directory(self._url)))
        # A folder's own marker object has an empty name.
        return {url[len(self._url) :].strip("/").partition("/")[0] for url in urls} - {""}

    def upload(self, source: Path) -> None:
        def attempt() -> None:
            if self._scheme == "gs":
                io.upload(source, self._url, save_overwrite=True, quiet=True)
            else:
                # io.upload uses threads that would hold up the process's exit during an outage.
                config = TransferConfig(use_threads=False, multipart_chunksize=64 << 20)
                self._s3().upload_file(str(source), self._bucket, self._key, Config=config)

        self._call("write", attempt, source.stat().st_size)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._call("delete", lambda: io.remove_file(self._url))

    def _s3(self) -> Any:
        """The library's client, made to stop its minutes of retries once a call is given up."""
        with _setup:
            client = io._get_s3_client(self._scheme)
            client.meta.events.register("before-send.s3", stop_if_expired, unique_id=__name__)
        return client

    def _call(self, verb: str, work: Callable[[], T], size_bytes: int = 0) -> T:
        def attempt() -> T:
            try:
                if self._scheme != "gs":
                    self._s3()
                return work()
            except (TransientError, FileNotFoundError):
                raise
            except Exception as error:
                raise self._explain(verb, error) from None

        return with_retries(verb, self._url, attempt, size_bytes)

    def _explain(self, verb: str, error: BaseException) -> Exception:
        """Find the first cause, under the layers that the libraries wrap it in."""
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, _SETUP_ERRORS):
                return UserError(f"Cannot {verb} {redact(self._url)}: {drop_queries(str(cause))}")
            if isinstance(cause, OLMoInvalidRangeRequestError):
                return error_for_status(verb, self._url, 416)
            status = getattr(cause, "code", None)
            if isinstance(cause, boto_errors.ClientError):
                status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status == 404 and verb == "write":
                return UserError(f"The bucket of {redact(self._url)} does not exist. Create it.")
            if isinstance(status, int) and status > 400:
                return error_for_status(verb, self._url, int(status))
            cause = cause.__cause__ or cause.__context__
        return TransientError(drop_queries(str(error)))
