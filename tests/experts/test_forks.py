"""Experts in code of a user's own: a fork, a loop, and a model of `transformers`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from olmo_resume import ExactRun, add_loss, build_transformer, from_transformers
from olmo_resume.errors import ConfigError
from olmo_resume.model.build import build_spec
from olmo_resume.model.named_losses import collecting
from tests.experts.reference import reference_step
from tests.experts.steps import (
    EVEN,
    NO_DROPOUT,
    config_with,
    engine_with,
    measure,
    microbatches,
)
from tests.forks.jobs import TRANSFORMERS
from tests.ranks import on_ranks

MOVING = {"model": {"moe": {"bias_rate": 0.25}}}


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments)


def altered(config, how):
    model = build_transformer(config)
    blocks = model.transformer.blocks
    if how == "wrapped":
        blocks[0].experts, blocks[0].router = Around(blocks[0].experts), Around(blocks[0].router)
    elif how == "copied":
        blocks[1] = copy.deepcopy(blocks[0])
    elif how == "parametrized":
        parametrize.register_parametrization(blocks[0].experts.ff_out, "weight", nn.Identity())
    elif how == "added to":
        blocks[0].experts.adapter = nn.Linear(4, 4)
    elif how == "another router":
        blocks[0].router = nn.Linear(4, 4)
    return model


def fork(how):
    return {"model": {"custom": {"name": f"{__name__}.altered", "args": {"how": how}}}}


def forks_on_two_ranks(world):
    def step(*changes):
        engine = engine_with(config_with(MOVING, *changes), world)
        stepped = measure(engine, 3)
        engine.spec.after_update(stepped.measured.counts)
        return stepped, [bias.tolist() for bias in engine.spec.updated_buffers.values()]

    def unnamed(stepped):
        *rest, gradients = stepped.bits
        return rest, sorted(gradients.values())

    spread, (plain, biases) = {"expert_parallel": 2}, step()
    for changes in ([fork("wrapped"), spread], [fork("parametrized")]):
        forked, moved = step(*changes)
        assert unnamed(forked) == unnamed(plain) and moved == biases != [EVEN.tolist()] * 2
    loads = step(fork("copied"), spread)[0].measured.metrics["moe/load"]
    assert [*map(sum, loads)] == [*map(sum, plain.measured.metrics["moe/load"])]


def test_a_loop_of_your_own_trains_on_the_routers_losses_and_moves_their_biases(tmp_path):
    config, batches = config_with(NO_DROPOUT, MOVING), microbatches(3)[:2]
    with ExactRun(tmp_path, instances=2, batch_size=2, microbatch_size=1) as run:
        model = build_transformer(config)
        run.shard(model, model.transformer.blocks)

        def loss_of(indices):
            batch = batches[int(indices)]
            logits = model(batch.input_ids).flatten(0, 1)
            add_loss("NotTheRouters", logits.sum())
            return F.cross_entropy(logits, batch.labels.flatten(), reduction="sum") / len(logits)

        run.backward(loss_of)
        found = {name: each.grad.full_tensor() for name, each in model.named_parameters()}
    gradients, loads, _ = reference_step(config, batches, torch.zeros(4))
    torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-5)
    for block, load in zip(model.transformer.blocks, torch.tensor(loads), strict=True):
        assert block.router.bias.equal(0.25 * (load.sum() - 4 * load).sign())


def test_a_fork_may_wrap_or_copy_the_experts_and_their_router():
    on_ranks(2, forks_on_two_ranks)


@pytest.mark.parametrize(
    ("how", "setting", "words"),
    [
        ("parametrized", {"expert_parallel": 2}, "set expert_parallel to 1"),
        ("added to", {"expert_parallel": 2}, "set expert_parallel to 1"),
        ("another router", MOVING, "set bias_rate to 0"),
    ],
)
def test_a_setting_that_a_fork_would_leave_without_effect_is_refused(how, setting, words):
    with pytest.raises(ConfigError, match=words):
        build_spec(config_with(fork(how), setting))
    build_spec(config_with(fork(how)))


def test_model_moe_is_refused_beside_a_model_of_transformers():
    with pytest.raises(ConfigError, match="would ignore it"):
        build_spec(config_with({"model": {"custom": TRANSFORMERS["mixtral"]}}))


class AroundMixtral(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner = from_transformers(config, **TRANSFORMERS["mixtral"]["args"])

    def forward(self, input_ids):
        return self.inner(input_ids)


@pytest.mark.parametrize("custom", [TRANSFORMERS["mixtral"], {"name": f"{__name__}.AroundMixtral"}])
def test_the_balancing_loss_of_transformers_has_its_coefficient_and_counts_no_padding(custom):
    spec = build_spec(config_with({"model": {"moe": None, "custom": custom}}))
    spec.module.to_empty(device="cpu")
    torch.manual_seed(0)
    for each in (*spec.module.parameters(), *spec.module.buffers()):
        nn.init.normal_(each)

    def balance(ids, unpadded=None):
        with collecting(lambda _: None) as named:
            spec.forward(ids, labels=None, loss=None, unpadded=unpadded)
        assert named.weighted.item() == pytest.approx(0.001 * named.values["AuxLoss"].item())
        return named.values["AuxLoss"].item()

    padded = torch.tensor([[5, 9, 2, 7, *[100] * 12]])
    assert balance(padded, padded != 100) == pytest.approx(balance(padded[:, :4]), rel=1e-4)
    assert balance(padded, padded < 0) == pytest.approx(balance(padded), rel=1e-4)
