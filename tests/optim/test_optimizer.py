from itertools import pairwise

import pytest
import torch

from olmo_resume.config import OptimizerConfig
from olmo_resume.distributed.shards import Shard
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.optimizer import Optimizer
from olmo_resume.optim.statistics import ParameterStatistics
from tests.ranks import on_ranks

NAME = "transformer.blocks.0.ff_out.weight"


def trained(config, cuts, length=1003, steps=4, device="cpu"):
    """The weights and moments after some steps, when the tensor is held in these pieces."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(length, generator=generator)
    gradients = torch.randn(steps, length, generator=generator)
    gradients[:, ::3] = 0
    weights, gradients, pieces = weights.to(device), gradients.to(device), []
    for first, last in pairwise([0, *cuts, length]):
        shard = Shard(weights[first:last].clone(), (length,), first)
        optimizer = Optimizer(config, {NAME: shard})
        for gradient in gradients:
            optimizer.step({NAME: shard.holding(gradient.clone()[first:last])}, {NAME: 0.7}, 0.01)
        pieces.append(torch.stack([shard.local, *(m.local for m in optimizer.moments.values())]))
    return torch.cat(pieces, 1), weights, gradients


@pytest.mark.parametrize("name", ["adamw", "lionw"])
@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_element_is_updated_alike_wherever_it_lies_in_a_shard(name, selective, device):
    config = OptimizerConfig(name=name, selective_updates=selective)
    whole = trained(config, [], device=device)[0].view(torch.int32)
    for cuts in ([502], [1, 1, 8, 25, 335], list(range(7, 1003, 7))):
        assert torch.equal(trained(config, cuts, device=device)[0].view(torch.int32), whole)


def test_adamw_is_torchs():
    config = OptimizerConfig(name="adamw")
    state, weights, gradients = trained(config, [])
    stock = torch.optim.AdamW([weights], 0.01, config.betas, config.eps, 0.01, foreach=True)
    for gradient in gradients:
        weights.grad = gradient * 0.7
        stock.step()
    assert torch.equal(state[0], weights)


@pytest.mark.parametrize("name", ["adamw", "lionw"])
def test_selective_updates_leave_elements_with_no_gradient(name):
    state, weights, _ = trained(OptimizerConfig(name=name, selective_updates=True), [])
    plain = trained(OptimizerConfig(name=name), [])[0]
    assert torch.equal(state[0, ::3], weights[::3])
    assert not torch.equal(plain[0, ::3], weights[::3])
    assert torch.equal(state[:, 1::3], plain[:, 1::3])


def test_decay_groups():
    block = ["att_proj.weight", "att_proj.bias", "q_norm.weight"]
    names = ["wte.weight", "ff_out.weight", "ln_f.weight", *(f"blocks.0.{n}" for n in block)]
    decayed, spared = parameter_groups(names, OptimizerConfig(weight_decay=0.1))
    assert decayed[:3] == (["blocks.0.att_proj.weight", "ff_out.weight"], "lionw", 0.1)
    assert (len(spared.names), spared.weight_decay) == (4, 0.0)
    everything = OptimizerConfig(decay_embeddings=True, decay_norm_and_bias=True)
    assert [group.names for group in parameter_groups(names, everything)] == [sorted(names)]


def statistics_and_step(world):
    rows = slice(2 * world.rank, 2 * world.rank + 2)
    shard = Shard(torch.tensor([1.0, -2.0, 2.0, 4.0])[rows].clone(), (4,), rows.start)
    config = OptimizerConfig(name="adamw", weight_decay=0.0, record_update_metrics=True)
    optimizer, before = Optimizer(config, {NAME: shard}), shard.local.clone()
    gradients = {NAME: shard.holding(torch.tensor([0.0, 6.0, -8.0, 0.0])[rows].clone())}
    statistics = ParameterStatistics(optimizer, gradients, {NAME: 0.5}, 0.1, loss_scale=2.0)
    optimizer.step(gradients, {NAME: 0.5}, 0.1)
    return statistics.metrics(), (shard.local - before).abs().max().item()


def test_per_parameter_metrics_cover_all_shards():
    metrics, largest_move = on_ranks(2, statistics_and_step)[0]
    kinds = ("min", "max", "avg", "norm")
    assert [metrics[f"optim/param/{NAME}.{kind}"] for kind in kinds] == [1, 4, 1.25, 5]
    assert [metrics[f"optim/grad/{NAME}.{kind}"] for kind in kinds] == [0, 4, -0.25, 5]
    assert metrics[f"optim/exp_avg_sq/{NAME}.max"] == 0
    assert metrics[f"optim/step/{NAME}.max"] == pytest.approx(largest_move, rel=1e-5)
