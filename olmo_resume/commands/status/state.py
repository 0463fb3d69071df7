"""How a run is doing, from its folder alone. Nothing there is changed."""

import fcntl
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.manifest import read_manifest
from olmo_resume.config import TrainConfig, config_from_dict, config_to_dict, read_yaml
from olmo_resume.errors import CheckpointError, ConfigError, UserError
from olmo_resume.launch.left_out import left_out
from olmo_resume.optim.schedule import spans
from olmo_resume.optim.stage_schedules import tokens_by
from olmo_resume.progress import Progress
from olmo_resume.runs import history
from olmo_resume.runs.failures import TRAINING_SHARE, find_failures, number_in
from olmo_resume.runs.timeline import Timeline
from olmo_resume.storage import links
from olmo_resume.storage.files import is_url, redact


def run_status(run: str) -> dict[str, Any]:
    """The result is JSON, with None for what is not known."""
    folder = Path(run).expanduser()
    names = ".lock", history.EVENTS, history.METRICS
    if is_url(run) or not any((folder / name).exists() for name in names):
        return _of_checkpoints(run if is_url(run) else str(folder))
    is_new = (folder / ".lock").exists() and not history.read_events(folder)
    timeline = None if is_new else Timeline(folder)  # It refuses what is no run folder.
    status = history.read_status(folder) or {}
    row = history.last_row(folder) or {}
    step: int = _number(row, "step") or _number(status, "step") or 0
    stage = timeline and timeline.stage_of(step + 1)
    config = _config(folder, timeline, step + 1)
    now = time.time()
    times = (_number(status, "time"), _number(row, "throughput/time"))
    heard = max(filter(None, times), default=None)
    state = status.get("state", "unknown")
    quiet_seconds = heard and max(now - heard, 0.0)
    alive = _is_locked(folder)
    if not alive and state == "running" and (alive is None or not _ran_here(folder)):
        # Another machine's lock may not show here. A job that is silent for longer ends itself.
        alive = (quiet_seconds or 0) < (config or TrainConfig()).hang_timeout
    if state == "running" and not alive:
        state = "dead"
    elif alive and not status:
        state = "starting"

    saved = next(iter(Catalog([layout.list_run(str(folder))]).current), None)
    speed = _number(row, "throughput/tokens_per_second")
    last_step, tokens_left = _rest(config, row, step, saved.location if saved else None)
    return {
        "state": state,
        "alive": bool(alive),
        "reason": status.get("reason"),
        "step": step,
        "last_step": last_step,
        "stage": stage and stage.stage,
        "tokens": _number(row, "throughput/total_tokens"),
        "loss": _number(row, "train/CrossEntropyLoss"),
        "tokens_per_second": speed,
        "seconds_since_heard": quiet_seconds,
        "saved_step": saved and saved.step,
        "checkpoint": saved and saved.location,
        "seconds_since_save": saved and _age(saved.location, now),
        "seconds_left": tokens_left / speed if tokens_left is not None and speed else None,
        "training_share": number_in(row, TRAINING_SHARE),
        "audited_step": _number(status, "audited_step"),
        "failures": [asdict(each) for each in find_failures(timeline)] if timeline else [],
        "left_out": left_out(folder),
        "slow": _slow_ranks(timeline),
    }


def _of_checkpoints(run: str) -> dict[str, Any]:
    """A remote folder has no lock and no status, so its newest checkpoint is all there is."""
    saves = layout.find(run).current
    if not saves or not (head := saves[-1].head):
        raise UserError(
            f"{redact(run)} holds no log of a run, and no checkpoint of this trainer. "
            "Give a run's save_folder, or its remote_save_folder."
        )
    location = saves[-1].location
    saved, last_step = read_manifest(location).description, None
    with suppress(ConfigError):
        last_step, _ = _rest(config_from_dict(saved.config), {}, head.step, location)
    return {
        "state": "unknown",
        "alive": None,
        "reason": "this folder has only checkpoints, and its save_folder says more",
        "step": head.step,
        "last_step": last_step,
        "stage": len(saved.parts.get("stages", {}).get("past", [])) or None,
        "tokens": saved.progress and saved.progress.tokens,
        **dict.fromkeys(("loss", "tokens_per_second", "seconds_since_heard", "seconds_left")),
        "saved_step": head.step,
        "checkpoint": redact(location),
        "seconds_since_save": max(time.time() - head.saved_ns / 1e9, 0.0),
        **dict.fromkeys(("training_share", "audited_step", "failures", "left_out", "slow")),
    }


def _slow_ranks(timeline: Timeline | None) -> list[str]:
    """In words. Only the last job's ranks still matter."""
    audits = timeline.launches[-1].named("audit") if timeline and timeline.launches else []
    return [f"{event.detail}." for event in audits if event.result == "slow"]


def _number(record: dict[str, Any], key: str) -> Any:
    return record[key] if type(record.get(key)) in (int, float) else None


def _config(folder: Path, timeline: Timeline | None, step: int) -> TrainConfig | None:
    """The settings in force at that step, and the stages to come."""
    with suppress(ConfigError):
        settings = config_to_dict(config_from_dict(read_yaml(folder / "config.yaml")))
        if timeline and (event := timeline.stage_of(step)):
            coming = settings["stages"][event.stage :]
            timeline.rewind(settings, step)
            settings["stages"] = coming
        return config_from_dict(settings)
    return None


def _age(checkpoint: str, now: float) -> float | None:
    with suppress(OSError):  # A live job may have pruned it just now.
        return max(now - Path(checkpoint).stat().st_mtime, 0.0)
    return None


def _is_locked(folder: Path) -> bool | None:
    """None where that cannot be told. A starting job waits longer than this holds the lock."""
    try:
        if links.has_foreign_lock(folder):
            return False
        with (folder / links.LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    except OSError:
        return None
    return False


def _ran_here(folder: Path) -> bool:
    starts = [event for event in history.read_events(folder) if event["event"] == "start"]
    nodes = starts[-1].get("nodes") if starts else None
    return not nodes or nodes[0].get("host") == socket.gethostname()


def _rest(
    config: TrainConfig | None, row: dict[str, Any], step: int, checkpoint: str | None
) -> tuple[int | None, int | None]:
    """The last step, and the tokens until then."""
    if config is None:
        return None, None
    keys = "data/epoch", "data/position", "data/batch_size", "throughput/total_tokens"
    epoch, position, size, tokens = (_number(row, key) or 0 for key in keys)
    progress, instances = Progress(step, epoch, position + size, tokens), None
    with suppress(CheckpointError):
        if checkpoint:
            saved = read_manifest(checkpoint).description
            instances = saved.data.get("instances")
            progress = progress if row else saved.progress or progress
    rest = spans(config, progress, instances)
    if (steps := rest[-1].steps) is None:
        return None, None
    last_step = rest[-1].start.step + steps
    return last_step, tokens_by(rest, last_step) - progress.tokens
