"""Norms and digests do not depend on the sharding, and miss nothing that they should see."""

import math
import random

import pytest
import torch
import torch.distributed as dist

from olmo_resume.distributed import norms, randomness
from olmo_resume.distributed.digests import Digester
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.transfer import signed
from tests.ranks import on_ranks

CPU = torch.device("cpu")


def rows_of(tensor, rank, ranks):
    each = -(-len(tensor) // ranks)
    return Shard(tensor[rank * each : (rank + 1) * each].clone(), tensor.shape, rank * each)


def tensors():
    noise = torch.randn(300_001, generator=torch.Generator().manual_seed(0))
    return [
        *(noise * scale for scale in (1.0, 1e-20, 1e30)),
        torch.full((4097,), 2 - 2**-23),  # The largest sum that the scale must leave room for.
        torch.tensor([-3.0]),
        torch.zeros(5),
        *(torch.tensor([1.0, 2.0, bad]) for bad in (math.nan, math.inf, -math.inf)),
    ]


def sharded_norms(world):
    shards = [rows_of(tensor, world.rank, world.size) for tensor in tensors()]
    sums, exponents = norms.square_sums(shards)
    dist.all_reduce(sums)
    return norms.norms_from(shards, sums.tolist(), exponents.tolist())


def test_norms_are_accurate_and_the_same_on_any_rank_count():
    (alone,) = on_ranks(1, sharded_norms)
    assert alone[:6] == pytest.approx([t.double().norm().item() for t in tensors()[:6]], rel=1e-6)
    assert all(map(math.isnan, alone[6:]))
    assert {repr(found) for found in on_ranks(3, sharded_norms)} == {repr(alone)}


def digest(tensor, ranks=1, name="weight"):
    parts = (Digester({name: rows_of(tensor, rank, ranks)}, CPU).local() for rank in range(ranks))
    return signed(sum(map(int, parts)))


@pytest.mark.parametrize("shape", [(37,), (7, 5), (3, 2, 4), (700, 400)])
def test_a_digest_ignores_sharding_and_sees_a_flipped_bit_or_a_swap(shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    original, choose = digest(tensor), random.Random(0)
    assert {digest(tensor, ranks) for ranks in (2, 3, 8)} == {original}
    assert digest(tensor, name="other") != original
    for bit in range(32):
        flipped, swapped = tensor.clone(), tensor.clone()
        first, second = choose.sample(range(tensor.numel()), 2)
        flipped.view(-1).view(torch.int32)[first] ^= 1 << bit if bit < 31 else -(1 << 31)
        swapped.view(-1)[[first, second]] = swapped.view(-1)[[second, first]]
        assert original not in (digest(flipped), digest(swapped))


def test_a_digest_sees_a_swap_of_values_that_differ_only_in_sign():
    assert digest(torch.tensor([[1.0, -1.0]])) != digest(torch.tensor([[-1.0, 1.0]]))


def test_keyed_draws_depend_on_the_key_alone_and_leave_the_stream_alone():
    def draw(*key):
        with randomness.keyed(CPU, *key):
            return torch.rand(4).tolist()

    before, first = torch.get_rng_state(), draw("dropout", 1, 0)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(3)
    assert draw("dropout", 1, 0) == first != draw("dropout", 1, 1)
