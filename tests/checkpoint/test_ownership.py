"""One run never abandons, or turns into, another."""

import threading

import pytest

from olmo_resume.checkpoint import layout
from olmo_resume.errors import StorageError, UserError
from olmo_resume.resume.folder.run_folder import locked
from olmo_resume.storage import remote
from tests.checkpoint.helpers import (
    fill,
    go_back,
    loader,
    make_store,
    names,
    resume,
    save,
    start_over,
)
from tests.deadlines import close_after_a_failed_upload


def start_in_an_outage(world, folder, url):
    store = make_store(world, folder, remote=url)
    store._uploaded = StorageError("It is down.")
    return store


def test_a_run_given_anothers_remote_neither_abandons_nor_becomes_it(world, tmp_path):
    url = tmp_path / "remote"
    fill(world, tmp_path / "a", [1, 2, 3], remote=url)
    save(make_store(world, tmp_path / "b"), world, 1, run_id="other", tag=1)
    store = start_in_an_outage(world, tmp_path / "b", url)
    go_back(store, 1, "x", "other")
    with pytest.raises(StorageError, match="another run's checkpoints"):
        close_after_a_failed_upload(store)
    assert not layout.read_branches(str(url))
    assert resume(world, tmp_path / "b", remote=url) == 1001
    (tmp_path / "b/cuts").rename(url / "cuts")  # Even if its record did get there.
    assert resume(world, tmp_path / "a", remote=url) == 3


@pytest.mark.parametrize("folder", ["a", "empty"])
def test_a_restart_in_an_outage_takes_the_remote_under_its_new_id(world, tmp_path, folder):
    url = tmp_path / "remote"
    fill(world, tmp_path / "a", [1, 2], remote=url)
    store = start_in_an_outage(world, tmp_path / folder, url)
    start_over(store)
    save(store, world, 1, run_id="new", tag=1)
    store.close()
    assert resume(world, tmp_path / "c", remote=url) == 1001


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_start_on_new_nodes_abandons_nothing_unasked(world, tmp_path, overwrite):
    store = make_store(world, tmp_path, node_local=True)
    start_over(store, overwrite=overwrite)
    store.close()
    assert bool(layout.read_branches(str(tmp_path))) == overwrite


def test_a_save_into_a_replaced_folder_is_refused_for_good(world, tmp_path):
    store = make_store(world, tmp_path / "run")
    with locked(tmp_path / "run") as store.check_folder:
        save(store, world, 1)
        (tmp_path / "run").rename(tmp_path / "moved")
        fill(world, tmp_path / "run", [7])
        with pytest.raises(UserError, match="deleted, moved or replaced"):
            save(store, world, 2)
    assert names(tmp_path / "run") == ["latest", "step7"]


def test_a_hurried_close_fails_and_the_next_start_uploads(world, tmp_path, monkeypatch):
    url, release = tmp_path / "remote", threading.Event()

    def hang(*_):
        release.wait(60)
        raise StorageError("It is down.")

    with monkeypatch.context() as patch:
        patch.setattr(remote, "upload", hang)
        store = make_store(world, tmp_path / "a", remote=url)
        save(store, world, 1)
        with pytest.raises(StorageError, match=r"Step 1 did not reach .* within 0\.1 s"):
            store.close(0.1)
        release.set()
    store = make_store(world, tmp_path / "a", remote=url)
    store.restore_newest(loader(world))
    store.close()
    assert resume(world, tmp_path / "b", remote=url) == 1
