"""Refuses an optimizer with which the run could not be as it is set."""

import logging
from collections import Counter

from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError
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
