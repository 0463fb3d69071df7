"""One task's unfinished token files, and the marks from which it can go on after a kill."""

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
from olmo_resume.commands.prepare.inputs import Share
from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.record import Content
from olmo_resume.storage.files import sync_folder, write_atomically
from olmo_resume.storage.threads import in_threads

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")


class Mark(msgspec.Struct):
    """All is on the disk up to this piece of this share."""

    key: str = ""
    share: int = 0
    pieces: int = 0
    tokens: tuple[int, int] = (0, 0)  # By split.
    unknown: int = 0
    read: list[FileRead] = []  # The files that were finished since the mark before.
    contents: dict[str, Content] = {}  # Of each part, in the mark that ends the task.


class Journal:
    """A mark holds while the options and the files up to it are unchanged. So a task that failed
    on a bad file, and is run again once that is mended, keeps its work on the files before."""

    def __init__(
        self, folder: Path, shares: Sequence[Share], options: str, dtype: str, part_tokens: int
    ) -> None:
        self.folder, self.shares, self._path = folder, shares, folder / "journal.jsonl"
        self._itemsize, self._part_tokens = np.dtype(dtype).itemsize, part_tokens
        hasher, self.keys = xxhash.xxh3_128(options.encode()), []
        for share in (*((os.path.abspath(share.path), *share[1:]) for share in shares), "end"):
            hasher.update(json.dumps(share).encode())
            self.keys.append(hasher.hexdigest())
        self.marks: list[Mark] = []
        self.tokens, self.unknown = [0, 0], 0
        self._dtype, self._contents = dtype, dict[str, Content]()
        self._unsynced: set[Path] = set()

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

    def parts(self, split: int) -> dict[Path, int]:
        """The split's files as of the last mark, and their tokens."""
        return self._parts_of(split, self.last.tokens[split])

    def hash_parts(self) -> None:
        """Read back all that was written, for the last mark to hold its hashes."""
        if self.is_finished:
            return
        parts = self._parts_of(0, self.tokens[0]) | self._parts_of(1, self.tokens[1])
        arrays = [ArrayFile(str(path), self._dtype, count) for path, count in parts.items()]
        contents = in_threads(_content_of, arrays, 4)
        self._contents = {path.name: each for path, each in zip(parts, contents, strict=True)}

    def _parts_of(self, split: int, tokens: int) -> dict[Path, int]:
        size = self._part_tokens
        return {self._part(split, at): min(size, tokens - at) for at in range(0, tokens, size)}

    def _part(self, split: int, position: int) -> Path:
        return self.folder / f"{SPLITS[split]}-{position // self._part_tokens:05d}.unfinished"

    def rewind(self) -> None:
        """Drop whatever was written after the last mark that holds."""
        sizes = {path: n * self._itemsize for s in (0, 1) for path, n in self.parts(s).items()}
        if not all(path.exists() and path.stat().st_size >= n for path, n in sizes.items()):
            log.warning("Files of the earlier attempt are missing. Starting over.")
            self.marks, sizes = [], {}
        write_atomically(self._path, "".join(map(_as_line, self.marks)))
        for path in self.folder.glob("*.unfinished"):
            if path in sizes:
                os.truncate(path, sizes[path])
            else:
                path.unlink()
        self.tokens, self.unknown = list(self.last.tokens), self.last.unknown

    def append(self, split: int, ids: np.ndarray) -> None:
        while len(ids):
            room = self._part_tokens - self.tokens[split] % self._part_tokens
            head, ids, path = ids[:room], ids[room:], self._part(split, self.tokens[split])
            with path.open("ab") as file:
                file.write(head.data)
            self._unsynced.add(path)
            self.tokens[split] += len(head)

    def mark(self, share: int, pieces: int, read: list[FileRead]) -> None:
        while self._unsynced:
            with self._unsynced.pop().open("rb") as part:
                os.fsync(part.fileno())
        sync_folder(self.folder)
        tokens = self.tokens[0], self.tokens[1]
        mark = Mark(self.keys[share], share, pieces, tokens, self.unknown, read, self._contents)
        with self._path.open("a") as file:
            file.write(_as_line(mark))
            file.flush()
            os.fsync(file.fileno())
        self.marks.append(mark)


def _content_of(array: ArrayFile) -> Content:
    largest: list[int] = []
    whole = array.hash_whole(lambda ids: largest.append(int(ids.max())))
    return Content(hash=whole, largest_id=max(largest))


def _as_line(mark: Mark) -> str:
    return json.dumps(msgspec.to_builtins(mark)) + "\n"  # A file's name need not be Unicode.
