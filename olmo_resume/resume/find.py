"""Finds out what the plan needs to know of the folders, and opens the checkpoints. Collective."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.memory.source import IN_MEMORY
from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.detect import latest_foreign, open_foreign
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.distributed.digests import as_hex
from olmo_resume.distributed.world import World
from olmo_resume.errors import CheckpointError, StorageError
from olmo_resume.launch import attempt
from olmo_resume.launch.launcher import is_restartable, note_checkpoint
from olmo_resume.resume.decide import Choice, Place, StartContext
from olmo_resume.resume.folder.decisions import written_decisions
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.plan import CheckpointPlacement, SharedUploads
from olmo_resume.resume.saved import SavedRun
from olmo_resume.runs import history
from olmo_resume.storage.files import is_url, redact

T = TypeVar("T")


def job_digest(config: TrainConfig) -> str:
    """The same for every attempt of one torchrun job."""
    return as_hex(os.environ.get("TORCHELASTIC_RUN_ID"), config_to_dict(config))


def scan_folders(folder: RunFolder) -> tuple[Catalog, StartContext]:
    config = folder.config
    world = folder.world
    store = folder.store
    has_saved = world.any(bool(os.environ.get("OLMO_RESUME_EXPECT_CHECKPOINT")))
    if (remote := store.remote) is not None:
        remote.used = any(folder.on_each_disk(lambda path: _has_used(path, remote.url)))
        remote.used |= has_saved  # New nodes have no events to tell by.
    catalog, statuses = store.catalog(), folder.statuses()
    note_checkpoint(max((checkpoint.step for checkpoint in catalog.current), default=0))
    store.offer_snapshot(catalog)
    # torchrun starts a job again by itself after a failure, or when a node joins.
    restartable = os.environ.get("TORCHELASTIC_RUN_ID", "none") != "none" or is_restartable()
    unfinished = [s for s in statuses if s.get("state") in ("running", "preempted", "failed")]
    restarted = restartable and job_digest(config) in (status.get("job") for status in unfinished)
    kinds = set(world.gather(_load_path_kind(config)))
    had_saved = any(status.get("saved_step") for status in statuses)
    emptied = folder.on_each_disk(layout.emptied_steps) if had_saved else []
    time_ns, new_run_id = world.broadcast((store.now_ns(), uuid.uuid4().hex))
    context = StartContext(
        time_ns=time_ns,
        new_run_id=new_run_id,
        hosts=tuple(dict.fromkeys(world.hosts)) if catalog.pooled else (),
        load_path_is=kinds.pop() if len(kinds) == 1 else "elsewhere",
        classic=None if catalog.current else world.on_rank_zero(lambda: _classic(config, catalog)),
        restarted=world.any(restarted or attempt.began() is not None),
        has_saved=has_saved,
        half_cleared=next(filter(None, (status.get("set_aside") for status in statuses)), None),
        purged=tuple(name for names in emptied for name in names),
        statuses=tuple(statuses),
    )
    return catalog, context


def _has_used(folder: Path, url: str) -> bool:
    places = (e.get("location") or e.get("checkpoint") for e in history.read_events(folder))
    return any(str(place).startswith(f"{url}/") for place in places)


def canonical(location: str) -> str:
    location = blobs.plain(location)
    return redact(location) if is_url(location) else os.path.realpath(location)


def _is_run_folder(config: TrainConfig, location: str) -> bool:
    folders = filter(None, (config.save_folder, config.remote_save_folder))
    return canonical(location) in map(canonical, folders)


def _load_path_kind(config: TrainConfig) -> Literal["this run", "its latest link", "elsewhere"]:
    if config.load_path and _is_run_folder(config, config.load_path):
        return "this run"
    parent, name = os.path.split(blobs.plain(config.load_path or ""))
    is_link = name == layout.LATEST and _is_run_folder(config, parent or ".")
    return "its latest link" if is_link else "elsewhere"


def _classic(config: TrainConfig, catalog: Catalog) -> str | None:
    folders = (config.save_folder, None if catalog.outage else config.remote_save_folder)
    ours = {checkpoint.location for checkpoint in catalog.checkpoints}
    found = map(latest_foreign, filter(None, folders))
    return next((location for location in found if location and location not in ours), None)


def load_choice(
    folder: RunFolder, catalog: Catalog, choice: Choice, load: Callable[[Source], T]
) -> T | None:
    """Call `load` with the first good checkpoint of the choice. None if it is for new weights."""
    config = folder.config
    store = folder.store
    location = choice.location
    open_other = partial(_open_other, folder.world)
    if choice.checkpoints:
        own = not (config.dry_run or (config.eval_on_load and config.stop_after == 0))
        return store.restore_first(
            choice.checkpoints, load, own=own, outage=catalog.outage, open_unsharded=open_other
        )
    if location is None:
        return None
    if not location.startswith("hf://") and (there := store.catalog_at(location)).current:
        checkpoints = there.current[: 1 if there.named else None]
        return store.restore_first(checkpoints, load, own=False, open_unsharded=open_other)
    source = open_other(location)
    if source.description.run_id:
        source.head = folder.world.on_rank_zero(lambda: _unsharded_head(catalog, source.location))
    return load(source)


def _open_other(world: World, location: str) -> Source:
    with world.raise_on_all_ranks():
        if (source := open_foreign(location)) is None:
            raise CheckpointError(
                f"load_path {redact(location)} is not a checkpoint, nor a run folder that holds "
                "one. Check the path, or leave it out to start from step 0."
            )
    return source


def _unsharded_head(catalog: Catalog, location: str) -> Head | None:
    known = (c for c in catalog.checkpoints if canonical(c.location) == canonical(location))
    return next((checkpoint.head for checkpoint in known), None)


def placement_of(
    saved: SavedRun, folder: RunFolder, catalog: Catalog, context: StartContext, *, by_name: bool
) -> CheckpointPlacement:
    place = _place_of(saved, folder, catalog)
    is_new_folder = not any(context.statuses)
    return CheckpointPlacement(
        place=place,
        by_name=by_name,
        # Nodes may differ in run_name, and must still agree on the run's id.
        renamed=folder.world.broadcast(saved.config.get("run_name") != folder.config.run_name),
        written_rollbacks=() if place == "outside" else written_decisions(folder, catalog),
        shared_uploads=_shared_uploads(saved, folder, catalog) if is_new_folder else None,
    )


def _place_of(saved: SavedRun, folder: RunFolder, catalog: Catalog) -> Place:
    if saved.location == IN_MEMORY:
        return "inside"
    parent = os.path.dirname(canonical(saved.location))
    above, name = os.path.split(os.path.dirname(parent))
    run_folder = above if name == layout.ABANDONED else parent
    if folder.world.any(_is_run_folder(folder.config, run_folder)):
        return "inside"
    if catalog.run_id is None or saved.run_id != catalog.run_id:
        return "outside"
    leads = folder.world.on_rank_zero(lambda: log_leads_to(folder.path, saved))
    return "copy" if leads else "outside"


def log_leads_to(folder: Path, saved: SavedRun) -> bool:
    """Whether the checkpoint lies on the history that the folder's log holds."""
    if saved.progress is None or (digests := saved.evidence.digests) is None:
        return False
    if saved.step == 0:
        return Path(saved.location).resolve().parent == folder.resolve()
    row = next(history.read_rows(folder, saved.step, saved.step), {})
    return all(row.get(f"state/{name}_digest") == digest for name, digest in digests.items())


def _shared_uploads(saved: SavedRun, folder: RunFolder, catalog: Catalog) -> SharedUploads | None:
    config, world = folder.config, folder.world
    if not (config.remote_save_folder and config.load_path):
        return None
    if config.dry_run or (config.eval_on_load and config.stop_after == 0):
        return None
    theirs = saved.config.get("remote_save_folder")
    shared = bool(theirs) and canonical(str(theirs)) == canonical(config.remote_save_folder)
    shared |= bool(saved.run_id) and saved.run_id == catalog.run_id
    save_folder = saved.config.get("save_folder") or "."
    if world.any(not shared or canonical(save_folder) == canonical(config.save_folder)):
        return None
    step = None
    if not world.any(config.load_path.startswith("hf://")):
        with suppress(CheckpointError, StorageError):  # It need not be there still.
            named = folder.store.catalog_at(config.load_path).current[:1]
            step = next((c.step for c in named if c.head and c.head.run_id == saved.run_id), None)
    if not saved.run_id and saved.progress:  # OLMo's checkpoints name no run.
        step = saved.step
    return SharedUploads(save_folder=save_folder, named_step=step)
