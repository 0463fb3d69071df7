"""Refuses, at the start, the optimizers and ranks with which the run could not be as it is set."""

import logging
from collections import Counter
from itertools import groupby
from typing import Any

from olmo_resume.distributed.world import World
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.trainer.preflight.optimizer_trial import try_custom_optimizer

log = logging.getLogger(__name__)


def check_optimizer(engine: TransformerEngine) -> None:
    optimizer, world = engine.optimizer, engine.world
    with world.raise_on_all_ranks():
        if optimizer.custom is not None:
            _check_custom(engine)
    sizes = Counter[str]()
    for name, shard in optimizer.parameters.items():
        sizes[optimizer.rule_of(name)] += shard.numel
    if len(sizes) > 1 or optimizer.config.name == "muon":
        log.info(
            "Optimizers: %s.", ", ".join(f"{k} for {n:,} parameters" for k, n in sizes.items())
        )


def _check_custom(engine: TransformerEngine) -> None:
    factory = engine.optimizer.custom
    assert factory is not None
    found = try_custom_optimizer(factory, engine.world.device)
    if found.inexact:
        engine.promise.report(*found.inexact)
    if "lr" in found.unread and engine.config.scheduler.name != "constant":
        raise ConfigError(
            f"{factory.label} does not read group['lr'], so it would follow no schedule. Have it "
            "read that in each step, or pass --scheduler.name=constant."
        )
    if "weight_decay" in found.unread:
        raise ConfigError(
            f"{factory.label} does not read group['weight_decay'], so no weight would decay as "
            "set. Have it read that in each step, or pass --optimizer.weight_decay=0 and give it "
            "no other in optimizer.groups or its args."
        )
    if "lr" in found.unread and engine.world.rank == 0:
        log.warning("%s does not read group['lr'], so it sets its own rate.", factory.label)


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
