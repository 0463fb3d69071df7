"""The output folder, whose token files appear only when every task has finished."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path

import msgspec
import numpy as np

from olmo_resume.commands.prepare.inputs import stages_of
from olmo_resume.commands.prepare.journal import Journal
from olmo_resume.commands.prepare.parts import ENDS, MASK, Written
from olmo_resume.data.record import (
    CHAT_ENDING,
    ENDS_DTYPE,
    FILE,
    FOLDER,
    MASK_DTYPE,
    PARTS,
    Content,
    Record,
    read_record,
)
from olmo_resume.errors import DataError, StorageError, UserError, from_os_error
from olmo_resume.storage.files import Lock, locking, sync_folder, write_atomically

log = logging.getLogger(__name__)

_TURN_WAIT_SECONDS = 600
_DATE = "date"


def stage_of(output: Path) -> Path:
    """Where the tasks work. A folder that exists may be a mount, so then they work inside it."""
    beside, inside = stages_of(output)
    return inside if output.exists() and not beside.exists() else beside


def record_in(folder: Path) -> Record | None:
    with suppress(DataError):  # A damaged one is replaced with the parts.
        return read_record(folder)
    return None


def is_published(output: Path, job: str) -> bool:
    """Whether all of this job's parts are in the output."""
    found = {folder: record_in(folder) for folder in (output, output / "validation")}
    records = {folder: each for folder, each in found.items() if each and each.job == job}
    return output in records and all(
        record.state == "whole" and path.is_file() and path.stat().st_size == size_bytes
        for folder, record in records.items()
        for path, size_bytes in _sizes_in(folder, record)
    )


def _sizes_in(folder: Path, record: Record) -> Iterator[tuple[Path, int]]:
    for name, tokens in record.parts.items():
        yield folder / name, tokens * np.dtype(record.dtype).itemsize
    for content in record.contents.values():
        for file, dtype in ((content.ends, ENDS_DTYPE), (content.mask, MASK_DTYPE)):
            if file:
                yield folder / FOLDER / file.name, file.count * np.dtype(dtype).itemsize


def refuse_if_taken(output: Path, job: str, *, validation: bool) -> None:
    old, held_out = record_in(output), record_in(output / "validation")
    is_ours = old is not None and old.job == job
    if is_ours and stage_of(output).exists():  # It was killed while it moved the parts.
        return
    validation = validation or bool(old and held_out and old.job == held_out.job)
    for folder in (output, output / "validation")[: 1 + validation]:
        if any(folder.glob(PARTS)):
            whose = "the token files that this command makes" if is_ours else "token files"
            if old and old.state != "whole":
                raise UserError(
                    f"{folder} holds the token files of a `prepare` that did not finish, and had "
                    "other inputs, options or versions. Pass --overwrite to make them again."
                )
            raise UserError(
                f"{folder} already holds {whose}, which a run may depend on. "
                "Choose another --output, or pass --overwrite."
            )


@contextmanager
def working_on(journal: Journal, output: Path) -> Iterator[None]:
    """Hold the task's folder. After a failure it stays only if it has work to go on from."""
    with ExitStack() as stack:
        try:
            journal.folder.mkdir(parents=True, exist_ok=True)
            if stack.enter_context(locking(journal.folder)) is Lock.BUSY:
                raise StorageError(
                    f"Another prepare is writing to {output}. Wait for it, or give each task of a "
                    "job array its own --task."
                )
            stack.callback(_remove_if_unused, journal)
            yield
        except OSError as error:
            raise from_os_error(
                error,
                f"Cannot write to {output}: {error.strerror}. Check --output and its disk. The "
                "same command then goes on from where it was.",
            ) from None


@contextmanager
def taking_turns(stage: Path) -> Iterator[None]:
    """So that exactly one task is the last. On NFS, a folder's lock would hold on one node only."""
    with locking(stage / "lock", _TURN_WAIT_SECONDS) as lock:
        if lock is Lock.BUSY:
            raise StorageError(f"Another task holds {stage / 'lock'}. Run this one again later.")
        yield


def date_of(output: Path, journal: Journal) -> date:
    """The day on which the work on this folder first began, for templates that print the date."""
    stage = journal.folder.parent
    with taking_turns(stage):
        old, day = record_in(output), None
        for file in stage.glob(f"task-*/{_DATE}"):
            with suppress(FileNotFoundError):  # That task has failed, and written nothing.
                day = day or date.fromisoformat(file.read_text())
        day = day or (old and old.date) or date.today()
        write_atomically(journal.folder / _DATE, day.isoformat())
    return day


