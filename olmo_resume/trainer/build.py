"""Builds a run's parts, and checks that every node has built the same."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig, config_to_dict, stage_configs
from olmo_resume.config.changes import compare
from olmo_resume.config.validate import notices
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.distributed.world import World
from olmo_resume.engine.float8 import check_recipes
from olmo_resume.engine.parallel import make_plan
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.resume.folder.run_folder import (
    RunFolder,
    TakeOverAtFirstStep,
    locked,
    separate_from_copies,
)
from olmo_resume.resume.hub_commits import pin_recorded_commits
from olmo_resume.resume.selfcheck import SelfCheck
from olmo_resume.resume.stages import Stages
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.callbacks.compile_cache import CompileCache
from olmo_resume.trainer.callbacks.custom import UserCallbacks
from olmo_resume.trainer.callbacks.early_stopping import EarlyStopping
from olmo_resume.trainer.callbacks.garbage import GarbageCollector
from olmo_resume.trainer.callbacks.profiling import Profiler
from olmo_resume.trainer.callbacks.saved import SavedCallbacks
from olmo_resume.trainer.callbacks.speed import Speedometer, Stopwatch
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.data.list_cleanup import ListCleanup
from olmo_resume.trainer.data.log import DataLog
from olmo_resume.trainer.data.next_epoch import NextEpoch
from olmo_resume.trainer.evaluation.callback import Evaluation
from olmo_resume.trainer.evaluation.evaluators import build_evaluators
from olmo_resume.trainer.loop import Loop
from olmo_resume.trainer.preflight.data import MeaningCheck
from olmo_resume.trainer.preflight.memory import check_state_fits
from olmo_resume.trainer.preflight.optimizer import check_optimizer, describe_devices
from olmo_resume.trainer.preflight.stages import try_stages
from olmo_resume.trainer.requests import Requests
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.guard import SpikeGuard
from olmo_resume.trainer.spikes.hardware import HardwareFaults
from olmo_resume.trainer.spikes.rollback import Rollbacks
from olmo_resume.trainer.spikes.skip_step import SkipStep
from olmo_resume.trainer.start import Start
from olmo_resume.trainer.state import Timetable, TrainState
from olmo_resume.trainer.step import Stepper
from olmo_resume.trainer.switch import Restorer

log = logging.getLogger(__name__)

_VERSIONS = ("olmo_resume", "torch", "numpy", "runtime", "nccl", "flash_attn", "triton", "torchao")
# Each node may keep these in its own place, or label them in its own way. Any other setting that
# differed would have the ranks enter different collectives.
_PER_NODE = (
    *("save_folder", "load_path", "run_name", "tokenizer.", "sinks"),
    *("wandb.name", "wandb.group", "wandb.tags"),
    *("data.paths", "data.label_mask_paths", "data.datasets", "data.num_workers"),
    "data.sources",  # Its weights are compared along with its files.
)


def build_trainer(
    declared: TrainConfig,
    world: World,
    recorder: Recorder,
    watcher: StopWatcher,
    beat: Callable[[str], None],
    cleanup: ExitStack,
) -> tuple[Start, Loop]:
    """Wire up the start, which loads the state, and the loop. `beat` feeds the watchdog."""
    environment, stages = describe_environment(world.device), Stages(declared)
    config = stages.config
    _check_ranks_agree(config, world, environment)
    pin_recorded_commits(declared, world)
    for line in notices(config):
        log.info("%s", line)
    with world.raise_on_all_ranks():
        if recorder.keeps_folder:
            separate_from_copies(Path(config.save_folder))
    with world.raise_on_all_ranks():
        parts = SavedCallbacks(config)
    environment |= parts.describe()
    with world.raise_on_all_ranks():
        recorder.build_sinks()
    beat("sizing the data")
    data, path = TrainingData(config, world, recorder, cleanup), Path(config.save_folder)
    if not stages.each_changing("data"):  # Else the checkpoint's stage says which files are needed.
        data.open()
    store = CheckpointStore(config, world)
    with world.raise_on_all_ranks():
        if recorder.keeps_folder:
            store.check_folder = cleanup.enter_context(locked(path))
    beat("building the model")
    caches = []
    if config.compile is not None or world.device.type == "cuda":
        publishes = world.node == 0 or config.checkpoint.node_local
        caches.append(cleanup.enter_context(closing(CompileCache(path, publishes))))
    with world.raise_on_all_ranks():
        check_recipes(stage_configs(declared), world.device)
    check_state_fits(config, world)
    stage_trials = try_stages(stages, world)
    engine = _build_engine(config, world, environment)
    custom = UserCallbacks(parts, engine, recorder)
    custom.show_model()

    state, stopwatch = TrainState(callbacks=parts), Stopwatch()
    timetable = Timetable(config, data, state)
    folder = RunFolder(declared, world, store, recorder)
    check = SelfCheck(config.checkpoint.on_mismatch, engine, data, state, timetable, recorder)
    check.doubts.append(parts.doubts)
    restorer = Restorer(
        engine=engine,
        state=state,
        timetable=timetable,
        stages=stages,
        data=data,
        environment=environment,
        warn=recorder.warn,
        beat=beat,
        stage_trials=stage_trials,
    )
    checkpointer = Checkpointer(
        *(config, stages, engine, state, timetable, data, environment, store, recorder),
        *(check.take_probe, beat, custom),
    )
    faults = HardwareFaults(config.spikes, world, recorder)
    rollbacks = Rollbacks(config.spikes, state, folder, restorer, checkpointer, faults)
    stepper = Stepper(config, engine, data, state, timetable, beat, custom)
    requests = Requests(
        world,
        watcher,
        cancelled=lambda: recorder.cancel_requested,
        overdue=checkpointer.is_overdue,
        errors=lambda: (stepper.error, store.error, recorder.error),
    )
    evaluators = build_evaluators(config, world)
    evaluation = Evaluation(
        config, evaluators, engine, state, timetable, requests, recorder, stopwatch, beat, custom
    )
    speedometer = Speedometer(config, engine, environment["device"], stopwatch)
    for later in stages.each_changing("engine"):
        try:
            make_plan(later, world)
            engine.check_float8(later)
        except ConfigError as error:  # Now, and not at its stage.
            raise ConfigError(f"One of the config's stages cannot run here. {error}") from None
    stages.rebuilds = {
        "reader": stepper.follow_stage,
        "optimizer": lambda: engine.build_optimizer(engine.optimizer.state),
        "data": data.reopen,
        "engine": lambda: _rebuild_engine(engine, custom, environment, beat),
        "evaluators": evaluation.follow_stage,
        "speedometer": speedometer.follow_stage,
    }
    callbacks: list[Callback] = [
        TakeOverAtFirstStep(folder),
        DataLog(data, state.mixture, recorder),
        check,
        SpikeGuard(
            config.spikes, engine, data, state, stepper.measure, recorder, store, stages, faults
        ),
        SkipStep(lambda: timetable.config, state.skip_history),
        speedometer,
        *([Profiler(config, engine)] if world.rank == 0 else []),
        custom,
        evaluation,
        EarlyStopping(config, state.steering),
        *([NextEpoch(timetable), ListCleanup(data)] if recorder.keeps_folder else []),
        *caches,
        GarbageCollector(config.gen1_gc_interval),
    ]
    loop = Loop(
        *(state, timetable, stages, stepper, checkpointer, rollbacks, requests, recorder),
        *(stopwatch, callbacks),
    )
    start = Start(
        *(declared, world, state, timetable, folder, restorer, checkpointer, check),
        MeaningCheck(stages, data, evaluators, engine, environment, recorder.warn),
    )
    return start, loop


def _build_engine(
    config: TrainConfig, world: World, environment: dict[str, Any]
) -> TransformerEngine:
    engine = TransformerEngine(config, world)
    engine.check_kernels()
    environment |= engine.use_kernels({}) | {
        "ranks": world.size,
        "nodes": len(set(world.nodes)),
        "determinism": engine.plan.determinism,
    }
    log.info(
        "%s parameters on %d x %s; precision %s, determinism %s.",
        *(
            f"{sum(s.numel for s in engine.model.parameters.values()):,}",
            world.size,
            environment["device"],
        ),
        *(config.precision, engine.plan.determinism),
    )
    for line in engine.plan.notes:
        log.info("%s", line)
    check_optimizer(engine)
    return engine


def _rebuild_engine(
    engine: TransformerEngine,
    custom: UserCallbacks,
    environment: dict[str, Any],
    beat: Callable[[str], None],
) -> None:
    beat("building the model")
    engine.rebuild()
    environment |= engine.use_kernels({})  # The last stage's may not suit this one.
    custom.show_model()


def _check_ranks_agree(config: TrainConfig, world: World, environment: dict[str, Any]) -> None:
    settings = config_to_dict(config)
    first_settings, first = world.broadcast((settings, environment))
    here, there = f"Rank {world.rank} on {world.hosts[world.rank]}", f"rank 0 on {world.hosts[0]}"
    with world.raise_on_all_ranks():
        for key in _VERSIONS:
            if environment.get(key) != first.get(key):
                raise UserError(
                    f"{here} has {key} {environment.get(key)}, and {there} has {first.get(key)}. "
                    "Start every node from the same environment or image."
                )
        for change in compare(first_settings, settings):
            if not change.key.startswith(_PER_NODE):
                raise ConfigError(
                    f"{here} has {change.key} = {change.new!r}, and {there} has {change.old!r}. "
                    "Start every node with the same config file and overrides."
                )
        if bool(settings["load_path"]) != bool(first_settings["load_path"]):
            raise ConfigError(f"{here} and {there} differ in load_path. Give all the same one.")
    accept = "pass --determinism=fixed, which promises the same bits only on the same ranks"
    environment |= describe_devices(world, environment, config.determinism, accept)
