"""Runs a past step again, in a scratch folder, and compares it with the run's log."""

import copy
import json
import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.checkpoint.manifest import read_manifest
from olmo_resume.checkpoint.source import Source
from olmo_resume.config import TrainConfig, config_from_dict, stage_configs
from olmo_resume.config.consent import (
    code_of,
    datasets_of_evaluators,
    is_built_in,
    read_run_config,
    require_consent,
    typed_in,
    with_variables,
)
from olmo_resume.config.dump import plain
from olmo_resume.config.keys import first_null, names_files, value_at, with_value
from olmo_resume.config.loader import with_overrides
from olmo_resume.config.passed import Passed
from olmo_resume.config.stages import keys_set_by
from olmo_resume.distributed.world import join_world
from olmo_resume.errors import CheckpointError, OlmoResumeError, UserError
from olmo_resume.launch.local import LocalJob
from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.resume.compare import continuation_of
from olmo_resume.resume.data_change import FILE_SETTINGS
from olmo_resume.resume.folder.decisions import read_decisions
from olmo_resume.resume.saved import TRAINING_CALLBACKS
from olmo_resume.resume.steering import Steering
from olmo_resume.runs import history
from olmo_resume.runs.compare import first_mismatch
from olmo_resume.runs.recorder import Recorder
from olmo_resume.runs.sinks.base import Sink
from olmo_resume.runs.timeline import Timeline, put
from olmo_resume.storage.files import write_atomically
from olmo_resume.trainer.candidate import candidate_of, read_saved
from olmo_resume.trainer.job import Job
from olmo_resume.trainer.loop import Loop
from olmo_resume.trainer.main import prepare_process
from olmo_resume.trainer.switch import from_checkpoint, switch

# Whatever would write outside the scratch folder, or end the replay early, or only cost time.
_SWITCHED_OFF = (
    "remote_save_folder",
    "wandb",
    "save_interval",
    "save_interval_ephemeral",
    "time_limit",
    "save_interval_unsharded",
    "save_every",
    "stop_after",
    "stop_at_epoch",
    "early_stopping_factor",
    "module_outputs_save_steps",
)
_NEEDED = ("model", "optimizer", "data", "stages", "callbacks", "evaluators", "tokenizer")
_ONE_SHOTS_IDLE = {
    "epoch": None,
    "fast_forward_batches": None,
    "restore_dataloader": True,
    "reset_trainer_state": False,
    "reset_optimizer_state": False,
}


def replay(
    folder: Path,
    step: int,
    overrides: Sequence[str] = (),
    ranks: int | None = None,
    import_code: bool = False,
) -> dict[str, Any]:
    """Under torchrun this process is one of the ranks. Otherwise it starts them.

    Without `import_code`, a run that needs a user's code or a variable is refused, and other
    callbacks are left out.
    """
    timeline = Timeline(folder)
    if next(history.read_rows(folder, step, step), None) is None:
        last = history.last_row(folder)
        known = f"Its log ends at step {last['step']}." if last else "Pass a run's save_folder."
        if missing := history.missing_steps(folder):
            known += f" The rows of {history.in_words(missing)} are missing."
        raise UserError(f"{folder} has no record of step {step}. {known}")
    earlier = {saved: path for saved, path in local_steps(folder).items() if saved < step}
    if not earlier:
        raise UserError(f"{folder} has no checkpoint before step {step}. Choose a later step.")
    start = max(earlier)
    with tempfile.TemporaryDirectory(prefix="olmo-resume-replay-") as scratch:
        config = _config_of(timeline, earlier[start], start, step, overrides, scratch)
        given = typed_in(overrides)
        names = [each.name for each in config.callbacks]
        unasked = [name for name in names if name not in given and not is_built_in(name)]
        left_out = [] if import_code else unasked
        kept = [each for each in config.callbacks if each.name not in left_out]
        config = replace(config, callbacks=kept)
        if all(is_built_in(each.name) for each in config.callbacks):  # Others may act on scores.
            config = replace(config, evaluators=[])
        if not import_code:
            environment = read_manifest(str(earlier[start])).description.environment
            needed = [each["name"] for each in environment.get(TRAINING_CALLBACKS, [])]
            needed += [*code_of(config.data), *datasets_of_evaluators(config)]
            require_consent(config, folder, given, needed)
        config = with_variables(config, folder, needed=_NEEDED, consent=import_code)
        arguments = config, folder, earlier[start], Path(scratch, "result.json")
        if "RANK" in os.environ:
            _replay_as_rank(*arguments)
        else:
            ranks = 1 if config.distributed_strategy == "single" else ranks
            output = Path(scratch, "output.log")
            job = LocalJob(
                ranks or _ranks_for(timeline, step, config), _replay_as_rank, *arguments, log=output
            )
            if any(job.wait()):
                raise OlmoResumeError(f"The replay crashed:\n{output.read_text()[-3000:]}")
        result = json.loads(arguments[-1].read_text())
    if "error" in result:
        raise (UserError if result["exit_code"] == 2 else OlmoResumeError)(result["error"])
    if left_out:
        result["callbacks_left_out"] = left_out
    if stage := timeline.stage_of(step):
        result["stage"] = stage.stage
    return {"step": step, "checkpoint": str(earlier[start]), "from_step": start, **result}


