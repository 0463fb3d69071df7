"""The order in which microbatches' gradients are added, and what that sends between nodes."""

from functools import reduce
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from olmo_resume.distributed import ordered
from olmo_resume.distributed.sharding import Layout, ShardedModel
from tests.ranks import on_ranks

SIZE, UNITS = 24, 3
CASES = [(1, 2), (3, 1), (4, 2), (7, 2), (7, 3), (13, 2), (13, 8)]  # Microbatches, group size.


class Tap(nn.Module):
    """Its gradient is exactly its input. Its second parameter is smaller than the rank count."""

    def __init__(self):
        super().__init__()
        self.weight, self.tiny = nn.Parameter(torch.ones(SIZE)), nn.Parameter(torch.ones(1))

    def forward(self, total, values):
        return total + (self.weight * values).sum() + self.tiny.sum() * values[0]


class Taps(nn.ModuleList):
    def forward(self, values):
        return reduce(lambda total, tap: tap(total, values), self, torch.zeros(()))


def microbatch(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(SIZE, generator=generator) * 10 ** (index % 4)


def in_the_promised_order(count, group):
    values = [microbatch(index) for index in range(count)]
    return reduce(
        torch.add, (reduce(torch.add, values[i : i + group]) for i in range(0, count, group))
    )


def summed(world, count, group):
    module = Taps(Tap() for _ in range(UNITS))
    model = ShardedModel(module, list(module), world, Layout(reduce_group_size=group))
    for _ in range(2):  # A second step must not see the first one's totals.
        for index in model.rounds(count):
            junk = torch.full((SIZE,), torch.nan)  # An idle rank's gradient must never be added.
            module(junk if index is None else microbatch(index)).backward()
    return [parameter.grad.full_tensor() for parameter in module.parameters()]


def check_every_case(world):
    for count, group in CASES:
        expected = in_the_promised_order(count, group)
        for gradient in summed(world, count, group):
            assert torch.equal(gradient, expected[: len(gradient)]), (count, group)


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (3, 3), (4, 2)])
def test_gradients_are_added_in_groups_from_left_to_right(ranks, per_node):
    assert not torch.equal(in_the_promised_order(13, 2), in_the_promised_order(13, 8))
    on_ranks(ranks, check_every_case, ranks_per_node=per_node)


def with_and_without_the_first_stage(world):
    exchange, results = dist.all_to_all_single, []

    def counting(output, rows, group, **options):
        peers = dist.get_process_group_ranks(group)
        away = sum(world.nodes[peer] != world.node for peer in peers)
        sent.append(away * rows.nbytes // len(peers))
        return exchange(output, rows, group=group, **options)

    for staged in (True, False):
        sent = []
        with (
            mock.patch.object(dist, "all_to_all_single", counting),
            mock.patch.object(ordered, "nodes_hold_whole_groups", return_value=staged),
        ):
            results.append((torch.cat(summed(world, count=6, group=3)), sum(sent)))
    return results


def test_the_node_local_stage_keeps_the_bits_and_sends_no_more_than_a_ring():
    ranks, per_node, steps = 6, 3, 2
    results = on_ranks(ranks, with_and_without_the_first_stage, ranks_per_node=per_node)
    (staged, _), (plain, _) = results[0]
    assert torch.equal(staged, plain)
    staged_bytes, plain_bytes = (sum(rank[i][1] for rank in results[:per_node]) for i in (0, 1))
    padded_bytes = steps * UNITS * (SIZE + ranks) * 4
    ring_bytes = padded_bytes * (ranks - 1) // ranks  # What one link of a ring carries.
    assert 0 < staged_bytes <= ring_bytes < plain_bytes == per_node * staged_bytes


@pytest.mark.parametrize(
    ("nodes", "size", "expected"),
    [
        ([0, 0, 1, 1], 2, True),
        ([0, 0, 0, 0, 1, 1], 2, True),
        ([0, 0, 0, 0], 2, False),
        ([0, 0, 0, 1, 1, 1], 2, False),
        ([0, 1, 0, 1], 2, False),
        ([0, 0, 1, 1, 2], 2, False),
    ],
)
def test_when_the_node_local_stage_applies(nodes, size, expected):
    assert ordered.nodes_hold_whole_groups(nodes, size) == expected


def order_of_work(world):
    module, work = Taps(Tap() for _ in range(UNITS)), []
    model = ShardedModel(module, list(module), world, Layout())
    transfer = model.exchange.transfer

    def noting(rows, group, then):
        transfer(rows, group, lambda received: (work.append("add"), then(received)))
        work.append("send")

    model.exchange.transfer = noting
    for tap in module:
        tap.register_forward_hook(
            lambda _, __, total: total.register_hook(lambda _: work.append("backward")) and None
        )
    for index in model.rounds(2):
        module(microbatch(index)).backward()
    return work


def test_one_units_exchange_is_in_flight_while_the_next_runs_backward():
    work = on_ranks(2, order_of_work)[0]
    in_flight = [work[:i].count("send") - work[:i].count("add") for i in range(len(work) + 1)]
    assert (max(in_flight), in_flight[-1]) == (1, 0)
    during_backward = [in_flight[i] for i, kind in enumerate(work) if kind == "backward"]
    assert during_backward[-1] == 1
