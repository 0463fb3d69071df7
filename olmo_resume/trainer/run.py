"""A run in progress: its parts, its state, and what follows from them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig
from olmo_resume.data.dataset import Dataset
from olmo_resume.data.order import EpochOrder, locate
from olmo_resume.distributed.world import World
from olmo_resume.engine.engine import Digests, Engine
from olmo_resume.optim.schedule import Schedule, last_step
from olmo_resume.progress import Progress
from olmo_resume.trainer.habits import Habits
from olmo_resume.trainer.recorder import Recorder
from olmo_resume.trainer.spikes import Detector
from olmo_resume.trainer.steering import Part, Steering


@dataclass
class Run:
    config: TrainConfig
    world: World
    engine: Engine
    survey: dict[str, Any]
    dataset: Dataset
    order: EpochOrder
    store: CheckpointStore
    recorder: Recorder
    beat: Callable[[str], None]  # Tells the watchdog that this rank has got somewhere.
    environment: dict[str, Any]

    # The state. With the engine's tensors, it decides every later step.
    progress: Progress = field(default_factory=Progress)
    steering: Steering = field(default_factory=Steering)
    detector: Detector = field(default_factory=Detector)
    habits: Habits = field(default_factory=Habits)

    run_id: str = ""
    digests: Digests = field(init=False)  # Of the tensors as they are now.
    saved: Progress | None = None  # The last position that this run's folder has a checkpoint of.
    expected_rows: dict[int, dict[str, Any]] = field(default_factory=dict)  # From before a resume.
    rows_verified: int = 0
    owes_evaluation: bool = False  # A stop cut this step's short.
    uploads: dict[Path, Thread] = field(default_factory=dict)  # Of unsharded saves.

    @property
    def parts(self) -> dict[str, Part]:
        """Everything that is saved beside the tensors and the progress."""
        return {
            "optimizer": self.engine.optimizer,
            "steering": self.steering,
            "spikes": self.detector,
            "habits": self.habits,
        }

    @property
    def folder(self) -> Path:
        return Path(self.config.save_folder)

    @property
    def skipped_ranges(self) -> list[tuple[int, int]]:
        return sorted(self.config.data.skip_ranges + self.steering.skipped_ranges())

    @property
    def next_start(self) -> Progress:
        """Where the next batch begins."""
        size = self.config.global_train_batch_size
        return locate(self.progress, size, len(self.dataset), self.skipped_ranges)

    @property
    def last_step(self) -> int:
        return last_step(self.config, self.next_start, len(self.dataset)) or 0

    @property
    def earliest_rollback(self) -> int | None:
        """The earliest step that a spike from here on could send the run, or its user, back to."""
        settings, episode = self.config.spikes, self.detector.episode
        if not settings.goes_back:
            return None
        onset = episode["onset"] if episode else self.progress.step + 1
        return self.steering.rollback_target(onset, settings.rollback_steps)

    def after(self, start: Progress) -> Progress:
        config = self.config
        return start.after_step(config.global_train_batch_size, config.model.max_sequence_length)

    def schedule(self, start: Progress) -> Schedule:
        reset = self.steering.optimizer_reset
        since = (reset[0], reset[1]) if reset else None
        return Schedule.at(self.config, start, len(self.dataset), since)

    def learning_rate(self, start: Progress) -> float:
        """The rate of the step whose batch begins at `start`."""
        after = self.after(start)
        rate = self.schedule(start).learning_rate(after.step, after.tokens)
        return rate * self.steering.learning_rate_factor(after.step)
