"""One step of a small model with experts, on the engine alone."""

from dataclasses import dataclass

import numpy as np
import torch

from olmo_resume.config import config_from_dict
from olmo_resume.data.batch import Batch, Rows, assemble
from olmo_resume.data.loader import StepData
from olmo_resume.engine.measurement import Measurement
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.progress import Progress
from tests.runs import LENGTH, SETTINGS, merged

EXPERTS = 4
# Strong losses and large weights, so that a fault in the router's gradient is not lost in rounding.
MOE = {
    "model": {
        "moe": {"experts": EXPERTS, "top_k": 2, "balance_loss": 0.5, "z_loss": 0.1},
        "init_std": 0.2,
    },
    "softmax_auxiliary_loss": False,
}
NO_DROPOUT = {"model": dict.fromkeys(("attention_dropout", "residual_dropout"), 0.0)}
NO_DROPOUT["model"]["embedding_dropout"] = 0.0
EVEN = torch.tensor([0.0, 0.05, -0.05, 0.1])
FIRST_TWO = torch.tensor([9.0, 9.0, 0.0, 0.0])  # The other experts get no tokens.


def config_with(*changes):
    settings = merged(SETTINGS, MOE)
    for each in changes:
        settings = merged(settings, each)
    return config_from_dict(settings)


def microbatches(count):
    """The last is short, and each begins with an instance that is mostly padding."""
    batches = []
    for number in range(count):
        size = 1 if number == count - 1 else 2
        ids = np.random.default_rng(number).integers(0, 99, (size, LENGTH))
        ids[0, 3 + number :] = 100
        batches.append(assemble(Rows(ids), np.arange(size), pad_id=100, eos_id=99))
    return batches


def engine_with(config, world, bias=EVEN):
    engine = TransformerEngine(config, world)
    engine.check_kernels()
    engine.use_kernels({})
    engine.initialize()
    for each in engine.spec.updated_buffers.values():
        each.copy_(bias)
    return engine


@dataclass
class Stepped:
    measured: Measurement
    gradients: dict  # Whole.

    @property
    def bits(self):
        found = self.measured
        gradients = {name: each.numpy().tobytes() for name, each in self.gradients.items()}
        return found.instance_losses.tobytes(), found.named_losses, found.metrics, gradients


def measure(engine, count):
    batches, world = microbatches(count), engine.world
    own = {n: batches[n] for n in engine.model.assignment.microbatches(count, world.rank)}
    data = StepData(Progress(), np.arange(2 * count - 1), own)
    measured = engine.measure(data, 2, Batch.blank(2, LENGTH))
    shards = {n: s.local.numpy() for n, s in engine.model.gradients().items() if s.primary}
    by_rank = [each for each in world.gather(shards) if each]
    whole = {n: torch.from_numpy(np.concatenate([each[n] for each in by_rank])) for n in by_rank[0]}
    return Stepped(measured, whole)
