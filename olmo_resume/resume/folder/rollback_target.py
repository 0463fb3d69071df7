"""Makes sure, at a start, that the folder holds a checkpoint for a rollback to return to."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.distributed.shards import Shard, equal_share
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import CheckpointError, OlmoResumeError
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.steering import Steering
from olmo_resume.trainer.state import Timetable, TrainState

log = logging.getLogger(__name__)


def ensure(
    folder: RunFolder,
    engine: TransformerEngine,
    timetable: Timetable,
    run_id: str | None,
    beat: Callable[[str], None],
) -> None:
    """If there is none, copy one from the folder that run `run_id` has left, or else limit how
    far back a rollback may go."""
    state, load_path = timetable.state, None if folder.pending else folder.config.load_path
    target, step = timetable.earliest_rollback, state.progress.step
    if target is None or target >= step:
        return
    held, reach = folder.store.steps(), range(state.steering.floor, target + 1)
    if any(saved in reach for saved in held):
        return
    beat("load")
    if not load_path or not _copy_earlier(folder.store, engine, state, load_path, run_id, reach):
        state.steering.floor = min([step, *(saved for saved in held if saved > target)])
        folder.recorder.warn(
            "There is no checkpoint from step %d to %d, so no rollback goes before step %d. "
            "If a spike comes that soon, this run will part from one that had kept them.",
            *(reach[0], target, state.steering.floor),
        )


def _copy_earlier(
    store: CheckpointStore,
    engine: TransformerEngine,
    state: TrainState,
    load_path: str,
    run_id: str | None,
    reach: range,
) -> bool:
    """Save again, here, a checkpoint of the folder that `load_path` is or lies in."""

    def read(source: Source) -> tuple[Source, dict[str, Shard], bytes]:
        saved = source.description
        if saved.run_id != run_id or not _leads_here(state.steering, saved):
            raise CheckpointError(f"{source.location} is of another run or branch.")
        rank, ranks = engine.world.rank, engine.world.size
        tensors = {
            name: equal_share(spec.shape, getattr(torch, spec.dtype), rank, ranks)
            for name, spec in source.specs.items()
        }
        with engine.world.raise_on_all_ranks():
            source.load(tensors)
        return source, tensors, source.rank_state(engine.world.rank) or b""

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
    description = replace(source.description, run_id=state.run_id)
    store.save(description, tensors, rank_state, ephemeral=False, protect_from=reach[-1])
    return True


def _leads_here(now: Steering, saved: Description) -> bool:
    """Whether steps from that checkpoint, under today's decisions, arrive at today's state."""
    assert saved.progress is not None
    step, then = saved.progress.step, saved.parts["steering"]
    made = len(then["rollbacks"])
    return (
        (step == now.floor or then["branch"] == now.branch)  # The floor's predates the change.
        and then["rollbacks"] == now.rollbacks[:made]
        and all(step <= later["to_step"] for later in now.rollbacks[made:])
    )
