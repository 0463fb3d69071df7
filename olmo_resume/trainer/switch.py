"""The one operation behind a start, a stage, a rollback and a reload. All of it is collective.

It keeps the state, closes the trainer, builds another, and loads.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Source
from olmo_resume.config.in_force import StageConfig
from olmo_resume.data.index import DataIndex
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.progress import Progress
from olmo_resume.resume import one_shots
from olmo_resume.resume.compare import Continuation
from olmo_resume.resume.load import as_needed, load_checkpoint, loaded_digests
from olmo_resume.trainer.build import build_trainer
from olmo_resume.trainer.data.edits import carry_over
from olmo_resume.trainer.job import Job

T = TypeVar("T")


def switch(job: Job, stage: StageConfig, load: Callable[[Job], T]) -> T:
    """Give the job a trainer for these settings, and have `load` give it the state to go on from.

    The weights stay in place, with their compiled graphs, unless the settings shape them otherwise.
    """
    if job.built:
        job.built.close()
    job.built = build_trainer(job, stage, job.built)
    return load(job)


def from_memory(job: Job, *, earlier: DataIndex) -> None:
    """Go on with the state as it is, which counts in the `earlier` data."""
    job.state = carry_over(job.trainer.data, job.state, earlier)
    if isinstance(size := job.trainer.config.device_train_microbatch_size, int):
        job.state.steering.microbatch_size = size


def from_new_weights(job: Job) -> None:
    engine, config = job.trainer.engine, job.trainer.config
    _use_threads(job, config.threads or 1)
    engine.initialize()
    wanted = one_shots.set_in(config)  # There is nothing to reset yet, only data to pass over.
    pending = {key: value for key, value in wanted.items() if key not in one_shots.RESETS}
    _apply_one_shots(job, pending, earlier=job.trainer.data.index)
    engine.seed_generators(0)
    for extension in job.extensions:
        extension.after_load(job, fresh=True)
    engine.take_digests()


def from_checkpoint(job: Job, *, source: Source, continuation: Continuation) -> dict[str, str]:
    """Load it, apply the settings that differ, and return the digests of what was loaded."""
    engine = job.trainer.engine
    saved = continuation.saved
    pending = continuation.pending_one_shots
    _use_threads(job, continuation.threads)
    job.environment |= engine.use_kernels({} if continuation.reasons else saved.environment)
    if note := upgrade.note_on_readings(job.trainer.data.index, source.location):
        job.recorder.warn("%s", note)
    job.beat("load")
    source = as_needed(source, continuation, engine)
    generators = _load(job, source, continuation)
    for extension in job.extensions:
        extension.after_load(job, fresh=False)
    digests = loaded_digests(engine, source, continuation)

    _apply_one_shots(job, pending, earlier=continuation.data.earlier)
    job.state.steering.microbatch_size = continuation.microbatch_size
    if continuation.branches or saved.steering is None:
        begin_branch(job, continuation)
    if not continuation.loads_optimizer:
        engine.take_digests()
    starts_anew = "reset_trainer_state" in pending
    engine.seed_generators(job.state.progress.step, None if starts_anew else generators)
    return digests


def begin_branch(job: Job, continuation: Continuation) -> None:
    job.state.begin_branch(continuation.settings_digest)
    job.state.steering.one_shots_at_branch = continuation.pending_one_shots


def _load(job: Job, source: Source, continuation: Continuation) -> bytes | None:
    parts = job.state.parts
    warn = job.recorder.warn
    saved = continuation.saved
    wanted = parts.built_in
    if not continuation.restarts_count:
        inherited = continuation.inherited or {}
        for note in parts.callbacks.follow(source.description, job.world, inherited):
            warn("%s", note)
        wanted |= parts.callbacks.parts
    generators = load_checkpoint(
        source, continuation, engine=job.trainer.engine, parts=wanted, warn=warn
    )
    parts.callbacks.check_loaded()
    parts.evaluation.unfinished = None  # Only a job's start takes one up.
    job.state = job.state.at(saved.progress or Progress())
    with job.world.raise_on_all_ranks():
        _check_order(job, continuation)
    return generators


def _check_order(job: Job, continuation: Continuation) -> None:
    saved, order = continuation.saved, continuation.saved.evidence.order
    if order is None or continuation.restarts_count:
        return
    found = job.trainer.data.plain_order(continuation.data.earlier).checksum(order["epoch"])
    if found != order["checksum"]:
        raise DataError(
            f"Epoch {order['epoch']} is shuffled differently here than when {saved.location} "
            f"was saved, with NumPy {saved.environment.get('numpy')}. Install "
            "that release, or copy the run's train_data/ into the save folder."
        )


def _apply_one_shots(job: Job, pending: Mapping[str, Any], *, earlier: DataIndex) -> None:
    """Act on a state that has just been loaded or made, and that counts in the `earlier` data."""
    trainer = job.trainer
    parts = job.state.parts
    progress = job.state.progress
    if one_shots.restarts_the_count(pending):
        parts.reset()
        progress, earlier = Progress(), trainer.data.index
    if "reset_optimizer_state" in pending:
        trainer.engine.optimizer.reset()
        parts.skip_history.reset()
        if "reset_trainer_state" not in pending:
            parts.steering.optimizer_reset = [progress.step, progress.tokens]
    if pending.get("epoch", progress.epoch) != progress.epoch:
        if parts.mixture.current:
            raise ConfigError(
                f"epoch: {pending['epoch']} cannot act on a mixture, in which each file has its "
                "own place. Remove it, or pass over batches with fast_forward_batches."
            )
        progress = replace(progress, epoch=pending["epoch"], position=0)
    job.state = job.state.at(progress)
    from_memory(job, earlier=earlier)
    if batches := pending.get("fast_forward_batches"):
        job.state = job.state.at(job.timetable.after_skipping(job.state.progress, batches))
    parts.steering.one_shots = one_shots.set_in(trainer.config)


def _use_threads(job: Job, threads: int) -> None:
    """The thread count can change a CPU's sums, so it is pinned and recorded."""
    torch.set_num_threads(threads)
    job.environment["threads"] = threads
