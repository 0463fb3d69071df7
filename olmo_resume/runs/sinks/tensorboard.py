"""Writes TensorBoard's files, and keeps them equal to the run's log through any stop."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from olmo_resume.runs import history
from olmo_resume.runs.sinks.base import Row, Sink
from olmo_resume.storage.files import write_atomically
from olmo_resume.storage.links import unshare

_PREFIX = "events.out.tfevents."
_MOST_ROWS_REFILLED = 10_000  # TensorBoard itself keeps 1,000 points of a curve.
_ROWS_BETWEEN_MARKS = 100


class TensorBoardSink(Sink):
    """Each start opens a file that voids the later steps of those before it, and fills any gap.

    `marks.txt` lists steps up to which the files are whole, each with its state's digest. The
    last that the log agrees with is where they still show this history.
    """

    def __init__(self, run_folder: Path) -> None:
        self._run, self._folder = run_folder, run_folder / "tensorboard"
        self._marks = self._folder / "marks.txt"
        self._file: IO[bytes] | None = None
        self._last: Mapping[str, Any] = {}  # The newest row in the files.

    def start(self, step: int, last_step: int) -> None:
        self.close()
        self._folder.mkdir(exist_ok=True)
        marks = self._marks.read_text(errors="replace").splitlines() if self._marks.exists() else []
        while marks and not self._holds(marks[-1], step):
            marks.pop()
        write_atomically(self._marks, "".join(f"{mark}\n" for mark in marks), durable=False)
        # Less one, as an evaluation may have been added to that step's row since.
        whole = int(marks[-1].split()[0]) - 1 if marks else 0

        # TensorBoard reads files in the order of their names, so no node's clock decides it.
        names = (path.name.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*"))
        number = 1 + max((int(name) for name in names if name.isdecimal()), default=0)
        self._file = (self._folder / f"{_PREFIX}{number:010d}").open("xb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._write(Event(wall_time=time.time(), step=whole + 1, session_log=restart))
        self._last, stride = {}, 1 + (step - whole) // _MOST_ROWS_REFILLED
        for row in history.read_rows(self._run, whole + 1, step):
            if (step - row["step"]) % stride == 0 or any(key.startswith("eval/") for key in row):
                self._scalars(row["step"], row)
                self._last = row

    def row(self, row: Row) -> None:
        self._scalars(row["step"], {**row, **row.details})
        self._last = row
        if row["step"] % _ROWS_BETWEEN_MARKS == 0:
            self._mark()

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        if name == "evaluation":  # Made at a start, so no row brings it.
            self._scalars(step, {k: v for k, v in fields.items() if k not in self._last})

    def close(self) -> None:
        if self._file is not None:
            self._mark()
            self._file.close()
            self._file = None

    def _holds(self, mark: str, at_most: int) -> bool:
        step, _, digest = mark.partition(" ")
        if not step.isdecimal() or int(step) > at_most:
            return False
        row = next(history.read_rows(self._run, int(step), int(step)), {})
        return row.get("state/digest") == digest

    def _mark(self) -> None:
        if self._last:
            unshare(self._marks)
            with self._marks.open("a") as file:
                file.write(f"{self._last['step']} {self._last.get('state/digest')}\n")

    def _scalars(self, step: int, values: Mapping[str, Any]) -> None:
        event = Event(wall_time=values.get("throughput/time") or time.time(), step=step)
        for name, value in values.items():
            if isinstance(value, int | float) and name not in ("step", "throughput/time"):
                event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        if self._file is not None:
            RecordWriter(self._file).write(event.SerializeToString())
            self._file.flush()
