"""Chooses `device_train_microbatch_size: auto`.

A rank that runs out of memory inside a collective leaves the others hanging. So no size is tried
unless the memory that smaller ones took says that it will fit.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from olmo_resume.data.dataset import Dataset
from olmo_resume.distributed.world import World
from olmo_resume.engine.engine import peak_bytes
from olmo_resume.engine.extra_passes import try_batch
from olmo_resume.engine.parallel import notes_on_rounds
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.trainer.preflight.memory import Room, total_bytes

log = logging.getLogger(__name__)

_SHARE_OF_MEMORY = 0.85  # The rest is for fragmentation, the update and evaluation.


def search(most: int, budget_bytes: float, peak_of: Callable[[int], int]) -> int:
    """The largest size whose peak is within the budget. Sizes at most double between trials."""
    size = 1
    peak = peak_of(1)
    each = 0.0
    while size < most and peak <= budget_bytes:
        room = int((budget_bytes - peak) / each) if each > 0 else size
        trial = min(size + room, 2 * size, most)
        if trial == size or (found := peak_of(trial)) > budget_bytes:
            break
        size, peak, each = trial, found, (found - peak) / (trial - size)
    return size


def largest_microbatch(
    engine: TransformerEngine, dataset: Dataset, room: Room, beat: Callable[[str], None]
) -> int:
    """Trials use blank batches and keyed randomness, and update nothing."""
    world = engine.world

    @functools.cache
    def peak_of(size: int) -> int:
        beat("choosing the microbatch size")
        with engine.leaving_no_trace():
            try_batch(engine, dataset.blank(size))
        return max(world.gather(peak_bytes(world.device))) + room.growth_bytes(size)

    peak_of(1)  # Libraries take their own memory on first use.
    budget = _SHARE_OF_MEMORY * min(world.gather(_capacity_bytes(world)))
    at_once = world.size // engine.config.context_parallel
    size = search(-(-engine.config.global_train_batch_size // at_once), budget, peak_of)
    log.info("The microbatch size is %d, the largest that fits. Resumes will keep it.", size)
    chosen = replace(engine.config, device_train_microbatch_size=size)
    for line in notes_on_rounds(chosen, engine.model.assignment):
        log.info("%s", line)
    return size


def _capacity_bytes(world: World) -> float:
    """The most that this rank could hold."""
    if world.device.type == "cuda":
        return torch.cuda.mem_get_info(world.device)[0] + torch.cuda.memory_reserved(world.device)
    return total_bytes(world)
