"""Puts a run into the state of a checkpoint, or of its first step."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Source
from olmo_resume.data.index import DataIndex
from olmo_resume.engine.inheritance import inherit
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.progress import Progress
from olmo_resume.resume import one_shots
from olmo_resume.resume.compare import Continuation, reconcile
from olmo_resume.resume.stages import Stages
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.preflight.memory import Room
from olmo_resume.trainer.preflight.microbatch import largest_microbatch
from olmo_resume.trainer.preflight.model import try_model
from olmo_resume.trainer.preflight.stages import StageTrial, refuse_failed_stages
from olmo_resume.trainer.state import Timetable, TrainState


class Beginning(NamedTuple):
    location: str
    own: bool  # As `reconcile` takes it.


@dataclass
class Restorer:
    """A start, a rollback and a replay all load through it. Its methods are collective."""

    engine: TransformerEngine
    state: TrainState
    timetable: Timetable
    stages: Stages
    data: TrainingData
    environment: dict[str, Any]
    warn: Callable[..., None]
    beat: Callable[[str], None]
    stage_trials: Sequence[StageTrial] = ()
    began_with: Beginning | None = None  # The checkpoint that this job started from.

    def begin_afresh(self) -> None:
        engine, config = self.engine, self.engine.config
        self.data.open()
        self.data.read_headers_as_in(None)  # A damaged checkpoint may have been tried.
        self._use_threads(config.threads or 1)
        engine.initialize()
        size = config.device_train_microbatch_size
        self.state.steering.microbatch_size = size if isinstance(size, int) else 0
        wanted = one_shots.set_in(config)  # There is nothing to reset yet, only data to pass over.
        acting = {key: value for key, value in wanted.items() if key not in one_shots.RESETS}
        one_shots.apply(acting, self.state, self.timetable, engine.optimizer, self.data.index)
        engine.seed_generators(0)
        engine.take_digests()

    def reconcile(
        self, source: Source, *, own: bool, toward: Mapping[str, Any] | None = None
    ) -> Continuation:
        """Go to the checkpoint's stage, and compare it with the settings there."""
        upgrade.stages(source, self.stages.declared.stages)
        stages, saved = self.stages, source.description
        problem = stages.follow(saved, own=own)
        may_restart = one_shots.restarts_the_count(one_shots.set_in(stages.config))
        if may_restart or not problem:
            self.data.open()
            self.data.read_headers_as_in(saved)
            continuation = self._compare(source, own, toward)
            if one_shots.restarts_the_count(continuation.acting):  # Stages count from 0 again too.
                if not self.data.read_headers_as_in(None) and not stages.number:
                    return continuation
                stages.restart()
                return self._compare(source, own, toward)
            if not problem:
                return continuation
        raise ConfigError(
            f"Cannot go on from {source.location}: {problem}. Put the stages back as they were. To "
            "change a setting from here on, override it, or add a stage at this step or later."
        )

    def _compare(self, source: Source, own: bool, toward: Mapping[str, Any] | None) -> Continuation:
        environment = self.environment | self.engine.kernels.choose(source.description.environment)
        return reconcile(
            source, self.engine, self.data, environment, self.warn, own=own, toward=toward
        )

    def restore(self, source: Source, continuation: Continuation) -> dict[str, str]:
        """Load the checkpoint, apply the settings, and return the digests of what was loaded."""
        engine, state, saved = self.engine, self.state, source.description
        steering = state.steering
        self._use_threads(continuation.threads)
        self.environment |= engine.use_kernels({} if continuation.reasons else saved.environment)
        if note := upgrade.note_on_headers(self.data.index, source.location):
            self.warn("%s", note)
        self.beat("load")
        generators = self._load(source, continuation)
        engine.take_digests()
        loaded = engine.digests.get()
        if not continuation.loads_optimizer:
            del loaded["optimizer"]
        if continuation.inherited:
            del loaded["weights"]

        acting, earlier_data = continuation.acting, continuation.data.earlier
        one_shots.apply(acting, state, self.timetable, engine.optimizer, earlier_data)
        steering.microbatch_size = continuation.microbatch_size
        if continuation.branches or "steering" not in saved.parts:
            state.begin_branch(continuation.settings_digest)
            steering.acted = continuation.acting
        if not continuation.loads_optimizer:
            engine.take_digests()
        reset = "reset_trainer_state" in continuation.acting
        engine.seed_generators(state.progress.step, None if reset else generators)
        return loaded

    def choose_microbatch_size(self) -> None:
        """Settle `auto`, unless the checkpoint has, and refuse a stage that cannot fit."""
        steering = self.state.steering
        later = [] if self._resumes_only_this_stage() else self.stages.to_come
        room = Room(self.engine, self.environment["attention"], later)
        room.check(auto_size=steering.microbatch_size or 1)
        if not steering.microbatch_size:
            dataset = self.data.dataset
            steering.microbatch_size = largest_microbatch(self.engine, dataset, room, self.beat)

    def _resumes_only_this_stage(self) -> bool:
        """Then it may run on devices that the next stage would not fit."""
        config, now = self.stages.config, self.state.progress
        if not now.step or config.stop_at is None:
            return False
        steps = config.stop_at - now.step - 1  # Before its last.
        tokens = steps * config.global_train_batch_size * config.model.max_sequence_length
        return not self.stages.is_due(Progress(now.step + steps, tokens=now.tokens + tokens))

    def try_model(self) -> None:
        size = min(self.state.steering.microbatch_size, self.engine.config.global_train_batch_size)
        try_model(self.engine, self.data.dataset.blank(size))
        refuse_failed_stages(self.stage_trials, self.engine)
        self.environment |= self.engine.promise.record

    def _load(self, source: Source, continuation: Continuation) -> bytes | None:
        engine, saved = self.engine, source.description
        callbacks = self.state.callbacks
        parts = {"optimizer": engine.optimizer, **self.state.own_parts}
        if not one_shots.restarts_the_count(continuation.acting):
            for note in callbacks.follow(saved, engine.world, continuation.inherited or {}):
                self.warn("%s", note)
            parts |= {"trainable": engine.trainable, **callbacks.parts}
        if not saved.run_id:  # Other software saves at most the optimizer's part.
            parts = {name: part for name, part in parts.items() if name in saved.parts}
        if inherited := continuation.inherited:
            inherit(engine, source, inherited)
            self._name_the_new(source, inherited)
        moments = continuation.loads_optimizer
        generators = engine.load(source, parts, weights=not inherited, moments=moments)
        callbacks.check_loaded()
        self.state.after_load(saved)
        with engine.world.raise_on_all_ranks():
            if not one_shots.restarts_the_count(continuation.acting) and "order" in saved.parts:
                self._check_order(source, saved.parts["order"], continuation.data.earlier)
        return generators

    def _name_the_new(self, source: Source, inherited: Mapping[str, str]) -> None:
        model = self.engine.model
        new = [name for name in (*model.parameters, *model.buffers) if name not in inherited]
        if kinds := dict.fromkeys(re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in new):
            self.warn(
                "%d tensor(s) are not in %s, and start with the values that model.custom gave "
                "them: %s.",
                *(len(new), source.location, ", ".join(kinds)),
            )

    def _use_threads(self, threads: int) -> None:
        """The thread count can change a CPU's sums, so it is pinned and recorded."""
        torch.set_num_threads(threads)
        self.environment["threads"] = threads

    def _check_order(self, source: Source, saved: Mapping[str, Any], index: DataIndex) -> None:
        if self.data.plain_order(index).checksum(saved["epoch"]) != saved["checksum"]:
            raise DataError(
                f"Epoch {saved['epoch']} is shuffled differently here than when {source.location} "
                f"was saved, with NumPy {source.description.environment.get('numpy')}. Install "
                "that release, or copy the run's train_data/ into the save folder."
            )
