"""The router, the experts' products and the settings, on one process."""

import math
from dataclasses import replace

import pytest
import torch

from olmo_resume.config.sections import MoEConfig
from olmo_resume.errors import ConfigError
from olmo_resume.kernels.kernel import Mismatch
from olmo_resume.model.build import build_spec
from olmo_resume.model.custom.build import build_transformer
from olmo_resume.model.experts.mixture import has_load_table
from olmo_resume.model.experts.products import (
    GROUPED,
    PLAIN,
    GroupedMLP,
    Groups,
    Products,
    check_grouped,
    suits_grouped,
)
from olmo_resume.model.experts.router import Router
from olmo_resume.model.masks import real_tokens_of
from olmo_resume.model.sizes import buffer_shapes, flops_per_token, parameter_shapes
from tests.experts.steps import config_with

CPU = torch.device("cpu")


def router(**settings):
    torch.manual_seed(0)
    return Router(8, MoEConfig(**{"experts": 6, "top_k": 2} | settings))


def test_a_tie_goes_to_the_lower_number_and_the_bias_chooses_without_weighing():
    tied = router(experts=64, top_k=3)
    assert tied(torch.zeros(2, 8)).choices.tolist() == [[0, 1, 2]] * 2
    tied.bias[[40, 7]] = 0.5
    routing = tied(torch.zeros(1, 8))
    assert routing.choices.tolist() == [[7, 40, 0]] and routing.weights.tolist() == [[1 / 64] * 3]


