"""Takes the save folder for one trainer, and keeps its history in one line."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from olmo_resume.config import config_to_yaml
from olmo_resume.errors import UserError
from olmo_resume.storage.files import Lock, locking, write_atomically
from olmo_resume.tracking import history
from olmo_resume.trainer import unsharded
from olmo_resume.trainer.run import Run

log = logging.getLogger(__name__)

_SECONDS_TO_WAIT_FOR_LOCK = 5.0  # The ranks of a job that was just killed may still be dying.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder until the block ends or the process dies, however it dies."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(locking(folder / ".lock", _SECONDS_TO_WAIT_FOR_LOCK))
        except OSError as error:
            raise UserError(
                f"Cannot write to save_folder {folder}: {error.strerror}. "
                "Pass another --save_folder."
            ) from None
        if lock is Lock.BUSY:
            raise UserError(
                f"Another trainer is running in {folder}. Stop it first (creating the file "
                f"{folder / 'STOP'} asks it to), or pass another --save_folder."
            )
        if lock is Lock.UNSUPPORTED:
            log.warning("%s has no locks: start only one trainer on it.", folder)
        yield


def branch_name(run: Run, step: int) -> str:
    stamp = run.world.broadcast(time.time())
    clock = time.strftime("%Y%m%dT%H%M%S", time.gmtime(stamp)) + f"{stamp % 1:.3f}"[1:]
    return f"{clock}-after-step{step}" if step >= 0 else f"{clock}-all"


def set_aside_checkpoints(run: Run, step: int, name: str) -> None:
    """Move those after `step` to `abandoned/NAME/`. Step -1 stands for all."""
    run.store.set_aside_after(step, name, run.run_id)
    with run.world.together():
        if run.recorder.keeps_folder:
            unsharded.set_aside_after(run.folder, step, run.folder / history.ABANDONED / name)


def rewind_logs(run: Run, step: int, name: str) -> str | None:
    """Move the rows after `step` too. Return the name if anything at all was set aside."""
    aside = run.folder / history.ABANDONED / name
    with run.world.together():
        if run.recorder.log:
            run.recorder.log.rewind(step, name)
            if aside.exists() and (run.folder / "config.yaml").exists():
                shutil.copyfile(run.folder / "config.yaml", aside / "config.yaml")
    if run.config.checkpoint.node_local:
        _level_logs(run)
    return run.world.broadcast(name if aside.exists() else None)


def write_config(run: Run) -> None:
    with run.world.together():
        if run.recorder.keeps_folder:
            write_atomically(run.folder / "config.yaml", config_to_yaml(run.config))


def _level_logs(run: Run) -> None:
    """Give a node whose disk is new or stale the rows that it lacks, from one that has them."""
    world, runlog = run.world, run.recorder.log
    with world.together():
        mine = (history.last_row(run.folder) or {"step": 0})["step"] if runlog else None
    held = {rank: step for rank, step in enumerate(world.gather(mine)) if step is not None}
    donor, first = max(held, key=held.__getitem__), min(held.values()) + 1
    for start in range(first, held[donor] + 1, 1000):
        rows, indices = [], {}
        with world.together():
            if world.rank == donor:
                rows = list(history.read_rows(run.folder, start, start + 999))
                indices = dict(history.read_indices(run.folder, start, start + 999))
        rows, indices = world.broadcast((rows, indices), donor)
        with world.together():
            for row in rows:
                if runlog and row["step"] > held[world.rank]:
                    runlog.append(row, indices.get(row["step"]))
