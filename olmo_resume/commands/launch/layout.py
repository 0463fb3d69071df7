"""Which sets of nodes a config can train on."""

from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch

from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import make_plan
from olmo_resume.errors import ConfigError
from olmo_resume.launch.coordinator import Busy


def busy_share(config: TrainConfig | None) -> Busy:
    """Every stage must fit. The share is that of the one which keeps the ranks busiest."""
    stages = list(stage_configs(config)) if config else []

    @cache
    def busy(ranks_per_node: tuple[int, ...]) -> float | None:
        nodes = tuple(node for node, ranks in enumerate(ranks_per_node) for _ in range(ranks))
        unconnected = cast(Any, None)
        world = World(
            rank=0,
            size=len(nodes),
            device=torch.device("cpu"),
            nodes=nodes,
            hosts=("",) * len(nodes),
            control=unconnected,
            store=unconnected,
        )
        try:
            return max((_busy_in(stage, world) for stage in stages), default=1.0)
        except ConfigError:
            return None

    return busy


def fitted_to(config: TrainConfig | None, ranks_per_node: tuple[int, ...]) -> TrainConfig | None:
    """With `expert_parallel` lowered as far as these nodes need, which changes no bit."""
    if config is None or config.expert_parallel == 1:
        return config
    degree = config.expert_parallel
    lowered = (replace(config, expert_parallel=n) for n in range(degree, 0, -1) if degree % n == 0)
    return next((each for each in lowered if busy_share(each)(ranks_per_node)), config)


def busy_share_when_fitted(config: TrainConfig | None) -> Busy:
    return cache(lambda nodes: busy_share(fitted_to(config, nodes))(nodes))


def _busy_in(config: TrainConfig, world: World) -> float:
    assignment = make_plan(config, world).layout.assignment(world.size)
    size = config.device_train_microbatch_size
    # A size that the ranks choose is not known here. The smallest leaves them least idle.
    size = size if isinstance(size, int) else 1
    return assignment.busy(-(-config.global_train_batch_size // size))
