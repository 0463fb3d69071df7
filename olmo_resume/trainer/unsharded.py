"""Saves in classic OLMo's unsharded format, beside the checkpoints that resumes use."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.checkpoint.source import Description, Source, TensorSpec
from olmo_resume.compat.detect import open_foreign
from olmo_resume.compat.olmo.own_saves import unsharded_saves
from olmo_resume.compat.olmo.writer import write_unsharded
from olmo_resume.config import TrainConfig
from olmo_resume.distributed.randomness import capture_rank
from olmo_resume.distributed.world import World
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import OlmoResumeError, StorageError
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

_LINK = "latest-unsharded"
_SECONDS_BETWEEN_UPLOAD_TRIES = 15.0


class _LiveState(Source):
    """The running state, for rank 0 to read one tensor at a time while the others `serve`."""

    def __init__(
        self, engine: TransformerEngine, description: Description, beat: Callable[[str], None]
    ) -> None:
        self._world, self._tensors, self._beat = engine.world, engine.tensors, beat
        self._rank_states = self._world.gather(capture_rank(self._world.device))
        self.location, self.format, self.description = (
            engine.config.save_folder,
            "live",
            description,
        )
        self.specs = {name: TensorSpec(s.shape, "float32") for name, s in self._tensors.items()}

    def rank_state(self, rank: int) -> bytes | None:
        return self._rank_states[rank] if rank < len(self._rank_states) else None

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._collect(*self._world.broadcast((name, start, stop))).cpu()

    def serve(self) -> None:
        while (request := self._world.broadcast(None)) is not None:
            self._collect(*request)

    def _collect(self, name: str, start: int, stop: int) -> Tensor:
        self._beat("unsharded save")
        shard = self._tensors[name]
        rows = shard.local.new_zeros((stop - start, *shard.shape[1:]))
        first, last = max(start, shard.first_row), min(stop, shard.first_row + len(shard.local))
        if shard.primary and first < last:
            held = shard.local[first - shard.first_row : last - shard.first_row]
            rows[first - start : last - start] = held
        dist.reduce(rows.view(torch.int32), 0)  # As integers: adding 0.0 would turn -0.0 to 0.0.
        return rows


def save(
    config: TrainConfig,
    engine: TransformerEngine,
    description: Description,
    uploads: dict[Path, threading.Thread],
    beat: Callable[[str], None],
) -> Path:
    assert description.progress is not None
    path = Path(config.save_folder, f"step{description.progress.step}-unsharded")
    world, state = engine.world, _LiveState(engine, description, beat)
    with world.together():
        if world.rank:
            state.serve()
        else:
            try:
                _write(config, state, path, uploads)
            finally:
                world.broadcast(None)
    return path


def _write(
    config: TrainConfig, state: Source, path: Path, uploads: dict[Path, threading.Thread]
) -> None:
    folder, run_id = path.parent, state.description.run_id
    if path in unsharded_saves(folder).values():
        return  # Later ones were set aside at the start, so this one holds the same state.
    if path.exists():
        return log.warning("%s is classic OLMo's own, so it is kept and not saved anew.", path)
    write_unsharded(state, path)
    log.info("Saved %s.", path)
    _point_link(folder)
    if config.remote_save_folder:
        upload = threading.Thread(
            target=_upload, args=(path, config.remote_save_folder, run_id), daemon=True
        )
        upload.start()
        uploads[path] = upload
    if (kept := config.save_num_unsharded_checkpoints_to_keep) > 0 and not config.dry_run:
        for _, old in list(unsharded_saves(folder).items())[:-kept]:
            if old not in uploads or not uploads[old].is_alive():
                shutil.rmtree(old)


def _upload(path: Path, remote_folder: str, run_id: str) -> None:
    """Try until it is there, or is set aside. Retention spares it meanwhile."""
    target = remote.join(remote_folder, path.name)
    while path.exists():
        try:  # OLMo takes a remote folder for whole once it has its config.
            if remote.exists(config := remote.join(target, "config.yaml")):
                there = open_foreign(target)
                if there is None or there.description.run_id != run_id:
                    return log.warning("%s is another run's, and is kept.", redact(target))
                remote.delete(config)  # It is from a branch that this run has left.
            for file in sorted(path.iterdir(), key=lambda file: file.name == "config.yaml"):
                remote.upload(file, remote.join(target, file.name))
            return
        except (OlmoResumeError, OSError) as error:
            log.warning("%s is not yet uploaded, and will be tried again: %s", path, error)
            time.sleep(_SECONDS_BETWEEN_UPLOAD_TRIES)


def wait_for_uploads(
    config: TrainConfig, world: World, uploads: dict[Path, threading.Thread], seconds: float | None
) -> None:
    """With `seconds`, the job is short of time, and what is unsent is only warned of."""
    timeout = config.checkpoint.upload_timeout
    deadline = time.monotonic() + (timeout if seconds is None else min(seconds, timeout))
    with world.together():
        for path, upload in uploads.items():
            upload.join(max(deadline - time.monotonic(), 0))
            if upload.is_alive() and seconds is not None:
                log.warning("%s is whole, but not yet uploaded. Copy it by hand.", path)
            elif upload.is_alive():
                raise StorageError(
                    f"{path} did not reach {redact(str(config.remote_save_folder))} within "
                    "checkpoint.upload_timeout. It is whole: copy it there by hand."
                )


def newest(folder: Path, world: World) -> tuple[int, str]:
    """The step and place of this run's last unsharded save; step -1 if it has none."""
    saves = world.on_rank_zero(lambda: unsharded_saves(folder))
    step = max(saves, default=-1)
    return step, str(folder / f"step{step}-unsharded")


def set_aside_after(folder: Path, step: int, aside: Path) -> None:
    if later := [path for saved, path in unsharded_saves(folder).items() if saved > step]:
        aside.mkdir(parents=True, exist_ok=True)
        for path in later:
            path.rename(aside / path.name)
        _point_link(folder)


def _point_link(folder: Path) -> None:
    link, saves = folder / _LINK, unsharded_saves(folder)
    if link.is_symlink():
        link.unlink()
    if saves and not link.exists():
        link.symlink_to(saves[max(saves)].name)
