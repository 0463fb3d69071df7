"""Which snapshot counts, who may touch it, and what each rank writes."""

import math
import socket
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from olmo_resume.checkpoint.background.commit import build_manifest, report_of
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.memory.client import Holder, Holders
from olmo_resume.checkpoint.memory.server import SnapshotServer
from olmo_resume.checkpoint.memory.source import SnapshotSource, find_snapshot
from olmo_resume.checkpoint.memory.writer import SnapshotWriter, shards_to_write
from olmo_resume.checkpoint.snapshot import Snapshot, metadata_of
from olmo_resume.checkpoint.source import Description
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import World
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.progress import Progress


@pytest.fixture
def servers():
    made = [SnapshotServer(socket.create_server(("127.0.0.1", 0)), "key", math.inf) for _ in "abc"]
    yield {Holder(name, "127.0.0.1", s.port): s for name, s in zip("abc", made, strict=True)}
    for server in made:
        server.shutdown()
        server.server_close()


def store(holders, step, told):
    """Each of three nodes gets its row of a tensor, and the row before. `told` get the manifest."""
    head = Head(f"{step:032x}", "run", step, step, True, False, 3, 0)
    reports = []
    for shard in range(3):
        tensors = {"rows": Shard(torch.full((1, 4), 10.0 * step + shard), (3, 4), shard)}
        image = Snapshot(tensors, 0)
        image.capture(tensors, b"")
        reports.append(report_of(image.seal(metadata_of(head)), image.specs, image.spans))
        slot = {"shard": shard, "turn": step % 2, "save_id": head.save_id}
        for holder in (holders.active[shard], holders.active[(shard + 1) % 3]):
            with holders.connect(holder) as connection:
                connection.send("put", image.image, capacity=image.capacity, **slot)
    about = Description(Progress(step=step), "run")
    holders.commit(head.save_id, build_manifest(head, about, image.specs, reports).encode(), told)


def recover(holders, survivors):
    later = replace(holders, active=tuple(survivors), attempt=holders.attempt + 1)
    snapshot, problem = find_snapshot(later, len(survivors))
    return snapshot and SnapshotSource(snapshot, later, rank=0, node=0), problem


@pytest.mark.parametrize(("told", "lost", "step"), [(0, 1, 1), (1, 0, 1), (1, 1, 2), (3, 2, 2)])
def test_a_loss_at_any_point_of_a_commit_leaves_a_whole_snapshot(servers, told, lost, step):
    nodes = tuple(servers)
    holders = Holders(nodes, (), "key", 0)
    store(holders, 1, nodes)
    store(holders, 2, nodes[:told])
    source, _ = recover(holders, [node for node in nodes if node != nodes[lost]])
    assert source.read("rows")[:, 0].tolist() == [10 * step + row for row in range(3)]


def test_a_damaged_copy_gives_way_to_the_other_and_two_to_the_disk(servers):
    holders = Holders(tuple(servers), (), "key", 0)
    store(holders, 1, holders.active)
    first, second, _ = (server.holdings for server in servers.values())
    first.find(f"{1:032x}", 0).memory[100] ^= 1
    assert recover(holders, servers)[0].read("rows")[0, 0] == 10
    second.find(f"{1:032x}", 0).memory[100] ^= 1
    with pytest.raises(DamagedCheckpointError, match="No node has a good copy"):
        recover(holders, servers)[0].read("rows")


def test_the_loss_of_two_neighbours_is_named_and_frees_the_rest(servers):
    holders = Holders(tuple(servers), (), "key", 0)
    store(holders, 1, holders.active)
    source, problem = recover(holders, holders.active[:1])
    assert source is None and "step 1 has lost every copy of 1 of its 3 shards" in problem
    assert servers[holders.active[0]].holdings.shards() == {}


def test_a_snapshot_counts_only_once_the_last_save_is_on_the_disk(servers):
    holders = Holders(tuple(servers)[:1], (), "key", 0)
    world = World(0, 1, torch.device("cpu"), (0,), ("a",), None, dist.HashStore())
    writer = SnapshotWriter(world, holders, "job", 60, lambda *_, **__: None)
    for step, saved in enumerate([True, False, False], start=1):
        head, save = Head(f"{step:032x}", "run", step, step, True, False, 1, 0), Future()
        tensors = {"rows": Shard(torch.full((2,), float(step)), (2,))}
        writer.take(head, Description(Progress(step=step), "run"), tensors, b"", save)
        save.set_result(saved)
        writer.wait()
        assert writer.failed != saved
    assert recover(holders, holders.active)[0].read("rows").tolist() == [1, 1]


def test_only_the_jobs_present_ranks_are_served(servers):
    holders = Holders(tuple(servers), (), "key", 0)
    store(holders, 1, holders.active)
    recover(holders, servers)
    for stranger in (holders, replace(holders, token="other", attempt=1)):
        with pytest.raises(StorageError), stranger.connect(holders.active[0]) as connection:
            connection.ask("clear")
    assert recover(holders, servers)[0].description.progress.step == 1


@pytest.mark.parametrize(
    ("nodes", "replicas", "shared"),
    [
        ((0, 0, 1, 1), 1, [[], [], [], []]),
        ((0, 0, 0, 0), 2, [[], [], [], []]),
        ((0, 0, 1, 1), 2, [[4], [5], [4], [5]]),
        ((0, 0, 1, 1), 4, [[4], [], [4], []]),
    ],
)
def test_replicas_on_other_nodes_stand_in_for_the_copy(nodes, replicas, shared):
    tensors = {"rows": Shard(torch.zeros(1), (4 // replicas,), replicas=replicas)}
    for rank in range(4):
        shards = shards_to_write(tensors, rank, nodes)
        assert list(shards) == [rank, *shared[rank]]
        assert all(shards[shard]["rows"].primary for shard in shared[rank])
        assert not (any(shared) and shards[rank]["rows"].primary)
