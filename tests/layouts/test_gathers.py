"""The embedding and the head are gathered for a backward pass only if it reads them."""

from unittest import mock

import torch

from olmo_resume import add_loss, build_transformer
from olmo_resume.config import config_from_dict
from olmo_resume.data.batch import Batch
from olmo_resume.distributed import collectives
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.progress import Progress
from tests.ranks import on_ranks
from tests.runs import LENGTH, SETTINGS, merged


def exiting_early(config):
    """Takes a further loss from the head's logits, before the head gives the main one."""

    def early_loss(_, __, hidden):
        add_loss("Early", model.transformer.ff_out(hidden).square().mean())

    model = build_transformer(config)
    model.transformer.ln_f.register_forward_hook(early_loss)
    return model


def penalizing_the_embedding(config):
    model = build_transformer(config)
    model.transformer.wte.register_forward_hook(lambda wte, _, x: x * wte.weight.square().mean())
    return model


# The fork, and how often a microbatch gathers the embedding and the head.
CASES = {
    None: (1, 1),
    "olmo_resume.build_transformer": (1, 1),
    f"{__name__}.exiting_early": (1, 3),  # Once for each call, and once for the backward pass.
    f"{__name__}.penalizing_the_embedding": (2, 1),
}


def one_microbatch(world, fork, strategy):
    """Return how often each unit was gathered, and the gradients."""
    fsdp = {"wrapping_strategy": "by_block_and_size", "sharding_strategy": strategy}
    model = {"custom": fork and {"name": fork}}
    config = config_from_dict(merged(SETTINGS, {"fsdp": fsdp, "model": model}))
    engine, gathers = TransformerEngine(config, world), {}
    engine.initialize()
    for name in ("wte", "blocks.0", "blocks.1", "ff_out"):
        gathers[name] = mock.Mock(wraps=collectives.AllGather())
        unit = engine.model.module.transformer.get_submodule(name)
        unit.set_custom_all_gather(gathers[name])
    batch = Batch.blank(2, LENGTH)
    batch.input_ids[:] = batch.labels[:] = torch.arange(LENGTH) + world.rank
    for term in engine.model.rounds(world.size):
        with engine.dropout_of(Progress(), term):
            engine.objective(batch, engine.loss_settings(1.0), 1.0)[0].backward()
    gradients = [each.local.flatten() for each in engine.model.gradients().values()]
    return {name: gather.call_count for name, gather in gathers.items()}, torch.cat(gradients)


def check_every_case(world):
    for fork, (embedding, head) in CASES.items():
        counts, gradients = one_microbatch(world, fork, "FULL_SHARD")
        assert counts == {"wte": embedding, "blocks.0": 2, "blocks.1": 2, "ff_out": head}, fork
        _, of_weights_kept_whole = one_microbatch(world, fork, "SHARD_GRAD_OP")
        assert gradients.any() and torch.equal(gradients, of_weights_kept_whole), fork


def test_the_ends_are_gathered_once_unless_a_fork_reads_them_in_the_backward_pass():
    on_ranks(2, check_every_case)
