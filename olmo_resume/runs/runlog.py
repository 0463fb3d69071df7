"""Write a run's logs: metrics, data indices, events and status."""

import filecmp
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from olmo_resume.errors import StorageError
from olmo_resume.runs import jsonl
from olmo_resume.runs.history import ABANDONED, EVENTS, INDICES, METRICS, STATUS
from olmo_resume.runs.sinks.base import Row, Sink
from olmo_resume.runs.text import scrub
from olmo_resume.storage.files import sync_folder, write_atomically
from olmo_resume.storage.links import is_shared, unshare


class RunLog(Sink):
    """The logs of one run folder, for one rank to write. Creating it writes nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self.check_folder: Callable[[], None] = lambda: None  # Raises if it is no longer ours.
        self._files: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()  # The watchdog's thread logs failures.

    def row(self, row: Row) -> None:
        self.append(row, row.indices)

    def append(self, row: dict[str, Any], indices: Sequence[int] | None = None) -> None:
        """Record one step. Its indices go first, so that no row is without them."""
        if indices is not None:
            self._write(INDICES, jsonl.encode({"step": row["step"], "indices": indices}))
        line = jsonl.encode(row)
        self._write(METRICS, jsonl.encode(scrub(row)) if b"://" in line else line)

    def amend(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to the last row, if it is that step's. No kill or full disk loses the row."""
        with self._lock, self._writing(METRICS) as path:
            start = jsonl.offset_after(self._open(METRICS), step - 1)
            with path.open("r+b") as file:  # The one that is kept open can only append.
                file.seek(start)
                if (row := jsonl.decode(file.read(jsonl.MAX_LINE_BYTES))) and row["step"] == step:
                    line = jsonl.encode(row | scrub(dict(values))).rstrip()
                    file.write(b" " * (len(line) + 1 - (file.tell() - start)))  # Room comes first.
                    file.flush()
                    line = line.ljust(file.tell() - start - 1) + b"\n"
                    os.pwrite(file.fileno(), line, start)
                    os.fsync(file.fileno())

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        record = {"step": step, "event": name, "time": time.time(), **fields}
        self._write(EVENTS, jsonl.encode(scrub(record)))

    def status(self, state: str, step: int, reason: str | None, **fields: Any) -> None:
        record = {"state": state, "step": step, "reason": reason, "time": time.time(), **fields}
        with self._writing(STATUS) as path:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = jsonl.encode(scrub(record))
            try:
                write_atomically(path, content)
            except OSError:  # On a full disk the old file's block is all the room there is.
                if not is_shared(path):
                    with suppress(OSError), path.open("r+b") as file:
                        file.write(content)
                        file.truncate()
                raise

    def sync(self) -> None:
        """Make the logs durable, so that no checkpoint outlives the rows that led to it."""
        for name, file in list(self._files.items()):
            with self._writing(name):
                os.fsync(file.fileno())

    def rewind(self, step: int, name: str) -> None:
        """Move the rows and indices after the step to `abandoned/NAME/`.

        The copy is durable before the log is cut, so a kill loses nothing, and doing it again
        finishes the job.
        """
        for log in (METRICS, INDICES):
            with self._lock, self._writing(log) as path:
                if not path.exists():
                    continue
                file = self._open(log)
                offset = jsonl.offset_after(file, step)
                if offset < file.seek(0, os.SEEK_END):
                    file.seek(offset)
                    self._set_aside(file, self.folder / ABANDONED / name / log)
                    file.truncate(offset)
                    os.fsync(file.fileno())

    def close(self) -> None:
        with self._lock, self._writing(""), ExitStack() as closing:
            closing.callback(self._files.clear)
            for file in self._files.values():
                closing.enter_context(file)
            self.sync()

    def _set_aside(self, rest: BinaryIO, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.tmp")
        draft.unlink(missing_ok=True)
        with draft.open("wb") as copy:
            shutil.copyfileobj(rest, copy)
            copy.flush()
            os.fsync(copy.fileno())
        if target.exists() and not filecmp.cmp(draft, target, shallow=False):
            names = (target.with_suffix(f".{number}.jsonl") for number in count(1))
            target.rename(next(name for name in names if not name.exists()))
        draft.replace(target)
        self._sync_parents(target)

    def _sync_parents(self, path: Path) -> None:
        for parent in path.relative_to(self.folder).parents:
            sync_folder(self.folder / parent)

    def _open(self, name: str) -> BinaryIO:
        if name in self._files and os.fstat(self._files[name].fileno()).st_nlink > 1:
            self._files.pop(name).close()  # The folder was copied by links, while this job ran.
        if name not in self._files:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            unshare(path)
            with path.open("a+b") as file:
                jsonl.repair_last_line(file)
            self._files[name] = path.open("a+b")
            self._sync_parents(path)
        return self._files[name]

    def _write(self, name: str, line: bytes) -> None:
        with self._lock, self._writing(name):
            file = self._open(name)
            file.write(line)
            file.flush()

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            if name:
                self.check_folder()
            yield self.folder / name
        except OSError as error:
            raise StorageError(
                f"Cannot write {self.folder / name}: {error.strerror or error}. "
                "Free some space or mend the permissions, then resume the run."
            ) from error
