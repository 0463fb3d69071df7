"""Whether this stage and those to come can fit in a rank's memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from olmo_resume.config import TrainConfig
from olmo_resume.distributed.world import World
from olmo_resume.engine.kernel_choice import usable_attention
from olmo_resume.engine.parallel import make_plan
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError
from olmo_resume.model.memory import LeastMemory, least_memory
from olmo_resume.model.sizes import parameter_count
from olmo_resume.optim.optimizer import MOMENTS


@dataclass(frozen=True)
class _Stage:
    name: str
    config: TrainConfig
    attention: str  # The kernel that it will get here.
    any_frozen: bool

    def needs(self, auto_size: int) -> LeastMemory:
        size = self.config.device_train_microbatch_size
        size = size if isinstance(size, int) else auto_size
        size = min(size, self.config.global_train_batch_size)
        return least_memory(
            self.config, microbatch_size=size, attention=self.attention, any_frozen=self.any_frozen
        )


class Room:
    """Making one is collective. It knows nothing of a `model.custom`, and refuses none."""

    def __init__(
        self, engine: TransformerEngine, attention: str, later: Sequence[tuple[str, TrainConfig]]
    ) -> None:
        """`attention` is the kernel in use, and `later` has each stage's name and config."""
        self._engine, world = engine, engine.world
        self._stages: list[_Stage] = []
        if engine.config.model.custom:
            return
        any_frozen = not all(engine.model.trainable.values())
        self._stages.append(_Stage("The run", engine.config, attention, any_frozen))
        # A resume keeps its checkpoint's kernel, but a stage that rebuilds the model does not.
        checked = {engine.plan.attention: engine.kernels.attention[0]}
        for name, config in later:
            plan = make_plan(config, world)
            if plan.attention not in checked:
                checked[plan.attention] = usable_attention(config, world, plan)[0]
            self._stages.append(_Stage(name, config, checked[plan.attention], any_frozen))

    def growth_bytes(self, auto_size: int) -> int:
        """How much more than this stage a later one takes, if it too leaves the size to `auto`."""
        automatic = (s for s in self._stages if s.config.device_train_microbatch_size == "auto")
        totals = [stage.needs(auto_size).total for stage in automatic]
        return max(totals) - totals[0] if totals else 0

    def check(self, auto_size: int) -> None:
        """Refuse now what would run out of memory, perhaps weeks from now."""
        if not self._stages:
            return
        engine, world = self._engine, self._engine.world
        gradients = sum(
            shard.local.nbytes
            for name, shard in engine.model.parameters.items()
            if engine.model.trainable[name]
        )
        state = gradients + sum(shard.local.nbytes for shard in engine.tensors.values())
        capacity, state = min(
            world.gather((total_bytes(world), state)), key=lambda rank: rank[0] - rank[1]
        )
        for stage in self._stages:
            if state + (need := stage.needs(auto_size)).total > capacity:
                raise ConfigError(
                    f"{stage.name} cannot fit: by count it needs at least "
                    f"{(state + need.total) / 2**30:,.1f} GiB on a rank, which has "
                    f"{capacity / 2**30:,.1f}. {_advice(stage, need, state)}"
                )


def check_state_fits(config: TrainConfig, world: World) -> None:
    """Refuse a built-in model that is too large, before any of it is allocated. Collective."""
    if config.model.custom:
        return
    count = parameter_count(config.model)
    # In fp32, and spread over all ranks. `Room` counts the rest once the model is built.
    weights, capacity = 4 * count / world.size, min(world.gather(total_bytes(world)))
    moments = weights * min(len(MOMENTS[rule]) for rule in config.optimizer.rules)
    if weights + moments > capacity:
        raise ConfigError(
            f"The model cannot fit: by count its {count:,} parameters and the optimizer's state "
            f"need {(weights + moments) / 2**30:,.1f} GiB on a rank, which has "
            f"{capacity / 2**30:,.1f}. Make the model smaller, or shard it over more ranks."
        )


def _advice(stage: _Stage, need: LeastMemory, state: int) -> str:
    if state > need.total:
        return "Most of that is weights and their state. Shard them over more ranks."
    if need.masks > need.activations:
        return (
            f"Most of that is attention's masks or scores, under {stage.attention}. Shorten "
            "model.max_sequence_length. Or do without ALiBi, data.generate_attention_mask, fp32 on "
            "a GPU and attention dropout on a CPU, which are what needs them."
        )
    return (
        "Lower device_train_microbatch_size, or set activation_checkpointing, fused_loss or "
        "context_parallel. `olmo-resume plan --device` finds what fits."
    )


def total_bytes(world: World) -> float:
    """The memory of this rank's GPU, or its share of the host's."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    membership = Path("/proc/self/cgroup")  # Slurm and containers set their limits here.
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path("/sys/fs/cgroup", line.rpartition(":")[2].lstrip("/"))
        for file in (level / "memory.max" for level in (group, *group.parents)):
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits) / world.nodes.count(world.node)
