"""Checks that every node has the same software, devices and settings."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.changes import Change, compare
from olmo_resume.distributed.world import World
from olmo_resume.errors import ConfigError, UserError

_VERSIONS = ("olmo_resume", "torch", "numpy", "runtime", "nccl", "flash_attn", "triton", "torchao")
# Each node may keep these in its own place, or label them in its own way. Any other setting that
# differed would have the ranks enter different collectives.
_PER_NODE = (
    "save_folder",
    "load_path",
    "run_name",
    "tokenizer.",
    "sinks",
    "wandb.name",
    "wandb.group",
    "wandb.tags",
    "data.paths",
    "data.label_mask_paths",
    "data.datasets",
    "data.instance_table",
    "data.num_workers",
    "data.sources",  # Its weights are compared along with its files.
)


def differences_between_nodes(first: Mapping[str, Any], own: Mapping[str, Any]) -> list[Change]:
    """Of two results of `config_to_dict`, the settings that differ and must not."""
    return [change for change in compare(first, own) if not change.key.startswith(_PER_NODE)]


def check_ranks_agree(
    config: TrainConfig, world: World, environment: dict[str, Any]
) -> dict[str, str]:
    """Collective. Return what to record where the ranks' devices differ."""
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
        for change in differences_between_nodes(first_settings, settings):
            raise ConfigError(
                f"{here} has {change.key} = {change.new!r}, and {there} has {change.old!r}. "
                "Start every node with the same config file and overrides."
            )
        if bool(settings["load_path"]) != bool(first_settings["load_path"]):
            raise ConfigError(f"{here} and {there} differ in load_path. Give all the same one.")
    accept = "pass --determinism=fixed, which promises the same bits only on the same ranks"
    return describe_devices(world, environment, config.determinism, accept)


def describe_devices(
    world: World, environment: dict[str, Any], determinism: str, how_to_accept: str
) -> dict[str, str]:
    """Collective. What to record where the ranks' devices differ, which `portable` refuses."""
    found = {}
    for key in filter(environment.__contains__, ("device", "instructions")):
        kinds = world.gather(environment[key])
        if len(set(kinds)) == 1:
            continue
        if determinism == "portable":
            other = next(rank for rank, kind in enumerate(kinds) if kind != kinds[0])
            raise UserError(
                f"Rank {other} on {world.hosts[other]} has the {key} {kinds[other]}, and rank 0 on "
                f"{world.hosts[0]} has {kinds[0]}, so a step's bits would depend on which rank "
                "runs what. Start the job on nodes of one kind. To train on these, "
                f"{how_to_accept}."
            )
        found[key] = " + ".join(f"{kind} ({len(list(run))})" for kind, run in groupby(kinds))
    return found
