import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from olmo_resume.checkpoint import blobs, layout
from olmo_resume.checkpoint.background import uploads
from olmo_resume.commands.gather.joining import gather
from olmo_resume.errors import DamagedCheckpointError, StorageError, UserError
from olmo_resume.resume.folder import logs
from olmo_resume.runs.runlog import RunLog
from olmo_resume.storage import remote
from tests.checkpoint.helpers import (
    fill,
    flip,
    go_back,
    is_native,
    loader,
    make_store,
    names,
    resume,
    save,
    start_over,
)
from tests.checkpoint.proxy import proxy_to, serving
from tests.deadlines import close_after_a_failed_upload, give_up_at_the_first_fault
from tests.ranks import on_ranks
from tests.s3 import s3, use_environment  # noqa: F401

SHARD = "shard-00000.safetensors"


@pytest.fixture
def proxy(s3, monkeypatch):  # noqa: F811
    with proxy_to(s3) as proxy, monkeypatch.context() as patch:
        use_environment(patch, proxy.environment)
        proxy.url = s3.url()
        yield proxy
    use_environment(monkeypatch, s3.environment)


def uploaded_steps(url):
    return [entry.step for entry in layout.list_run(str(url), uploaded=True).current]


def test_the_test_server_stays_on_loopback(s3):  # noqa: F811
    (server,) = (child for child in psutil.Process().children() if child.name() == "weed")
    ends = [end for link in server.net_connections() for end in (link.laddr, link.raddr) if end]
    assert {end.ip for end in ends} == {"127.0.0.1"}


def test_throttled_uploads_arrive_manifest_last_and_an_empty_disk_resumes(world, tmp_path, proxy):
    proxy.fault = lambda *_: proxy.injected.total() < 5 and "throttle"
    store = make_store(world, tmp_path / "a", remote=proxy.url)
    save(store, world, 1)
    store.close()
    assert proxy.injected == {"throttle": 5}
    assert [notice.event for notice in store.poll()] == ["save", "upload"]
    written = [path.rpartition("/")[2] for method, path in proxy.passed if method == "PUT"]
    assert written == [SHARD, "manifest.json"]
    assert resume(world, tmp_path / "b", remote=proxy.url) == 1
    store = make_store(world, tmp_path / "b")
    for location in (proxy.url, f"{proxy.url}/step1/", f"{proxy.url}/latest"):
        assert is_native(location)
        assert store.restore(location, loader(world)) == 1
    assert not is_native(f"{proxy.url}/step2")


def test_an_outage_delays_uploads_alone(world, tmp_path, proxy, monkeypatch):
    proxy.fault = lambda method, path: method == "PUT" and "manifest" in path and "throttle"
    store = make_store(world, tmp_path, remote=proxy.url, keep=1)
    with monkeypatch.context() as patch:
        give_up_at_the_first_fault(patch)
        for step in (1, 2, 3):
            save(store, world, step)
        with pytest.raises(StorageError, match="Step 1, 2, 3 did not reach s3://"):
            close_after_a_failed_upload(store, lambda: proxy.injected["throttle"])
    assert list(layout.local_steps(tmp_path)) == [1, 2, 3]
    assert not is_native(proxy.url)

    proxy.fault = lambda *_: None
    store = make_store(world, tmp_path, remote=proxy.url, keep=1)
    assert store.restore_newest(loader(world)) == 3
    save(store, world, 4)
    store.close()
    assert uploaded_steps(proxy.url) == [1, 2, 3, 4]
    assert list(layout.local_steps(tmp_path)) == [4]


