import errno
import os
import shutil
import threading
import time

import pytest
import torch

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.checkpoint.source import Description
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import CheckpointError, StorageError
from olmo_resume.progress import Progress
from tests.checkpoint.helpers import (
    fill,
    go_back,
    is_native,
    loader,
    make_store,
    names,
    resume,
    save,
    start_over,
    whole_state,
)
from tests.ranks import on_ranks


def steps_in(folder):
    return list(layout.local_steps(folder))


def test_looking_writes_nothing(world, tmp_path):
    store = make_store(world, tmp_path / "run")
    assert (store.steps(), store.run_id(), store.restore_newest(loader(world))) == ([], None, None)
    store.close()
    assert names(tmp_path) == []


def test_a_save_is_announced_and_linked(world, tmp_path):
    store = make_store(world, tmp_path)
    save(store, world, 3)
    assert [(notice.event, notice.step) for notice in store.poll()] == [("save", 3)]
    assert store.poll() == []
    assert names(tmp_path) == ["latest", "step3"]
    assert os.readlink(tmp_path / "latest") == "step3"
    assert (store.steps(), store.run_id()) == ([3], "run")
    for location in (tmp_path, tmp_path / "latest", f"{tmp_path}/step3/", f"file://{tmp_path}"):
        assert is_native(location)
        assert store.restore(str(location), loader(world)) == 3


def test_any_rank_count_loads_what_any_other_saved(world, tmp_path):
    on_ranks(3, fill, tmp_path, [1])
    assert on_ranks(2, resume, tmp_path) == [1, 1]
    assert resume(world, tmp_path) == 1
    source = open_checkpoint(tmp_path)
    for name, tensor in whole_state(1).items():
        assert torch.equal(source.read(name), tensor)
    assert torch.equal(source.read_rows("model/wide", 30, 70), whole_state(1)["model/wide"][30:70])
    assert [source.rank_state(rank) for rank in (2, 3)] == [b"rank 2", None]
    fill(world, tmp_path, [2])
    assert on_ranks(3, resume, tmp_path) == [2, 2, 2]


def _save_unusual_splits(world, folder):
    whole = torch.arange(12.0).reshape(6, 2)
    start, stop = [(4, 6), (0, 4)][world.rank]
    tensors = {
        "even": Shard(whole[3 * world.rank :][:3], (6, 2), 3 * world.rank),
        "backwards": Shard(whole[start:stop], (6, 2), start),
        "replicated": Shard(whole, (6, 2), primary=world.rank == 1),
    }
    store = make_store(world, folder)
    store.save(Description(Progress(1)), tensors, b"", ephemeral=False)
    store.wait()
    store.save(Description(Progress(2)), {"twice": Shard(whole, (6, 2))}, b"", ephemeral=False)
    with pytest.raises(StorageError, match="overlap"):
        store.wait()


def test_any_split_by_rows_is_saved_and_an_overlap_is_not(tmp_path):
    on_ranks(2, _save_unusual_splits, tmp_path)
    source = open_checkpoint(tmp_path)
    assert len(source.specs) == 3
    for name in source.specs:
        assert torch.equal(source.read(name), torch.arange(12.0).reshape(6, 2))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model/other", torch.zeros(7, 3), "has no tensor model/other"),
        ("model/odd", torch.zeros(7, 3), r"bfloat16 \[7, 3\], but float32"),
        ("model/odd", torch.zeros(3, 7, dtype=torch.bfloat16), r"\[3, 7\] is needed"),
    ],
)
def test_loads_are_strict_and_a_misfit_is_not_damage(world, tmp_path, name, tensor, message):
    fill(world, tmp_path, [1, 2])
    with pytest.raises(CheckpointError, match=message):
        make_store(world, tmp_path).restore_newest(
            lambda source: source.load({name: Shard(tensor, tuple(tensor.shape))})
        )
    assert steps_in(tmp_path) == [1, 2]


def test_order_comes_from_steps_and_not_from_names_or_times(world, tmp_path):
    store = make_store(world, tmp_path, keep=2)
    for step in (8, 9, 10):
        save(store, world, step)
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    save(store, world, 11)
    assert names(tmp_path) == ["latest", "step10", "step11"]
    assert resume(world, tmp_path) == 11


