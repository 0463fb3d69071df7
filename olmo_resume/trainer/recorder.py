"""Sends rows, events and status to the run folder, the console and W&B."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.config import TrainConfig
from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.world import World
from olmo_resume.engine.transformer import Digests
from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch.launcher import tell_launcher
from olmo_resume.tracking.console import Console
from olmo_resume.tracking.runlog import RunLog
from olmo_resume.tracking.wandb_sink import WandbSink

log = logging.getLogger(__name__)


class OpenRow(NamedTuple):
    """A step's row, but for the values that the device is still computing."""

    row: dict[str, Any]
    indices: Sequence[int]
    digests: Digests
    details: Callable[[], dict[str, float]]  # For W&B alone.
    logged: dict[str, Any]  # What callbacks add.


class Recorder:
    """Every rank calls it alike. It writes nothing until `open`, once the folder is this run's."""

    def __init__(self, config: TrainConfig, world: World) -> None:
        self._config, self._rank = config, world.rank
        # On private disks every node keeps the logs, since any of them may lead the next job.
        self.keeps_folder = world.leads_node if config.checkpoint.node_local else world.rank == 0
        self.log: RunLog | None = None
        self.console = Console(config.console_log_interval) if world.rank == 0 else None
        self.error: OlmoResumeError | None = None  # A failed write, for all ranks to learn of.
        self.open_row: OpenRow | None = None
        self._wandb: WandbSink | None = None
        self.status_fields: dict[str, Any] = {}  # Fields that every status repeats.

    def open(self, run_id: str, **status_fields: str) -> None:
        folder, self.status_fields = Path(self._config.save_folder), status_fields
        self.log = RunLog(folder) if self.keeps_folder else None
        self._wandb = WandbSink(self._config, run_id, folder, self._rank)

    def start(self, step: int, last_step: int) -> None:
        """Rows will follow from `step`: at a job's start, and after a rollback."""
        if self.console:
            self.console.start(step, last_step)

    @property
    def cancel_requested(self) -> bool:
        return self._wandb is not None and self._wandb.cancel_requested

    def write_row(self) -> dict[str, Any] | None:
        """Complete and write the open row. After the next step's one wait, that costs no other."""
        if self.open_row is None:
            return None
        (row, indices, pending, details, logged), self.open_row = self.open_row, None
        digests = pending.get()
        row["state/digest"] = as_hex(digests)
        row |= {f"state/{name}_digest": digest for name, digest in digests.items()}
        row |= logged
        with self._writing():
            if self.log:
                self.log.append(row, indices if self._config.save_data_indices else None)
        self._show(row, details())
        return row

    def amend_row(self, step: int, scores: Mapping[str, float]) -> None:
        """Put an evaluation into the row that an earlier job left without it."""
        if not scores:
            return
        with self._writing():
            if self.log:
                self.log.amend(step, scores)
        self.show_scores(step, scores)

    def show_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Report an evaluation that was made at a start."""
        if scores:
            self.event("evaluation", step, **scores)
            self._show({"step": step, **scores}, {})

    def _show(self, row: dict[str, Any], details: dict[str, float]) -> None:
        if self.console:
            self.console.row(row)
        if self._wandb:
            self._wandb.row(row | details)

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        with self._writing():
            if self.log:
                self.log.event(name, step, **fields)
        if self._wandb:
            self._wandb.event(name, step, **fields)

    def warn(self, message: str, *arguments: object) -> None:
        """For what every rank knows, and one should say."""
        if self._rank == 0:
            log.warning(message, *arguments)

    def status(self, state: str, step: int, reason: str | None, **fields: Any) -> None:
        fields |= self.status_fields
        tell_launcher(state, step, reason, **fields)
        with self._writing():
            if self.log:
                self.log.status(state, step, reason, **fields)

    def sync(self) -> None:
        with self._writing():
            if self.log:
                self.log.sync()

    def close(self) -> None:
        for sink in (self.console, self.log, self._wandb):
            with self._writing():
                if sink:
                    sink.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OlmoResumeError as error:
            self.error = self.error or error
