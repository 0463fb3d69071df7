"""Finds what lies behind a spike: the hardware, the data, a router or the optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from olmo_resume.data.dataset import Dataset
from olmo_resume.data.loader import StepData
from olmo_resume.data.mixture.listing import FileTable
from olmo_resume.distributed.names import name_ranks
from olmo_resume.distributed.world import World
from olmo_resume.engine.extra_passes import probe
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import OlmoResumeError
from olmo_resume.progress import Progress
from olmo_resume.trainer.state import Parts

_SHOWN = 3
_TOKENS_SHOWN = 512
_HARMED_SIGMAS = 3.0


def _equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def _first_to_differ(world: World, first: Measurement, second: Measurement) -> list[int]:
    """The ranks whose work differs at the earliest stage at which any does."""
    mine = [not _equal(a, b) for a, b in zip(first.marks, second.marks, strict=True)]
    for stage in zip(*world.gather(mine), strict=True):
        if any(stage):
            return [rank for rank, differs in enumerate(stage) if differs]
    return []


def recheck(
    world: World, first: Measurement, again: Callable[[], Measurement]
) -> tuple[Measurement, HardwareFault | None]:
    """Steps repeat exactly, so run this one again: other bits can only be the hardware's.

    Return the step's true result, and the fault if that is not `first`. Raise if there is none.
    """
    second = again()
    if not (ranks := _first_to_differ(world, first, second)):
        return first, None
    if unsteady := _first_to_differ(world, second, third := again()):
        where = name_ranks(unsteady, world.hosts)
        raise HardwareFault(f"{where} gave other bits each time that it ran the step", unsteady)
    detail = (
        f"{name_ranks(ranks, world.hosts)} gave other bits when the step ran again, twice alike"
    )
    return third, HardwareFault(detail, ranks)


def explain(
    departures: list[str], test_weights: Callable[[], tuple[bool, str]], faults: Mapping[str, str]
) -> dict[str, Any]:
    """`faults` are by the model's parts. A strange batch may overload a sound part, so they are
    the cause only if the weights have changed."""
    found = _batch_or_weights(departures, test_weights)
    if faults and found["cause"] == "optimizer":
        found["cause"] = next(iter(faults))
    return found | {"detail": "; ".join([found["detail"], *faults.values()])}


def _batch_or_weights(
    departures: list[str], test_weights: Callable[[], tuple[bool, str]]
) -> dict[str, str]:
    if departures:
        return {"cause": "data", "detail": "; ".join(departures)}
    try:
        sound, detail = test_weights()
    except OlmoResumeError:
        sound, detail = False, "no earlier batch can be read to test the weights on"
    if sound:
        return {"cause": "data", "detail": f"the weights are sound: {detail}"}
    return {"cause": "optimizer", "detail": f"the batch is made like the others, and {detail}"}


def weights_are_sound(
    engine: TransformerEngine, dataset: Dataset, parts: Parts, start: Progress
) -> tuple[bool, str]:
    """Whether the last calm microbatch still has the loss that it had, and that in words."""
    stats = parts.batch_stats
    if not stats.last_indices:
        return False, "there is no earlier batch to test the weights on"
    with engine.world.raise_on_all_ranks():
        earlier = dataset.read(np.array(stats.last_indices))
    now = engine.world.broadcast(float(np.mean(probe(engine, earlier, start))))
    sound = now <= stats.last_loss * math.exp(_HARMED_SIGMAS * parts.detector.loss_noise())
    return sound, f"the last calm batch's loss is now {now:.3g}, and was {stats.last_loss:.3g}"


def worst_sources(table: FileTable, data: StepData, measured: Measurement) -> str:
    """The sources of a mixture that had the highest mean loss, in words."""
    sources = table.sources_of(data.indices)
    means = {table.names[each]: measured.loss_of(sources == each) for each in np.unique(sources)}
    worst = sorted(means.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf))[:_SHOWN]
    return f"the loss by source is {', '.join(f'{loss:.3g} for {name}' for name, loss in worst)}"


def evidence(dataset: Dataset, data: StepData, measured: Measurement) -> dict[str, Any]:
    """The worst instances, and the layers with the largest gradients."""
    instances = []
    losses = np.nan_to_num(measured.instance_losses, nan=np.inf)
    for place in np.argsort(-losses, kind="stable")[:_SHOWN]:
        index = data.indices[place : place + 1]
        try:
            tokens = dataset.read(index).input_ids[0, :_TOKENS_SHOWN].tolist()
        except OlmoResumeError:
            tokens = []
        loss = float(measured.instance_losses[place])
        source = next(iter(dataset.sources(index)), None)
        instance = {"index": int(index[0]), "loss": loss, "source": source, "tokens": tokens}
        label = dataset.label_of(int(index[0]))
        instances.append(instance | ({"label": label} if label else {}))
    largest = sorted(measured.norms.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf))
    layers = [{"name": name, "norm": norm} for name, norm in largest[: 2 * _SHOWN]]
    return {"instances": instances, "layers": layers}
