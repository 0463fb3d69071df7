"""Which files are read, which are left out and why, and which task reads what."""

import fnmatch
import logging
import os
import re
import stat
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from olmo_resume.commands.prepare.documents import CSV_NAME, JSON_NAME, TABLE_NAME, TEXT_NAME
from olmo_resume.commands.prepare.shards import refuse_missing_shards
from olmo_resume.data.record import FOLDER, PARTS
from olmo_resume.errors import DataError, UserError

log = logging.getLogger(__name__)

_ADVICE = "Give text, JSON, CSV, Parquet or Arrow files, or their folders."
_ABOUT = re.compile(
    r"((README|LICEN[CS]E)[-_][\w-]+|"
    r"(?i:readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d*)sums))"
    r"(?i:\.(md|txt|rst|cff))?"
)
# What the `datasets` library and Spark keep beside the data.
_BOOKKEEPING = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|cache-\w{16,}\.arrow|_SUCCESS|_(common_)?metadata"
    r"|.+\.\w+\.(md5|sha\d+|lock)"
)
_SCRIPT_OR_IMAGE = re.compile(r"\.(py|sh|ipynb|ya?ml|png|jpe?g|gif|svg|pdf)$", re.IGNORECASE)
_TRAIN = re.compile(r"(^|[-_. /])train(ing)?[-_. /\d]", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[-_. /])(test(ing)?|val(id(ation)?)?|dev|eval)[-_. /\d]", re.IGNORECASE)


class LeftOut(NamedTuple):
    path: str
    reason: str


class Share(NamedTuple):
    """The part of a file that falls to one task, in proportion to its bytes."""

    path: Path
    start: int
    stop: int
    size: int
    modified: int | str
    is_pipe: bool

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.size

    def check_unchanged(self) -> None:
        now = _whole(self.path)
        if not self.is_pipe and (now.size, now.modified) != (self.size, self.modified):
            raise DataError(f"{self.path} changed while it was read. Run again once it is whole.")


def stages_of(output: Path) -> tuple[Path, Path]:
    """The hidden folders in which tasks may work: beside the output, and inside it."""
    whole = output.absolute()
    return whole.parent / f".{whole.name}.prepare", output / ".prepare"


def list_files(
    inputs: Sequence[Path], output: Path, exclude: Sequence[str], *, allow_missing_shards: bool
) -> tuple[list[Path], list[LeftOut]]:
    files: list[Path] = []
    left_out: list[LeftOut] = []
    passed_over: list[Path] = []  # Not read, and not missing either.
    unused = set(exclude)
    read = set(map(os.path.realpath, inputs))
    for given in inputs:
        if not given.exists():
            raise DataError(f"{given} does not exist. {_ADVICE}")
        is_folder = given.is_dir()
        found = _in_folder(given, output) if is_folder else {given: None}
        for path, reason in found.items():
            names = str(path), path.name, path.relative_to(given).as_posix()
            if matching := [pattern for pattern in exclude if fnmatch.filter(names, pattern)]:
                reason, unused = f"--exclude {matching[0]}", unused - set(matching)
                passed_over.append(path)
            elif is_folder and not reason:
                target = os.path.realpath(path)
                if target in read:
                    reason = "it is among the inputs already"
                    passed_over.append(path)
                read.add(target)
            if reason:
                left_out.append(LeftOut(str(path), reason))
            else:
                files.append(path)
    for pattern in sorted(unused):
        log.warning("--exclude %a matches no file.", pattern)
    if not files:
        example = f" {left_out[0].path} was left out: {left_out[0].reason}." if left_out else ""
        raise DataError(f"There is no file to read in {inputs[0]}.{example} {_ADVICE}")
    examples = {each.reason: each.path for each in reversed(left_out)}
    for reason, count in Counter(each.reason for each in left_out).items():  # Before hours of work.
        more = f" and {count - 1:,} more" if count > 1 else ""
        log.info("Leaving out %a%s: %s.", examples[reason], more, reason)
    if repeated := [path for path, count in Counter(map(Path.resolve, files)).items() if count > 1]:
        log.warning(
            "%d file(s), such as %a, are named more than once, and read as often.",
            len(repeated),
            str(repeated[0]),
        )
    if not allow_missing_shards and files != list(inputs[:1]):  # One file is plainly a choice.
        refuse_missing_shards(files, passed_over)
    return files, left_out


