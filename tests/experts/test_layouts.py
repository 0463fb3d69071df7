"""One step on real ranks: every layout has the same bits, and a plain reference's gradients."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from olmo_resume.data.batch import Batch
from olmo_resume.engine.parallel import make_plan
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.errors import ConfigError, UserError
from olmo_resume.model.custom.build import build_transformer
from olmo_resume.model.experts.products import GroupedMLP
from olmo_resume.trainer.evaluation.evaluators import evaluate
from tests.experts.reference import reference_step
from tests.experts.steps import (
    EVEN,
    FIRST_TWO,
    NO_DROPOUT,
    config_with,
    engine_with,
    measure,
    microbatches,
)
from tests.ranks import on_ranks
from tests.runs import LENGTH
from tests.trainer import faults

COUNT = 7  # Microbatches: several rounds, of which the last leaves a rank idle.
TWO_REPLICAS = {
    "fsdp": {"sharding_strategy": "HYBRID_SHARD", "hybrid_sharding_num_model_replicas": 2}
}
FORK = {"model": {"custom": {"name": "olmo_resume.build_transformer"}}}
DEEPSEEK = {
    "model": {
        "moe": {"scores": "sigmoid", "renormalize": True, "shared_experts": 1, "dense_layers": [0]},
        "norm_after": False,
        "n_layers": 3,
        "activation_type": "gelu",
        "include_bias": True,
    }
}


def degree(number):
    return {"expert_parallel": number}


def assert_like_the_reference(world, model, layouts, bias=EVEN):
    steps = [
        measure(engine_with(config_with(NO_DROPOUT, model, *layout), world, bias), COUNT)
        for layout in layouts
    ]
    if world.rank:
        return steps
    gradients, load, losses = reference_step(
        config_with(NO_DROPOUT, model), microbatches(COUNT), bias
    )
    for step in steps:
        torch.testing.assert_close(step.gradients, gradients, rtol=1e-3, atol=1e-5)
        assert step.measured.metrics["moe/load"] == load
        assert step.measured.metrics["moe/max_load"] == max(4 * max(n) / sum(n) for n in load)
        assert list(step.measured.named_losses.values()) == pytest.approx(losses, rel=1e-4)
    return steps


def gradients_on_four_ranks(world):
    pieces = {"context_parallel": 2}
    stock = {"determinism": "fixed"}
    layouts = [
        [degree(1)],
        [degree(4), pieces],
        [degree(2), stock],
        [degree(2), stock, TWO_REPLICAS],
    ]
    assert_like_the_reference(world, DEEPSEEK, layouts)

    (idle,) = assert_like_the_reference(world, {}, [[degree(4)]], FIRST_TWO)
    assert idle.measured.metrics["moe/idle_experts"] == 4
    assert not any(g[len(g) // 2 :].any() for n, g in idle.gradients.items() if "experts" in n)


def bits_on_four_ranks(world):
    # In fp32 no row of these widths is aligned. In bf16 these suit the grouped products.
    odd = {"model": {"d_model": 30, "n_heads": 3, "n_layers": 1}, "reduce_group_size": 3}
    low = {"model": {"mlp_hidden_size": 64}, "precision": "amp_bf16", "reduce_group_size": 2}
    recomputed = {"activation_checkpointing": "whole_layer"}
    kept = {"fsdp": {"sharding_strategy": "SHARD_GRAD_OP", "precision": None}}
    for settings, kernels, layouts in (
        (odd, [], [[degree(2)], [degree(2), TWO_REPLICAS], [degree(4), FORK]]),
        (low, ["grouped_experts"], [[degree(2), recomputed], [degree(4), kept]]),
    ):
        first = kept if settings is low else {}
        engine = engine_with(config_with(settings, first), world)
        expected = measure(engine, COUNT).bits
        assert engine.use_kernels({})["kernels"] == kernels
        assert engine.use_kernels({"attention": "sdpa", "kernels": []})["kernels"] == []
        for layout in layouts:
            engine = engine_with(config_with(settings, first, *layout), world)
            assert measure(engine, COUNT).bits == expected, layout
            engine.model.expert_ranks.shift = 1  # Other ranks do each expert's work.
            assert measure(engine, COUNT).bits == expected, layout


def the_bias_on_four_ranks(world):
    moving = {"model": {"moe": {"bias_rate": 0.25}, "n_layers": 1}}
    engine = engine_with(config_with(moving, degree(2)), world, FIRST_TWO)
    (bias,) = engine.spec.updated_buffers.values()
    counts, gradients = measure(engine, 2).measured.counts, engine.model.gradients()
    engine.update(gradients, dict.fromkeys(gradients, 1.0), 0.0, counts=counts)
    assert bias.tolist() == [8.75, 8.75, 0.25, 0.25]
    engine.require_intact()
    if world.rank == 3:
        bias[0] = 0.0
    with pytest.raises(HardwareFault, match="rank 3"):
        engine.require_intact()


def blanks_on_four_ranks(world):
    """One instance to train on and one to score leave three ranks idle, and they send nothing."""
    engine, served = engine_with(config_with({"model": {"n_layers": 1}}, degree(4)), world), []
    evaluator = SimpleNamespace(
        batches=1,
        read=lambda _: microbatches(1)[0],
        blank=lambda: Batch.blank(2, LENGTH),
        score=lambda *_: None,
        metrics=lambda _: {},
    )
    faults.after(GroupedMLP, "forward", lambda _, rows, *__: served.append(len(rows)))
    measure(engine, 1)
    with engine.evaluating():
        evaluate([evaluator], engine.forward, world, idle=engine.model.blank)
    assert [*map(sum, zip(*world.gather(served), strict=True))] == [2 * LENGTH] * 2


def looped(config):
    model = build_transformer(config)
    block = model.transformer.blocks[0]
    block.forward = lambda x, *rest, once=block.forward: once(once(x, *rest), *rest)
    return model


def refusals_on_four_ranks(world):
    six = {"model": {"moe": {"experts": 6}}}
    with pytest.raises(ConfigError, match=r"--expert_parallel=2, .* or start it on 3 or 6 ranks"):
        make_plan(config_with(six, degree(3)), world)
    with pytest.raises(ConfigError, match=r"in each of 2 replicas.* --expert_parallel=2"):
        make_plan(config_with(degree(4), TWO_REPLICAS), world)
    with pytest.raises(ConfigError, match="or shard the model"):
        make_plan(
            config_with(degree(2), {"distributed_strategy": "ddp", "determinism": "off"}), world
        )
    twice = {"model": {"custom": {"name": f"{__name__}.looped"}, "n_layers": 1}}
    with pytest.raises(UserError, match="calls one again"):
        measure(engine_with(config_with(twice, degree(4)), world), 1)


def run_all(checks, world):
    for check in checks:
        check(world)


def test_each_degree_has_the_same_bits_and_the_gradients_of_a_plain_reference():
    checks = [
        gradients_on_four_ranks,
        bits_on_four_ranks,
        the_bias_on_four_ranks,
        blanks_on_four_ranks,
        refusals_on_four_ranks,
    ]
    on_ranks(4, partial(run_all, checks), ranks_per_node=2)


def bits_of(world, *layout):
    settings = {"model": {"n_layers": 1}, "reduce_group_size": 2}
    return measure(engine_with(config_with(settings, *layout), world), 11).bits


@pytest.mark.slow
def test_wider_replicas_have_the_bits_of_one_rank():
    """Six ranks hold 47 of 280 rows each, so the third shard has parts of two ranks' experts. On
    eight, each of two replicas has two sets of ranks."""
    expected = on_ranks(1, bits_of)[0]
    assert on_ranks(6, bits_of, degree(2))[0] == expected
    assert on_ranks(8, bits_of, degree(2), TWO_REPLICAS)[0] == expected
