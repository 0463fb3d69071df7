"""What the writers share: a folder that appears whole or not at all, and tensors on demand."""

import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.torch_file import Pending
from olmo_resume.errors import StorageError, UserError
from olmo_resume.files import sync_folder


def weight_names(source: Source) -> list[str]:
    return [name.removeprefix("model/") for name in source.specs if name.startswith("model/")]


def pending(
    source: Source, name: str, dtype: str | None = None, rows: range | None = None
) -> Pending:
    """Some rows of a tensor, by default all, to be read when they are written."""
    spec = source.specs[name]
    span, kind = rows or range(spec.shape[0]), dtype or spec.dtype

    def chunks() -> Iterator[memoryview]:
        tensor = source.read_rows(name, span.start, span.stop).to(getattr(torch, kind))
        yield tensor.reshape(-1).view(torch.uint8).numpy().data

    return Pending(kind, (len(span), *spec.shape[1:]), chunks)


def refuse_if_taken(out: Path) -> None:
    if os.path.lexists(out) and not (out.is_dir() and set(out.iterdir()) <= _drafts(out, out)):
        raise UserError(f"{out} exists, and is not overwritten. Name a new or empty folder.")


def _drafts(parent: Path, out: Path) -> set[Path]:
    return set(parent.glob(f".{glob.escape(out.name)}.????????.draft"))


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Tell a draft that is being written from one whose writer was killed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):  # Another writer has it, or this file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Give a draft to write files into, which becomes `out` if all goes well."""
    out = Path(os.path.realpath(out))
    refuse_if_taken(out)
    # A folder that exists may be a mount or someone's working directory, so it is not replaced.
    parent = out if out.is_dir() else out.parent
    parent.mkdir(parents=True, exist_ok=True)
    for stale in _drafts(parent, out):
        with suppress(OSError), _locked(stale) as abandoned:
            if abandoned:
                shutil.rmtree(stale)
    draft = parent / f".{out.name}.{uuid.uuid4().hex[:8]}.draft"
    draft.mkdir()
    try:
        with _locked(draft):
            yield draft
            for file in draft.iterdir():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
            sync_folder(draft)
            refuse_if_taken(out)
            if parent == out:  # Readers look for a config, so it goes last.
                for file in sorted(draft.iterdir(), key=lambda file: file.stem == "config"):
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
