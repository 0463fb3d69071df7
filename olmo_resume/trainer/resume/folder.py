"""Takes the save folder for one trainer, and keeps its history in one line."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig, config_to_yaml
from olmo_resume.distributed.world import World
from olmo_resume.errors import UserError
from olmo_resume.storage.files import Lock, locking, write_atomically
from olmo_resume.tracking import history
from olmo_resume.trainer import unsharded
from olmo_resume.trainer.recorder import Recorder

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


@dataclass
class RunFolder:
    """The save folder, on every disk that holds it. Its methods are collective."""

    config: TrainConfig
    world: World
    store: CheckpointStore
    recorder: Recorder

    @property
    def path(self) -> Path:
        return Path(self.config.save_folder)

    def branch_name(self, step: int) -> str:
        stamp = self.world.broadcast(time.time())
        clock = time.strftime("%Y%m%dT%H%M%S", time.gmtime(stamp)) + f"{stamp % 1:.3f}"[1:]
        return f"{clock}-after-step{step}" if step >= 0 else f"{clock}-all"

    def set_aside_checkpoints(self, step: int, name: str, run_id: str) -> None:
        """Move those after `step` to `abandoned/NAME/`. Step -1 stands for all."""
        self.store.set_aside_after(step, name, run_id)
        with self.world.together():
            if self.recorder.keeps_folder:
                unsharded.set_aside_after(self.path, step, self.path / history.ABANDONED / name)

    def rewind_logs(self, step: int, name: str) -> str | None:
        """Move the rows after `step` too. Return the name if anything at all was set aside."""
        aside = self.path / history.ABANDONED / name
        with self.world.together():
            if self.recorder.log:
                self.recorder.log.rewind(step, name)
                if aside.exists() and (self.path / "config.yaml").exists():
                    shutil.copyfile(self.path / "config.yaml", aside / "config.yaml")
        if self.config.checkpoint.node_local:
            self._level_logs()
        return self.world.broadcast(name if aside.exists() else None)

    def write_config(self) -> None:
        with self.world.together():
            if self.recorder.keeps_folder:
                write_atomically(self.path / "config.yaml", config_to_yaml(self.config))

    def _level_logs(self) -> None:
        """Give a node whose disk is new or stale the rows that it lacks, from one that has them."""
        world, runlog = self.world, self.recorder.log
        with world.together():
            mine = (history.last_row(self.path) or {"step": 0})["step"] if runlog else None
        held = {rank: step for rank, step in enumerate(world.gather(mine)) if step is not None}
        donor, first = max(held, key=held.__getitem__), min(held.values()) + 1
        for start in range(first, held[donor] + 1, 1000):
            rows, indices = [], {}
            with world.together():
                if world.rank == donor:
                    rows = list(history.read_rows(self.path, start, start + 999))
                    indices = dict(history.read_indices(self.path, start, start + 999))
            rows, indices = world.broadcast((rows, indices), donor)
            with world.together():
                for row in rows:
                    if runlog and row["step"] > held[world.rank]:
                        runlog.append(row, indices.get(row["step"]))
