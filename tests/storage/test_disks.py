"""Disks that lack a feature, fail or are not mounted, and the exit code that each calls for."""

import errno
import itertools
import os
import resource
import stat
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from olmo_resume.checkpoint import layout
from olmo_resume.config import load_config
from olmo_resume.config.reading.resolvers import path_glob
from olmo_resume.data.arrays import open_array
from olmo_resume.errors import DataError, StorageError, UserError
from olmo_resume.resume.folder import run_folder
from olmo_resume.resume.folder.decisions import read_decisions
from olmo_resume.runs import history
from olmo_resume.runs.runlog import RunLog
from olmo_resume.storage import disks, remote, retry
from olmo_resume.storage.files import locking
from tests.data.servers import serving
from tests.deadlines import give_up_at_the_first_fault
from tests.runs import Lab, main
from tests.s3 import use_environment


def fail(number, *_, **__):
    raise OSError(number, os.strerror(number))


def lock(folder):
    with run_folder.locked(folder):
        return sorted(os.listdir(folder))


def test_a_dead_nodes_lock_is_waited_for_and_is_not_the_users_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_SECONDS_BETWEEN_LOOKS", 0.02)
    with ExitStack() as dead_node:
        dead_node.enter_context(locking(tmp_path / ".lock"))
        with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"\.lock is still"):
            patch.setattr(run_folder, "_SECONDS_TO_WAIT_FOR_LOCK", 0.1)
            lock(tmp_path)
        threading.Timer(0.2, dead_node.close).start()
        assert lock(tmp_path) == [".lock"]


@pytest.mark.parametrize(("call", "words"), [("rename", "a folder"), ("replace", "a file over")])
def test_a_disk_that_cannot_rename_is_refused_at_start(tmp_path, monkeypatch, call, words):
    monkeypatch.setattr(os, call, partial(fail, errno.ENOSYS))
    with pytest.raises(UserError, match=f"cannot rename {words}.*remote_save_folder"):
        lock(tmp_path)


def mounted(tmp_path, monkeypatch, mount):
    (table := tmp_path / "mounts").write_text(f"fs:/ / nfs nolock\nfs:/a {tmp_path} {mount} 0 0\n")
    monkeypatch.setattr(disks, "MOUNTED", table)


@pytest.mark.parametrize("mount", ["fuse.gcsfuse rw", "lustre rw,flock"])
def test_a_bucket_that_is_mounted_as_a_disk_is_named(tmp_path, monkeypatch, caplog, mount):
    mounted(tmp_path, monkeypatch, mount)
    lock(tmp_path / "run")
    assert "bucket that gcsfuse" in caplog.text if "gcsfuse" in mount else not caplog.text


@pytest.mark.parametrize("mount", ["lustre rw,localflock", "nfs nolock", "fuse.gcsfuse rw"])
def test_two_trainers_never_share_a_disk_whose_locks_are_local(tmp_path, monkeypatch, mount):
    mounted(tmp_path, monkeypatch, mount)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As if each ran on a node of its own.
    monkeypatch.setattr(run_folder, "_SECONDS_BETWEEN_LOOKS", 0.01)
    with run_folder.locked(tmp_path) as check_first:
        (tmp_path / "status.json").write_text('{"state": "running", "step": 0}')
        with monkeypatch.context() as patch, pytest.raises(UserError, match="Another trainer is"):
            steps = itertools.count()
            patch.setattr(run_folder.history, "last_row", lambda _: {"step": next(steps)})
            lock(tmp_path)
        check_first()
        monkeypatch.setattr(run_folder, "_SECONDS_TO_WAIT_FOR_LOCK", 1.0)
        with run_folder.locked(tmp_path) as check_second:  # The first has gone quiet.
            check_second()
            with pytest.raises(UserError, match="another trainer has started"):
                check_first()


def uses_of(place, tmp_path):
    """Each way in which a start meets a path."""

    def configured(text):
        (tmp_path / "config.yaml").write_text(text)
        load_config(tmp_path / "config.yaml", [])

    return [
        partial(lock, place),
        partial(layout.require_mounted, str(place), used=False),
        partial(layout.find, str(place)),
        partial(remote.exists, place),
        partial(open_array, str(place), "uint16", "memmap_dtype"),
        partial(load_config, place, []),
        partial(configured, f"data:\n  paths: ${{path.glob:{place}}}"),
        partial(configured, f"load_path: ${{path.last_checkpoint:{place}}}"),
        partial(configured, f"load_path: ${{path.choose:{place}}}"),
    ]


def test_an_empty_mount_point_is_an_outage_wherever_it_is_met(tmp_path, monkeypatch):
    (point := tmp_path / "mount").mkdir()
    (table := tmp_path / "fstab").write_text(f"# a b c d\nfs:/a {point} nfs defaults 0 0\n")
    monkeypatch.setattr(disks, "DECLARED", table)
    for use in uses_of(point / "run", tmp_path):
        with pytest.raises(StorageError, match="empty mount point"):
            use()
    assert not os.listdir(point)


def test_so_is_a_disk_that_fails(tmp_path, monkeypatch):
    def failing(call, path, *rest, **options):
        return fail(errno.ESTALE) if "stale" in str(path) else call(path, *rest, **options)

    for name in ("stat", "lstat", "listdir"):
        monkeypatch.setattr(os, name, partial(failing, getattr(os, name)))
    for use in uses_of(tmp_path / "stale", tmp_path):
        with pytest.raises(StorageError, match="Stale file handle"):
            use()