def test_ephemeral_saves_go_at_any_newer_save_even_after_a_restart(world, tmp_path):
    seen = []
    for step, ephemeral in [(1, False), (2, True), (3, True), (4, False), (4, True), (5, True)]:
        save(make_store(world, tmp_path, keep=1), world, step, ephemeral=ephemeral)
        seen.append(steps_in(tmp_path))
    assert seen == [[1], [1, 2], [1, 3], [4], [4], [4, 5]]


def test_retention_keeps_what_a_rollback_would_need(world, tmp_path):
    store = make_store(world, tmp_path, keep=1)
    for step in (2, 4, 6, 8):
        save(store, world, step, ephemeral=step == 4, protect_from=step - 3)
    assert steps_in(tmp_path) == [4, 6, 8]
    assert store.restore_newest(loader(world), at_most=5) == 4
    assert store.restore_newest(loader(world), at_most=3) is None


def test_saving_a_step_again_replaces_it(world, tmp_path):
    store = make_store(world, tmp_path)
    save(store, world, 1)
    save(store, world, 1, tag=1)
    assert names(tmp_path) == ["latest", "step1"]
    assert resume(world, tmp_path) == 1001


def test_classic_olmo_folders_are_never_counted_pruned_or_overwritten(world, tmp_path):
    for name in ("step1", "step3", "step1-unsharded"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text("theirs")
    (tmp_path / "latest").symlink_to("step3")
    assert not is_native(tmp_path)
    assert not is_native(tmp_path / "latest")
    store = make_store(world, tmp_path, keep=1)
    assert store.steps() == []
    start_over(store, "run")
    for step in (2, 3):
        save(store, world, step)
    assert (store.steps(), resume(world, tmp_path)) == ([3], 3)
    save(store, world, 4)
    assert names(tmp_path) == ["latest", "step1", "step1-unsharded", "step3", "step4"]
    assert all(names(tmp_path / name) == ["config.yaml"] for name in names(tmp_path)[1:4])


@pytest.mark.parametrize("how", ["links dropped", "links followed", "only latest"])
def test_a_copied_folder_resumes_and_goes_on(world, tmp_path, how):
    fill(world, tmp_path / "a", [1, 2])
    left_out = {"links dropped": ["latest"], "links followed": [], "only latest": ["step*"]}[how]
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(*left_out))
    shutil.rmtree(tmp_path / "a")
    store = make_store(world, copy)
    assert store.restore_newest(loader(world)) == 2
    assert store.restore(str(copy / "latest"), loader(world)) == 2
    save(store, world, 3)
    assert steps_in(copy)[-2:] == [2, 3]
    assert os.readlink(copy / "latest") == "step3"


def test_abandoned_checkpoints_are_kept_apart_even_if_the_clock_ran_back(
    world, tmp_path, monkeypatch
):
    fill(world, tmp_path, [1, 2, 3])
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    store = make_store(world, tmp_path)
    go_back(store, 1, "first")
    assert names(tmp_path / "abandoned" / "first") == ["step2", "step3"]
    assert os.readlink(tmp_path / "latest") == "step1"
    shutil.copytree(tmp_path / "abandoned/first/step3", tmp_path / "step3")  # As a stale disk has.
    assert resume(world, tmp_path) == 1
    save(make_store(world, tmp_path), world, 2, tag=1)
    assert resume(world, tmp_path) == 1002
    assert store.restore(str(tmp_path / "abandoned/first/step2"), loader(world)) == 2
    start_over(store)
    assert store.restore_newest(loader(world)) is None


