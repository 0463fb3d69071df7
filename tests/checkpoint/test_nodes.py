"""Nodes with private disks: each has a save_folder of its own."""

import errno
import json
import os
import shutil

import pytest

from olmo_resume.checkpoint import nodes
from olmo_resume.commands.main import main
from olmo_resume.errors import DamagedCheckpointError, StorageError
from tests.checkpoint.helpers import fill, flip, go_back, loader, make_store, names, resume, save
from tests.ranks import on_ranks

LOCAL = {"node_local": True}
TWICE = {"node_local": True, "replicas": 2}


def shards(folder):
    return [int(path.stem[6:]) for path in sorted(folder.glob("shard-*"))]


def _swap(world, root):
    nodes._CHUNK_BYTES = 50_000  # Several chunks to a shard.
    mine, other = root / "ab"[world.node], root / "ba"[world.node]
    fill(world, mine, [1, 2], **LOCAL)
    assert shards(mine / "step2") == [2 * world.node, 2 * world.node + 1]
    assert resume(world, mine, **LOCAL) == resume(world, other, **LOCAL) == 2
    store = make_store(world, other, keep=1, **LOCAL)
    assert store.restore(str(other / "step1"), loader(world)) == 1
    assert store.restore(str(other / "latest"), loader(world)) == 2
    save(store, world, 3)
    assert names(other) == ["latest", "step3"]
    with pytest.raises(DamagedCheckpointError, match=r"good copy of shard-00000.*shard-00001"):
        resume(world, root / "wiped" if world.node else mine, **LOCAL)
    return resume(world, mine, **LOCAL)


def test_swapped_nodes_resume_and_a_lost_one_is_named(world, tmp_path):
    assert on_ranks(4, _swap, tmp_path, ranks_per_node=2) == [3] * 4
    with pytest.raises(DamagedCheckpointError, match=r"node_local=true.*gather"):
        resume(world, tmp_path / "a")
    assert names(tmp_path / "a") == ["latest", "step3"]


def _fill_disks(world, root, steps):
    fill(world, root / str(world.node), steps, **TWICE)


@pytest.fixture(scope="module")
def _three_disks(tmp_path_factory):
    root = tmp_path_factory.mktemp("disks")
    on_ranks(3, _fill_disks, root, [1, 2], ranks_per_node=1)
    return root


@pytest.fixture
def disks(_three_disks, tmp_path):
    """Three nodes' folders, with two replicas of steps 1 and 2."""
    return shutil.copytree(_three_disks, tmp_path / "disks", symlinks=True)


def _resume_on(world, root, *arrangements):
    found = []
    for arrangement in arrangements:
        store = make_store(world, root / arrangement[world.node], **TWICE)
        found.append((store.restore_newest(loader(world)), [n.step for n in store.poll()]))
    return found


def test_two_replicas_survive_any_one_disk_on_fewer_or_more_nodes(disks):
    assert [shards(disks / node / "step2") for node in "012"] == [[0, 2], [0, 1], [1, 2]]
    assert on_ranks(2, _resume_on, disks, "10", "02", "21", ranks_per_node=1)[1] == [(2, [])] * 3
    assert on_ranks(4, _resume_on, disks, "x2y1", ranks_per_node=1) == [[(2, [])]] * 4
    assert not list(disks.glob("*/.*"))


def _meet_damage(world, root):
    def after(*harmed):
        for path in harmed if world.rank == 0 else ():
            flip(root / path, 200 if "manifest" in path else None)
        return _resume_on(world, root, "012")[0]

    return [
        after("0/step2/shard-00000.safetensors"),
        after("0/step2/manifest.json", "2/step2/shard-00002.safetensors"),
        after("1/step2/shard-00000.safetensors"),
    ]


def test_a_replica_stands_in_for_damage_until_none_is_left(disks):
    found = on_ranks(3, _meet_damage, disks, ranks_per_node=1)
    assert found[0] == found[1] == found[2]
    assert [step for step, _ in found[0]] == [2, 2, 1] and all(told for _, told in found[0])
    assert all(names(disks / node / "damaged") == ["step2"] for node in "012")


def _roll_back_without_a_node(world, root):
    store = make_store(world, root / "01"[world.node], **TWICE)
    go_back(store, 1, "x")
    store = make_store(world, root / "21"[world.node], **TWICE)
    assert store.restore_newest(loader(world)) == 1
    save(store, world, 2, tag=1)
    return _resume_on(world, root, "02")[0]


