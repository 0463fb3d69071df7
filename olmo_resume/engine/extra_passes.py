"""Passes that are no step: for the self-check, audits and trials. Every rank makes every call."""

import torch
from torch import Tensor

from olmo_resume.data.batch import Batch
from olmo_resume.distributed import marks, randomness
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.progress import Progress


def probe(engine: TransformerEngine, batch: Batch, start: Progress) -> list[float]:
    """Each instance's mean loss, were this the first microbatch at `start`."""
    # A forward-only graph would have to be compiled first.
    with engine.uncompiled(), engine.observing(), engine.dropout_of(start, 0):
        sums = engine.forward(batch, engine.loss_settings(1.0)).ce.tolist()
    return [total / engine.config.model.max_sequence_length for total in sums]


def probe_passes(engine: TransformerEngine, batch: Batch, start: Progress) -> list[float]:
    """The losses and gradient norms that this would give as the only microbatch at `start`.

    It runs the graphs that a step runs, so nothing more is compiled, and whatever the compiler
    keeps from call to call shows. Ranks that the microbatch does not need run it too.
    """
    pieces, world = engine.config.context_parallel, engine.world
    with engine.leaving_no_trace():
        for term in engine.model.rounds(pieces):
            share = 0.0 if term is None else 1.0
            settings = engine.loss_settings(share / batch.labels.numel())
            with engine.dropout_of(start, world.rank % pieces):
                objective, reported, _ = engine.objective(batch, settings, share)
                objective.backward()
    norms = engine.gradient_norms()
    engine.model.drop_gradients(norms)
    losses, first = world.gather(reported[0].tolist()), world.rank - world.rank % pieces
    own_group = [loss for piece in losses[first : first + pieces] for loss in piece]
    return [*own_group, *norms.values()]


def audit_pass(
    engine: TransformerEngine, batch: Batch, start: Progress, *, term: int, scale: float, shift: int
) -> list[int]:
    """One round in which every rank has a microbatch. Return the marks of this rank's work.

    It runs the graphs that a step runs, and leaves no gradients. `shift` moves the experts.
    """
    keyed = randomness.all_keyed(engine.world.device, "audit", start.step)
    with engine.leaving_no_trace(), keyed, engine.model.marking(expert_shift=shift) as found:
        for _ in engine.model.rounds(engine.config.context_parallel):
            with engine.dropout_of(start, term):
                share = scale * batch.labels.numel()
                objective, losses, _ = engine.objective(batch, engine.loss_settings(scale), share)
                marks.note([losses])
                objective.backward()
    return torch.stack(found).tolist()


def try_batch(engine: TransformerEngine, batch: Batch, scale: float = 0.0) -> Tensor:
    """Run it forward and backward, and return its losses. Only a `scale` gives gradients."""
    for term in engine.model.rounds(engine.config.context_parallel):
        settings = engine.loss_settings(0.0 if term is None else scale)
        with engine.dropout_of(Progress(), 0):
            objective, reported, _ = engine.objective(batch, settings, 0.0)
            objective.backward()
    return reported.detach()
