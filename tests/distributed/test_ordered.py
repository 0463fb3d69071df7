"""The order in which microbatches' gradients are added, and what that sends between nodes."""

from functools import reduce
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from olmo_resume.distributed.sharding import Layout, ShardedModel
from olmo_resume.distributed.sums import ordered
from olmo_resume.distributed.sums.rounds import Assignment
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


class Taps(nn.Sequential):
    def forward(self, values):
        return reduce(lambda total, tap: tap(total, values), self, torch.zeros(()))


def microbatch(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(SIZE, generator=generator) * 10 ** (index % 4)


def in_the_promised_order(count, group, dtype=None):
    values = [microbatch(index).to(dtype).float() for index in range(count)]
    return reduce(
        torch.add, (reduce(torch.add, values[i : i + group]) for i in range(0, count, group))
    )


def summed(world, count, group, dtype=None, replicas=1, units=UNITS):
    module = Taps(*(Tap() for _ in range(units)))
    layout = Layout(group, replicas, compute_dtype=dtype)
    model = ShardedModel(module, list(module), world, layout)
    for _ in range(2):  # A second step must not see the first one's totals.
        for index in model.rounds(count):
            junk = torch.full((SIZE,), torch.nan)  # An idle rank's gradient must never be added.
            module(junk if index is None else microbatch(index)).backward()
    return [parameter.grad.full_tensor() for parameter in module.parameters()]


def check_every_case(world):
    for (count, group), dtype in product(CASES, (None, torch.bfloat16)):
        expected = in_the_promised_order(count, group, dtype)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
            gradients = summed(world, count, group, dtype)
        assert world.size == 1 or sent.call_args_list[0].args[1].dtype == (dtype or torch.float32)
        for gradient in gradients:
            assert torch.equal(gradient, expected[: len(gradient)]), (count, group, dtype)
    check_unused_parameters(world)
    check_checksums(world)


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = nn.Parameter(torch.ones(SIZE)), nn.Parameter(torch.ones(SIZE))

    def forward(self, index):
        return ((self.odd if index % 2 else self.even) * (index + 1)).sum()


def check_unused_parameters(world):
    """Ranks that use different parameters of one size would add them into each other."""
    module = Either()
    model = ShardedModel(module, [], world, Layout(reduce_group_size=2))
    for index in model.rounds(5):
        module(index or 0).backward()
    assert module.even.grad.full_tensor().tolist() == [1 + 3 + 5] * SIZE
    assert module.odd.grad.full_tensor().tolist() == [2 + 4] * SIZE


def check_checksums(world):
    """A change to one rank's gradient shows in its checksum, and in no other's."""
    module, found = Taps(Tap()), []
    model = ShardedModel(module, list(module), world, Layout(reduce_group_size=2))
    for faulty in (None, world.size - 1):
        model.start_checksums()
        for index in model.rounds(world.size):
            module(microbatch(index) + (world.rank == faulty)).backward()
        found += model.checksums()
    assert (found[0] != found[1]) == (world.rank == world.size - 1)


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (3, 3), (4, 2)])
def test_gradients_are_added_in_groups_from_left_to_right(ranks, per_node):
    assert not torch.equal(in_the_promised_order(13, 2), in_the_promised_order(13, 8))
    on_ranks(ranks, check_every_case, ranks_per_node=per_node)


def check_replicas(world, counts):
    for replicas, (count, group) in product(counts, [*CASES, (24, 1), (16, 4)]):
        dtype, units = (torch.bfloat16, UNITS) if count % 2 else (None, 1)
        expected = in_the_promised_order(count, group, dtype)
        for gradient in summed(world, count, group, dtype, replicas, units):
            assert torch.equal(gradient, expected[: len(gradient)]), (replicas, count, group)


@pytest.mark.parametrize(
    ("ranks", "replicas"), [(4, (2, 4)), pytest.param(8, (2,), marks=pytest.mark.slow)]
)
def test_replicas_add_in_the_same_order(ranks, replicas):
    on_ranks(ranks, check_replicas, replicas, ranks_per_node=2)


def test_each_term_runs_once_and_the_pieces_of_a_microbatch_run_together():
    for width, replicas, group, pieces in product((1, 2, 6, 8), (1, 2, 3), (1, 3, 8), (1, 2, 3)):
        plan, ranks = Assignment(width * replicas, replicas, group, pieces), width * replicas
        for count in (1, 5, 24) if width % pieces == 0 else ():
            table = [
                [plan.term(now, rank) for now in plan.rounds(count * pieces, rank)]
                for rank in range(ranks)
            ]
            run = [term for terms in zip(*table, strict=True) for term in terms if term is not None]
            assert sorted(run) == list(range(count * pieces))
            for rank, terms in enumerate(table):
                leads = table[rank - rank % pieces]
                assert terms == [None if t is None else t + rank % pieces for t in leads]


def with_and_without_the_first_stage(world):
    exchange, results = dist.all_to_all_single, []

    def counting(output, rows, group, **options):
        nodes = [world.nodes[rank] for rank in dist.get_process_group_ranks(group)]
        sent.append(rows.nbytes // len(nodes) * sum(node != world.node for node in nodes))
        peers.add(tuple(dist.get_process_group_ranks(group)))
        return exchange(output, rows, group=group, **options)

    for staged in (True, False):
        sent, peers = [], set()
        with (
            mock.patch.object(dist, "all_to_all_single", counting),
            mock.patch.object(ordered, "nodes_hold_whole_groups", return_value=staged),
        ):
            results.append((torch.cat(summed(world, count=6, group=3)), sum(sent), peers))
    return results


def test_two_stages_keep_the_bits_run_among_their_peers_and_send_no_more_than_a_ring():
    ranks, per_node, steps = 6, 3, 2
    results = on_ranks(ranks, with_and_without_the_first_stage, ranks_per_node=per_node)
    for rank, ((staged, _, peers), (plain, _, _)) in enumerate(results):
        assert torch.equal(staged, plain)
        node, place = divmod(rank, per_node)
        assert peers == {(3 * node, 3 * node + 1, 3 * node + 2), (place, place + 3)}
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
    module, work = Taps(*(Tap() for _ in range(UNITS))), []
    model = ShardedModel(module, list(module), world, Layout())
    transfer = model.exchange.transfer

    def noting(rows, peers, then):
        transfer(rows, peers, lambda received: (work.append("add"), then(received)))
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
