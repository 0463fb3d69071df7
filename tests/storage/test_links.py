"""A run that was copied with `cp -al`."""

import os
import subprocess

import pytest

from olmo_resume.commands.status.state import _is_locked
from olmo_resume.errors import StorageError
from olmo_resume.resume.folder import run_folder
from olmo_resume.runs import history
from olmo_resume.runs.runlog import RunLog
from olmo_resume.storage.links import sign_lock
from tests.runs import Lab, contents


def link(original, copy):
    subprocess.run(["cp", "-al", original, copy], check=True, timeout=1800)
    return copy


def test_a_copy_resumes_at_another_rate_beside_the_original_and_changes_none_of_it(tmp_path):
    sink = {"name": "examples.my_fork.CsvSink", "args": {"path": "${save_folder}/losses.csv"}}
    lab = Lab(tmp_path, max_duration=4, save_interval=2, sinks=[sink])
    traces = "--module_outputs_save_steps=[4]"
    lab.train("run", traces, ranks=1)
    before = contents(lab / "run")
    copy = link(lab / "run", lab / "copy")
    with run_folder.locked(lab / "run") as check:
        faster = f"--load_path={copy}/step2", "--optimizer.learning_rate=0.01"
        lab.train("copy", *faster, traces, ranks=1)
        check()
    assert contents(lab / "run") == before
    assert lab.rows("copy")[:2] == lab.rows("run")[:2] and lab.rows("copy") != lab.rows("run")


def test_a_copy_that_changes_the_run_leaves_the_originals_uploads_and_wandb_run(tmp_path):
    remote = tmp_path / "remote"
    lab = Lab(tmp_path, max_duration=3, remote_save_folder=str(remote), wandb={"project": "p"})
    lab.train("run", "--stop_at=2", "--wandb=null", ranks=1)
    before, copy = contents(remote), link(lab / "run", lab / "copy")
    faster = "--optimizer.learning_rate=0.01"
    assert "another --remote_save_folder" in lab.resume("copy", faster, ranks=1, exit_code=2)
    lab.resume("copy", faster, f"--remote_save_folder={tmp_path / 'other'}", ranks=1)
    assert contents(remote) == before
    run_id, (logged,) = lab.events("run", "start")[0]["run_id"], copy.glob("wandb/offline-run-*")
    assert f"{run_id}-" in logged.name


def test_the_original_keeps_its_lock_and_the_copy_does_not_seem_to_run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(run_folder, "_SECONDS_TO_WAIT_FOR_LOCK", 0.02)
    with run_folder.locked(run := tmp_path / "run") as check:
        sign_lock(run)
        copy = link(run, tmp_path / "copy")
        assert (_is_locked(run), _is_locked(copy)) == (True, False)
        run_folder.separate_from_copies(run)
        with pytest.raises(StorageError, match="still held"), run_folder.locked(run):
            pass
        check()


def test_a_job_that_is_copied_as_it_runs_leaves_the_copy_as_it_was(tmp_path):
    log = RunLog(tmp_path / "run")
    for step in (1, 2):
        log.append({"step": step}, [step])
    before = contents(copy := link(log.folder, tmp_path / "copy"))
    log.amend(2, {"eval/loss": 1.0})
    log.rewind(1, "aside")
    log.append({"step": 2, "again": 1}, [9])
    log.close()
    assert contents(copy) == before
    assert history.last_row(log.folder) == {"step": 2, "again": 1}


def test_a_symbolic_link_in_a_downloaded_run_is_not_written_through(tmp_path):
    (mine := tmp_path / "mine").write_text("mine\n")
    (run := tmp_path / "run").mkdir()
    for name in (".lock", history.EVENTS):
        os.symlink(mine, run / name)
    run_folder.separate_from_copies(run)
    with run_folder.locked(run):
        (log := RunLog(run)).event("start", 0)
        log.close()
    assert mine.read_text() == "mine\n"
