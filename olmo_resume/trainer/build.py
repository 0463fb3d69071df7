"""Wires a `Trainer`: all that is made from one stage's settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from olmo_resume.config import TrainConfig
from olmo_resume.config.in_force import StageConfig
from olmo_resume.distributed.world import World
from olmo_resume.engine.kernel_choice import UsableKernels, check_fused, usable_attention
from olmo_resume.engine.parallel import make_plan
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.model.build import build_spec
from olmo_resume.model.spec import ModelShapes, ModelSpec
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.callbacks.early_stopping import EarlyStopping
from olmo_resume.trainer.callbacks.garbage import GarbageCollector
from olmo_resume.trainer.callbacks.resuming import CheckRepeatedSteps, TakeOverAtFirstStep
from olmo_resume.trainer.callbacks.speed import Speedometer
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.data.list_cleanup import ListCleanup
from olmo_resume.trainer.data.log import DataLog
from olmo_resume.trainer.data.next_epoch import NextEpoch
from olmo_resume.trainer.evaluation.callback import Evaluation
from olmo_resume.trainer.evaluation.evaluators import Evaluator, build_evaluators
from olmo_resume.trainer.spikes.guard import SpikeGuard
from olmo_resume.trainer.spikes.skip_step import SkipStep
from olmo_resume.trainer.state import Timetable, TrainState
from olmo_resume.trainer.step import Stepper

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Job


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """It serves one stage, from one load on. `switch` puts another in its place."""

    stage: StageConfig
    engine: TransformerEngine
    data: TrainingData
    stepper: Stepper
    evaluators: Sequence[Evaluator]
    callbacks: Sequence[Callback]  # In the order in which they are called, the job's among them.

    @property
    def config(self) -> TrainConfig:
        return self.stage.config

    def timetable(self, state: TrainState) -> Timetable:
        return Timetable(config=self.config, instances=self.data.instances, state=state)

    def close(self) -> None:
        """Stop reading ahead. The job closes the callbacks, as it ends."""
        self.stepper.close()


def build_trainer(job: Job, stage: StageConfig, previous: Trainer | None) -> Trainer:
    """Collective. It takes over the weights of `previous`, and whatever else still fits."""
    config, parts = stage.config, job.state.parts
    data = job.files.open(config)
    engine = _engine(job, config)
    stepper = Stepper(
        config=config, engine=engine, data=data, parts=parts, beat=job.beat, users=job.users
    )
    for extension in job.extensions:
        stepper = extension.wrap_stepper(job, stepper)
    if previous and previous.config.model.max_sequence_length == config.model.max_sequence_length:
        evaluators = previous.evaluators
    else:
        evaluators = build_evaluators(config, job.world, job.files.packs)
    return Trainer(
        stage=stage,
        engine=engine,
        data=data,
        stepper=stepper,
        evaluators=evaluators,
        callbacks=_callbacks(job, stage, stepper, evaluators),
    )


def _engine(job: Job, config: TrainConfig) -> TransformerEngine:
    job.beat("building the model")

    def on_model(engine: TransformerEngine) -> None:
        job.users.engine = engine
        job.environment |= engine.use_kernels({})  # The last stage's may not suit this one.
        job.users.show_model()

    engine = job.users.engine = job.engines.build(config, on_model)
    return engine


def _callbacks(
    job: Job, stage: StageConfig, stepper: Stepper, evaluators: Sequence[Evaluator]
) -> list[Callback]:
    config = stage.config
    engine = stepper.engine
    data = stepper.data
    parts = job.state.parts
    guard = SpikeGuard(
        stage=stage,
        engine=engine,
        training_data=data,
        parts=parts,
        measure=stepper.measure,
        recorder=job.recorder,
        store=job.store,
        faults=job.faults,
    )
    evaluation = Evaluation(
        config=config,
        evaluators=evaluators,
        engine=engine,
        parts=parts,
        last_step=lambda: job.timetable.last_step,
        requests=job.requests,
        recorder=job.recorder,
        stopwatch=job.stopwatch,
        beat=job.beat,
        users=job.users,
    )
    housekeeping = [NextEpoch(data, lambda: job.timetable), ListCleanup(data)]
    return [
        TakeOverAtFirstStep(job.folder),
        DataLog(data, parts.mixture, job.recorder),
        CheckRepeatedSteps(job.self_check),
        guard,
        SkipStep(config, parts.skip_history),
        Speedometer(config, engine, job.environment["device"], job.stopwatch),
        job.users,
        evaluation,
        EarlyStopping(config, parts.steering),
        *(housekeeping if job.recorder.keeps_folder else []),
        *job.own_callbacks,
        job.auditor,
        GarbageCollector(config.gen1_gc_interval),
        *(callback for extension in job.extensions for callback in extension.callbacks(job)),
    ]


class Engines:
    """Builds the job's engines, each from the last, and tells a plan what the next would be like.

    Its methods are collective. Only `build` allocates weights.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._engine: TransformerEngine | None = None
        self._spec: ModelSpec | None = None  # These two are kept for the first engine.
        self._kernels: tuple[TrainConfig, UsableKernels] | None = None

    def shapes(self, config: TrainConfig) -> ModelShapes:
        """No stage may change them."""
        return (self._engine.spec if self._engine else self._first_spec(config)).shapes

    def kernels(self, config: TrainConfig) -> UsableKernels:
        if self._engine and self._engine.keeps_model_under(config):
            return self._engine.kernels
        if self._kernels is None or self._kernels[0] is not config:
            fused = check_fused(self._world)
            plan = make_plan(config, self._world)
            attention = usable_attention(config, self._world, plan)
            self._kernels = config, UsableKernels(fused, attention)
        return self._kernels[1]

    def build(
        self, config: TrainConfig, on_model: Callable[[TransformerEngine], None]
    ) -> TransformerEngine:
        """`on_model` is called if it has a new model, before that has values."""
        if self._engine:
            self._engine = self._engine.successor(config, on_model)
        else:
            kernels = self.kernels(config)
            self._engine = TransformerEngine(config, self._world, self._first_spec(config))
            self._engine.kernels, self._spec = kernels, None
            on_model(self._engine)
        return self._engine

    def _first_spec(self, config: TrainConfig) -> ModelSpec:
        if self._spec is None or not self._spec.serves(config):
            self._spec = None
            with self._world.raise_on_all_ranks():
                self._spec = build_spec(config)
        return self._spec
