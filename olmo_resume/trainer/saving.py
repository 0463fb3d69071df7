"""When the run saves, and what goes into a checkpoint."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from olmo_resume.checkpoint.layout import SIDECAR, UNSHARDED
from olmo_resume.checkpoint.source import Description
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.duration import parse_seconds
from olmo_resume.data.order import EpochOrder
from olmo_resume.engine.stateful import save_parts
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.engine.unsharded import LiveState
from olmo_resume.progress import Progress
from olmo_resume.resume.stages import Stages
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.custom import UserCallbacks
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.state import Timetable, TrainState


@dataclass
class Checkpointer:
    """Its methods are collective. The step's row must be written before a save."""

    config: TrainConfig
    stages: Stages
    engine: TransformerEngine
    state: TrainState
    timetable: Timetable
    data: TrainingData
    environment: dict[str, Any]
    store: CheckpointStore
    recorder: Recorder
    take_probe: Callable[[], dict[str, Any] | None]
    beat: Callable[[str], None]
    custom: UserCallbacks
    saved: Progress | None = None  # The last position that this run's folder has a checkpoint of.
    _deadline: float = math.inf

    def start_clock(self) -> None:
        if self.config.save_every is not None:
            self._deadline = time.monotonic() + parse_seconds(self.config.save_every)

    def is_overdue(self) -> bool:
        """Whether `save_every` has passed. Not collective: clocks differ, so ranks must vote."""
        return time.monotonic() >= self._deadline

    def due(self, *, asked: bool) -> list[Callable[[], None]]:
        """The saves that the step just taken calls for."""
        config, step = self.config, self.state.progress.step

        def every(interval: int | None, kept: int = -1) -> bool:
            return interval is not None and kept != 0 and step % interval == 0

        saves: list[Callable[[], None]] = []
        if asked or every(config.save_interval, config.save_num_checkpoints_to_keep):
            saves.append(self.save)
        elif every(config.save_interval_ephemeral):
            saves.append(partial(self.save, ephemeral=True))
        if every(config.save_interval_unsharded, config.save_num_unsharded_checkpoints_to_keep):
            saves.append(self.save_unsharded)
        return saves

    def save(self, *, ephemeral: bool = False, probe: bool = False) -> None:
        self.beat("save")
        self.recorder.sync()
        description = self._describe(probe=probe)
        returns = self.timetable.earliest_rollback, self.data.hashes.unconfirmed_since
        protected = min((step for step in returns if step is not None), default=None)
        kept = self.custom.kept_step == self.state.progress.step
        options = {"ephemeral": ephemeral, "protect_from": protected, "kept": kept}
        self.engine.save(self.store, description, **options)
        self.saved = self.state.progress
        self.start_clock()

    def save_unsharded(self) -> None:
        step = self.state.progress.step
        path = self.store.folder / f"step{step}{UNSHARDED}"
        if self.engine.world.on_rank_zero(lambda: path.exists() and not (path / SIDECAR).exists()):
            self.recorder.warn("%s is classic OLMo's own, so this step is saved sharded.", path)
            if self.recorder.is_open and self.saved != self.state.progress:
                self.save()
            return
        description = self._describe()
        live = LiveState(self.engine, description, self.beat)
        self.store.save_unsharded(description, live.write)
        self.recorder.event("save", step, format="unsharded", checkpoint=str(path))
        self.custom.after_save(step, str(path))

    def save_last(self, first_step: int, *, finished: bool, hurried: bool) -> None:
        """Make the saves that end a job which began at `first_step`, and wait for them."""
        config, step = self.config, self.state.progress.step
        if not self.recorder.is_open:  # The job trained no step, and leaves the folder as it was.
            return
        if self.state.owes_evaluation:
            self.recorder.status_fields["owes_evaluation"] = True
        if not hurried:
            self.data.hashes.wait_briefly()
        if self.saved != self.state.progress:
            self.save(probe=not finished)
        interval = config.save_interval_unsharded
        if interval is not None and config.save_num_unsharded_checkpoints_to_keep != 0:
            due = step > first_step and (step % interval == 0 or step == config.stop_at)
            if due or finished:
                self.save_unsharded()
        self.beat("last save")
        self.wait()
        self.engine.world.raise_first(self.recorder.error)
        if finished:
            self.data.hashes.confirm()

    def wait(self) -> None:
        """Wait for the save in progress, and raise its failure."""
        self.store.wait()
        self.record_notices()

    def close(self, seconds: float | None = None) -> None:
        """Wait for the uploads. `seconds` is the time left, if the job is short of it."""
        self.store.close(seconds)
        self.record_notices()

    def record_notices(self) -> None:
        """Log the saves and uploads that have finished in the background. Not collective."""
        for notice in self.store.poll():
            self.recorder.event(notice.event, notice.step, **notice.fields)
            if notice.event == "save":
                self.recorder.status_fields["saved_step"] = notice.step
                self.recorder.status("running", notice.step, None)
                self.custom.after_save(notice.step, notice.fields["checkpoint"])

    def _describe(self, *, probe: bool = False) -> Description:
        """Everything but the tensors. With `probe`, also what a resume needs to check itself."""
        state, engine, epoch = self.state, self.engine, self.state.progress.epoch
        with engine.world.raise_on_all_ranks():  # Before any rank writes.
            self.store.check_folder()
        self.custom.before_save(state.progress.step)
        of_engine: dict[str, Any] = {"optimizer": engine.optimizer, "trainable": engine.trainable}
        parts = save_parts({**of_engine, **state.parts})
        if isinstance(order := self.data.order, EpochOrder):  # NumPy made it, and might change.
            checksum = engine.world.on_rank_zero(partial(order.checksum, epoch))
            parts["order"] = {"epoch": epoch, "checksum": checksum}
        parts |= self.stages.saved_parts()
        parts["code"] = state.code
        if probe and (found := self.take_probe()):
            parts["probe"] = found
        parts["digests"] = engine.require_intact()  # Last, as the copy follows at once.
        if state.owes_evaluation:
            parts |= {"owes_evaluation": True, "partial_evaluation": state.partial_evaluation}
        config, environment = config_to_dict(self.config), dict(self.environment)
        return Description(
            state.progress, state.run_id, config, self.data.describe().to_json(), environment, parts
        )
