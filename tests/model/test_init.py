"""Initial values: OLMo's spreads, and the same rows however they are divided."""

import itertools
import math

import pytest
import torch

from olmo_resume.model import init
from olmo_resume.model.init import initial_rows
from olmo_resume.model.sizes import parameter_shapes
from tests.model.build import tiny_config

WIDE = {"d_model": 256, "embedding_size": 2500, "max_sequence_length": 256, "weight_tying": False}
WTE = "transformer.wte.weight"


def whole(config, name, seed=0):
    shape = parameter_shapes(config)[name]
    return initial_rows(config, seed, name, shape, 0, shape[0])


@pytest.mark.parametrize("cutoff", [None, 2.0])
def test_any_division_into_shards_gives_the_same_rows(cutoff):
    config = tiny_config(**WIDE, init_cutoff_factor=cutoff)
    cuts = [0, 0, 1, 700, 1024, 1025, 2499, 2500, 2500]
    shards = [initial_rows(config, 0, WTE, (2500, 256), *ends) for ends in itertools.pairwise(cuts)]
    assert torch.equal(torch.cat(shards), whole(config, WTE))


@pytest.mark.parametrize("init_fn", ["normal", "mitchell", "full_megatron"])
@pytest.mark.parametrize("shape", [(9, 64, 1024), (3, 600, 512), (16, 16, 16), (5, 4, 8, 256)])
def test_a_stack_of_matrices_is_filled_whole_and_alike_in_any_shards(init_fn, shape):
    config, name = tiny_config(init_fn=init_fn), "transformer.blocks.1.ff_out.weight"
    values = initial_rows(config, 0, name, shape, 0, shape[0])
    shards = [initial_rows(config, 0, name, shape, *ends) for ends in ((0, 2), (2, shape[0]))]
    assert values.shape == shape and torch.equal(torch.cat(shards), values)
    rows = values.reshape(-1, shape[-1])
    assert len(rows.unique(dim=0)) == len(rows)
    spread = init.standard_deviation(config, name, shape[-2:])
    assert values.flatten(1).std(dim=1).tolist() == pytest.approx([spread] * shape[0], rel=0.2)


def test_values_depend_on_seed_name_and_row_but_draw_nothing_from_torch():
    config, state = tiny_config(**WIDE), torch.get_rng_state()
    tables = whole(config, WTE), whole(config, WTE, 1), whole(config, "transformer.ff_out.weight")
    assert len(torch.cat(tables)[:, :4].unique(dim=0)) == 3 * 2500
    assert torch.equal(torch.get_rng_state(), state)


def test_a_shard_of_a_huge_table_draws_little_more_than_itself(monkeypatch):
    drawn, draw = [], init._draw
    monkeypatch.setattr(init, "_draw", lambda *call: drawn.append(call[1][0]) or draw(*call))
    initial_rows(tiny_config(), 0, WTE, (10**8, 4096), 5 * 10**7 + 1, 5 * 10**7 + 101)
    assert sum(drawn) == 128


@pytest.mark.parametrize(
    ("options", "name", "std", "cutoff"),
    [
        ({}, "blocks.1.attn_out", 0.2, None),
        ({"init_cutoff_factor": 1.0}, "ff_out", 0.2, 1),
        ({"emb_init_std": 0.7}, "wte", 0.7, None),
        ({"emb_init_std": 0.7}, "wpe", 0.2, None),
        ({"scale_emb_init": True}, "wte", 0.2, None),
        ({"init_fn": "mitchell"}, "wte", 1 / 16, 3),
        ({"init_fn": "mitchell"}, "ff_out", 1 / 16, 3),
        ({"init_fn": "mitchell"}, "blocks.1.att_proj", 1 / 16, 3),
        ({"init_fn": "mitchell"}, "blocks.1.attn_out", 1 / 32, 3),
        ({"init_fn": "mitchell", "init_cutoff_factor": 2.0}, "blocks.0.ff_out", 1 / 32, 2),
        ({"init_fn": "full_megatron"}, "wte", 0.2, 3),
        ({"init_fn": "full_megatron", "scale_emb_init": True}, "wte", 3.2, 3),
        ({"init_fn": "full_megatron"}, "blocks.1.ff_proj", 0.2, 3),
        ({"init_fn": "full_megatron"}, "blocks.1.ff_out", 0.1, 3),
        ({"init_fn": "full_megatron"}, "ff_out", 1 / 16, 3),
    ],
)
def test_each_scheme_draws_from_olmos_distribution(options, name, std, cutoff):
    values = whole(tiny_config(**WIDE, **options), f"transformer.{name}.weight").flatten() / std
    limit = cutoff or math.inf
    mass = math.erf(limit / math.sqrt(2))
    quantiles = (1 + torch.erf(values[:65536].sort().values / math.sqrt(2)) / mass) / 2
    assert (quantiles - torch.linspace(0, 1, 65536)).abs().max() < 0.008  # Kolmogorov's test.
    assert 0.99 * min(limit, 3.5) < values.abs().max() <= limit * (1 + 1e-6)


def test_norm_weights_start_at_one_and_biases_at_zero():
    config = tiny_config()
    assert whole(config, "transformer.ln_f.weight").tolist() == [1.0] * 32
    assert whole(config, "transformer.ln_f.bias").tolist() == [0.0] * 32
    assert whole(config, "transformer.blocks.0.att_proj.bias").tolist() == [0.0] * 96
