"""Exit code 0 means that every save is where it should be, and that the right one was loaded."""

import os
import shutil
import sys

import pytest
import torch

from olmo_resume import ExactRun
from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.background.commit import Committer
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.errors import DamagedCheckpointError, StorageError
from olmo_resume.launch.local import LocalJob
from olmo_resume.storage import remote
from olmo_resume.storage.retry import RefusedError
from olmo_resume.train import main
from tests.checkpoint.helpers import fill, flip, make_store, resume
from tests.runs import Lab, saved_bytes


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("exits"), save_interval=2)
    lab.train("run", "--stop_at=4", ranks=1)
    return lab


def with_uploads_down(arguments):
    def down(*_):
        raise StorageError("It is down.")

    remote.upload = down
    return main(arguments)


def test_a_preempted_job_whose_upload_failed_exits_1_and_the_next_uploads(lab, tmp_path):
    flag = f"--remote_save_folder={tmp_path}/remote"
    hurry = "--time_limit=0.001", "--checkpoint.upload_timeout=0.1"
    output = lab.resume("preempted", flag, *hurry, ranks=1, work=with_uploads_down, exit_code=1)
    status = lab.status("preempted")
    assert "did not reach" in output and (status["state"], status["exit_code"]) == ("preempted", 1)
    lab.resume("preempted", flag, "--stop_after=0", ranks=1)
    assert saved_bytes(tmp_path / "remote") == saved_bytes(lab / "preempted")


def test_another_runs_remote_folder_is_refused_at_the_start(lab, world, tmp_path):
    fill(world, tmp_path / "theirs", [1], remote=tmp_path / "remote")
    run = shutil.copytree(lab / "run", tmp_path / "run", symlinks=True)
    flags = "--stop_at=5", "--save_overwrite"
    output = lab.resume(
        run, *flags, f"--remote_save_folder={tmp_path}/remote", ranks=1, exit_code=2
    )
    assert "Pass another --remote_save_folder" in output and len(lab.rows(run)) == 4
    lab.resume(run, *flags, f"--remote_save_folder={tmp_path}/own", ranks=1)
    assert saved_bytes(tmp_path / "own") == saved_bytes(run)


def leaving_after_a_failed_save(folder):
    def fail(*_):
        raise StorageError("The disk is full.")

    Committer.commit = fail
    with ExactRun(folder, instances=4, batch_size=2, microbatch_size=1) as run:
        run.shard(model := torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))
        run.restore(torch.optim.SGD(model.parameters()))
        run.save()
        sys.exit(0)


def test_a_loop_that_calls_exit_0_still_fails_with_its_last_save(tmp_path):
    job = LocalJob(1, leaving_after_a_failed_save, tmp_path / "run", log=tmp_path / "log")
    assert job.wait(200) == [1] and "The disk is full" in (tmp_path / "log").read_text()


def test_refused_credentials_stop_a_new_run_but_not_one_under_way(world, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RefusedError("Access is denied.")

    monkeypatch.setattr(layout, "require_mounted", refuse)
    with pytest.raises(RefusedError):
        make_store(world, tmp_path / "run", remote=tmp_path / "remote").catalog()
    fill(world, tmp_path / "run", [1])
    assert resume(world, tmp_path / "run", remote=tmp_path / "remote") == 1


def test_no_earlier_weights_are_exported_in_place_of_damaged_ones(world, tmp_path):
    fill(world, tmp_path, [1, 2])
    os.truncate(tmp_path / "step2/shard-00000.safetensors", 100)
    with pytest.raises(DamagedCheckpointError, match=f"an earlier one, such as {tmp_path}/step1"):
        open_checkpoint(tmp_path)
    assert open_checkpoint(tmp_path / "step1").description.progress.step == 1


def test_a_change_is_not_moved_to_an_earlier_step_by_damage(lab, tmp_path):
    run = shutil.copytree(lab / "run", tmp_path / "run", symlinks=True)
    flip(run / "step4/shard-00000.safetensors")
    change, refused = ("--optimizer.weight_decay=0.2", "--stop_at=4"), {"ranks": 1, "exit_code": 2}
    fine_tune = f"--load_path={run}", "--reset_trainer_state", "--stop_at=1"
    assert "would apply from step 2" in lab.train(tmp_path / "new", *fine_tune, **refused)
    output = lab.resume(run, change[0], **refused)
    advice = output.partition("the earlier one with ")[2].split()[:2]
    lab.resume(run, *change, *advice, ranks=1)
    expected = saved_bytes(run)
    flip(run / "step4/shard-00000.safetensors")  # Now the change is where it was before.
    assert "Fell back to step 2" in lab.resume(run, change[0], "--stop_at=5", ranks=1)
    assert saved_bytes(run / "step4") == expected