def test_a_held_save_holds_its_own_step(world, tmp_path, monkeypatch):
    save(make_store(world, tmp_path / "blocking", background=False), world, 5, wait=False)
    assert steps_in(tmp_path / "blocking") == [5]
    release, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *args: release.wait(60) and write(*args))
    store = make_store(world, tmp_path / "held")
    tensors = {name: Shard(tensor, tuple(tensor.shape)) for name, tensor in whole_state(5).items()}
    about = Description(Progress(5), "run", parts={"tag": 0})
    store.save(about, tensors, b"rank 0", ephemeral=False)
    for shard in tensors.values():
        shard.local.add_(1)
    about.parts["tag"] = 1
    store.linger(0.01)
    assert (store.poll(), steps_in(tmp_path / "held")) == ([], [])
    release.set()
    store.linger(60)
    assert steps_in(tmp_path / "held") == [5]
    store.close()
    assert resume(world, tmp_path / "held") == resume(world, tmp_path / "blocking") == 5


def test_the_buffer_is_reused_until_the_state_outgrows_it(world, tmp_path):
    store, buffers = make_store(world, tmp_path), []
    for step, (rows, state_bytes) in enumerate([(2, 9), (2, 999), (3, 9), (3, 200_000)]):
        tensors = {"x": Shard(torch.full((rows,), step), (rows,))}
        store.save(Description(Progress(step)), tensors, b"s" * state_bytes, ephemeral=False)
        store.wait()
        buffers.append(store._saver._snapshot)
        source = open_checkpoint(tmp_path)
        assert source.read("x").tolist() == [step] * rows
        assert source.rank_state(0) == b"s" * state_bytes
    assert buffers[0] is buffers[1]


def _fill_the_disk(world, folder):
    store = make_store(world, folder, keep=1)
    save(store, world, 1)
    write = os.write

    def half_then_full(descriptor, content):
        write(descriptor, content[: len(content) // 8192 * 4096])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.write = half_then_full if world.rank == 1 else write
    save(store, world, 2, wait=False)
    store._saver._writer.join(120)
    seen_without_waiting = str(store.error)
    with pytest.raises(StorageError) as raised:
        store.wait()
    os.write = write
    assert seen_without_waiting == str(raised.value)
    assert names(folder) == ["latest", "step1"]
    assert store.restore_newest(loader(world)) == 1
    save(store, world, 2)
    return seen_without_waiting


def test_a_full_disk_on_one_rank_is_a_clear_error_on_all(tmp_path):
    for message in on_ranks(2, _fill_the_disk, tmp_path):
        assert all(part in message for part in ("Step 2", "rank 1", "No space left", str(tmp_path)))
    assert steps_in(tmp_path) == [2]


def _one_rank_never_saves(world, folder):
    store = make_store(world, folder, hang_timeout=0.5)
    store.follow("run", "main")
    if world.rank == 0:
        save(store, world, 1, wait=False)
        store._saver._writer.join(120)
    return str(store.error)


def test_a_silent_rank_is_named_and_not_waited_for(tmp_path):
    assert "rank 1 did not answer" in on_ranks(2, _one_rank_never_saves, tmp_path)[0]
    assert steps_in(tmp_path) == []


def test_a_file_system_without_direct_writes_or_links_is_enough(world, tmp_path, monkeypatch):
    write, calls = os.write, []

    def refuse(*_, code=errno.EPERM):
        raise OSError(code, os.strerror(code))

    def refuse_once_then_write_little(descriptor, content):
        calls.append(1)
        return write(descriptor, content[:99_999]) if calls[1:] else refuse(code=errno.EINVAL)

    monkeypatch.setattr(os, "write", refuse_once_then_write_little)
    monkeypatch.setattr(os, "symlink", refuse)
    fill(world, tmp_path, [1])
    assert (names(tmp_path), resume(world, tmp_path)) == (["step1"], 1)


@pytest.mark.gpu
def test_device_state_is_saved_through_pinned_memory(world, tmp_path):
    store, tensor = make_store(world, tmp_path), torch.randn(1000, 1000, device="cuda")
    expected = tensor.clone()
    store.save(Description(Progress(1)), {"x": Shard(tensor, (1000, 1000))}, b"", ephemeral=False)
    tensor.zero_()
    assert store._saver._snapshot._views["x"].is_pinned()
    store.close()
    open_checkpoint(tmp_path).load({"x": Shard(tensor, (1000, 1000))})
    assert torch.equal(tensor, expected)
