"""An output folder that appears whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from olmo_resume.errors import StorageError, UserError
from olmo_resume.storage.files import Lock, locking, sync_files, sync_folder

_MOVED_LAST = ("config", "manifest")  # A reader takes the folder for whole once it has these.


def refuse_if_taken(out: Path) -> None:
    if os.path.lexists(out) and not (out.is_dir() and set(out.iterdir()) <= _drafts(out, out)):
        raise UserError(
            f"{out} already exists, and is not overwritten. Name a new or empty folder."
        )


def _drafts(parent: Path, out: Path) -> set[Path]:
    return set(parent.glob(f".{glob.escape(out.name)}.????????.draft"))


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Give a draft to write files into, which becomes `out` if all goes well."""
    out = Path(os.path.realpath(out))
    refuse_if_taken(out)
    # A folder that exists may be a mount or someone's working directory, so it is not replaced.
    parent = out if out.is_dir() else out.parent
    parent.mkdir(parents=True, exist_ok=True)
    for stale in _drafts(parent, out):
        with suppress(OSError), locking(stale) as lock:
            if lock is Lock.HELD:  # So its writer was killed.
                shutil.rmtree(stale)
    draft = parent / f".{out.name}.{uuid.uuid4().hex[:8]}.draft"
    draft.mkdir()
    try:
        with locking(draft):
            yield draft
            sync_files(draft)
            refuse_if_taken(out)
            if parent == out:
                for file in sorted(draft.iterdir(), key=lambda file: file.stem in _MOVED_LAST):
                    file.rename(out / file.name)
            else:
                draft.rename(out)
            sync_folder(parent)
    except OSError as error:
        raise StorageError(
            f"Cannot write {out}: {error.strerror or error}. Make room, or name another folder."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
