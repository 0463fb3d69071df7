"""The arithmetic of fp8 layers: with a GPU's own kernels, and as a CPU emulates them."""

import pytest
import torch
from torch import nn

from olmo_resume.config import TrainConfig
from olmo_resume.config.sections import Float8Config
from olmo_resume.engine.float8 import check_recipes, use_float8
from olmo_resume.model.float8 import convert
from tests.gpu.support import needs_fp8
from tests.model.build import (
    DEVICES,
    OLMO2,
    assert_near,
    assert_same_bits,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)

WIDTH = 32


@pytest.fixture(params=DEVICES)
def device(request):
    needs_fp8(request.param)
    return torch.device(request.param)


@pytest.fixture(params=["tensorwise", "rowwise"])
def recipe(request):
    return request.param


def linear_of(weight, recipe=None):
    linear = nn.Linear(WIDTH, WIDTH, bias=False, device="meta")
    linear.weight = nn.Parameter(weight.clone())
    if recipe:
        convert([linear], recipe, emulate=weight.is_cpu)
    return linear


def random(rows, device, seed=0):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


def both_passes(linear, x, gradient):
    x, linear.weight.grad = x.clone().requires_grad_(), None
    with torch.autocast(x.device.type, torch.bfloat16):
        output = linear(x)
    output.backward(gradient.to(output.dtype))
    return {"output": output.detach(), "input's": x.grad, "weight's": linear.weight.grad}


def test_the_start_accepts_each_recipe(device, recipe):
    before = torch.get_rng_state()
    check_recipes([TrainConfig(float8=Float8Config(recipe))], device)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("tokens", [1, 21, 64])
def test_each_product_is_rounded_to_fp8_for_any_number_of_tokens(device, recipe, tokens):
    weight, x, gradient = random(WIDTH, device), *random(2 * tokens, device, 1).chunk(2)
    found, plain = (both_passes(linear_of(weight, each), x, gradient) for each in (recipe, None))
    for name in plain:
        error = (found[name].float() - plain[name].float()).norm() / plain[name].float().norm()
        assert 0.01 < error < 0.1, name  # bf16 alone would be within 0.005.
        assert found[name].dtype == plain[name].dtype


@pytest.mark.parametrize("tokens", [0, 16])
def test_a_blank_microbatch_gives_zeros_and_so_does_a_blank_weight(device, recipe, tokens):
    blank = torch.zeros(tokens, WIDTH, device=device)
    for weight in (random(WIDTH, device), torch.zeros(WIDTH, WIDTH, device=device)):
        found = both_passes(linear_of(weight, recipe), blank, blank)
        assert found["output"].shape == blank.shape
        assert not any(each.any() for each in found.values())  # A NaN would count as true.


def test_a_padded_row_gives_zeros_and_changes_no_other(device, recipe):
    linear, x = linear_of(random(WIDTH, device), recipe), random(16, device, 1)
    x[5:] = 0
    padded, alone = both_passes(linear, x, x), both_passes(linear, x[:5], x[:5])
    for name in ("output", "input's"):
        assert not padded[name][5:].any()
        padded[name] = padded[name][:5]
    assert_same_bits(padded, alone)


@pytest.mark.parametrize("value", [1000.0, -1000.0, 1e30])
def test_a_value_beyond_the_formats_range_stays_finite_and_near(device, recipe, value):
    x = random(16, device)
    x[3, 7] = value
    found = both_passes(linear_of(torch.eye(WIDTH, device=device), recipe), x, x.sign())
    assert all(each.isfinite().all() for each in found.values())
    assert found["output"][3, 7].item() == pytest.approx(value, rel=0.07)


@pytest.mark.parametrize(("name", "limit"), [("float8_e4m3fn", 448), ("float8_e4m3fnuz", 240)])
def test_a_cast_is_clamped_to_the_formats_own_limit(device, name, limit):
    """A scale's rounding can carry the largest value past it. The second format is the MI300X's."""
    from torchao.float8.float8_training_tensor import hp_tensor_and_scale_to_float8

    values = torch.tensor([1000.0, -1000.0, torch.nan], device=device)
    cast = hp_tensor_and_scale_to_float8(values, values.new_ones(()), getattr(torch, name))
    *clamped, nan = cast.to_original_precision().tolist()
    assert clamped == [limit, -limit] and nan != nan


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["weight", "input", "gradient"])
def test_a_real_nan_or_infinity_stays_visible(device, recipe, place, bad):
    given = {name: random(WIDTH, device) for name in ("weight", "input", "gradient")}
    given[place][3, 7] = bad
    found = both_passes(linear_of(given["weight"], recipe), given["input"], given["gradient"])
    assert not found["weight's" if place == "gradient" else "output"].isfinite().all()


def test_a_layer_remembers_nothing_of_earlier_weights_or_inputs(device, recipe):
    x, used = random(16, device, 1), linear_of(100 * random(WIDTH, device, 2), recipe)
    both_passes(used, 100 * x, x)
    used.weight.data.copy_(random(WIDTH, device))
    fresh = linear_of(random(WIDTH, device), recipe)
    assert_same_bits(both_passes(used, x, x), both_passes(fresh, x, x))


def test_a_model_keeps_its_names_recomputes_exactly_and_evaluates_in_bf16(device, recipe):
    config = tiny_config(**OLMO2, residual_dropout=0.1, init_std=0.05)
    (ids, labels), plain = tiny_batch(config, device), tiny_model(config, device)
    kept, recomputing = (
        tiny_model(config, device, activation_checkpointing=each) for each in (None, "whole_layer")
    )
    for model in (kept, recomputing):
        use_float8(Float8Config(recipe), model, model.transformer.blocks, device)
    assert list(kept.state_dict()) == list(plain.state_dict())
    found, again, in_bf16 = (
        train_once(model, ids, labels, dtype=torch.bfloat16) for model in (kept, recomputing, plain)
    )
    assert_same_bits(again, found)
    for name in ("ce", "transformer.wte.weight", "transformer.blocks.0.ff_proj.weight"):
        assert_near({name: found[name]}, {name: in_bf16[name]}, 0.3)
    assert not torch.equal(found["ce"], in_bf16["ce"])
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(kept.eval()(ids), plain.eval()(ids))