def test_so_is_a_disk_that_goes_from_under_a_running_job(tmp_path, monkeypatch):
    (table := tmp_path / "fstab").write_text(f"fs:/a {tmp_path / 'mount'} nfs defaults 0 0\n")
    monkeypatch.setattr(disks, "DECLARED", table)
    with run_folder.locked(tmp_path / "mount/run") as check:
        (tmp_path / "mount/run").rename(tmp_path / "away")
        with pytest.raises(StorageError, match="empty mount point"):
            check()


def test_a_token_file_that_is_gone_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    (file := tmp_path / "a.npy").write_bytes(bytes(range(8)))
    array = open_array(str(file), "uint8", "memmap_dtype")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for use, result in [
        (lambda: array.read(2, 2).tolist(), [2, 3]),
        (partial(open_array, str(file), "uint8", "memmap_dtype"), array),
        (partial(path_glob, None, tmp_path / "*.npy"), [str(file)]),
    ]:
        away = file.rename(tmp_path / "away")
        with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"gone|missing"):
            give_up_at_the_first_fault(patch)
            use()
        threading.Timer(0.05, away.rename, [file]).start()
        assert use() == result


def test_so_is_a_bucket_that_a_config_must_list(tmp_path, monkeypatch):
    (config := tmp_path / "a.yaml").write_text("load_path: ${path.last_checkpoint:s3://b/run}")
    monkeypatch.setenv(retry.TIMEOUT_VARIABLE, "0.5")
    with serving() as server, pytest.raises(StorageError, match="Cannot list s3://b/run"):
        server.faults = iter(lambda: 503, None)
        keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
        use_environment(monkeypatch, keys | {"AWS_ENDPOINT_URL": server.url})
        load_config(config, [])


def test_whatever_is_passed_over_in_a_run_folder_is_named(tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "step8").mkdir()
    (tmp_path / "rollbacks.json").write_text('[{"on_set": 3}]')
    (tmp_path / "events.jsonl").write_text('{"step": 1, "evnet": "start"}\n{"step": 2, "ev')
    lock(tmp_path)
    assert read_decisions(tmp_path) == []
    RunLog(tmp_path).event("rollback", 5, to=3)
    with pytest.raises(DataError, match=r"events\.jsonl is damaged: the rollback at step 5"):
        history.read_events(tmp_path)
    for words in ("over step8", "rollbacks.json is damaged", "was cut short", "1 damaged line"):
        assert words in caplog.text


def _on_a_plain_disk(argv):
    def sync(descriptor, sync=os.fsync):
        fail(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else sync(descriptor)

    os.symlink, os.link, os.fsync = *[partial(fail, errno.EPERM)] * 2, sync
    return main(argv)


def _filling_the_disk(argv):
    def full_after_step_2(path, mode="r", *rest, opened=Path.open, **options):
        if "w" in mode and any(Path(argv[1].partition("=")[2]).glob("step2")):
            fail(errno.ENOSPC)
        return opened(path, mode, *rest, **options)

    Path.open = full_after_step_2
    return main(argv)


def _with_open_files(limit, argv):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return main(argv)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("disks"), max_duration=4, save_interval=2)


def test_a_run_needs_no_links_and_no_sync_of_folders(lab):
    options = {"work": _on_a_plain_disk, "ranks": 1}
    output = lab.train("plain", "--save_interval_unsharded=1", "--stop_at=2", **options)
    assert output.count("Could not update") == 1
    assert "Finished" in lab.train("plain", f"--load_path={lab / 'plain/latest'}", **options)


def test_a_full_disk_leaves_a_status_that_says_so(lab):
    output = lab.train("full", work=_filling_the_disk, ranks=1, exit_code=1)
    assert "No space left" in output
    assert (lab.status("full")["state"], lab.status("full")["exit_code"]) == ("failed", 1)


@pytest.mark.parametrize("limit", [24, 35])
def test_a_low_limit_on_open_files_is_named(lab, limit):
    output = lab.train("few", work=partial(_with_open_files, limit), exit_code=2)
    assert f"hard limit of {limit} allows" in output


def test_a_file_that_a_pattern_has_lost_is_an_outage_to_a_requeued_job(lab, tmp_path):
    for token, name in enumerate(("a.npy", "b.npy"), 1):
        (tmp_path / name).write_bytes(bytes([token, 0]) * 4000)
    flag = f"--data.paths=${{path.glob:{tmp_path}/*.npy}}"
    lab.train("glob", flag, "--stop_at=1", ranks=1)
    (tmp_path / "b.npy").unlink()
    output = lab.resume(
        "glob", flag, ranks=1, exit_code=1, environment={"SLURM_RESTART_COUNT": "1"}
    )
    assert "b.npy is missing" in output


def test_a_requeued_job_on_new_nodes_takes_an_empty_remote_path_for_an_outage(lab, tmp_path):
    requeued = {"environment": {"OLMO_RESUME_EXPECT_CHECKPOINT": "1"}, "ranks": 1}
    output = lab.resume("new", f"--remote_save_folder={tmp_path}", exit_code=1, **requeued)
    assert "Mount its disk" in output and not os.listdir(tmp_path)
