"""`cp -al` and backups by `rsync --link-dest` leave two folders with the same files.

A file that is replaced whole comes apart by itself. One that is changed in place, or locked, must
first become this folder's own.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from olmo_resume.storage import activity
from olmo_resume.storage.files import Lock, locking, replacing, write_atomically

LOCK = ".lock"

_LARGEST_COPIED_AHEAD = 256 << 20
_ONLY_READ = (".npy", ".bin", ".idx", ".parquet", ".arrow", ".safetensors")


def is_shared(path: Path) -> bool:
    """A symbolic link counts: in a downloaded folder it may lead to any file of the user's."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return False
    return found.st_nlink > 1 or stat.S_ISLNK(found.st_mode)


def unshare(path: Path) -> None:
    """If the file has another name too, put a copy in its place."""
    if not is_shared(path):
        return
    if not path.is_file():
        path.unlink()
        return
    with path.open("rb") as old, replacing(path) as new:
        while chunk := old.read(1 << 24):
            new.write(chunk)
            activity.note()
        new.flush()
        with suppress(OSError):
            shutil.copystat(path, new.name)


def _identity(folder: Path) -> bytes:
    return b"%d\n" % folder.stat().st_ino


def sign_lock(folder: Path) -> None:
    """Say in the lock whose it is, so that a copy that shares it can tell who holds it."""
    if not is_shared(lock := folder / LOCK):
        with suppress(OSError), lock.open("r+b") as file:  # A full disk is for a save to report.
            file.write(_identity(folder))
            file.truncate()


def renew_lock(folder: Path) -> None:
    """Put a file that nobody holds in its place."""
    lock = folder / LOCK
    write_atomically(lock, b"" if lock.is_symlink() else lock.read_bytes(), durable=False)


def has_foreign_lock(folder: Path) -> bool:
    """Whether whoever holds the lock is at work in another folder."""
    lock = folder / LOCK
    if lock.is_symlink():
        return True
    return is_shared(lock) and lock.read_bytes() not in (b"", _identity(folder))


def separate(folder: Path, is_ours: Callable[[str], bool]) -> None:
    """In a folder that was copied by links, copy the lock and what users' code may write to.

    That is each small file in it, and in those of its folders whose names are not `is_ours`.
    """
    if (folder / LOCK).is_symlink():
        renew_lock(folder)
    if not is_shared(folder / LOCK):
        return
    with locking(folder / LOCK) as lock:
        if lock is not Lock.HELD and not has_foreign_lock(folder):
            return  # This folder's own trainer may be running.
        for path in _small_files(folder, is_ours):
            unshare(path)
        renew_lock(folder)  # Last, so that the next start finishes what a kill cuts short.


def _small_files(folder: Path, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    for entry in list(folder.iterdir()):
        if entry.is_symlink() or entry.name == LOCK or is_ours(entry.name):
            continue
        for path in list(entry.iterdir()) if entry.is_dir() else [entry]:
            found = path.lstat()
            is_small = stat.S_ISREG(found.st_mode) and found.st_size <= _LARGEST_COPIED_AHEAD
            if is_small and path.suffix not in _ONLY_READ and os.access(path, os.W_OK):
                yield path
