"""A user's model starts with the values that plain torch gives it, and is never held whole."""

import copy
import gc
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from olmo_resume import build_transformer
from olmo_resume.config import config_from_dict
from olmo_resume.model.custom.build import build_custom
from olmo_resume.model.init import initial_rows

WIDE = 260  # A square of it is large enough to be deferred.


def config_for(build, seed=1, **model):
    custom = {"name": f"{__name__}.{build.__name__}"}
    return config_from_dict({"seed": seed, "model": {"custom": custom, **model}})


def values_of(build, **options):
    model, rows = build_custom(config_for(build, **options))
    assert all(each.is_meta for each in model.parameters())
    return model, {name: rows[name](0, len(p)) for name, p in model.named_parameters()}


def in_many_ways(config):
    torch.manual_seed(3), np.random.seed(3)
    generator, model = torch.Generator().manual_seed(4), nn.Module()
    model.linear, model.table = nn.Linear(WIDE, WIDE), nn.Embedding(WIDE, WIDE, padding_idx=2)
    model.twin = copy.deepcopy(model.linear)
    model.linear.weight.data.mul_(0.5)[:, :3] = 7
    model.head = nn.Linear(WIDE, WIDE)
    model.head.weight = model.table.weight
    step = torch.tensor(2.0)
    tensors = {
        "identity": torch.eye(WIDE) * step,
        "own": torch.randn(WIDE, WIDE, generator=generator) * 0.02,
        "own_again": torch.empty(WIDE, WIDE).uniform_(generator=generator),
        "truncated": nn.init.trunc_normal_(torch.empty(WIDE, WIDE), a=-1, b=1),
        "orthogonal": nn.init.orthogonal_(torch.empty(WIDE, WIDE)),
        "stacked": torch.stack([model.twin.weight, model.linear.weight.t()]).detach(),
        "normalized": (x := torch.rand(WIDE, WIDE)) / x.norm().item(),
        "masked": torch.randn(WIDE, WIDE).masked_fill_(torch.rand(WIDE, WIDE) < 0.5, 0),
        "through_numpy": torch.from_numpy(torch.randn(WIDE, WIDE).numpy() + np.random.rand()),
        "copied": copy.deepcopy(torch.randn(WIDE, WIDE)),
        "halved": torch.randn(WIDE, 2 * WIDE).bfloat16(),
        "gate": torch.zeros(()),
    }
    step += 1
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor))
    model.twin.bias.data = torch.full((WIDE,), 0.25)
    model.register_buffer("mask", torch.ones(WIDE, WIDE).tril())
    model.plain = {"table": torch.rand(WIDE, WIDE)}
    return model


def test_values_are_those_that_plain_torch_gives_however_they_were_made():
    (model, found), plain = values_of(in_many_ways), in_many_ways(None)
    assert found.keys() == dict(plain.named_parameters()).keys()
    for name, expected in plain.named_parameters():
        assert torch.equal(found[name], torch.atleast_1d(expected)), name
    assert torch.equal(model.mask, plain.mask)
    assert torch.equal(model.plain["table"], plain.plain["table"])
    assert model.head.weight is model.table.weight


def unseeded(config):
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE))
    model.noise = nn.Parameter(torch.tensor([random.random(), np.random.rand()]))
    return model


def test_random_values_follow_the_runs_seed_and_nothing_else():
    first = values_of(unseeded)[1]
    torch.rand(3), random.random(), np.random.rand()
    again, other = values_of(unseeded)[1], values_of(unseeded, seed=2)[1]
    assert all(torch.equal(first[n], again[n]) and (first[n] != other[n]).any() for n in first)
    assert not torch.equal(first["0.weight"], first["1.weight"])
    assert first["0.weight"].std() == pytest.approx((3 * WIDE) ** -0.5, rel=0.02)


def scaled_copy(config):
    model = build_transformer(config)
    model.copy = copy.deepcopy(model.transformer.blocks[0].attn_out)
    model.copy.weight.data *= 2
    return model


def test_the_built_in_model_keeps_its_values_and_its_author_can_read_them():
    sizes = {"d_model": WIDE, "n_heads": 2, "n_layers": 1, "vocab_size": 300, "embedding_size": 300}
    sizes |= {"eos_token_id": 0, "pad_token_id": 0, "max_sequence_length": 8}
    found, settings = values_of(scaled_copy, **sizes)[1], config_for(scaled_copy, **sizes).model
    assert torch.equal(found.pop("copy.weight"), 2 * found["transformer.blocks.0.attn_out.weight"])
    for name, each in found.items():
        assert torch.equal(each, initial_rows(settings, 1, name, each.shape, 0, len(each))), name


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def large(config):
    before = resident_bytes()
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16)))  # 1 GiB.
    for layer in model:
        layer.weight = nn.Parameter(nn.init.normal_(layer.weight).detach() * 0.02)
    model.grown_bytes = resident_bytes() - before
    return model


def test_a_large_model_takes_no_memory_as_it_is_built():
    values_of(unseeded), gc.collect()  # torch imports much on first use.
    model, rows = build_custom(config_for(large))
    assert model.grown_bytes < 32 << 20
    assert rows["15.weight"](8, 24).std() == pytest.approx(0.02, rel=0.02)
