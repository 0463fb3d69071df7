"""Reads and writes by location: a path, `file`, `http(s)`, `s3`, `r2`, `weka`, `gs` or `az`.

What is missing raises FileNotFoundError. A remote fault is tried again for a bounded time, and
then raises StorageError. No message holds a URL's login or query.
"""

import filecmp
import os
import shutil
import stat
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from olmo_resume.errors import StorageError, UserError, require
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import is_url, redact, replacing
from olmo_resume.storage.retry import RefusedError

if TYPE_CHECKING:
    from olmo_resume.storage.objects import Object
    from olmo_resume.storage.web import WebFile

Location = str | os.PathLike[str]

# And what finds each one's credentials.
_BUCKET_SCHEMES = dict.fromkeys(("s3", "r2", "weka"), "boto3")
_BUCKET_SCHEMES |= {"gs": "google-auth requests", "az": ""}


def local_path(location: Location) -> str | None:
    """The path on this machine, or None for a remote location."""
    text = os.fspath(location)
    if "://" in text and is_url(text):
        return text[len("file://") :] if text.lower().startswith("file://") else None
    return os.path.expanduser(text)


def _object(location: Location) -> "Object | WebFile":
    url = str(location)
    scheme = url.partition("://")[0]
    if scheme.lower() in ("http", "https"):
        require(redact(url), "requests", "requests")
        from olmo_resume.storage.web import WebFile

        return WebFile(url)
    if scheme not in _BUCKET_SCHEMES:
        raise UserError(
            f"Cannot reach {redact(url)}. Use a path, or a URL that starts with "
            f"http, https, {', '.join(_BUCKET_SCHEMES)} or file."
        )
    require(redact(url), f"obstore {_BUCKET_SCHEMES[scheme]}".strip(), "obstore")
    from olmo_resume.storage.objects import Object

    return Object(url)


def join(base: Location, *parts: str) -> str:
    """Add names to a location. A web address keeps its query, which may be what grants access."""
    text = str(base)
    mark = ""
    query = ""
    if local_path(text) is not None:
        return os.path.join(text, *parts)
    if text.lower().startswith("http"):
        text, mark, query = text.partition("?")
        parts = tuple(quote(part) for part in parts)
    return "/".join([text.rstrip("/"), *(part.strip("/") for part in parts)]) + mark + query


def version(url: str) -> tuple[int, str | None]:
    """A remote file's size, and its ETag or else its date, if the server gives one."""
    return _object(url).version()


def size(location: Location) -> int:
    if (path := local_path(location)) is None:
        return version(str(location))[0]
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"{path} is a folder")
    return status.st_size


def read_range(location: Location, start: int, length: int, *versions: str) -> bytes:
    """Return exactly `length` bytes, or raise. A remote file must be one of any `versions`."""
    if length == 0:
        return b""
    if (path := local_path(location)) is None:
        return _object(location).read_range(start, length, versions)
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


def exists(location: Location, *, listable: bool = False) -> bool:
    """Whether there is such a file. In a bucket, ask about a folder with `list_names`.

    A refusal counts as no, unless the caller knows that it may list the folder.
    """
    if (path := local_path(location)) is not None:
        if not (found := os.path.exists(path)):
            require_reachable(path)
        return found
    try:
        size(location)
    except FileNotFoundError:
        return False
    except RefusedError:
        if listable:
            raise
        return False
    return True


def list_names(location: Location) -> list[str]:
    """The sorted names of a folder's files and folders. A bucket's unused prefix has none."""
    path = local_path(location)
    return sorted(_object(location).list_names() if path is None else os.listdir(path))


def upload(source: Location, location: Location) -> None:
    """Copy a file there, replacing any other, and confirm that the copy is the same.

    A reader sees all of it or none.
    """
    if (path := local_path(location)) is None:
        return _object(location).upload(Path(source))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as draft:
        shutil.copyfile(source, draft.name)
        os.fsync(draft.fileno())
        if hasattr(os, "posix_fadvise"):  # So that it is read back from the disk.
            os.posix_fadvise(draft.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if not filecmp.cmp(source, draft.name, shallow=False):
            raise StorageError(f"The copy of {source} at {path} differs. Check that disk.")


def delete(location: Location) -> None:
    """Remove a file. One that is already gone is no error."""
    if (path := local_path(location)) is None:
        return _object(location).delete()
    Path(path).unlink(missing_ok=True)
