"""Finds the checkpoint that a start continues, and whether the save folder is that run's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from olmo_resume.checkpoint.layout import is_native
from olmo_resume.checkpoint.source import Source
from olmo_resume.compat.detect import latest_foreign, open_foreign
from olmo_resume.compat.olmo.own_saves import newer_unsharded
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.distributed.digests import as_hex
from olmo_resume.errors import CheckpointError, DamagedCheckpointError, StorageError, UserError
from olmo_resume.launch.launcher import is_restartable
from olmo_resume.storage.files import is_url, redact
from olmo_resume.tracking import history
from olmo_resume.trainer import unsharded
from olmo_resume.trainer.resume.folder import RunFolder

T = TypeVar("T")


def job_mark(config: TrainConfig) -> str:
    """The same for every attempt of one torchrun job."""
    return as_hex(os.environ.get("TORCHELASTIC_RUN_ID"), config_to_dict(config))


def _is_restart(folder: RunFolder) -> bool:
    """Whether torchrun has started this job again by itself, after a failure or a new node."""
    status = history.read_status(folder.path) or {}
    named = os.environ.get("TORCHELASTIC_RUN_ID", "none") != "none"
    unfinished = status.get("state") in ("running", "preempted", "failed")
    return (
        status.get("job") == job_mark(folder.config) and unfinished and (named or is_restartable())
    )


def load_origin(folder: RunFolder, load: Callable[[Source], T]) -> T | None:
    """Call `load` on every rank with the checkpoint to continue. None means a fresh start."""
    config, world, location = folder.config, folder.world, folder.config.load_path
    if config.try_load_latest_save or world.any(world.leads_node and _is_restart(folder)):
        step, newest = unsharded.newest(folder.path, world)
        newer = newest if step > max(folder.store.steps(), default=step) else None
        if (loaded := _try_unsharded(folder, newer, load)) is not None:
            return loaded
        if (loaded := folder.store.restore_newest(load)) is not None:
            return loaded
        location = world.on_rank_zero(lambda: _latest_foreign(config)) or location
    if not location:
        return None
    with world.together():
        native = world.leads_node and is_native(location)
    if world.any(native):
        newer = world.on_rank_zero(lambda: newer_unsharded(location))
        loaded = _try_unsharded(folder, newer, load)
        return folder.store.restore(location, load) if loaded is None else loaded
    return load(_open_foreign(folder, location))


def _try_unsharded(
    folder: RunFolder, location: str | None, load: Callable[[Source], T]
) -> T | None:
    """A config may ask for unsharded saves more often than for sharded ones, or for them alone."""
    if location is None or folder.config.checkpoint.node_local:
        return None
    try:
        return load(_open_foreign(folder, location))
    except DamagedCheckpointError as error:
        folder.recorder.warn("Falling back to a sharded checkpoint. %s", error)
        return None


def _open_foreign(folder: RunFolder, location: str) -> Source:
    with folder.world.together():
        if (source := open_foreign(location)) is None:
            raise CheckpointError(
                f"load_path {redact(location)} is not a checkpoint, nor a run folder that holds "
                "one. Check the path, or leave it out to start from step 0."
            )
    return source


def _latest_foreign(config: TrainConfig) -> str | None:
    folders = filter(None, (config.save_folder, config.remote_save_folder))
    return next(filter(None, map(latest_foreign, folders)), None)


def lies_in_folder(folder: RunFolder, source: Source) -> bool:
    config, location = folder.config, source.location
    if is_url(location):
        parent = redact(location).rstrip("/").rpartition("/")[0]
        inside = parent == redact(config.remote_save_folder or "").rstrip("/")
    else:
        folders = filter(None, (config.save_folder, config.remote_save_folder))
        inside = Path(location).resolve().parent in [Path(f).resolve() for f in folders]
    return folder.world.any(inside)


def was_set_aside(folder: RunFolder, source: Source) -> bool:
    aside = (folder.path / history.ABANDONED).resolve()
    return folder.world.any(Path(source.location).resolve().is_relative_to(aside))


def log_leads_to(folder: Path, source: Source) -> bool:
    """Whether the checkpoint lies on the history that the folder's log holds."""
    saved = source.description
    if saved.progress is None or "digests" not in saved.parts:
        return False
    if (step := saved.progress.step) == 0:
        return Path(source.location).resolve().parent == folder.resolve()
    row = next(history.read_rows(folder, step, step), {})
    return all(row.get(f"state/{k}_digest") == v for k, v in saved.parts["digests"].items())


def refuse_occupied_folder(folder: RunFolder, holds_ours: bool, source: Source | None) -> None:
    """A start that does not continue the folder's run may not take the folder unasked."""
    config = folder.config
    if config.save_overwrite or config.dry_run:
        return
    if not holds_ours:
        try:
            if not folder.world.on_rank_zero(lambda: _latest_foreign(config)):
                return
        except StorageError:
            return  # An outage need not hold up a start, since uploads overwrite nothing.
    folders = " or ".join(
        map(redact, filter(None, (config.save_folder, config.remote_save_folder)))
    )
    whose = f" of another run, or branch, than {source.location}" if source else ""
    raise UserError(
        f"{folders} already holds checkpoints{whose}. Pass --try_load_latest_save to continue "
        "them, another --save_folder to leave them be, or --save_overwrite to set them aside."
    )
