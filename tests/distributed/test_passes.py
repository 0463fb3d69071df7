"""Modules whose passes differ between microbatches, or between steps, against plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from olmo_resume import ExactRun, UserError
from olmo_resume.distributed import calls
from olmo_resume.distributed.sharding import Layout, ShardedModel
from olmo_resume.engine.engine import Engine
from olmo_resume.launch.local import LocalJob
from olmo_resume.progress import Progress
from tests.ranks import on_ranks
from tests.runs import saved_bytes

MICROBATCHES = 5


class Routed(nn.Module):
    """Microbatch i takes expert i % 3. The fourth is taken only by idle ranks."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, index):
        return self.experts[3 if index is None else index % 3](x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.late = (
            nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(3)
        )
        self.routed, self.idle = Routed(), nn.Parameter(torch.ones(2))
        self.viewed = nn.Linear(5, 5)
        self.late.requires_grad_(False)

    def forward(self, index, step):
        x = torch.randn(3, 5, generator=torch.Generator().manual_seed(index or 0))
        x = checkpoint(self.routed, self.first(x), index, use_reentrant=False)
        x = self.twice(self.twice(x))
        x = self.viewed(x[None])  # A linear layer gives a view, for three dimensions.
        x += 1
        return (x if step == 2 else self.late(x)).square().sum()

    def begin(self, step):
        self.late.requires_grad_(step > 0)
        self.first[0].bias.requires_grad_(step < 3)


def gradients_by_step(world):
    torch.manual_seed(0)
    net, found = Net(), []
    plain = copy.deepcopy(net)
    units = [net.first, net.routed, net.twice, net.viewed, net.late]
    engine = Engine(ShardedModel(net, units, world, Layout(reduce_group_size=2)), seed=0)
    for step in range(4):
        net.begin(step), plain.begin(step), plain.zero_grad()
        loss = lambda index, step=step: (net(index, step), None)  # noqa: E731
        sums = engine.backward(Progress(), loss, (1, MICROBATCHES), 1, lambda: [7])
        sum(plain(index, step) for index in range(MICROBATCHES)).backward()
        expected = {n: p.grad for n, p in plain.named_parameters() if p.grad is not None}
        ours = {n: p.grad.full_tensor() for n, p in net.named_parameters() if p.grad is not None}
        torch.testing.assert_close(ours, expected)
        assert sums.norms.keys() == expected.keys() and sums.counts == [7 * world.size]
        found.append({name: each.numpy().tobytes() for name, each in ours.items()})

    calls._SECONDS_FOR_ALL_TO_STRAY = 5.0
    routed = Routed()
    model = ShardedModel(routed, list(routed.experts), world, Layout())
    with pytest.raises(UserError, match=r"unit experts\.0 or experts\.1.* only some microbatches"):
        for index in model.rounds(MICROBATCHES):
            routed(torch.ones(5), index).sum().backward()
    return found


def test_frozen_unused_and_routed_parameters_get_plain_torchs_gradients_on_any_rank_count():
    one, two, three = (on_ranks(ranks, gradients_by_step)[0] for ranks in (1, 2, 3))
    assert one == two == three
    assert ["late.0.weight" in step for step in one] == [False, True, False, True]


class Cached(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.hidden, self.out = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), nn.Linear(3, 1)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("cache", torch.full((1,), fill), persistent=False)

    def forward(self, x):
        self.cache = torch.cat([self.cache, self.cache[:1]])
        return self.out(self.hidden(x)).sum()


def own_loop(folder, last, *, fill=1.0, looks=False):
    with ExactRun(folder, instances=8, batch_size=4, microbatch_size=2) as run:
        model = Cached(fill)
        run.shard(model, [model.hidden])
        if looks:
            with torch.no_grad():
                model(torch.ones(1, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        run.restore(optimizer)
        while run.step < last:
            if run.step == 1:
                model.out.bias.requires_grad_(False)
            run.backward(lambda indices: model(indices.float()[:, None].expand(-1, 2)))
            optimizer.step()
        run.save()
        assert set(model.cache.tolist()) == {fill}


def own_loops(folder):
    own_loop(folder / "straight", 4)
    for last in (2, 4):
        own_loop(folder / "stopped", last, fill=float(last), looks=True)


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    job = LocalJob(2, own_loops, folder, log=folder / "log")
    assert job.wait(200) == [0, 0], (folder / "log").read_text()
    return folder


def test_an_early_pass_a_changed_cache_and_a_freeze_before_the_stop_change_no_bit(loops):
    straight = saved_bytes(loops / "straight")
    assert straight == saved_bytes(loops / "stopped")
    assert straight["model/unused"] == torch.ones(2).numpy().tobytes()
    assert "model/cache" not in straight
