"""Reads and writes by location: a path, `file`, `http(s)`, `s3`, `r2`, `weka` or `gs`.

What is missing raises FileNotFoundError. A remote fault is tried again for a bounded time, and
then raises StorageError. No message holds a URL's login or query.
"""

import os
import shutil
import stat
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from olmo_resume.errors import StorageError, UserError, require
from olmo_resume.storage.files import is_url, redact, replacing

if TYPE_CHECKING:
    from olmo_resume.storage.buckets import Buckets
    from olmo_resume.storage.web import Web

Location = str | os.PathLike[str]


def local_path(location: Location) -> str | None:
    """The path on this machine, or None for a remote location."""
    text = os.fspath(location)
    if "://" in text and is_url(text):
        return text[len("file://") :] if text.lower().startswith("file://") else None
    return os.path.expanduser(text)


def _transport(location: Location) -> "Web | Buckets":
    scheme = str(location).partition("://")[0]
    if scheme.lower() in ("http", "https"):
        from olmo_resume.storage.web import Web

        return Web(str(location))
    if scheme in ("s3", "r2", "weka", "gs"):
        modules = ("olmo_core", "boto3", "google.auth")
        require(redact(str(location)), "ai2-olmo-core boto3 google-auth", *modules)
        from olmo_resume.storage.buckets import Buckets

        return Buckets(str(location))
    raise UserError(
        f"Cannot reach {redact(str(location))}. Use a path, or a URL that starts with "
        "http, https, s3, r2, weka, gs or file."
    )


def join(base: Location, *parts: str) -> str:
    """Add names to a location. A web address keeps its query, which may be what grants access."""
    text, mark, query = str(base), "", ""
    if local_path(text) is not None:
        return os.path.join(text, *parts)
    if text.lower().startswith("http"):
        text, mark, query = text.partition("?")
        parts = tuple(quote(part) for part in parts)
    return "/".join([text.rstrip("/"), *(part.strip("/") for part in parts)]) + mark + query


def size(location: Location) -> int:
    if (path := local_path(location)) is None:
        return _transport(location).size()
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"{path} is a folder")
    return status.st_size


def read_range(location: Location, start: int, length: int) -> bytes:
    """Return exactly `length` bytes, or raise."""
    if length == 0:
        return b""
    if (path := local_path(location)) is None:
        return _transport(location).read_range(start, length)
    try:
        with open(path, "rb") as file:
            file.seek(start)
            content = file.read(length)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check its disk.") from None
    if len(content) != length:
        raise StorageError(
            f"{path} ends before byte {start + length:,}: it is truncated, or was changed while "
            "in use. Copy the file again."
        )
    return content


def exists(location: Location) -> bool:
    """Whether there is such a file. In a bucket, ask about a folder with `list_names`."""
    if (path := local_path(location)) is not None:
        return os.path.exists(path)
    try:
        size(location)
    except FileNotFoundError:
        return False
    return True


def list_names(location: Location) -> list[str]:
    """The sorted names of a folder's files and folders. A bucket's unused prefix has none."""
    path = local_path(location)
    return sorted(_transport(location).list_names() if path is None else os.listdir(path))


def upload(source: Location, location: Location) -> None:
    """Copy a file there, replacing any other. A reader sees all of it or none."""
    if (path := local_path(location)) is None:
        return _transport(location).upload(Path(source))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as draft:
        shutil.copyfile(source, draft.name)


def delete(location: Location) -> None:
    """Remove a file. One that is already gone is no error."""
    if (path := local_path(location)) is None:
        return _transport(location).delete()
    Path(path).unlink(missing_ok=True)
