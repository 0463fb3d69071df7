"""One task's unfinished token files, and the marks from which it can go on after a kill."""

import copy
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.commands.prepare.encoded import Counts, Stretch
from olmo_resume.commands.prepare.inputs import Share
from olmo_resume.commands.prepare.parts import Written, append_to, file_sizes, seal
from olmo_resume.data.record import Content
from olmo_resume.storage.files import sync_folder, write_atomically
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")


class Totals(msgspec.Struct):
    """What a task has written and left out so far."""

    tokens: list[int] = msgspec.field(default_factory=lambda: [0, 0])  # By split, as are the next.
    documents: list[int] = msgspec.field(default_factory=lambda: [0, 0])
    targets: list[int] = msgspec.field(default_factory=lambda: [0, 0])
    unknown: int = 0
    omitted: Counts = {}
    notes: Counts = {}


class Mark(msgspec.Struct):
    """All is on the disk up to this piece of this share."""

    key: str = ""
    share: int = 0
    pieces: int = 0
    totals: Totals = msgspec.field(default_factory=Totals)
    parts: dict[str, Written] = {}  # Those that have grown since the mark before.
    read: list[FileRead] = []  # The files that were finished since then.
    contents: dict[str, Content] = {}  # Of each part, in the mark that ends the task.


class Journal:
    """A mark holds while the options and the files up to it are unchanged. So a task that failed
    on a bad file, and is run again once that is mended, keeps its work on the files before."""

    def __init__(
        self, folder: Path, shares: Sequence[Share], options: str, dtype: str, part_tokens: int
    ) -> None:
        self.folder = folder
        self.shares = shares
        self._path = folder / "journal.jsonl"
        self._dtype, self._part_tokens = dtype, part_tokens
        hasher, self.keys = xxhash.xxh3_128(options.encode()), []
        for share in (*((os.path.abspath(share.path), *share[1:]) for share in shares), "end"):
            hasher.update(json.dumps(share).encode())
            self.keys.append(hasher.hexdigest())
        self.marks: list[Mark] = []
        self.totals = Totals()
        self._written: tuple[list[Written], list[Written]] = [], []  # By split, marked or not.
        self._grown: dict[Path, Written] = {}
        self._contents: dict[str, Content] = {}

    @property
    def last(self) -> Mark:
        return self.marks[-1] if self.marks else Mark()

    @property
    def is_finished(self) -> bool:
        return self.last.key == self.keys[-1]

    def load(self) -> bool:
        """Read the marks that still hold, and say whether there were others."""
        lines, self.marks = self._path.read_bytes().splitlines() if self._path.exists() else [], []
        with suppress(ValueError):  # A kill may have torn the last line.
            for line in lines:
                mark = msgspec.convert(json.loads(line), Mark)
                if self.keys[mark.share : mark.share + 1] != [mark.key]:
                    return True
                self.marks.append(mark)
        return False

    def parts(self, split: int) -> dict[Path, Written]:
        """The split's files as of the last mark."""
        latest = {name: written for mark in self.marks for name, written in mark.parts.items()}
        return {self.folder / n: each for n, each in latest.items() if n.startswith(SPLITS[split])}

    def seal_parts(self, eos_id: int) -> None:
        """Read back all that was written, for the last mark to hold its hashes."""
        if self.is_finished:
            return
        parts = {
            self._path_of(split, number): written
            for split, listed in enumerate(self._written)
            for number, written in enumerate(listed)
        }
        contents = in_threads(lambda path: seal(path, parts[path], self._dtype, eos_id), parts, 4)
        self._contents = {path.name: each for path, each in zip(parts, contents, strict=True)}

    def _path_of(self, split: int, number: int) -> Path:
        return self.folder / f"{SPLITS[split]}-{number:05d}.unfinished"

    def rewind(self) -> None:
        """Drop whatever was written after the last mark that holds."""
        sizes: dict[Path, int] = {}
        for path, written in (self.parts(0) | self.parts(1)).items():
            sizes |= file_sizes(path, written, self._dtype)
        if not all(path.exists() and path.stat().st_size >= n for path, n in sizes.items()):
            log.warning("Files of the earlier attempt are missing. Starting over.")
            self.marks, sizes = [], {}
        write_atomically(self._path, "".join(map(_as_line, self.marks)))
        for path in (path for split in SPLITS for path in self.folder.glob(f"{split}-*")):
            if path in sizes:
                os.truncate(path, sizes[path])
            else:
                path.unlink()
        self.totals = copy.deepcopy(self.last.totals)
        self._written = list(self.parts(0).values()), list(self.parts(1).values())

    def append(self, split: int, stretch: Stretch) -> None:
        parts, totals = self._written[split], self.totals
        totals.tokens[split] += len(stretch.ids)
        totals.documents[split] += len(stretch.ends)
        is_target = np.ones(len(stretch.ids), bool) if stretch.mask is None else stretch.mask
        totals.targets[split] += int(np.count_nonzero(is_target))
        while len(stretch.ids):
            if not parts or not (count := self._room_in(parts[-1], stretch)):
                parts.append(Written())
                # A document that is longer than a part gets one to itself.
                count = self._room_in(parts[-1], stretch) or int(stretch.ends[0])
            head, stretch = stretch.split_at(count)
            path = self._path_of(split, len(parts) - 1)
            parts[-1] = self._grown[path] = append_to(path, parts[-1], head)

    def _room_in(self, part: Written, stretch: Stretch) -> int:
        """How many of the stretch's tokens it can take."""
        room = max(self._part_tokens - part.tokens, 0)
        if stretch.keep_whole:
            return int(stretch.ends[stretch.ends <= room].max(initial=0))
        return min(room, len(stretch.ids))

    def mark(self, share: int, pieces: int, read: list[FileRead]) -> None:
        for part, written in self._grown.items():
            for path in file_sizes(part, written, self._dtype):
                with path.open("rb") as grown:
                    os.fsync(grown.fileno())
        sync_folder(self.folder)
        mark = Mark(
            key=self.keys[share],
            share=share,
            pieces=pieces,
            totals=copy.deepcopy(self.totals),
            parts={path.name: written for path, written in self._grown.items()},
            read=read,
            contents=self._contents,
        )
        with self._path.open("a") as file:
            file.write(_as_line(mark))
            file.flush()
            os.fsync(file.fileno())
        self.marks.append(mark)
        self._grown = {}


def _as_line(mark: Mark) -> str:
    return json.dumps(msgspec.to_builtins(mark)) + "\n"  # A file's name need not be Unicode.
