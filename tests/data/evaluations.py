"""Runs evaluators outside a job."""

import torch
import torch.distributed as dist

from olmo_resume.errors import OlmoResumeError
from olmo_resume.trainer.evaluation.evaluators import build_evaluators, evaluate


def table(size):
    """A model whose logits depend on the last token alone."""
    return torch.randn(size, size, generator=torch.Generator().manual_seed(0))


def evaluated(world, config, between=None):
    weights, calls = table(config.model.vocab_size), []

    def forward(batch):
        dist.barrier()  # As FSDP's forward, which hangs unless every rank joins it.
        return weights[batch.input_ids]

    random_state = torch.get_rng_state()
    try:
        evaluators = build_evaluators(config, world)
        if between:
            world.on_rank_zero(between)
        metrics = evaluate(evaluators, forward, world, lambda: calls.append(1))
    except OlmoResumeError as error:
        return str(error)
    assert torch.get_rng_state().equal(random_state) and len(set(world.gather(len(calls)))) == 1
    return metrics
