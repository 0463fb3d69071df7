"""Stops a save, and a move to another branch, at each file-system operation in turn.

A kill leaves the disk as it is. So rather than die, the job stops before each operation while
the folder is copied, and each copy must then resume and save again.
"""

import io
import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from olmo_resume.checkpoint import layout
from olmo_resume.commands.inspect.describe import inspect
from tests.checkpoint.helpers import fill, go_back, loader, make_store, names, resume, save
from tests.ranks import on_ranks

OPERATIONS = ("open", "write", "fsync", "mkdir", "rename", "replace", "symlink", "unlink", "rmdir")


@contextmanager
def before_each_operation(act):
    lock, acting = threading.RLock(), []

    def watched(name, operation):
        def call(*args, **options):
            with lock:
                if not acting:
                    acting.append(True)
                    try:
                        act(name, args)
                    finally:
                        acting.clear()
                return operation(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(io, "open"), *((os, name) for name in OPERATIONS)]:
            patch.setattr(module, name, watched(name, getattr(module, name)))
        yield


def _content(path):
    """Sizes would not do: a save and its replacement have the same."""
    return hash(path.read_bytes()) if path.is_file() else path.lstat().st_size


def states_during(work, folder, scratch):
    """Each different state that the folder goes through."""
    states = {}

    def keep(*_):
        state = tuple((path, _content(path)) for path in sorted(folder.rglob("*")))
        if state not in states:
            states[state] = shutil.copytree(folder, scratch / str(len(states)), symlinks=True)

    with before_each_operation(keep):
        work()
    keep()
    return list(states.values())


@pytest.mark.parametrize("step", [5, 10], ids=["the same step", "a later step"])
def test_a_save_stopped_anywhere_leaves_the_old_or_the_new(world, tmp_path, step):
    fill(world, tmp_path / "run", [5])
    store, found = make_store(world, tmp_path / "run", keep=1), []
    states = states_during(lambda: save(store, world, step, tag=1), tmp_path / "run", tmp_path)
    assert len(states) >= 12
    for folder in states:
        assert inspect(str(folder), check=True)["damage"] == []
        store = make_store(world, folder, keep=1)
        found.append(store.restore_newest(loader(world)))
        assert store.restore(str(folder / "latest"), loader(world)) in (5, found[-1])
        save(store, world, 10, tag=2)
        assert names(folder) == ["latest", "step10"]
        assert resume(world, folder) == 2010
    assert found == sorted(found) and set(found) == {5, 1000 + step}


def test_a_rollback_stopped_anywhere_has_happened_or_not(world, tmp_path):
    fill(world, tmp_path / "run", [1, 2, 3, 4])
    store, found = make_store(world, tmp_path / "run"), []
    for folder in states_during(partial(go_back, store, 1, "x"), tmp_path / "run", tmp_path):
        store = make_store(world, folder)
        found.append(store.restore_newest(loader(world)))
        assert store.restore(str(folder / "latest"), loader(world)) == found[-1]
        save(store, world, found[-1] + 1, tag=1)
        assert resume(world, folder) == 1001 + found[-1]
        assert len(list(folder.rglob("step*/manifest.json"))) == 5
    assert found == sorted(found, reverse=True) and set(found) == {4, 1}


def test_an_upload_stopped_anywhere_leaves_the_old_or_the_new(world, tmp_path):
    url, found = tmp_path / "remote", []
    fill(world, tmp_path / "run", [5], remote=url)

    def replace():
        store = make_store(world, tmp_path / "run", remote=url)
        save(store, world, 5, tag=1)
        store.close()

    for state in states_during(replace, url, tmp_path):
        store = make_store(world, tmp_path / "empty", remote=state)
        found.append(store.restore_newest(loader(world)))
        assert store.poll() == []
    assert found == sorted(found) and set(found) == {5, 1005}


def test_nothing_is_published_or_removed_before_what_it_relies_on_is_synced(world, tmp_path):
    fill(world, tmp_path, [1])
    store, seen = make_store(world, tmp_path, keep=1), []

    def note(name, args):
        if name in ("fsync", "rename", "replace"):
            path = os.readlink(f"/proc/self/fd/{args[0]}") if name == "fsync" else args[0]
            word = os.path.basename(path).strip(".").split(".")[0].split("-")[0]
            seen.append(f"{name} {'run' if str(path) == str(tmp_path) else word}")

    with before_each_operation(note):
        save(store, world, 2)
    assert seen == [
        *("fsync shard", "fsync saving", "fsync manifest", "replace manifest", "fsync saving"),
        *("rename saving", "fsync run", "replace removing", "rename step1", "fsync run"),
    ]


def _commit_on_some_nodes(world, root):
    """Each node's states are taken apart, and then paired in every way that a kill allows."""
    disk, options = root / f"disk{world.node}", {"node_local": True, "keep": 1}
    store = make_store(world, disk, **options)
    save(store, world, 1)
    states = states_during(lambda: save(store, world, 2), disk, root / f"states{world.node}")
    drafts = [s for s in states if list(layout.local_steps(s)) == [1]]
    size = next(disk.glob("step2/shard-*")).stat().st_size
    written = [s for s in drafts if any(p.stat().st_size == size for p in s.glob(".sav*/shard*"))]
    committed = [s for s in states if list(layout.local_steps(s)) == [1, 2]]
    found = []
    for ahead in (0, 1):
        for case, (mine, theirs) in enumerate(
            [(written[-1], drafts[1]), (committed[0], written[0]), (committed[-1], written[-1])]
        ):
            folder = root / f"case{ahead}{case}-{world.node}"
            shutil.copytree(mine if world.node == ahead else theirs, folder, symlinks=True)
            store = make_store(world, folder, **options)
            found.append(store.restore_newest(loader(world)))
            assert max(layout.local_steps(folder)) == found[-1] and store.poll() == []
            save(store, world, 3)
            assert names(folder) == ["latest", "step3"]
    return found


def test_a_commit_that_only_some_nodes_made_is_finished_by_the_resume(tmp_path):
    assert on_ranks(2, _commit_on_some_nodes, tmp_path, ranks_per_node=1) == [[1, 2, 2] * 2] * 2