def test_routing_is_in_fp32_and_the_bias_stays_so_in_a_bf16_model():
    low = router()
    low.bias += 1.001
    low.bfloat16()
    assert low.bias.dtype == torch.float32 and low.bias[0] == torch.tensor(1.001)
    with torch.no_grad():  # Logits that are one in bf16.
        low.weight.zero_()[:, 0], low.weight[5, 1] = 4.0, 2.0**-10
    with torch.autocast("cpu", torch.bfloat16):
        routing = low(torch.ones(1, 8).bfloat16())
    assert routing.choices.tolist() == [[5, 0]]
    assert (routing.weights.dtype, routing.balance.load.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_the_balancing_loss_is_one_at_even_scores_and_zero_on_padding_alone(top_k):
    x = torch.zeros(5, 8)
    even = router(top_k=top_k)(x).balance
    assert (even.loss.item(), even.z_loss.item()) == pytest.approx((1, math.log(6) ** 2))
    padding = router(top_k=top_k)(x, torch.zeros(5, dtype=torch.bool)).balance
    assert (padding.load.sum(), padding.loss, padding.z_loss) == (0, 0, 0)


def test_where_the_eos_pads_the_one_that_ends_a_document_is_real():
    config, ids = replace(config_with().model, pad_token_id=99), torch.tensor([[5, 99, 6, 99, 99]])
    assert real_tokens_of(config, ids, None).tolist() == [[True, True, True, True, False]]


def passes(mlp, rows, grad, up, down):
    results, hidden = mlp.forward(rows, up, down)
    grad_rows, grad_hidden = mlp.backward(grad, hidden, up, down)
    sizes = mlp.groups.sizes
    by_weight = (
        mlp.weight_gradient(grad_hidden, rows),
        mlp.weight_gradient(grad, mlp.activate(hidden)),
    )
    return list(zip(results.split(sizes), grad_rows.split(sizes), *by_weight, strict=True))


@pytest.mark.parametrize(
    ("products", "activation", "width", "hidden", "threads"),
    [
        (PLAIN, "swiglu", 30, 70, 1),
        (PLAIN, "gelu", 31, 35, 1),
        (GROUPED, "swiglu", 32, 96, 1),
        (GROUPED, "swiglu", 32, 128, 1),
        (GROUPED, "swiglu", 32, 768, 7),  # Their shares of a buffer end inside rows.
    ],
)
def test_a_group_has_the_same_bits_whatever_shares_its_buffer_even_on_dirty_memory(
    products, activation, width, hidden, threads
):
    torch.manual_seed(0)
    counts, inner = (
        [[3, 0, 1], [0, 0, 0], [701, 2, 19]],
        hidden // 2 if activation == "swiglu" else hidden,
    )
    sizes = [n for each in counts for n in each]
    rows, grad = torch.randn(2, sum(sizes), width).unbind()
    up, down = torch.randn(3, hidden, width), torch.randn(3, width, inner)

    def run(counts, *tensors):
        groups = Groups(torch.tensor(counts), len(tensors[0]), on_host=counts)
        dirt = [torch.full((n,), torch.nan) for n in (9 * hidden * width, sum(sizes) * hidden)]
        del dirt
        return passes(GroupedMLP(products, activation, groups), *(t.clone() for t in tensors))

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        together = run(counts, rows, grad, up, down)
        for n, (own, own_grad) in enumerate(zip(rows.split(sizes), grad.split(sizes), strict=True)):
            (alone,) = run([[len(own)]], own, own_grad, up[n % 3][None], down[n % 3][None])
            assert all(map(torch.equal, alone, together[n])), n
            assert len(own) or not any(each.any() for each in together[n])
    finally:
        torch.set_num_threads(before)


def test_the_check_at_start_finds_a_kernel_that_is_wrong_or_heeds_other_groups():
    def heeding(rows, matrices, groups):
        return PLAIN.multiply(rows, matrices, groups) * (1 + 1e-6 * len(matrices))

    def unwritten(a, b, groups):
        return PLAIN.contract(a, b, groups).index_fill(0, torch.tensor([0]), 1.0)

    check_grouped((64, 32), CPU, torch.float32)
    with pytest.raises(Mismatch, match="depend on the other groups"):
        check_grouped((64, 32), CPU, torch.float32, Products(heeding, PLAIN.contract))
    with pytest.raises(Mismatch, match="off by"):
        check_grouped((64, 32), CPU, torch.float32, Products(PLAIN.multiply, unwritten))


def test_a_gpu_gets_the_grouped_product_only_within_the_limits_of_its_kernel():
    gpu, low = torch.device("cuda"), torch.bfloat16
    assert suits_grouped(1023, (64, 8), gpu, low) and suits_grouped(1024, (64, 32), CPU, low)
    assert not suits_grouped(1024, (64, 8), gpu, low)
    assert not suits_grouped(8, (64, 12), gpu, low)
    assert not suits_grouped(8, (64, 8), gpu, torch.float16)


def test_shapes_roles_and_flops_count_each_expert_by_itself():
    moe = {"shared_experts": 1, "dense_layers": [0]}
    config = config_with({"model": {"moe": moe}})
    shapes, block = build_spec(config).shapes, "transformer.blocks"
    assert list(shapes.parameters.items()) == list(parameter_shapes(config.model).items())
    assert shapes.buffers == buffer_shapes(config.model) == {f"{block}.1.router.bias": (4,)}
    assert shapes.roles[f"{block}.1.experts.ff_proj.weight"].split == (35,) * 8
    assert shapes.roles[f"{block}.1.experts.ff_out.weight"].split == (32,) * 4
    assert shapes.roles[f"{block}.0.ff_proj.weight"].split == (105, 105)
    # A token passes three experts in one layer, and an MLP as wide in the other.
    dense = replace(config.model, moe=None, mlp_hidden_size=3 * 70)
    assert flops_per_token(config.model) == flops_per_token(dense) + 6 * 4 * 32


def wrapped(config):
    model = build_transformer(config)
    model.transformer.blocks[1] = torch.nn.Sequential(model.transformer.blocks[1])
    return model


def test_a_fork_that_wraps_a_block_inherits_its_bias():
    saved = build_spec(config_with()).shapes
    fork = build_spec(config_with({"model": {"custom": {"name": f"{__name__}.wrapped"}}})).shapes
    names = fork.inherited_names(saved.parameters | saved.buffers, saved_config={})
    assert names["transformer.blocks.1.0.router.bias"] == "transformer.blocks.1.router.bias"


def test_the_load_table_is_in_early_rows_and_then_in_every_hundredth():
    steps = [step for step in range(1, 1200) if has_load_table(step)]
    assert steps == [*range(1, 10), *range(10, 100, 10), *range(100, 1200, 100)]


@pytest.mark.parametrize(
    ("moe", "others", "words"),
    [
        ({"top_k": 1, "renormalize": True}, {}, "could not learn"),
        ({"top_k": 5}, {}, "above model.moe.experts"),
        ({"dense_layers": [2]}, {}, "numbered from 0 to 1"),
        ({"dense_layers": [1, 0]}, {}, "no layer with experts"),
        ({"dense_hidden_size": 8}, {}, "which is empty"),
        ({"dense_layers": [0], "dense_hidden_size": 7}, {}, "must be even"),
        ({}, {"expert_parallel": 3}, "Set it to 2 or 4"),
        (None, {"expert_parallel": 2}, "needs model.moe"),
    ],
)
def test_settings_that_cannot_hold_are_refused(moe, others, words):
    with pytest.raises(ConfigError, match=words):
        config_with({"model": {"moe": moe}}, others)
