"""Small durable writes, locks, and text that is safe to show."""

import errno
import fcntl
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,15}://)([^\s'\"<>]+)", re.IGNORECASE)
# A password may hold quotes and slashes. Only on the web may a colon begin a port instead.
_LOGIN = re.compile(
    r"""\b(?!https?://[^\s/:@]*:\d*[/?])([a-z][a-z0-9+.-]{0,15}://)"""
    r"""(?:[^\s/:@?"\[]{0,256}:[^\s@]{0,1024}|[^\s/@?"]{1,256})@""",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"(^|_)(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
KEY_LIKE = re.compile(r"(?![/.~])(?=.*[\dA-Z])(?=.*[A-Za-z])\S{16,}")  # As no word or path is.
SHORTEST_SECRET = 8  # Hiding a value such as "1" would only garble the text.


def is_url(location: str | os.PathLike[str]) -> bool:
    return _URL.match(str(location)) is not None


def redact(text: str) -> str:
    """Drop from each URL in the text its login, its query and any key from the environment."""

    def clean(match: re.Match[str]) -> str:
        rest = re.sub(r"^[^/]*@", "", match[2]).partition("?")[0]
        for key in environment_secrets() if match[1].startswith("http") else ():
            rest = rest.replace(key, "***") if KEY_LIKE.fullmatch(key) else rest
        return match[1] + rest

    return _URL.sub(clean, _LOGIN.sub(r"\1", text))


def environment_secrets() -> dict[str, str]:
    """Each secret in the environment, longest first, and the name of its variable."""
    found = [(os.environ.get(name, ""), name) for name in filter(_is_secret_name, os.environ)]
    found.sort(key=lambda item: (-len(item[0]), item[1]))
    return {secret: name for secret, name in found if len(secret) >= SHORTEST_SECRET}


@cache
def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def spell_out_floats(value: Any, wrap: Callable[[str], Any] = str) -> Any:
    """Copy JSON data with "nan", "inf" and "-inf" for the floats that strict JSON lacks."""
    if isinstance(value, dict):
        return {key: spell_out_floats(item, wrap) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_out_floats(item, wrap) for item in value]
    return wrap(str(value)) if isinstance(value, float) and not math.isfinite(value) else value


def sync_files(folder: Path) -> None:
    """Make the folder's files durable, and their names."""
    for path in folder.iterdir():
        if path.is_dir():
            sync_files(path)
        else:
            with path.open("rb") as file:
                os.fsync(file.fileno())
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the folder's entries durable: a rename is not, until this is done."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB syncs only files.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Give a draft that then replaces the file. A reader or a crash sees the old or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def write_atomically(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(content.encode() if isinstance(content, str) else content)


class Lock(Enum):
    HELD = auto()
    BUSY = auto()  # Another process has it.
    UNSUPPORTED = auto()  # As on Lustre without its flock option.


@contextmanager
def locking(path: Path, wait_seconds: float = 0.0) -> Iterator[Lock]:
    """Try to lock a folder or a new file, until the block ends or the process dies."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + wait_seconds
        while (lock := _try_lock(descriptor)) is Lock.BUSY and time.monotonic() < deadline:
            time.sleep(0.02)
        # The lock of a file that was replaced meanwhile keeps nobody out.
        yield Lock.BUSY if lock is Lock.HELD and _is_replaced(path, descriptor) else lock
    finally:
        os.close(descriptor)


def _is_replaced(path: Path, descriptor: int) -> bool:
    return path.exists() and not os.path.samestat(os.fstat(descriptor), path.stat())


def _try_lock(descriptor: int) -> Lock:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return Lock.BUSY if error.errno in (errno.EAGAIN, errno.EACCES) else Lock.UNSUPPORTED
    return Lock.HELD
