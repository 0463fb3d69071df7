"""Makes sure, at a start, that the folder holds a checkpoint for a rollback to return to."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.shards import Shard, equal_share
from olmo_resume.errors import CheckpointError, OlmoResumeError
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.saved import SavedRun
from olmo_resume.resume.steering import Steering

log = logging.getLogger(__name__)


def ensure(
    folder: RunFolder,
    steering: Steering,
    *,
    step: int,
    target: int,
    run_id: str,
    saved_run_id: str | None,
    beat: Callable[[str], None],
) -> None:
    """If there is none up to step `target`, copy one from the folder that the run has left, or
    else limit how far back a rollback may go."""
    held = folder.store.steps()
    reach = range(steering.earliest_rollback_step, target + 1)
    if target >= step or any(saved in reach for saved in held):
        return
    beat("load")
    if not _copy_earlier(folder, steering, reach, run_id=run_id, saved_run_id=saved_run_id):
        steering.earliest_rollback_step = min([step, *(saved for saved in held if saved > target)])
        folder.recorder.warn(
            "There is no checkpoint from step %d to %d, so no rollback goes before step %d. "
            "If a spike comes that soon, this run will part from one that had kept them.",
            reach[0],
            target,
            steering.earliest_rollback_step,
        )


def _copy_earlier(
    folder: RunFolder, steering: Steering, reach: range, *, run_id: str, saved_run_id: str | None
) -> bool:
    """Save again, here, a checkpoint of the folder that `load_path` is or lies in."""
    store = folder.store
    world = folder.world
    load_path = folder.config.load_path
    if folder.pending or not load_path:
        return False

    def read(source: Source) -> tuple[Source, dict[str, Shard], bytes]:
        saved = SavedRun.of(source)
        if saved.run_id != saved_run_id or not _leads_here(steering, saved):
            raise CheckpointError(f"{source.location} is of another run or branch.")
        rank, ranks = world.rank, world.size
        tensors = {
            name: equal_share(spec.shape, getattr(torch, spec.dtype), rank, ranks)
            for name, spec in source.specs.items()
        }
        with world.raise_on_all_ranks():
            source.load(tensors)
        return source, tensors, source.rank_state(world.rank) or b""

    store.wait()  # Apart, as this folder's own failure must not pass for the other's.
    try:
        beside = store.catalog_at(load_path, whole_run=True).current
        fitting = [each for each in beside if each.step in reach and not each.unsharded]
        found = store.restore_first(fitting, read, own=False)
    except OlmoResumeError as error:
        log.info("No earlier checkpoint can be brought along. %s", error)
        return False
    if found is None:
        return False
    source, tensors, rank_state = found
    log.info("%s is copied here too, in case of a rollback.", source.location)
    description = replace(source.description, run_id=run_id)
    store.save(description, tensors, rank_state, ephemeral=False, protect_from=reach[-1])
    return True


def _leads_here(now: Steering, saved: SavedRun) -> bool:
    """Whether steps from that checkpoint, under today's decisions, arrive at today's state."""
    made = len(saved.rollbacks)
    predates_the_change = saved.step == now.earliest_rollback_step
    return (
        (predates_the_change or saved.settings_digest == now.branch)
        and saved.rollbacks == now.rollbacks[:made]
        and all(saved.step <= later["to_step"] for later in now.rollbacks[made:])
    )
