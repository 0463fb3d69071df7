"""Builds a run's parts, and checks that every node has built the same."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.changes import compare
from olmo_resume.config.validate import notices
from olmo_resume.data.dataset import open_dataset, survey
from olmo_resume.data.identity import differences
from olmo_resume.data.order import EpochOrder
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.distributed.world import World
from olmo_resume.engine.engine import Engine
from olmo_resume.errors import ConfigError, DataError, UserError
from olmo_resume.model.sizes import parameter_count
from olmo_resume.trainer.folder import locked
from olmo_resume.trainer.recorder import Recorder
from olmo_resume.trainer.run import Run

log = logging.getLogger(__name__)

_VERSIONS = ("olmo_resume", "torch", "numpy", "runtime", "nccl", "flash_attn")
# Each node may keep these in its own place, or label them in its own way. Any other setting that
# differed would have the ranks enter different collectives.
_PER_NODE = (
    *("save_folder", "load_path", "run_name", "tokenizer."),
    *("wandb.name", "wandb.group", "wandb.tags"),
    *("data.paths", "data.label_mask_paths", "data.datasets", "data.num_workers"),
)


def build_run(
    config: TrainConfig,
    world: World,
    recorder: Recorder,
    beat: Callable[[str], None],
    cleanup: ExitStack,
) -> Run:
    environment = describe_environment(world.device)
    _check_ranks_agree(config, world, recorder, environment)
    for line in notices(config):
        log.info("%s", line)
    beat("sizing the data")
    found = _survey_data(config, world)
    folder = Path(config.save_folder)
    with world.together():
        dataset = open_dataset(config.data, config.model, found)
        if len(dataset) < config.global_train_batch_size:
            raise DataError(
                f"The data holds {len(dataset):,} instances of "
                f"{config.model.max_sequence_length:,} tokens, less than one batch of "
                f"{config.global_train_batch_size:,}. "
                "Add to data.paths, or lower global_train_batch_size."
            )
        if recorder.keeps_folder:
            cleanup.enter_context(locked(folder))
    orders = None if config.dry_run else folder / "train_data"
    order = EpochOrder(orders, len(dataset), config.data_seed)
    cleanup.enter_context(closing(order))

    beat("building the model")
    engine = Engine(config, world)
    environment |= {
        "ranks": world.size,
        "nodes": len(set(world.nodes)),
        "attention": engine.plan.attention,
        "determinism": engine.plan.determinism,
    }
    log.info(
        "%s parameters on %d x %s; precision %s, determinism %s.",
        *(f"{parameter_count(config.model):,}", world.size, environment["device"]),
        *(config.precision, engine.plan.determinism),
    )
    for line in engine.plan.notes:
        log.info("%s", line)
    store = CheckpointStore(config, world)
    return Run(config, world, engine, found, dataset, order, store, recorder, beat, environment)


def _check_ranks_agree(
    config: TrainConfig, world: World, recorder: Recorder, environment: dict[str, Any]
) -> None:
    settings = config_to_dict(config)
    first_settings, first = world.broadcast((settings, environment))
    here, there = f"Rank {world.rank} on {world.hosts[world.rank]}", f"rank 0 on {world.hosts[0]}"
    with world.together():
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
    if len(devices := set(world.gather(environment["device"]))) > 1:
        environment["device"] = " + ".join(sorted(devices))
        recorder.warn(
            "The ranks have different devices (%s), so a step's bits depend on which runs what.",
            environment["device"],
        )


def _survey_data(config: TrainConfig, world: World) -> dict[str, Any]:
    """One rank of each node sizes the files, and all must have found the same content."""
    with world.together():
        mine = survey(config.data, config.model) if world.leads_node else {}
    first = world.broadcast(mine)
    with world.together():
        if mine and (found := differences(first, mine)):
            raise DataError(
                f"Rank {world.rank} on {world.hosts[world.rank]} sees other data than rank 0 on "
                f"{world.hosts[0]}: {'; '.join(found)}. Copy the same files to every node."
            )
    # Equal tokens may lie at other paths or offsets. A survey is large, so only those travel.
    return world.gather(mine if mine != first else {})[world.nodes.index(world.node)] or first