def _remove_if_unused(journal: Journal) -> None:
    if not journal.marks:
        shutil.rmtree(journal.folder, ignore_errors=True)
        if not any((stage := journal.folder.parent).glob("task-*")):
            with suppress(OSError):  # Another task has just begun.
                (stage / "lock").unlink(missing_ok=True)
                stage.rmdir()


def publish(
    output: Path, journals: Sequence[Journal], record: Record, files: Mapping[str, bytes]
) -> None:
    """Move the tasks' parts into the output, with `files` beside the record. May be repeated."""
    stage = journals[0].folder.parent
    target = output if output.exists() else stage / "whole"
    folders, records = (target, target / "validation"), {}
    contents = {
        journal.folder / name: each
        for journal in journals
        for name, each in journal.last.contents.items()
    }
    if not any(journal.parts(1) for journal in journals):
        _remove_held_out(target)
    for split, folder in enumerate(folders):
        parts = {path: each for one in journals for path, each in one.parts(split).items()}
        if parts:
            records[folder] = _fill(folder, parts, contents, record, files)
    for folder, written in reversed(records.items()):
        _write_record(folder, written, "whole")
    if target != output:
        target.rename(output)
        sync_folder(output.parent)


def remove_stage(output: Path) -> None:
    """The job's last act. Until then the same command may be run again, and only reports."""
    for stage in stages_of(output):
        shutil.rmtree(stage, ignore_errors=True)


def _remove_held_out(output: Path) -> None:
    """Those of the parts that are being replaced. Another command's files stay."""
    folder = output / "validation"
    old, held_out = record_in(output), record_in(folder)
    if old and held_out and old.job == held_out.job:
        _clear(folder)
        shutil.rmtree(folder / FOLDER)
        with suppress(OSError):
            folder.rmdir()


def _fill(
    folder: Path,
    parts: Mapping[Path, Written],
    contents: Mapping[Path, Content],
    record: Record,
    files: Mapping[str, bytes],
) -> Record:
    """The record says throughout that the folder is not whole, so the trainer refuses it."""
    has_masks = record.kind == "chats"
    ending = CHAT_ENDING if has_masks else ".npy"
    names = {path: f"part-{number:05d}{ending}" for number, path in enumerate(parts)}
    record = msgspec.structs.replace(
        record,
        parts={names[path]: written.tokens for path, written in parts.items()},
        contents={name: _renamed(contents[path], name, has_masks) for path, name in names.items()},
    )
    moves = {}
    for path, name in reversed(names.items()):
        for suffix in (ENDS, MASK) if has_masks else (ENDS,):
            moves[path.with_suffix(suffix)] = (folder / FOLDER / name).with_suffix(suffix)
        moves[path] = folder / name
    old = record_in(folder)
    if (
        old is None
        or old.job != record.job
        or old.state == "clearing"
        or all(map(Path.exists, moves))
    ):
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)
        _write_record(folder, record, "clearing")
        _clear(folder)
        for name, content in files.items():
            (folder / FOLDER / name).parent.mkdir(exist_ok=True)
            write_atomically(folder / FOLDER / name, content)
        _write_record(folder, record, "moving")
    for path, place in moves.items():
        if path.exists():
            path.rename(place)
        elif not place.exists():
            shutil.rmtree(path.parent)
            raise StorageError(f"{path} has gone. Run the same command to make it again.")
    sync_folder(folder / FOLDER)
    sync_folder(folder)
    return record


def _renamed(content: Content, part: str, has_mask: bool) -> Content:
    replace, name = msgspec.structs.replace, Path(part)
    ends = content.ends and replace(content.ends, name=name.with_suffix(ENDS).name)
    mask = content.mask and replace(content.mask, name=name.with_suffix(MASK).name)
    return replace(content, ends=ends, mask=mask if has_mask else None)


def _clear(folder: Path) -> None:
    if old := sorted(folder.glob(PARTS)):
        log.warning("Removing the %d token file(s) that were in %s.", len(old), folder)
    for path in (*old, *(folder / FOLDER).rglob("*")):
        if not path.is_dir() and path.name != FILE:
            path.unlink()


def _write_record(folder: Path, record: Record, state: str) -> None:
    for draft in (folder / FOLDER).glob(f".{FILE}.*"):  # Left by a kill.
        draft.unlink()
    content = msgspec.to_builtins(record) | {"state": state}
    write_atomically(folder / FOLDER / FILE, json.dumps(content, indent=2) + "\n")