def test_a_node_that_was_away_does_not_bring_back_what_was_abandoned(disks):
    assert on_ranks(2, _roll_back_without_a_node, disks, ranks_per_node=1) == [(1002, [])] * 2
    assert names(disks / "2/abandoned/x") == ["step2"]


def _get_the_setting_wrong(world, root):
    fill(world, root / "shared", [1, 2], keep=1, **TWICE)
    assert resume(world, root / "shared", **TWICE) == resume(world, root / "shared") == 2
    with pytest.raises(StorageError, match=r"checkpoint\.node_local=true"):
        fill(world, root / str(world.node), [1])


def _lose_a_replica_write(world, root):
    store, fsync = make_store(world, root / f"full{world.node}", **TWICE), os.fsync
    save(store, world, 1)

    def fail_for_the_replica(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("shard-00000.safetensors"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    os.fsync = fail_for_the_replica if world.rank == 1 else fsync
    with pytest.raises(StorageError, match=r"rank 1 .*No space"):
        save(store, world, 2)
    os.fsync = fsync
    save(store, world, 3)
    assert names(root / f"full{world.node}") == ["latest", "step1", "step3"]


def test_a_shared_disk_taken_for_private_works_and_the_reverse_is_refused(tmp_path):
    on_ranks(2, _get_the_setting_wrong, tmp_path, ranks_per_node=1)
    assert names(tmp_path / "shared") == ["latest", "step2"]


def test_a_replica_that_cannot_be_written_fails_the_save(tmp_path):
    on_ranks(2, _lose_a_replica_write, tmp_path, ranks_per_node=1)


def gather(disks, *sources, options=()):
    paths = [str(disks / source) for source in sources]
    return main(["gather", *paths, "--output", str(disks / "out"), *options])


@pytest.mark.parametrize(
    ("sources", "options", "step"),
    [(("0", "2"), (), 2), (("2", "1"), ("--step=1",), 1), (("0/step1", "1/step1"), (), 1)],
)
def test_gather_joins_pieces(world, disks, sources, options, step, capsys):
    assert gather(disks, *sources, options=(*options, "--json")) == 0
    assert json.loads(capsys.readouterr().out)["step"] == step
    assert make_store(world, disks / "new").restore(str(disks / "out"), loader(world)) == step
    assert main(["inspect", "--check", str(disks / "out")]) == 0
    assert gather(disks, *sources) == 2
    assert "already exists" in capsys.readouterr().err


def test_gather_refuses_a_mix_lists_what_is_missing_and_uses_replicas(disks, capsys):
    flip(disks / "0/step2/shard-00000.safetensors")
    for sources, message in [
        (("0/step1", "1/step2"), "mix of different saves"),
        (("0",), "missing 1 of its 3 shards: shard-00001.safetensors"),
        (("0", "2"), "No source has a good copy of shard-00000.safetensors"),
        (("0", "typo"), "typo does not exist"),
    ]:
        assert gather(disks, *sources) == 2
        assert message in capsys.readouterr().err
        assert names(disks) == ["0", "1", "2"]
    assert gather(disks, "0", "1") == 0
    assert "Used another copy" in capsys.readouterr().out


def _meet_bad_sectors(world, root):
    read, bad = os.preadv, []

    def fail(descriptor, buffers, offset):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(tuple(bad)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, buffers, offset)

    os.preadv = fail
    for node in "01":  # The two that hold shard 0. In the later arrangements, node 0 is sent it.
        bad[:] = f"{node}/step2/shard-00000.safetensors", f"{node}/step2/manifest.json"
        assert [step for step, _ in _resume_on(world, root, "012", "201", "210")] == [2] * 3
    bad[:] = ["step1/manifest.json"]
    assert _resume_on(world, root, "012") == [(2, [])]
    for name in ("shard-00000.safetensors", "manifest.json"):
        bad[:] = [f"step2/{name}"]
        with pytest.raises(StorageError, match="Input/output error"):
            _resume_on(world, root, "201")


def test_a_replica_stands_in_for_a_bad_sector_and_nothing_moves(disks):
    on_ranks(3, _meet_bad_sectors, disks, ranks_per_node=1)
    assert all(names(disks / node) == ["latest", "step1", "step2"] for node in "012")