@pytest.mark.parametrize(("fault", "name"), [("garble", SHARD), ("flip", "manifest.json")])
def test_nothing_is_pruned_while_the_store_keeps_other_bytes(
    world, tmp_path, proxy, monkeypatch, fault, name
):
    proxy.fault = lambda _, path: path.endswith(name) and fault
    store = make_store(world, tmp_path / "a", remote=proxy.url, keep=1)
    with monkeypatch.context() as patch:
        give_up_at_the_first_fault(patch)
        for step in (1, 2):
            save(store, world, step)
        with pytest.raises(StorageError, match="Step 1, 2 did not reach"):
            close_after_a_failed_upload(store, lambda: proxy.injected[fault])
    assert list(layout.local_steps(tmp_path / "a")) == [1, 2] and proxy.injected[fault]

    proxy.fault = lambda *_: None
    fill(world, tmp_path / "a", [3], remote=proxy.url, keep=1)
    store = make_store(world, tmp_path / "b")
    assert [store.restore(f"{proxy.url}/step{n}", loader(world)) for n in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("name", [SHARD, "manifest.json"])
def test_an_upload_that_nobody_confirmed_is_sent_again_if_it_is_not_whole(world, tmp_path, name):
    fill(world, tmp_path / "a", [1], remote=(url := tmp_path / "remote"))
    with (url / "step1" / name).open("ab") as file:
        file.write(b"\r\n0\r\n")
    fill(world, tmp_path / "a", [2], remote=url, keep=1)
    assert make_store(world, tmp_path / "b").restore(str(url / "step1"), loader(world)) == 1
    assert len(list(url.glob("damaged/step1.*"))) == 1


def test_a_damaged_later_upload_does_not_cost_the_good_one(world, tmp_path):
    fill(world, tmp_path / "a", [9], remote=(url := tmp_path / "remote"))
    flip(url / "step9" / SHARD)
    store = make_store(world, tmp_path / "b", remote=url)
    save(store, world, 5, ephemeral=True)
    store.close()
    assert resume(world, tmp_path / "c", remote=url) == 5


def test_a_bare_mount_point_is_an_outage_and_is_not_written_to(world, tmp_path):
    store = make_store(world, tmp_path / "a", remote=(url := tmp_path / "mount"))
    save(store, world, 1)
    assert store._saver.uploader.wait(60)
    url.rename(tmp_path / "disk")
    (url / "lost+found").mkdir(parents=True)
    save(store, world, 2)
    with pytest.raises(StorageError, match="is empty, and this run has used it"):
        close_after_a_failed_upload(store)
    assert [path.name for path in url.iterdir()] == ["lost+found"]


def test_a_bucket_with_no_prefix_is_resumed(world, tmp_path, s3):  # noqa: F811
    s3.client().create_bucket(Bucket="whole")
    fill(world, tmp_path / "a", [1, 2], remote="s3://whole")
    for url in ("s3://whole", "s3://whole/"):
        assert resume(world, tmp_path / "b", remote=url) == 2
        assert make_store(world, tmp_path / "b").restore(url, loader(world)) == 2


def test_an_unreachable_remote_never_means_a_fresh_start(world, tmp_path, proxy, monkeypatch):
    monkeypatch.setenv("OLMO_RESUME_REMOTE_TIMEOUT", "0.3")
    proxy.fault = lambda *_: "throttle"
    store = make_store(world, tmp_path, remote=proxy.url)
    with pytest.raises(StorageError, match="cannot be reached"):
        store.restore_newest(loader(world))
    fill(world, tmp_path, [1])
    assert (store.steps(), store.restore_newest(loader(world))) == ([1], 1)


def test_a_mistyped_bucket_never_means_a_fresh_start(world, tmp_path, proxy):
    with pytest.raises(UserError, match="bucket of s3://mistyped/run does not exist"):
        resume(world, tmp_path, remote="s3://mistyped/run")


def test_a_new_run_that_could_not_look_abandons_nothing_remote(world, tmp_path, proxy, monkeypatch):
    fill(world, tmp_path / "a", [1], remote=proxy.url)
    store = make_store(world, tmp_path / "b", remote=proxy.url)
    with monkeypatch.context() as patch:
        patch.setenv("OLMO_RESUME_REMOTE_TIMEOUT", "0.3")
        proxy.fault = lambda *_: "throttle"
        start_over(store, overwrite=False)
    proxy.fault = lambda *_: None
    store.close()
    assert uploaded_steps(proxy.url) == [1]


def test_damage_falls_back_to_the_remote_copy_and_then_to_the_step_before(world, tmp_path, proxy):
    fill(world, tmp_path / "a", [1, 2], remote=proxy.url)
    flip(tmp_path / "a/step2" / SHARD)
    assert resume(world, tmp_path / "a", remote=proxy.url) == 2
    remote.upload(tmp_path / "a/damaged/step2" / SHARD, f"{proxy.url}/step2/{SHARD}")
    assert resume(world, tmp_path / "b", remote=proxy.url) == 1
    with pytest.raises(DamagedCheckpointError, match=f"step2/{SHARD} fails its checksum"):
        make_store(world, tmp_path / "b").restore(f"{proxy.url}/step2", loader(world))


def test_an_abandoned_upload_is_never_newest_again_nor_overwritten(world, tmp_path, proxy):
    fill(world, tmp_path / "a", [1, 2, 3], remote=proxy.url)
    store = make_store(world, tmp_path / "b", remote=proxy.url)
    go_back(store, 1, "old")
    assert resume(world, tmp_path / "c", remote=proxy.url) == 1
    assert resume(world, tmp_path / "a", remote=proxy.url) == 1
    save(store, world, 2, tag=1)
    store.close()
    assert resume(world, tmp_path / "c", remote=proxy.url) == 1002
    assert store.restore(f"{proxy.url}/step2", loader(world)) == 1002
    assert store.restore(f"{proxy.url}/abandoned/old", loader(world)) == 2


def test_the_remote_keeps_lasting_saves_and_drops_the_rest(world, tmp_path, caplog):
    caplog.set_level("INFO")
    url = tmp_path / "remote"
    (url / "step7").mkdir(parents=True)
    (url / "step7" / SHARD).write_text("of a killed upload")
    for step, ephemeral, tag in [(1, False, 0), (2, True, 0), (3, False, 0), (3, False, 1)]:
        store = make_store(world, tmp_path / "a", remote=url, keep=1)
        save(store, world, step, ephemeral=ephemeral, tag=tag)
        store.close()
    assert sorted(path.parent.name for path in url.rglob(SHARD)) == ["step1", "step3"]
    assert f"Removing the shards in {url / 'step7'}: it has no manifest." in caplog.text
    assert resume(world, tmp_path / "b", remote=url) == 1003


def test_a_repeated_step_displaces_neither_a_later_save_nor_a_lasting_one(world, tmp_path):
    url = tmp_path / "remote"
    fill(world, tmp_path / "stale", [1])
    fill(world, tmp_path / "a", [1, 2, 3], remote=url)
    before = layout.list_run(str(url), uploaded=True).entries
    store = make_store(world, tmp_path / "stale", remote=url)
    save(store, world, 2, ephemeral=True)
    store.close()
    assert layout.list_run(str(url), uploaded=True).entries == before


def test_the_remote_folder_keeps_the_ephemeral_save_that_a_rollback_needs(world, tmp_path):
    for step in (2, 4, 6, 8):
        store = make_store(world, tmp_path / "a", remote=tmp_path / "remote")
        save(store, world, step, ephemeral=True, protect_from=step - 3)
        store.close()
    assert uploaded_steps(tmp_path / "remote") == [4, 6, 8]


def test_a_checkpoint_is_not_pruned_while_it_is_uploaded(world, tmp_path, monkeypatch):
    began, release, upload = threading.Event(), threading.Event(), remote.upload
    monkeypatch.setattr(remote, "upload", lambda *a: (began.set(), release.wait(60), upload(*a)))
    store = make_store(world, tmp_path / "a", remote=tmp_path / "remote", keep=1)
    save(store, world, 1, ephemeral=True)
    began.wait(60)
    for step in (2, 3):
        save(store, world, step, ephemeral=True)
    assert names(tmp_path / "a") == ["latest", "step1", "step3"]
    release.set()
    store.close()
    assert [notice.step for notice in store.poll() if notice.event == "upload"] == [1, 3]
    assert names(tmp_path / "a") == ["latest", "step3"]


def test_neither_damage_nor_a_second_run_is_published(world, tmp_path, caplog):
    url = tmp_path / "remote"
    fill(world, tmp_path / "a", [1])
    flip(tmp_path / "a/step1" / SHARD)
    fill(world, tmp_path / "a", [2], remote=url)
    assert "Step 1 is damaged, and is not uploaded." in caplog.text
    store = make_store(world, tmp_path / "b", remote=url)
    save(store, world, 3, run_id="other")
    with pytest.raises(StorageError, match="another run's checkpoints"):
        close_after_a_failed_upload(store)
    assert uploaded_steps(url) == [2]


def test_a_save_that_is_damaged_before_its_upload_fails_the_job(world, tmp_path):
    folder, url, release = tmp_path / "a", tmp_path / "remote", threading.Event()
    store = make_store(world, folder, remote=url)
    store.remote.send_logs = lambda _: release.wait(60)
    for step in (1, 2, 3):
        save(store, world, step)
    for step in (1, 3):
        flip(folder / f"step{step}" / SHARD)
    release.set()
    with pytest.raises(StorageError, match=r"is damaged, and is not uploaded.*Remove it.* 1 more"):
        store.close()
    shutil.rmtree(folder / "step3")
    store = make_store(world, folder, remote=url)
    assert store.restore_newest(loader(world)) == 2
    store.close()  # Step 1 is past mending, and no later job fails for it.
    assert uploaded_steps(url) == [2]


def test_a_save_on_a_branch_that_another_job_has_left_fails_the_job(world, tmp_path):
    fill(world, tmp_path / "a", [1], remote=(url := tmp_path / "remote"))
    unaware = make_store(world, tmp_path / "a", remote=url)
    unaware._uploaded = StorageError("It is down.")
    unaware.restore_newest(loader(world))
    store = make_store(world, tmp_path / "b", remote=url)
    store.restore_newest(loader(world))
    go_back(store, 1, "old")
    save(store, world, 2, tag=1)
    store.close()
    save(unaware, world, 2)
    with pytest.raises(StorageError, match=r"Step 2 is not uploaded.* onto another branch"):
        unaware.close()
    assert resume(world, tmp_path / "a", remote=url) == 1002


def test_a_fault_of_the_remote_folder_is_not_taken_for_a_damaged_save(world, tmp_path, monkeypatch):
    def missing_once(faults, call, *arguments):
        if next(faults, False):
            raise blobs.damaged("What the store has just listed", "is missing")
        call(*arguments)

    monkeypatch.setattr(uploads, "FIRST_PAUSE_SECONDS", 0.01)
    fill(world, tmp_path / "a", [1], remote=(url := tmp_path / "remote"))
    monkeypatch.setattr(blobs, "download", partial(missing_once, iter([True]), blobs.download))
    store = make_store(world, tmp_path / "a", remote=url)
    store.remote.send_logs = partial(missing_once, iter([True]), lambda _: None)
    save(store, world, 1, tag=1)
    store.close()
    assert resume(world, tmp_path / "b", remote=url) == 1001


def _upload_from_private_disks(world, root):
    options = {"node_local": True, "remote": root / "remote"}
    fill(world, root / f"disk{world.node}", [1, 2], **options)
    disk = root / f"backlog{world.node}"
    fill(world, disk, [3], node_local=True, replicas=2)
    if world.rank == 0:
        flip(disk / "step3" / SHARD)  # So the other node's copy must be the one that is sent.
    fill(world, disk, [4], **options)
    store = make_store(world, root / f"new{world.node}", **options)
    return [store.restore_newest(loader(world), at_most=step) for step in (2, 3)]


def test_each_node_uploads_its_own_shards(tmp_path):
    assert on_ranks(2, _upload_from_private_disks, tmp_path, ranks_per_node=1) == [[2, 3]] * 2
    assert uploaded_steps(tmp_path / "remote") == [1, 2, 3, 4]


def test_a_web_server_serves_a_checkpoint_or_a_run(world, tmp_path):
    fill(world, tmp_path, [1, 2])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    store = make_store(world, tmp_path / "new")
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as url:
        assert store.restore(f"{url}/step1?token=secret", loader(world)) == 1
        assert store.restore(url, loader(world)) == 2
        assert gather([f"{url}/step1?token=secret"], tmp_path / "whole")["step"] == 1
        shutil.copy(tmp_path / "step2" / SHARD, tmp_path / "step1" / SHARD)
        with pytest.raises(DamagedCheckpointError, match="step 2 of this run") as raised:
            store.restore(f"{url}/step1?token=secret", loader(world))
    assert "secret" not in str(raised.value)


def test_rows_that_arrived_damaged_just_before_a_kill_are_sent_again(tmp_path, monkeypatch, caplog):
    log, url = RunLog(tmp_path / "a"), str(tmp_path / "remote")
    log.event("start", 0, run_id="run")
    for step in (1, 2, 3):
        log.append({"step": step})
    logs.upload(log.folder, url, (), 2)
    (piece,) = tmp_path.glob("remote/logs/*.metrics.jsonl")
    flip(piece, at=-1)
    monkeypatch.setattr(logs, "_confirmed", set())  # As in the next job.
    logs.upload(log.folder, url, (), 3)
    (piece,) = tmp_path.glob("remote/logs/*.metrics.jsonl")
    assert piece.read_bytes() == (log.folder / "metrics.jsonl").read_bytes()
    assert "is damaged, and is replaced" in caplog.text
