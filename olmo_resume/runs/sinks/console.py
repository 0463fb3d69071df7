"""What the user sees: a progress bar on a terminal, and plain lines in a batch log."""

import logging
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from olmo_resume.runs.sinks.base import Sink
from olmo_resume.runs.text import printable, scrub

log = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.1
_PACE_STEPS = 100  # The time left is estimated from this many steps.
_LINE_FIELDS = (
    ("loss", "train/CrossEntropyLoss", ".4f"),
    ("z-loss", "train/ZLoss", ".3g"),
    ("grad norm", "optim/total_grad_norm", ".3g"),
    ("lr", "optim/learning_rate_group0", ".3g"),
    ("tokens/s", "throughput/tokens_per_second", ",.0f"),
    ("mfu", "throughput/mfu", ".1%"),
)


class _Handler(logging.Handler):
    """Writes progress to stdout and trouble to stderr, above the bar if there is one."""

    bar: Progress | None = None

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.origin = f"[rank {rank}] " if rank else ""

    def emit(self, record: logging.LogRecord) -> None:
        trouble = record.levelno >= logging.WARNING
        stream = sys.stderr if trouble else sys.stdout
        try:
            # Later lines are indented, so that no text can pass for a record of its own.
            text = printable(scrub(self.format(record))).replace("\n", "\n    ")
            text = f"{self.origin}{record.levelname + ': ' if trouble else ''}{text}"
            on_terminal = stream.isatty()
            stamp = "%H:%M:%S" if on_terminal else "%Y-%m-%d %H:%M:%S"
            line = f"{time.strftime(stamp, time.localtime(record.created))} {text}"
            if on_terminal and (bar := _Handler.bar):
                bar.console.out(line, style="yellow" if trouble else None, highlight=False)
            else:
                encoding = stream.encoding or "utf-8"
                stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
                stream.flush()
        except OSError:
            pass  # A closed terminal or pipe is no reason to stop training.
        except Exception:
            self.handleError(record)


def setup_logging(rank: int) -> None:
    """Show progress on rank 0, and warnings on every rank. Calling it again replaces the last."""
    root = logging.getLogger()
    for handler in root.handlers[:]:
        if isinstance(handler, _Handler):
            root.removeHandler(handler)
    root.addHandler(_Handler(rank))
    logging.getLogger("olmo_resume").setLevel(logging.WARNING if rank else logging.INFO)
    logging.captureWarnings(True)


class Console(Sink):
    """Shows each step. For rank 0."""

    def __init__(self, log_interval: int) -> None:
        self._log_interval = log_interval
        self._last_step = 0
        self._first_step = 0
        self._pace: deque[tuple[int, float]] = deque(maxlen=_PACE_STEPS)
        self._bar: Progress | None = None
        self._drawn_at = 0.0

    def start(self, step: int, last_step: int) -> None:
        """Begin after `step`. Call it again after a rollback."""
        self.close()
        self._first_step, self._last_step = step + 1, last_step
        self._pace.clear()
        if not sys.stdout.isatty() or (terminal := rich.console.Console()).is_dumb_terminal:
            return
        self._bar = _Handler.bar = Progress(
            TextColumn("step {task.completed:,}/{task.total:,}"),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=terminal,
            expand=True,
            auto_refresh=False,  # No thread to compete with training.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("starting", completed=step, total=last_step)
        self._bar.start()
        terminal.show_cursor()  # A killed process could not bring it back.

    def row(self, row: dict[str, Any]) -> None:
        self._show_step(row)
        self._show_scores(row["step"], row)

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        if name == "evaluation":  # One made at a start, which comes with no step.
            self._show_scores(step, fields)

    def _show_scores(self, step: int, row: dict[str, Any]) -> None:
        if scores := [f"{key} {value:.4f}" for key, value in row.items() if key[:5] == "eval/"]:
            log.info("Evaluation at step %d:\n%s", step, "\n".join(scores))

    def _show_step(self, row: dict[str, Any]) -> None:
        step, now = row["step"], time.monotonic()
        if self._pace and step <= self._pace[-1][0]:
            self._pace.clear()
        self._pace.append((step, now))
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=self._summary(row))
            if now - self._drawn_at >= _REDRAW_SECONDS:
                self._drawn_at = now
                with suppress(OSError):
                    self._bar.refresh()
        elif step % self._log_interval == 0 or step in (self._first_step, self._last_step):
            fields = [
                f"{label} {row[key]:{form}}"
                for label, key, form in _LINE_FIELDS
                if row.get(key) is not None
            ]
            log.info("  ".join([f"step {step}/{self._last_step}", *fields, *self._time_left()]))

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.stop()
            self._bar = _Handler.bar = None

    def _summary(self, row: dict[str, Any]) -> str:
        parts = [f"loss {row['train/CrossEntropyLoss']:.4f}"]
        if (speed := row.get("throughput/tokens_per_second")) is not None:
            parts.append(f"{speed:,.0f} tokens/s")
        return "  ".join(parts + self._time_left())

    def _time_left(self) -> list[str]:
        (first, began), (last, now) = self._pace[0], self._pace[-1]
        if first == last:
            return []
        seconds = max(self._last_step - last, 0) * (now - began) / (last - first)
        if seconds >= timedelta.max.days * 86400:  # A max_duration that stands for no end.
            return []
        return [f"{timedelta(seconds=round(seconds))} left"]
