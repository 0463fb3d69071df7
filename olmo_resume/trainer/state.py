"""The state that decides every later step, along with the engine's, and what follows from it."""

from dataclasses import dataclass, field

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig
from olmo_resume.data.mixture.state import MixtureState
from olmo_resume.data.order import locate
from olmo_resume.engine.stateful import Stateful
from olmo_resume.optim.schedule import Schedule, last_step
from olmo_resume.progress import Progress
from olmo_resume.resume.steering import Steering
from olmo_resume.trainer.callbacks.saved import SavedCallbacks
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.spikes.batch_stats import BatchStats
from olmo_resume.trainer.spikes.detector import Detector
from olmo_resume.trainer.spikes.skip_step import SkipHistory


@dataclass
class TrainState:
    run_id: str = ""
    progress: Progress = field(default_factory=Progress)
    steering: Steering = field(default_factory=Steering)
    detector: Detector = field(default_factory=Detector)
    batch_stats: BatchStats = field(default_factory=BatchStats)
    skip_history: SkipHistory = field(default_factory=SkipHistory)
    mixture: MixtureState = field(default_factory=MixtureState)
    callbacks: SavedCallbacks = field(default_factory=SavedCallbacks)  # The user's.
    owes_evaluation: bool = False  # A stop cut this step's evaluation short,
    partial_evaluation: str | None = None  # and this is how far it had come.
    code: dict[str, dict[str, str]] = field(default_factory=dict)  # As `describe_code` gives it.

    @property
    def parts(self) -> dict[str, Stateful]:
        """By their names in a checkpoint."""
        return self.own_parts | self.callbacks.parts

    @property
    def own_parts(self) -> dict[str, Stateful]:
        built_in = {"steering": self.steering, "spikes": self.detector, "habits": self.batch_stats}
        newer: dict[str, Stateful] = {"skip_step": self.skip_history, "mixture": self.mixture}
        return {**built_in, **newer}

    def after_load(self, saved: Description) -> None:
        """Take the rest from a checkpoint whose parts are loaded."""
        self.progress = saved.progress or Progress()
        self.partial_evaluation = saved.parts.get("partial_evaluation")

    def begin_branch(self, settings_digest: str) -> None:
        """The steps from here on are not those that the run would have taken."""
        self.steering.floor, self.steering.branch = self.progress.step, settings_digest
        self.detector.episode = None

    def reset(self) -> None:
        """Count from step 0 again, as a new stage of training does."""
        self.progress = Progress()
        for part in (
            self.steering,
            self.detector,
            self.batch_stats,
            self.skip_history,
            self.mixture,
        ):
            part.reset()
        self.callbacks.reset()


@dataclass(frozen=True)
class Timetable:
    """Where the next batch begins, at what rate, and when the run ends. It stores none of it."""

    config: TrainConfig
    data: TrainingData
    state: TrainState

    @property
    def instances(self) -> int:
        return self.data.instances

    @property
    def skipped_ranges(self) -> list[tuple[int, int]]:
        return sorted(self.config.data.skip_ranges + self.state.steering.skipped_ranges())

    @property
    def next_start(self) -> Progress:
        """Where the next batch begins."""
        size = self.config.global_train_batch_size
        return locate(self.state.progress, size, self.instances, self.skipped_ranges)

    @property
    def last_step(self) -> int:
        return last_step(self.config, self.next_start, self.instances) or 0

    @property
    def earliest_rollback(self) -> int | None:
        """The earliest step that a spike from here on could send the run, or its user, back to."""
        settings, episode = self.config.spikes, self.state.detector.episode
        if not settings.goes_back:
            return None
        onset = episode["onset"] if episode else self.state.progress.step + 1
        return self.state.steering.rollback_target(onset, settings.rollback_steps)

    def after(self, start: Progress) -> Progress:
        config = self.config
        return start.after_step(config.global_train_batch_size, config.model.max_sequence_length)

    def after_skipping(self, start: Progress, batches: int) -> Progress:
        return start.after_skipping(batches, self.config.global_train_batch_size, self.instances)

    def schedule(self, start: Progress) -> Schedule:
        reset = self.state.steering.optimizer_reset
        since = (reset[0], reset[1]) if reset else None
        mixed = self.state.mixture.current is not None
        return Schedule.at(self.config, start, self.instances, since, mixed=mixed)

    def learning_rate(self, start: Progress) -> float:
        """The rate of the step whose batch begins at `start`."""
        after = self.after(start)
        rate = self.schedule(start).learning_rate(after.step, after.tokens)
        return rate * self.state.steering.learning_rate_factor(after.step)
