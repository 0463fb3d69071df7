"""Checks kernels against their plain twins at start, and chooses among those that pass."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from olmo_resume.config import TrainConfig
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import Plan
from olmo_resume.kernels import selection
from olmo_resume.model.attention import choice as attention
from olmo_resume.model.spec import ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UsableKernels:
    fused: Sequence[str]
    attention: Sequence[str]  # The cheapest first.
    of_the_model: Sequence[str] = ()  # Its own, which equal their plain forms only to rounding.

    def choose(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The choice that decides bits, as a checkpoint's environment records it.

        It is the recorded one as far as that can run here, and with no record the fastest.
        """
        rounding = [name for name in selection.ROUNDING if name in self.fused]
        rounding += self.of_the_model
        if "attention" not in recorded:
            return {"attention": self.attention[0], "kernels": rounding}
        kept = recorded["attention"] in self.attention
        return {
            "attention": recorded["attention"] if kept else self.attention[0],
            "kernels": [name for name in rounding if name in recorded.get("kernels", ())],
        }

    def fused_under(self, choice: Mapping[str, Any]) -> list[str]:
        """Those that equal their twins run whatever was chosen."""
        return [n for n in self.fused if n in choice["kernels"] or n not in selection.ROUNDING]


def check_fused(world: World) -> list[str]:
    """The fused kernels that are wanted here, and pass on every rank."""
    with world.raise_on_all_ranks():
        wanted = selection.wanted(world.device)
    wanted = world.broadcast(wanted)
    checks = {k.name: partial(check, world.device) for k, check in selection.CHECKS.items()}
    return passing(world, {name: checks[name] for name in wanted})


def usable_attention(config: TrainConfig, world: World, plan: Plan) -> list[str]:
    """The plan's attention kernels that pass on every rank, the cheapest first."""
    *faster, plainest = plan.attention
    check = partial(
        attention.check,
        config=config.model,
        device=world.device,
        dtype=plan.autocast or torch.float32,
        documents=config.data.masks_documents,
    )
    checks = {name: partial(check, name) for name in world.broadcast(faster)}
    return [*passing(world, checks), plainest]


def usable_model_kernels(spec: ModelSpec, world: World, plan: Plan) -> list[str]:
    checks = spec.kernel_checks(world.device, plan.autocast or torch.float32)
    return passing(world, checks) if checks and not world.any(selection.only_plain()) else []


def passing(world: World, checks: Mapping[str, Callable[[], None]]) -> list[str]:
    """The names whose checks raise on no rank. One line is logged for each cause of failure."""
    mine = {}
    for name, check in checks.items():
        try:
            check()
        except Exception as error:  # No Triton, no compiler or a wrong result: all end alike.
            mine[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    failed: dict[str, str] = {}
    for rank, found in enumerate(world.gather(mine)):
        failed = {
            n: f"rank {rank} on {world.hosts[rank]} ({why})" for n, why in found.items()
        } | failed
    for cause in dict.fromkeys(failed.values()) if world.rank == 0 else ():
        names = ", ".join(name for name in checks if failed.get(name) == cause)
        log.warning("Not using %s: the check against the plain form failed on %s.", names, cause)
    return [name for name in checks if name not in failed]
