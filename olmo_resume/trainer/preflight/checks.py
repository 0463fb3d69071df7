"""Everything that is tried or counted before the first step, in the order in which it happens."""

import logging

from olmo_resume.checkpoint.source import Source
from olmo_resume.config import stage_configs
from olmo_resume.data.mixture.forecast import SourceForecast
from olmo_resume.engine.float8 import check_recipes
from olmo_resume.progress import Progress
from olmo_resume.resume.data_change import HashComparison
from olmo_resume.resume.hub_commits import describe_origin
from olmo_resume.resume.plan import Kind, ResumePlan
from olmo_resume.trainer.data.edits import look_ahead
from olmo_resume.trainer.job import Job
from olmo_resume.trainer.preflight.data import DataCheck
from olmo_resume.trainer.preflight.memory import Room, check_state_fits
from olmo_resume.trainer.preflight.microbatch import largest_microbatch
from olmo_resume.trainer.preflight.model import check_documents, try_model
from olmo_resume.trainer.preflight.optimizer import check_optimizer
from olmo_resume.trainer.preflight.schedule import check_schedule, check_the_next_rate
from olmo_resume.trainer.preflight.stages import (
    StageTrial,
    check_later_layouts,
    refuse_failed_stages,
    try_stages,
)

log = logging.getLogger(__name__)


class Preflight:
    """Refuses at the start what would fail later, or not be exact. Its methods are collective.

    Each check comes as early as it can. None leaves a trace in the state.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stage_trials: list[StageTrial] = []
        self._has_checked_trainer = False

    def before_planning(self) -> None:
        """What the config and the devices alone can tell."""
        world, first = self._job.world, self._job.first_stage
        with world.raise_on_all_ranks():
            check_recipes(stage_configs(first.declared), world.device)
        check_state_fits(first.config, world)

    def before_building(self) -> None:
        """Each stage's model is tried first, so that the device never holds two."""
        if self._job.built is None:
            self._job.beat("building the model")
            self._stage_trials = try_stages(self._job.first_stage, self._job.world)

    def before_loading(self) -> None:
        """What needs the trainer, but not its weights."""
        if self._has_checked_trainer:  # A damaged checkpoint was tried before.
            return
        self._has_checked_trainer = True
        job, engine = self._job, self._job.trainer.engine
        count = sum(shard.numel for shard in engine.model.parameters.values())
        log.info(
            "%s",
            f"{count:,} parameters on {job.world.size} x {job.environment['device']}; "
            f"precision {engine.config.precision}, determinism {engine.plan.determinism}.",
        )
        for line in engine.plan.notes:
            log.info("%s", line)
        check_optimizer(engine)
        check_later_layouts(job.first_stage, engine)

    def before_training(self, plan: ResumePlan, source: Source | None) -> dict[str, SourceForecast]:
        """What needs the loaded state. It settles an `auto` microbatch size, and has the data
        hashed. Return what each source of a mixture will come to."""
        job = self._job
        trainer = self._job.trainer
        continuation = plan.continuation
        DataCheck(
            stage=trainer.stage,
            data=trainer.data,
            evaluators=trainer.evaluators,
            engine=trainer.engine,
            warn=job.recorder.warn,
        ).run(source)
        job.environment |= job.world.on_rank_zero(lambda: describe_origin(source))
        self._check_schedule(plan)
        forecasts = look_ahead(trainer.data, job.timetable)
        hashes = continuation.data.hashes if continuation else HashComparison()
        job.files.begin_hashing(trainer.data, hashes)
        self._check_memory()
        self._try_model()
        return forecasts

    def _check_schedule(self, plan: ResumePlan) -> None:
        job, continuation = self._job, plan.continuation
        plan.stage.refuse_incomplete_sections(job.state.progress)
        replaced = continuation.saved if continuation and plan.reschedules else None
        check_schedule(job.timetable, plan.stage.number, replaced, job.recorder.warn)
        if continuation and plan.kind is not Kind.WARM_START:
            check_the_next_rate(job.timetable, continuation)

    def _check_memory(self) -> None:
        """Refuse a stage that cannot fit, and settle `auto` unless the checkpoint has."""
        job = self._job
        trainer = self._job.trainer
        steering = self._job.state.steering
        later = [] if self._resumes_only_this_stage() else trainer.stage.to_come
        room = Room(trainer.engine, job.environment["attention"], later)
        room.check(auto_size=steering.microbatch_size or 1)
        if not steering.microbatch_size:
            dataset = trainer.data.dataset
            steering.microbatch_size = largest_microbatch(trainer.engine, dataset, room, job.beat)

    def _resumes_only_this_stage(self) -> bool:
        """Then it may run on devices that the next stage would not fit."""
        stage, now = self._job.trainer.stage, self._job.state.progress
        config = stage.config
        if not now.step or config.stop_at is None:
            return False
        steps = config.stop_at - now.step - 1  # Before its last.
        tokens = steps * config.global_train_batch_size * config.model.max_sequence_length
        return not stage.is_over(Progress(now.step + steps, tokens=now.tokens + tokens))

    def _try_model(self) -> None:
        job, trainer = self._job, self._job.trainer
        size = min(job.state.steering.microbatch_size, trainer.config.global_train_batch_size)
        try_model(trainer.engine, trainer.data.dataset.blank(size))
        for number, evaluator in enumerate(trainer.evaluators):
            check_documents(trainer.engine, evaluator.blank(), f"evaluators.{number}.data")
        refuse_failed_stages(self._stage_trials, trainer.engine)
        job.environment |= trainer.engine.promise.record
