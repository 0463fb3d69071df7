"""When the run saves, and what goes into a checkpoint."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from olmo_resume.checkpoint.layout import SIDECAR, UNSHARDED
from olmo_resume.checkpoint.memory.source import IN_MEMORY
from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.duration import parse_seconds
from olmo_resume.data.order import EpochOrder
from olmo_resume.engine.stateful import Stateful, save_parts
from olmo_resume.engine.unsharded import LiveState
from olmo_resume.launch import attempt
from olmo_resume.progress import Progress
from olmo_resume.resume.saved import Evidence, OrderChecksum
from olmo_resume.trainer.recovery import Snapshots

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Job


class Checkpointer:
    """Its methods are collective. The step's row must be written before a save."""

    def __init__(self, job: "Job") -> None:
        self._job, self._store, self._recorder = job, job.store, job.recorder
        self.saved: Progress | None = None  # The last position that the folder has a checkpoint of.
        self._deadline = math.inf
        self._snapshots = Snapshots(job)
        self._stored: tuple[TrainConfig, dict[str, Any]] | None = None

    def start_clock(self) -> None:
        if (every := self._job.trainer.config.save_every) is not None:
            self._deadline = time.monotonic() + parse_seconds(every)

    def resume_clock(self) -> None:
        """Start it. After a recovery it has been running, or frequent ones would never save."""
        self.start_clock()
        if began := attempt.began():
            self._deadline -= max(time.time() - max(began.time, self._store.last_saved_ns / 1e9), 0)

    def is_overdue(self) -> bool:
        """Whether `save_every` has passed. Not collective: clocks differ, so ranks must vote."""
        return time.monotonic() >= self._deadline

    def due(self, *, asked: bool) -> list[Callable[[], None]]:
        """The snapshot and the saves that the step just taken calls for."""
        saves = self._due_on_disk(asked=asked)
        if not self._snapshots.is_due(saves_too=bool(saves)):
            return saves
        return [partial(self._snapshots.take, saves_too=bool(saves), asked=asked), *saves]

    def catch_up(self) -> None:
        """After a recovery, make the saves of the snapshot's step that the failure cut short."""
        job, step = self._job, self._job.state.progress.step
        origin = job.began_with.saved if job.began_with else None
        if origin is None or origin.head is None or origin.location != IN_MEMORY:
            return
        if origin.head.kept:
            job.users.kept_step = step
        unsharded = self._store.folder / f"step{step}{UNSHARDED}"
        for save in self._due_on_disk(asked=not origin.head.ephemeral):
            if save == self.save_unsharded:
                is_there = job.world.on_rank_zero(unsharded.exists)
            else:
                is_there = self.saved == job.state.progress
            if not is_there:
                save()

    def _due_on_disk(self, *, asked: bool) -> list[Callable[[], None]]:
        config, step = self._job.trainer.config, self._job.state.progress.step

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
        job, progress = self._job, self._job.state.progress
        job.beat("save")
        self._recorder.sync()
        description = self._prepare(probe=probe)
        returns = job.timetable.rollback_target, job.files.hashes.unconfirmed_since
        job.trainer.engine.save(
            self._store,
            description,
            ephemeral=ephemeral,
            protect_from=min((step for step in returns if step is not None), default=None),
            kept=job.users.kept_step == progress.step,
        )
        self.saved = progress
        job.auditor.after_checkpoint()
        self.start_clock()

    def save_unsharded(self) -> None:
        job, step = self._job, self._job.state.progress.step
        path = self._store.folder / f"step{step}{UNSHARDED}"
        if job.world.on_rank_zero(lambda: path.exists() and not (path / SIDECAR).exists()):
            self._recorder.warn("%s is classic OLMo's own, so this step is saved sharded.", path)
            if self._recorder.is_open and self.saved != job.state.progress:
                self.save()
            return
        self._snapshots.wait()  # So that it is not behind the disk.
        description = self._prepare()
        live = LiveState(job.trainer.engine, description, job.beat)
        self._store.save_unsharded(description, live.write)
        self._recorder.event("save", step, format="unsharded", checkpoint=str(path))
        job.users.after_save(step, str(path))

    def pause(self, *, asked: bool) -> None:
        """Leave this step for the job's next attempt: in memory, or else on the disk."""
        for save in self._due_on_disk(asked=asked):
            save()
        self._snapshots.take()
        if not self._snapshots.wait() and self.saved != self._job.state.progress:
            self.save(ephemeral=True)
        self.wait()

    def save_last(
        self, first_step: int, *, finished: bool, hurried: bool, may_go_on: bool = False
    ) -> None:
        """Make the saves that end a job which began at `first_step`, and wait for them.

        If it `may_go_on`, as when a signal has stopped only some nodes, leave a snapshot too.
        """
        job = self._job
        config, step = job.trainer.config, job.state.progress.step
        if not self._recorder.is_open:  # The job trained no step, and leaves the folder as it was.
            return
        if job.state.owes_evaluation:
            self._recorder.status_fields["owes_evaluation"] = True
        if not hurried:
            job.files.hashes.wait_briefly()
        if self.saved != job.state.progress:
            self.save(probe=not finished)
        interval = config.save_interval_unsharded
        if interval is not None and config.save_num_unsharded_checkpoints_to_keep != 0:
            due = step > first_step and (step % interval == 0 or step == config.stop_at)
            if due or finished:
                self.save_unsharded()
        if may_go_on:
            self._snapshots.take()
        job.beat("last save")
        self.wait()
        self._snapshots.wait()
        job.world.raise_first(self._recorder.error)
        if finished:
            job.files.hashes.confirm()

    def wait(self) -> None:
        """Wait for the save in progress, and raise its failure."""
        self._store.wait()
        self.record_notices()

    def close(self, seconds: float | None = None) -> None:
        """Wait for the uploads. `seconds` is the time left, if the job is short of it."""
        self._store.close(seconds)
        self.record_notices()

    def record_notices(self) -> None:
        """Log the saves and uploads that have finished in the background. Not collective."""
        for notice in self._store.poll():
            self._recorder.event(notice.event, notice.step, **notice.fields)
            if notice.event == "save":
                self._recorder.status_fields["saved_step"] = notice.step
                self._recorder.status("running", notice.step, None)
                self._job.users.after_save(notice.step, notice.fields["checkpoint"])

    def _prepare(self, *, probe: bool = False) -> Description:
        job = self._job
        with job.world.raise_on_all_ranks():  # Before any rank writes.
            self._store.check_folder()
        job.auditor.before_checkpoint()
        job.users.before_save(job.state.progress.step)
        return self.describe(probe=probe)

    def _stored_config(self) -> dict[str, Any]:
        """Made once a stage: it would be half of a small model's wait for a snapshot."""
        config = self._job.trainer.config
        if self._stored is None or self._stored[0] is not config:
            self._stored = config, config_to_dict(config)
        return self._stored[1]

    def describe(self, *, probe: bool = False) -> Description:
        """Everything but the tensors. With `probe`, also what the next step will begin with."""
        job, trainer, state = self._job, self._job.trainer, self._job.state
        engine, epoch = trainer.engine, state.progress.epoch
        stateful: dict[str, Stateful] = {
            "optimizer": engine.optimizer,
            "trainable": engine.trainable,
        }
        parts = save_parts(stateful | state.parts.built_in | state.parts.callbacks.parts)
        order_checksum = None
        if isinstance(order := trainer.data.order, EpochOrder):
            checksum = job.world.on_rank_zero(partial(order.checksum, epoch))
            order_checksum = OrderChecksum(epoch=epoch, checksum=checksum)
        compiled = bool(trainer.config.compile)
        evidence = Evidence(
            order=order_checksum,
            code=state.code,
            probe=trainer.stepper.probe(job.timetable, compiled) if probe else None,
            digests=engine.require_intact(),  # Last, as the copy follows at once.
        )
        parts |= trainer.stage.saved_parts | evidence.to_parts()
        if unfinished := state.parts.evaluation.unfinished:
            parts |= unfinished.to_parts()
        return Description(
            progress=state.progress,
            run_id=state.run_id,
            config=self._stored_config(),
            data=trainer.data.describe().to_json(),
            environment=job.environment | job.auditor.record,
            parts=parts,
        )
