"""Puts a run into the state of a checkpoint, or of its first step."""

from collections.abc import Mapping
from typing import Any

import torch

from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed import randomness
from olmo_resume.distributed.digests import as_hex
from olmo_resume.errors import CheckpointError, DataError
from olmo_resume.progress import Progress
from olmo_resume.trainer import one_shots
from olmo_resume.trainer.reconcile import Terms
from olmo_resume.trainer.run import Run


def begin_afresh(run: Run) -> None:
    config, size = run.config, run.config.device_train_microbatch_size
    _use_threads(run, config.threads or 1)
    run.engine.initialize()
    run.steering.microbatch_size = size if isinstance(size, int) else 0
    wanted = one_shots.set_in(config)  # There is nothing to reset yet, only data to pass over.
    one_shots.apply(run, {k: wanted[k] for k in ("epoch", "fast_forward_batches") if k in wanted})
    randomness.seed_rank(run.world.device, config.seed, run.world.rank, 0)
    run.digests = run.engine.digests()


def restore(run: Run, source: Source, terms: Terms) -> dict[str, str]:
    """Load the checkpoint, and act on the terms. Return the digests of the state as loaded."""
    world, engine, saved = run.world, run.engine, source.description
    _use_threads(run, terms.threads)
    run.beat("load")
    with world.together():
        source.load(engine.tensors if terms.loads_optimizer else engine.weights)
    with world.together():
        run.progress = saved.progress or Progress()
        _load_parts(run, source, saved.parts)
        rank_state = source.rank_state(world.rank)
        if not one_shots.restarts_the_count(terms.acting) and "order" in saved.parts:
            _check_order(run, source, saved.parts["order"])
    run.digests = engine.digests()
    loaded = run.digests.get()
    if not terms.loads_optimizer:
        del loaded["optimizer"]

    one_shots.apply(run, terms.acting)
    run.steering.microbatch_size = terms.microbatch_size
    if terms.branches or "steering" not in saved.parts:
        run.steering.floor, run.detector.episode = run.progress.step, None
        run.steering.acted = terms.acting
        run.steering.branch = as_hex(
            run.steering.branch, saved.progress and saved.progress.step, terms.changes, terms.acting
        )
    if not terms.loads_optimizer:
        run.digests = engine.digests()
    randomness.seed_rank(world.device, run.config.seed, world.rank, run.progress.step)
    if rank_state and "reset_trainer_state" not in terms.acting:
        randomness.restore_rank(world.device, rank_state)
    return loaded


def _use_threads(run: Run, threads: int) -> None:
    """The thread count can change a CPU's sums, so it is pinned and recorded."""
    torch.set_num_threads(threads)
    run.environment["threads"] = threads


def _load_parts(run: Run, source: Source, saved: Mapping[str, Any]) -> None:
    # Other software's checkpoints hold at most the optimizer's part; ours must hold them all.
    names = run.parts if source.description.run_id else run.parts.keys() & saved.keys()
    for name in names:
        try:
            run.parts[name].load_state_dict(saved[name])
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{source.location} lacks part of its {name} state ({error}). "
                "Pass an earlier checkpoint as --load_path."
            ) from None


def _check_order(run: Run, source: Source, saved: Mapping[str, Any]) -> None:
    if run.order.checksum(saved["epoch"]) != saved["checksum"]:
        raise DataError(
            f"Epoch {saved['epoch']} is shuffled differently here than when {source.location} was "
            f"saved, with NumPy {source.description.environment.get('numpy')}. Install that "
            "release, or copy the run's train_data/ into the save folder."
        )
