"""What must hold under every option of the model."""

import random

import pytest
import torch

from olmo_resume.errors import ConfigError, DataError
from olmo_resume.model.sizes import flops_per_token, parameter_shapes
from olmo_resume.model.transformer import Transformer
from tests.model.build import (
    DROPOUT,
    OLMO2,
    assert_near,
    assert_same_bits,
    random_options,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_options_has_its_listed_parameters_and_trains_in_bf16(seed):
    config = tiny_config(**random_options(random.Random(seed)))
    model = tiny_model(config)
    shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
    assert shapes == list(parameter_shapes(config).items())
    assert not list(model.buffers())
    exact = train_once(model, *tiny_batch(config))
    rounded = train_once(model, *tiny_batch(config), dtype=torch.bfloat16)
    assert not torch.equal(rounded["ce"], exact["ce"])
    torch.testing.assert_close(rounded["ce"], exact["ce"], rtol=0.02, atol=0)
    gradients = [torch.cat([x[name].flatten() for name, _ in shapes]) for x in (rounded, exact)]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


@pytest.mark.parametrize("seed", range(8))
def test_no_position_sees_a_later_one(seed):
    config = tiny_config(**random_options(random.Random(seed)))
    model, (ids, _) = tiny_model(config), tiny_batch(config)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, :3] = False
    changed = ids.clone()
    changed[:, 9:] = 7
    for masks in ({}, {"attention_mask": mask}):
        before, after = model(ids, **masks), model(changed, **masks)
        assert_same_bits(after[:, :9], before[:, :9])
        assert not torch.equal(after[:, 9:], before[:, 9:])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("strategy", "recomputed"),
    [
        ("whole_layer", range(9)),
        ("fine_grained", range(9)),
        ("one_in_two", [0, 2, 4, 6, 8]),
        ("one_in_three", [0, 3, 6]),
        ("one_in_four", [0, 4, 8]),
        ("one_in_eight", [0, 8]),
        ("two_in_three", [1, 2, 4, 5, 7, 8]),
        ("three_in_four", [1, 2, 3, 5, 6, 7]),
    ],
)
def test_activation_checkpointing_changes_no_bit_and_no_name(strategy, recomputed, dtype):
    config = tiny_config(**OLMO2, **DROPOUT, n_layers=9)
    model = tiny_model(config, activation_checkpointing=strategy)
    calls = []
    for index, layer in enumerate(model.transformer.blocks):
        layer.q_norm.register_forward_hook(lambda *_, index=index: calls.append(index))
    found = train_once(model, *tiny_batch(config), dtype=dtype)
    assert_same_bits(found, train_once(tiny_model(config), *tiny_batch(config), dtype=dtype))
    assert sorted(calls[9:]) == list(recomputed)


@pytest.mark.parametrize("place", DROPOUT)
def test_each_dropout_follows_the_seed_and_stops_in_evaluation(place):
    config = tiny_config(**{place: 0.3})
    model, (ids, labels) = tiny_model(config), tiny_batch(config)
    assert_same_bits(train_once(model, ids, labels), train_once(model, ids, labels))
    assert not torch.equal(model(ids), model(ids))
    without, state = tiny_model(tiny_config()), torch.get_rng_state()
    assert_same_bits(model.eval()(ids), without(ids))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("seed", range(8))
def test_hand_written_gradients_equal_those_that_autograd_derives(seed, monkeypatch):
    options = random_options(random.Random(seed))
    options |= {"layer_norm_type": "rms", "rope": True, "alibi": False, "activation_type": "swiglu"}
    config = tiny_config(**options)
    found = train_once(tiny_model(config), *tiny_batch(config))
    # Under the compiler each of them is written as its plain formula.
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    expected = train_once(tiny_model(config), *tiny_batch(config))
    assert_near(found, expected, 1e-4)


def test_flops_follow_olmos_formula():
    config = tiny_config(**OLMO2)
    layer = 32 * (96 + 32 + 128 + 64) + 4 * 32
    others = 2 * layer + 32 + 53 * 32
    assert flops_per_token(config) == 2 * others + 4 * (others + 53 * 32) + 12 * 2 * 32 * 16


def test_bad_arguments_are_named():
    config = tiny_config()
    with pytest.raises(ConfigError, match="'cudnn'"):
        Transformer(config, attention="cudnn")
    with pytest.raises(ConfigError, match="'one_in_six'"):
        Transformer(config, activation_checkpointing="one_in_six")
    with pytest.raises(DataError, match="17 tokens"):
        tiny_model(config)(torch.zeros(1, 17, dtype=torch.long))
