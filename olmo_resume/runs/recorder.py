"""Sends rows and events to the sinks, and the status to the run folder and the launcher."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.config import TrainConfig
from olmo_resume.config.dump import secrets_of
from olmo_resume.config.imports import instantiate
from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError, require
from olmo_resume.runs.runlog import RunLog
from olmo_resume.runs.sinks.base import Row, Sink
from olmo_resume.runs.sinks.console import Console
from olmo_resume.runs.sinks.wandb_sink import WandbSink
from olmo_resume.runs.text import scrub, withhold

log = logging.getLogger(__name__)


class OpenRow(NamedTuple):
    """A step's row, but for the values that the device is still computing."""

    row: dict[str, Any]
    indices: Sequence[int]
    digests: Callable[[], dict[str, str]]  # Waits for them.
    details: Callable[[], dict[str, float]]  # For W&B alone.
    logged: dict[str, Any]  # What callbacks add.


class Recorder:
    """Every rank calls it alike. It writes nothing until `open`, once the folder is this run's."""

    def __init__(
        self, config: TrainConfig, world: World, on_status: Callable[..., None] | None = None
    ) -> None:
        self._config = config
        self._rank = world.rank
        self._on_status = on_status
        withhold(secrets_of(config).texts())
        # On private disks every node keeps the logs, since any of them may lead the next job.
        self.keeps_folder = world.leads_node if config.checkpoint.node_local else world.rank == 0
        self.log: RunLog | None = None
        self.console: Sink = Console(config.console_log_interval)
        self.error: OlmoResumeError | None = None  # A failed write, for all ranks to learn of.
        self.open_row: OpenRow | None = None
        self._wandb: WandbSink | None = None
        self._sinks: list[Sink] = [self.console] if self._rank == 0 else []
        self._custom: list[Sink] = []
        self.status_fields: dict[str, Any] = {}  # Fields that every status repeats.
        self.is_open = False
        self._held: list[Callable[[Sink], None]] = []  # What only the console has had so far.

    def build_sinks(self) -> None:
        """Make the optional sinks early, so that a mistake in them costs no time."""
        if self._config.tensorboard and self._rank == 0:
            require("tensorboard: true", "tensorboard", "tensorboard")
            from olmo_resume.runs.sinks.tensorboard import TensorBoardSink

            self._custom.append(TensorBoardSink(Path(self._config.save_folder)))
        for number, entry in enumerate(self._config.sinks if self._rank == 0 else []):
            self._custom.append(instantiate(entry, Sink, f"sinks.{number}"))

    def open(self, run_id: str, **status_fields: str) -> None:
        folder, self.status_fields = Path(self._config.save_folder), status_fields
        self.log = RunLog(folder) if self.keeps_folder else None
        self._wandb = WandbSink(self._config, run_id, folder, self._rank)
        self._sinks += [sink for sink in (self.log, self._wandb, *self._custom) if sink is not None]
        self.is_open = True

    def release(self) -> None:
        """Send what came before `open`, now that the job's `start` event is there."""
        while self._held:
            self._send(self._held.pop(0), but=self.console)

    def start(self, step: int, last_step: int) -> None:
        """Rows will follow from `step`: at a job's start, and after a rollback."""
        self._send(lambda sink: sink.start(step, last_step))

    @property
    def cancel_requested(self) -> bool:
        return self._wandb is not None and self._wandb.cancel_requested

    def write_row(self) -> dict[str, Any] | None:
        """Complete and write the open row. After the next step's one wait, that costs no other."""
        if self.open_row is None:
            return None
        opened, self.open_row = self.open_row, None
        row, digests = Row(opened.row), opened.digests()
        row["state/digest"] = as_hex(digests)
        row |= {f"state/{name}_digest": digest for name, digest in digests.items()}
        row |= opened.logged
        row.indices = opened.indices if self._config.save_data_indices else None
        row.details = opened.details()
        self._send(lambda sink: sink.row(row))
        return row

    def amend_row(self, step: int, scores: Mapping[str, float]) -> None:
        """Put an evaluation into the row that an earlier job left without it."""
        if not scores:
            return
        self._send(lambda sink: sink.amend(step, scores) if isinstance(sink, RunLog) else None)
        self.show_scores(step, scores)

    def show_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Report an evaluation that was made at a start."""
        if scores:
            self.event("evaluation", step, **scores)

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        self._send(lambda sink: sink.event(name, step, **scrub(fields)))

    def warn(self, message: str, *arguments: object) -> None:
        """For what every rank knows, and one should say."""
        if self._rank == 0:
            log.warning(message, *arguments)

    def status(self, state: str, step: int, reason: str | None, **fields: Any) -> None:
        fields |= self.status_fields
        if self._on_status:
            self._on_status(state, step, reason, **fields)
        with self._writing():
            if self.log:
                self.log.status(state, step, reason, **fields)

    def sync(self) -> None:
        with self._writing():
            if self.log:
                self.log.sync()

    def close(self) -> None:
        self._sinks += [] if self.is_open else self._custom
        self._send(lambda sink: sink.close())

    def _send(self, call: Callable[[Sink], None], but: Sink | None = None) -> None:
        """The run's own log must be written. No other sink's failure is worth ending the run."""
        if not self.is_open:
            self._held.append(call)
        for sink in (sink for sink in self._sinks if sink is not but):
            if sink is self.log:
                with self._writing():
                    call(sink)
                continue
            try:
                call(sink)
            except Exception:
                self._sinks = [other for other in self._sinks if other is not sink]
                log.exception("Training goes on without the sink %s.", type(sink).__name__)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OlmoResumeError as error:
            self.error = self.error or error