def _config_of(
    timeline: Timeline, saved: Path, start: int, step: int, overrides: Sequence[str], scratch: str
) -> TrainConfig:
    """The settings that the step ran under: today's, with later changes undone."""
    folder = timeline.folder
    settings = plain(read_run_config(folder)) | _ONE_SHOTS_IDLE
    for launch in reversed(timeline.current):
        if launch.changes and start < launch.step < step:
            raise UserError(
                f"Settings changed at step {launch.step}, and {folder} no longer has that step's "
                f"checkpoint. Choose a step up to {launch.step}, or after a later checkpoint."
            )
        for change in launch.changes:
            if change.kind == "one_shot" and launch.step == start:
                settings[change.key] = change.new
    for change in timeline.changes_after(step):
        if change.kind != "one_shot":
            change.undo(settings)
    at_start = [change for at in timeline.current if at.step == start for change in at.changes]
    edited = any(change.key in FILE_SETTINGS for change in at_start)
    settings["data"]["on_change"] = "continue" if edited else "refuse"
    checkpoint = read_manifest(str(saved)).description
    in_force = copy.deepcopy(checkpoint.config)
    for change in at_start:
        put(in_force, change.key, change.new)
    for key in {*FILE_SETTINGS} & {change.key for change in timeline.changes_after(step)}:
        put(settings, key, value_at(in_force, key))
    # What an edit replaced may have been a later stage's value, and not the config's own. And a
    # stage may have hidden an override, which was then dropped with no change on record.
    declared = config_from_dict(settings)
    passed = Passed.from_part(checkpoint.parts.get("stages", {})).resumed_with(declared)
    folded = plain(passed.settings_in_force(declared))
    for keys in keys_set_by(declared.stages):
        value = value_at(in_force, keys)
        if not names_files(keys) and value != value_at(folded, keys):
            settings = with_value(settings, first_null(in_force, keys), value)
    settings |= dict.fromkeys(_SWITCHED_OFF)  # Last, since an undone change may have set one.
    settings |= {"save_folder": scratch, "stop_at": step, "sinks": [], "dry_run": False}
    settings |= {"python_profiling": False, "torch_profiling": False, "tensorboard": False}
    settings["checkpoint"] |= {"node_local": False, "replicas": 1}
    strategy = value_at(settings, "fsdp.sharding_strategy") or ""
    if _ranks_bound_to(timeline, step) is None:  # These have the same bits, and fit here.
        settings["expert_parallel"] = 1
        if "HYBRID" in strategy:
            put(settings, "fsdp.sharding_strategy", "FULL_SHARD")
    return with_overrides(config_from_dict(settings), overrides)


def _ranks_for(timeline: Timeline, step: int, config: TrainConfig) -> int:
    degrees = (each.expert_parallel for each in stage_configs(config))
    gpus = torch.cuda.device_count()
    fewest = math.lcm(config.fewest_ranks, *degrees)
    # Too few GPUs are started all the same, for the trainer to say how many it needs.
    return _ranks_bound_to(timeline, step) or gpus // fewest * fewest or gpus or fewest


def _ranks_bound_to(timeline: Timeline, step: int) -> int | None:
    """The count that ran the step, unless the run was portable there."""
    # A rollback may have run steps from before the folder's first launch.
    launch = timeline.launch_of(step) or next(iter(timeline.current), None)
    if launch and launch.start.environment.get("determinism") != "portable":
        return int(launch.start.environment.get("ranks", 1))
    return None


def _replay_as_rank(config: TrainConfig, folder: Path, checkpoint: Path, output: Path) -> None:
    prepare_process(config)
    with join_world(config.hang_timeout) as world, ExitStack() as cleanup:
        recorder = Recorder(config, world)
        recorder.console = Sink()  # Under torchrun, the output is the command's own.
        try:
            job = Job(
                config,
                world,
                recorder=recorder,
                watcher=StopWatcher(),
                beat=lambda _: None,
                cleanup=cleanup,
            )
            later = world.on_rank_zero(lambda: _last_steering(folder))

            def load(source: Source) -> list[str]:
                saved = read_saved(job, source)
                candidate = candidate_of(job, source, saved, own=True, replaying=later)
                continuation = continuation_of(candidate)
                restore = partial(from_checkpoint, source=source, continuation=continuation)
                switch(job, continuation.stage, restore)
                return continuation.drift

            drift = job.store.restore(str(checkpoint), load)
            job.state.steering.rollbacks = read_decisions(folder) or job.state.steering.rollbacks
            recorder.open("replay")
            with closing(Loop(job)) as loop:
                loop.train(saves_last=False)
            result = world.on_rank_zero(lambda: _compare(folder, job.folder.path, config.stop_at))
            result |= {"ranks": world.size, "drift": drift}
        except OlmoResumeError as error:
            result = {"error": str(error), "exit_code": error.exit_code}
        write_atomically(output, json.dumps(result), durable=False)


def _last_steering(folder: Path) -> Steering | None:
    """It says what acted at a checkpoint from an earlier folder, which no event here does."""
    with suppress(CheckpointError):
        saved = local_steps(folder)
        part = read_manifest(str(saved[max(saved)])).description.parts.get("steering")
        return Steering.from_part(part) if part else None
    return None


def _compare(folder: Path, scratch: Path, step: int | None) -> dict[str, Any]:
    rows = list(history.read_rows(scratch))
    for row in rows:
        recorded = next(history.read_rows(folder, row["step"], row["step"]), {})
        if mismatch := first_mismatch(recorded, row):
            return {"identical": False, "first_difference": row["step"], **mismatch._asdict()}
    if not rows or rows[-1]["step"] != step:
        raise OlmoResumeError(f"The replay was stopped before step {step}.")
    return {"identical": True, "first_difference": None}