def _is_from_the_hub(folder: Path) -> bool:
    """A dataset's card begins with its metadata, and a download leaves its cache."""
    if any((folder / name).exists() for name in (".cache/huggingface", "dataset_infos.json")):
        return True
    card = folder / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def _in_folder(folder: Path, output: Path) -> dict[Path, str | None]:
    """Each file, in sorted order, and the reason to leave it out."""
    found = dict(_walk(folder, output.resolve()))
    names = {path: path.relative_to(folder).as_posix() for path in found if found[path] is None}
    has_records = any(map(JSON_NAME.search, names.values()))
    has_card = "README.md" in names.values()
    is_dataset = any(map(TABLE_NAME.search, names.values())) or (
        _is_from_the_hub(folder) and (has_records or any(map(CSV_NAME.search, names.values())))
    )
    has_splits = (is_dataset or has_card) and any(map(_TRAIN.search, names.values()))
    for path, name in names.items():
        is_data = any(kind.search(name) for kind in (JSON_NAME, TABLE_NAME, CSV_NAME, TEXT_NAME))
        is_extra = _SCRIPT_OR_IMAGE.search(name)
        if _BOOKKEEPING.fullmatch(path.name):
            found[path] = "a dataset's bookkeeping"
        elif _ABOUT.fullmatch(path.name) and (path.parent == folder or is_dataset or has_records):
            found[path] = "it describes the data"
        elif path.suffix in (".incomplete", ".crdownload", ".aria2"):
            raise DataError(f"{path} is an unfinished download. Finish it, or remove it.")
        elif (is_dataset and not is_data) or (has_records and has_card and is_extra):
            found[path] = "not one of the dataset's data files"
        elif has_splits and is_data and _HELD_OUT.search(name) and not _TRAIN.search(name):
            found[path] = "a test or validation split"
    return found


def _walk(folder: Path, output: Path) -> Iterator[tuple[Path, str | None]]:
    here = folder.resolve()
    is_output, stages = here in (output, output / "validation"), stages_of(output)
    for path in sorted(folder.iterdir()):
        if here / path.name in stages or (is_output and (path.match(PARTS) or path.name == FOLDER)):
            continue  # This command's own files.
        if path.name.startswith("."):
            yield path, "hidden"
        elif not path.is_dir():
            yield path, None
        elif path.is_symlink():
            yield path, "a link to a folder"
        elif path.name in ("blobs", "refs") and (folder / "snapshots").is_dir():
            yield path, "the hub cache's store, to which snapshots/ links"
        else:
            yield from _walk(path, output)


def share_out(files: Sequence[Path], tasks: int) -> list[list[Share]]:
    """Give each task an equal stretch of the inputs' bytes, in order."""
    wholes = [_whole(path) for path in files]
    if tasks > 1 and (pipes := [share.path for share in wholes if share.is_pipe]):
        raise UserError(f"{pipes[0]} is a pipe, which tasks cannot share. Save it as a file.")
    per_task = -(-sum(share.size for share in wholes) // tasks)
    shares: list[list[Share]] = [[] for _ in range(tasks)]
    position = 0
    for whole in wholes:
        start = 0
        while start < whole.size:
            task, used = divmod(position + start, per_task)
            stop = min(whole.size, start + per_task - used)
            shares[task].append(whole._replace(start=start, stop=stop))
            start = stop
        position += whole.size
    return shares


def _whole(path: Path) -> Share:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise DataError(f"{path} is a link to nothing. Download it again, or remove it.") from None
    size = max(status.st_size, 1)
    is_pipe = not stat.S_ISREG(status.st_mode)
    return Share(path, 0, size, size, uuid.uuid4().hex if is_pipe else status.st_mtime_ns, is_pipe)
