"""Reads the files of a checkpoint, from a disk or a URL, and tells damage from a failed read."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from olmo_resume.errors import DamagedCheckpointError, StorageError, UserError
from olmo_resume.storage import activity, remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.retry import wait_if_requeued


def damaged(location: str, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{redact(location)} {problem}.")


def join(folder: str, *names: str) -> str:
    return remote.join(folder, *names)


def plain(location: str | os.PathLike[str]) -> str:
    """A `file://` URL as a path, and anything else as it is, with no slash at the end."""
    text = remote.local_path(location) or str(location)
    return text.rstrip("/") or text


def names_in(folder: str) -> list[str]:
    """What a folder holds; nothing if it does not exist. Any other failure is raised."""
    try:
        if is_url(folder):
            return wait_if_requeued(folder, lambda: remote.list_names(folder))
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        if is_url(folder):  # An unused prefix lists as empty, so it is the bucket that is missing.
            raise UserError(
                f"The bucket of {redact(folder)} does not exist. Check its name."
            ) from None
        return []
    except OSError as error:
        raise _unreadable(folder, error) from None


def _unreadable(location: str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot read {redact(location)}: {error.strerror or error}. "
        "Check the storage and its permissions, then try again."
    )


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        if not is_url(location) and not os.path.isdir(os.path.dirname(location) or "."):
            raise StorageError(
                f"Cannot read {location}: its folder is gone, or this machine does not see it. "
                "If a running job pruned it, try again. If each node has its own disk, "
                "pass --checkpoint.node_local=true."
            ) from None
        raise damaged(location, "is missing") from None
    except OSError as error:
        raise _unreadable(location, error) from None


def _regular(location: str, status: os.stat_result) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise damaged(location, "is not a plain file (links are never followed: copy with cp -L)")
    return status.st_size


def size(location: str) -> int:
    with _reading(location):
        return remote.size(location) if is_url(location) else _regular(location, os.lstat(location))


@contextmanager
def opened(location: str) -> Iterator[int | None]:
    """A descriptor for a series of reads, or None for a URL.

    The kernel reads ahead for each descriptor, and in large pages. That is twice as fast from a
    cold disk as asking it for each range in advance.
    """
    if is_url(location):
        yield None
        return
    with _reading(location):
        descriptor = os.open(location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        with suppress(OSError, AttributeError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        yield descriptor
    finally:
        os.close(descriptor)


def read_into(location: str, start: int, buffer: memoryview, kept: int | None = None) -> None:
    """Fill the buffer from the file, `kept` open or not. The caller has checked kind and size."""
    with opened(location) if kept is None else nullcontext(kept) as descriptor, _reading(location):
        if descriptor is None:
            buffer[:] = remote.read_range(location, start, len(buffer))
        done = 0
        while descriptor is not None and done < len(buffer):
            count = os.preadv(descriptor, [buffer[done:]], start + done)
            if not count:
                raise OSError(errno.EIO, "it shrank while it was being read")
            done += count
    activity.note()


def read(location: str, start: int, length: int) -> bytes:
    buffer = bytearray(length)
    if length:
        read_into(location, start, memoryview(buffer))
    return bytes(buffer)


def download(location: str, target: Path) -> None:
    chunk_bytes, total = 32 << 20, size(location)
    with target.open("wb") as file:
        for start in range(0, total, chunk_bytes):
            file.write(read(location, start, min(chunk_bytes, total - start)))
