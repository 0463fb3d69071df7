"""What lasts as long as the job does, and passes from one trainer to the next."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.validate import notices
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import make_plan
from olmo_resume.launch import attempt
from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.resume.compare import Candidate
from olmo_resume.resume.folder.run_folder import RunFolder, locked, separate_from_copies
from olmo_resume.resume.hub_commits import pin_recorded_commits
from olmo_resume.resume.selfcheck import SelfCheck
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.audit.auditor import Auditor
from olmo_resume.trainer.build import Engines, Trainer
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.callbacks.compile_cache import CompileCache
from olmo_resume.trainer.callbacks.custom import UserCallbacks
from olmo_resume.trainer.callbacks.profiling import Profiler
from olmo_resume.trainer.callbacks.saved import SavedCallbacks
from olmo_resume.trainer.callbacks.speed import Stopwatch
from olmo_resume.trainer.callbacks.training_time import TrainingTime
from olmo_resume.trainer.data.files import DataFiles, chat_files_of
from olmo_resume.trainer.preflight.ranks import check_ranks_agree
from olmo_resume.trainer.recovery import RecoveryLog, name_the_folder
from olmo_resume.trainer.requests import Requests
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.hardware import HardwareFaults
from olmo_resume.trainer.state import Parts, Timetable, TrainState
from olmo_resume.trainer.step import Stepper

log = logging.getLogger(__name__)


class Extension:
    """Reaches inside a job, as a test does to plant a fault. Pass some to `train.main`."""

    def wrap_stepper(self, job: "Job", stepper: Stepper) -> Stepper:
        """Called for each trainer, before anything is wired to the stepper."""
        return stepper

    def callbacks(self, job: "Job") -> Sequence[Callback]:
        """Called for each trainer. They run after its own."""
        return ()

    def after_load(self, job: "Job", *, fresh: bool) -> None:
        """The state is loaded or newly made, and its digests are yet to be taken."""


class Job:
    """Making one is collective, and takes the folder's lock. It allocates no weights.

    It alone holds the present `trainer` and `state`. `beat` feeds the watchdog.
    """

    def __init__(
        self,
        declared: TrainConfig,
        world: World,
        *,
        recorder: Recorder,
        watcher: StopWatcher,
        beat: Callable[[str], None],
        cleanup: ExitStack,
        extensions: Sequence[Extension] = (),
    ) -> None:
        self.world, self.recorder, self.beat, self.extensions = world, recorder, beat, extensions
        self.first_stage = StageConfig.first(declared, chat_files_of(declared, world))
        config, path = self.first_stage.config, Path(declared.save_folder)
        self.environment: dict[str, Any] = describe_environment(world.device)  # For checkpoints.
        self.auditor = Auditor(self, self.environment)
        self.environment |= check_ranks_agree(config, world, self.environment)
        pin_recorded_commits(declared, world)
        for line in notices(config):
            log.info("%s", line)
        with world.raise_on_all_ranks():
            if recorder.keeps_folder:
                separate_from_copies(path)
        with world.raise_on_all_ranks():
            callbacks = SavedCallbacks(config)
        with world.raise_on_all_ranks():
            recorder.build_sinks()

        beat("sizing the data")
        self.files = DataFiles(config, world, recorder, cleanup)
        # Or else a checkpoint says which files are needed, and which packs are theirs.
        if not (self.first_stage.each_changing("data") or world.any(self.files.packs.exists)):
            self.files.open(config)
        launched = attempt.current()
        self.store = CheckpointStore(config, world, launched.holders if launched else None)
        with world.raise_on_all_ranks():
            if recorder.keeps_folder:
                lock = locked(path, held_before=attempt.began() is not None)
                self.store.check_folder = cleanup.enter_context(lock)
        self.folder = RunFolder(declared, world, self.store, recorder)
        if launched:
            name_the_folder(self.folder)

        self.environment |= callbacks.describe() | {
            "ranks": world.size,
            "nodes": len(set(world.nodes)),
            "determinism": make_plan(config, world).determinism,
        }
        self.own_callbacks = self._own_callbacks(config, cleanup)
        self.users = UserCallbacks(callbacks, recorder)
        self.engines, self.stopwatch = Engines(world), Stopwatch()
        self.faults = HardwareFaults(config.spikes, world, recorder)
        self.self_check = SelfCheck(config.checkpoint.on_mismatch, recorder)
        self.self_check.rule_out_hardware = self.auditor.rule_out_hardware
        self.self_check.doubts += [callbacks.doubts, self.files.hashes.doubts]
        self.checkpointer = Checkpointer(self)
        self.requests = Requests(
            world,
            watcher,
            cancelled=lambda: recorder.cancel_requested,
            overdue=self.checkpointer.is_overdue,
            errors=lambda: (self.trainer.stepper.error, self.store.error, recorder.error),
        )

        self.state = TrainState(parts=Parts(callbacks=callbacks))
        self.began_with: Candidate | None = None  # The checkpoint that the job started from.
        self.built: Trainer | None = None

    @property
    def trainer(self) -> Trainer:
        assert self.built is not None, "Nothing has been loaded yet."
        return self.built

    @property
    def timetable(self) -> Timetable:
        return self.trainer.timetable(self.state)

    def _own_callbacks(self, config: TrainConfig, cleanup: ExitStack) -> list[Callback]:
        """The built-in ones whose work spans stages."""
        world, found = self.world, list[Callback]()
        if launched := attempt.current():
            found.append(RecoveryLog(self, launched))
        if self.recorder.keeps_folder:
            found.append(TrainingTime(Path(config.save_folder), lambda: self.state.run_id))
        if world.rank == 0:
            found.append(Profiler(config, lambda: self.trainer.engine.model.module))
        if config.compile is not None or world.device.type == "cuda":
            publishes = world.node == 0 or config.checkpoint.node_local
            cache = CompileCache(Path(config.save_folder), publishes)
            found.append(cleanup.enter_context(closing(cache)))
        return found
