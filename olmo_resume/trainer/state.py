"""The state that decides every later step, along with the engine's, and what follows from it."""

from dataclasses import dataclass, field, replace

from olmo_resume.config import TrainConfig
from olmo_resume.data.mixture.state import MixtureState
from olmo_resume.data.order import locate
from olmo_resume.engine.stateful import Stateful
from olmo_resume.optim.schedule import Schedule, last_step
from olmo_resume.progress import Progress
from olmo_resume.resume.code import Code
from olmo_resume.resume.saved import UnfinishedEvaluation
from olmo_resume.resume.steering import Steering, skipped_by
from olmo_resume.trainer.callbacks.saved import SavedCallbacks
from olmo_resume.trainer.spikes.batch_stats import BatchStats
from olmo_resume.trainer.spikes.detector import Detector
from olmo_resume.trainer.spikes.skip_step import SkipHistory


@dataclass
class OwedEvaluation:
    """What is left of this step's evaluation, if a stop has cut it short."""

    unfinished: UnfinishedEvaluation | None = None


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The saved parts. They last as long as the job: a step or a load updates each in place."""

    callbacks: SavedCallbacks  # The user's.
    steering: Steering = field(default_factory=Steering)
    detector: Detector = field(default_factory=Detector)
    batch_stats: BatchStats = field(default_factory=BatchStats)
    skip_history: SkipHistory = field(default_factory=SkipHistory)
    mixture: MixtureState = field(default_factory=MixtureState)
    evaluation: OwedEvaluation = field(default_factory=OwedEvaluation)

    @property
    def built_in(self) -> dict[str, Stateful]:
        """By their names in a checkpoint."""
        return {
            "steering": self.steering,
            "spikes": self.detector,
            "habits": self.batch_stats,
            "skip_step": self.skip_history,
            "mixture": self.mixture,
        }

    def reset(self) -> None:
        self.steering.reset()
        self.detector.reset()
        self.batch_stats.reset()
        self.skip_history.reset()
        self.mixture.reset()
        self.callbacks.reset()


@dataclass(frozen=True, kw_only=True)
class TrainState:
    """A step or a load makes a new one. Only the job holds the present one."""

    parts: Parts
    run_id: str = ""
    progress: Progress = field(default_factory=Progress)
    code: Code = field(default_factory=dict)  # Digests of the user's.

    @property
    def steering(self) -> Steering:
        return self.parts.steering

    @property
    def owes_evaluation(self) -> bool:
        return self.parts.evaluation.unfinished is not None

    def at(self, progress: Progress) -> "TrainState":
        return replace(self, progress=progress)

    def begin_branch(self, settings_digest: str) -> None:
        """The steps from here on are not those that the run would have taken."""
        self.steering.earliest_rollback_step = self.progress.step
        self.steering.branch = settings_digest
        self.parts.detector.episode = None


@dataclass(frozen=True, kw_only=True)
class Timetable:
    """Where the next batch begins, at what rate, and when the run ends. None of it is stored."""

    config: TrainConfig
    instances: int  # In an epoch.
    state: TrainState

    @property
    def skipped_ranges(self) -> list[tuple[int, int]]:
        return sorted(self.config.data.skip_ranges + skipped_by(self.state.steering.rollbacks))

    @property
    def next_start(self) -> Progress:
        """Where the next batch begins."""
        size = self.config.global_train_batch_size
        return locate(self.state.progress, size, self.instances, self.skipped_ranges)

    @property
    def last_step(self) -> int:
        return last_step(self.config, self.next_start, self.instances) or 0

    @property
    def rollback_target(self) -> int | None:
        """The earliest step that a spike from here on could send the run, or its user, back to."""
        settings, episode = self.config.spikes, self.state.parts.detector.episode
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
        mixed = self.state.parts.mixture.current is not None
        return Schedule.at(self.config, start, self.instances, since, mixed=mixed)

    def learning_rate(self, start: Progress) -> float:
        """The rate of the step whose batch begins at `start`."""
        after = self.after(start)
        rate = self.schedule(start).learning_rate(after.step, after.tokens)
        return rate * self.state.steering.learning_rate_factor(after.step)
