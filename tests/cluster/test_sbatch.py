"""What train.sbatch decides, on a real Slurm, with a stand-in for the trainer."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.cluster.conftest import until

pytestmark = pytest.mark.cluster

STAND_IN = Path(__file__).with_name("stand_in.py")


@pytest.fixture
def submit(cluster, tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()

    def submit(*arguments, options=(), **variables):
        return cluster.submit(
            folder, "train.sbatch", *arguments, options=options, TRAIN_SCRIPT=STAND_IN, **variables
        )

    return submit


def wait_for_attempt(job, attempt):
    job.until((job.folder / f"attempt{attempt}.rank0").exists)


def test_arguments_arrive_intact_on_every_rank_and_success_ends_the_job(submit):
    words = ["--data.paths=[a b.npy, 'c*.npy']", "--run_name=$HOME `x` \\ é", "--n", "", "--r=1"]
    job = submit("finished@9", *words, options=["--nodes=2"], NPROC_PER_NODE=2)
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    for rank in range(4):
        found = json.loads((job.folder / f"attempt0.rank{rank}").read_text())
        assert found == [*words, "--try_load_latest_save=true"]
    assert "finished at step 9" in job.log() and not list(job.folder.glob(".olmo-resume-*"))


def test_a_config_error_and_a_requested_stop_are_not_requeued(submit):
    refused, stopped = submit("refuse@0"), submit("stopped@4")
    assert refused.end() == ("FAILED", 2, 0) and "Traceback" not in refused.log()
    assert stopped.end() == ("COMPLETED", 0, 0)


def test_crashes_are_requeued_until_they_stop_making_progress(submit):
    job = submit("crash@0,crash@5,crash@5,crash@3,finished@9", MAX_FAILURES=2)
    assert job.end() == ("FAILED", 1, 3), job.log()
    assert job.log().count("5 attempts in a row got no further.") == 4  # The log is appended to.
    assert "giving up: 2 attempts in a row got no further than step 5" in job.log()


def test_scancel_saves_and_is_not_requeued(submit, cluster):
    job = submit("wait@3,finished@9")
    wait_for_attempt(job, 0)
    cluster.run("scancel", job.number)
    state, _, requeues = job.end()
    assert (state, requeues) == ("CANCELLED", 0) and "saved:" in job.log(), job.log()


def test_a_burst_of_warnings_gives_one_save_and_one_requeue(submit, cluster):
    job = submit("wait@3,finished@9")
    wait_for_attempt(job, 0)
    for name in ["USR1", "TERM", "USR1", "USR1"]:
        cluster.run("scancel", "--batch", f"--signal={name}", job.number)
    assert job.end() == ("COMPLETED", 0, 1), job.log()
    assert "preempted at step 3; requeueing" in job.log()


def test_a_job_that_slurm_is_still_signalling_saves_and_is_requeued(submit, cluster, tmp_path):
    """Slurm shows this state until all nodes have answered the SIGCONT before its warning."""
    scontrol = tmp_path / "scontrol"
    rewrite = "sed s/JobState=RUNNING/JobState=SIGNALING/"
    scontrol.write_text(f'#!/bin/sh\n{shutil.which("scontrol")} "$@" | {rewrite}\n')
    scontrol.chmod(0o755)
    job = submit("wait@3,finished@9", PATH=f"{tmp_path}:{os.environ['PATH']}")
    wait_for_attempt(job, 0)
    cluster.run("scancel", "--batch", "--signal=USR1", job.number)
    until(lambda: "saved: received SIGUSR1" in job.log(), job.log, seconds=60)
    assert job.end() == ("COMPLETED", 0, 1), job.log()


def test_the_trainer_learns_the_jobs_end_time(submit):
    job = submit("wait@3,finished@9", options=["--time=60"], OLMO_RESUME_END_MARGIN_SECONDS=3599)
    assert job.end() == ("COMPLETED", 0, 1), job.log()
    assert "saved: the Slurm job's time limit is near" in job.log()


def test_a_job_that_runs_into_its_limit_unwarned_is_requeued(submit):
    job = submit("wait@3,finished@9", options=["--time=60", "--signal=B:CONT@1"])
    wait_for_attempt(job, 0)
    job.update("EndTime=now+2")
    job.until(lambda: "requeueing" in job.log() and job["JobState"] == "PENDING")
    job.update("TimeLimit=60")
    assert job.end() == ("COMPLETED", 0, 1) and "DUE TO TIME LIMIT" in job.log(), job.log()


@pytest.mark.parametrize("failing", [0, 1], ids=["the script's", "another"])
def test_a_job_that_lacks_a_node_is_requeued_and_knows_that_it_saved(submit, cluster, failing):
    job = submit("wait@3,finished@9", options=["--nodes=2"], MIN_NODES=2)
    wait_for_attempt(job, 0)
    node = cluster.run("scontrol", "show", "hostnames", job["NodeList"]).split()[failing]
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    try:
        assert job.end() == ("COMPLETED", 0, 1), job.log()
        assert "attempt 1 expects a checkpoint: 1" in job.log()
    finally:
        cluster.run("scontrol", "update", f"NodeName={node}", "State=RESUME")


def test_an_apptainer_image_wraps_the_launcher(submit, tmp_path):
    """No engine runs here, so a script takes its place and records how it was called."""
    engine = tmp_path / "apptainer"
    engine.write_text('#!/bin/sh\nprintf "%s\\n" "$@" >called\nshift 5\nexec "$@"\n')
    engine.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    job = submit("finished@1", CONTAINER="my image.sif", CONTAINER_MOUNTS="/d:/d", PATH=path)
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    gpus = "--rocm" if Path("/dev/kfd").exists() else "--nv"
    expected = ["exec", gpus, "--bind", f"{job.folder}:{job.folder},/d:/d", "my image.sif"]
    assert (job.folder / "called").read_text().splitlines()[:5] == expected


def test_the_task_that_has_the_arrays_id_requeues_only_itself(submit, cluster, tmp_path):
    (plan := tmp_path / "python").write_text(
        '#!/bin/sh\n[ "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" ] && [ -z "$SLURM_RESTART_COUNT" ] '
        "&& { for _ in $(seq 6000); do [ -e first ] || sleep 0.1; done; sleep 2; exit 1; }\n"
        "touch first\n"
    )
    plan.chmod(0o755)
    job = submit("unused", options=["--array=0-1"], PYTHON=plan)
    until(lambda: "requeueing" in job.log(), job.log)
    until(lambda: not cluster.run("squeue", "--noheader").strip(), job.log)
    shown = cluster.run("scontrol", "--oneliner", "show", "job", job.number)
    assert dict(re.findall(r"ArrayTaskId=(\d+).* Restarts=(\d+)", shown)) == {"0": "0", "1": "1"}
